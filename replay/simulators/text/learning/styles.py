"""Learns the settings for texts that name their own fields: documents and tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.values import Json, leaves
from afterrun.replay.simulators.records.learning.evidence import mostly
from afterrun.replay.simulators.records.learning.templates import is_data_key
from afterrun.replay.simulators.text.documents import Document, document_styles
from afterrun.replay.simulators.text.learning.cards import is_field_table
from afterrun.replay.simulators.text.learning.fields import finished, labelled
from afterrun.replay.simulators.text.learning.known import Known
from afterrun.replay.simulators.text.learning.layouts import Layout
from afterrun.replay.simulators.text.reprs import as_plain, as_typed
from afterrun.replay.simulators.text.tables import learn_style, read_table
from afterrun.replay.simulators.text.templates import Piece

_STYLE_EXAMPLES = 12
_MAX_ROWS = 400
_BETWEEN_CELLS = "\n"


def document_settings(layout: Layout, known: Known) -> dict[str, Json] | None:
    """Return the style of YAML, JSON or `repr` that gives most of the texts again."""
    texts = sorted({one.text for one in layout.bodies}, key=len)
    if not (options := list(document_styles(texts[-1]))):
        return None
    name, styles = options[0][0], [style for _, style in options]
    around = layout.headers[0].text + layout.footers[0].text
    if name == "yaml" and re.search(r"\w", around.replace("```yaml", "")):
        return None  # any part of a card with "key: value" lines is YAML too
    values, noted = {}, defaultdict[str, Counter[str]](Counter)
    for text in texts:
        for style in (styles[0], styles[-1]):
            with suppress(ValueError):
                values[text] = as_plain(style.read(text), lambda at, kind: noted[at].update([kind]))
                break
    steps = {step for path in noted for step in path.split(".")} - {"", "*"}
    if not (_holds_records(values.get(texts[-1])) and mostly(text in values for text in texts)):
        return None
    if "TextContent(" in texts[-1]:
        return None  # these are content blocks, and the record is inside them
    if any(is_data_key(step) or not step.isidentifier() for step in steps):
        return None  # the paths of its types would hold somebody's ids
    layout.count({t: len(v) if isinstance(v, list) else 1 for t, v in values.items()})
    types = _types_elsewhere(values[texts[-1]], known)
    numbers = {pair for value in values.values() for pair in _number_types(value, "")}
    types |= {path: "float" for path, _ in sorted(numbers) if (path, "int") not in numbers}
    types |= {path: kinds.most_common(1)[0][0] for path, kinds in noted.items()}
    odd = [text for text in values if not text.isascii() or "\\" in text]
    examples = [*odd[:2], *list(values)[:: len(values) // _STYLE_EXAMPLES + 1], texts[-1]]

    def fits(style: Document) -> Iterator[bool]:
        return (style.write(as_typed(values[text], types)) == text for text in examples)

    # What these texts leave open, such as how accents are written, is likely as for other tools.
    styles.sort(key=lambda style: all(style != form.document for form in known.formats))
    best = next((one for one in styles if all(fits(one))), None)
    best = best or max(styles, key=lambda one: sum(fits(one)))
    return {name: best.model_dump(exclude_defaults=True), "types": types}


def _holds_records(value: Json) -> bool:
    """Return whether a value has named fields. Rows without names are for the SQL simulator."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, dict) and len([*leaves(item)]) > 1 for item in items)


def _number_types(value: Json, path: str) -> Iterator[tuple[str, str]]:
    """Yield each number's path and type. A field of floats shows an agent's 12 as 12.0."""
    if type(value) in (int, float):
        yield path.lstrip("."), type(value).__name__
    elif isinstance(value, list):
        for item in value:
            yield from _number_types(item, f"{path}.*")
    elif isinstance(value, dict) and all(re.fullmatch(r"[a-z][A-Za-z_]*", key) for key in value):
        for key, item in value.items():
            yield from _number_types(item, f"{path}.{key}")


def _types_elsewhere(value: Json, known: Known) -> dict[str, str]:
    """Return the types that other tools give to the fields that are null in this record."""
    start, record = ("*.", value[0]) if isinstance(value, list) and value else ("", value)
    return {
        f"{start}{name}": kind
        for form in known.formats
        for path, kind in form.types.items()
        if (name := path.removeprefix("*.")) in record and record[name] is None
    }


def table_settings(layout: Layout, known: Known) -> dict[str, Json] | None:
    """Return the style of a table and the template of each column."""
    texts = [one.text for one in layout.bodies]
    if not any("\n" in text.strip() for text in texts) or not (style := learn_style(texts)):
        return None
    if is_field_table(layout.headers[0].text + texts[0]):
        return None
    tables = {text: found for text in texts if (found := read_table(text, style))}
    header, longest = max(tables.values(), key=lambda table: len(table[1]))
    slots = [labelled(title.replace("#", " number ")) for title in header]
    is_header = style.rule or _is_header(header, known)
    if not (is_header and longest and len(set(slots)) == len(slots) > 1):
        return None
    if not all(re.fullmatch(r"(?!\s)[^\d@:]{1,40}", title) for title in header):
        return None
    rows = {text: found[1] for text, found in tables.items() if found[0] == header}
    layout.count({text: len(found) for text, found in rows.items()})
    bodies = [(one, row) for one in layout.bodies for row in rows.get(one.text, [])][:_MAX_ROWS]
    # The cells of a row are named together, since only together do they show whose record it is.
    pieces: list[Piece] = []
    for at, slot in enumerate(slots):
        starts = {row[at][:1] for _, row in bodies}
        sign = "".join(starts) if len(starts) == 1 and starts <= {*"$€£¥#"} else ""
        pieces += [_BETWEEN_CELLS * bool(at), sign, slot]
    cells = [replace(one, text=_BETWEEN_CELLS.join(row)) for one, row in bodies]
    wording = str(finished(pieces, cells, known))
    columns = dict(zip(header, wording.split(_BETWEEN_CELLS), strict=True))
    return {"table": style.model_dump(exclude_defaults=True), "columns": columns}


def _is_header(titles: list[str], known: Known) -> bool:
    """Return whether a line with no rule under it names columns, and is not somebody's data."""
    odd = [title for title in titles if not all(map(known.is_wording, naming.words(title)))]
    is_even = "".join(titles).isupper() or all(re.fullmatch("[a-z_]+", title) for title in titles)
    is_data = any(title in known.by_value or " " in title for title in odd)
    return not is_data and len(odd) <= len(titles) * (2 / 3 if is_even else 1 / 3)
