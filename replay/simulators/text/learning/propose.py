"""Proposes a format for each tool whose results are text that holds records.

Texts that name their own fields come first, since their values then name the slots of the others.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from afterrun.model import naming
from afterrun.model.values import Json, leaves
from afterrun.replay.simulators.records.learning.evidence import Conversation, ToolUse, mostly
from afterrun.replay.simulators.records.learning.roles import is_conversational
from afterrun.replay.simulators.records.learning.templates import is_data_key, looks_personal
from afterrun.replay.simulators.text.blocks import unwrapped, wrapper_key
from afterrun.replay.simulators.text.documents import Document, document_styles
from afterrun.replay.simulators.text.formats import COUNT, POSITION, TextFormat, is_field
from afterrun.replay.simulators.text.learning.cards import label_of, record_template
from afterrun.replay.simulators.text.learning.fields import LABEL, finished, labelled
from afterrun.replay.simulators.text.learning.known import Known, Sample
from afterrun.replay.simulators.text.learning.layouts import Layout, block_layouts, list_layouts
from afterrun.replay.simulators.text.learning.lines import line_template
from afterrun.replay.simulators.text.reprs import MAX_LENGTH, as_plain, as_typed
from afterrun.replay.simulators.text.tables import learn_style, read_table
from afterrun.replay.simulators.text.templates import Piece, Slot, Template

_MAX_TEXTS = 100
_MAX_ITEMS = 400
_MAX_SAMPLED_LENGTH = 200_000
_STYLE_EXAMPLES = 12
_FILE_OR_URL = re.compile(r"\w++://.*|[\w./\\~ -]*\.[a-z]{2,4}")

_Settings = dict[str, Json]


def propose_formats(
    conversations: list[Conversation], tools: list[str], kept: Mapping[str, TextFormat]
) -> dict[str, TextFormat]:
    """Return a format for each of these tools whose results it gives again, byte for byte."""
    uses: dict[str, list[ToolUse]] = defaultdict(list)
    for use in (use for conversation in conversations for use in conversation.uses):
        uses[use.call.name].append(use)
    answered = {
        tool: [use for use in own if not use.refused and use.call.error is None]
        for tool, own in uses.items()
    }
    samples = {tool: found for tool in tools if (found := _samples(answered.get(tool, [])))}
    if not samples:
        return {}
    known = Known()
    for use in (use for own in uses.values() for use in own):
        known.add_call(use)
    for tool, form in kept.items():
        _add_records(form, answered.get(tool, []), known)
    proposed = {}
    for tool in sorted(samples, key=lambda tool: _turn(tool, samples[tool])):
        inside = wrapper_key(use.result for use in answered[tool])
        best, most = None, 0.0
        for settings in _candidates(samples[tool], known):
            with suppress(ValueError):
                form = TextFormat.model_validate(settings | {"inside": inside})
                if (share := _share_read(form, answered[tool])) > most:
                    best, most = form, share
            if most >= 0.9:
                break
        if best and most >= 0.9:
            proposed[tool] = best
            _add_records(best, answered[tool], known)
    return proposed


def _samples(uses: list[ToolUse]) -> list[Sample]:
    """Return a tool's different texts, or none if they cannot be records."""
    inside = wrapper_key(use.result for use in uses)
    texts = [(unwrapped(use.result, inside), use) for use in uses]
    found = {(t, str(use.args)): Sample(t, use) for t, use in texts if isinstance(t, str)}
    if not found or all(map(is_conversational, uses)):
        return []
    # What a program prints or a file holds has a form of its own each time.
    if any(naming.holds_a_program(use.args) for use in uses) or mostly(map(_names_a_file, uses)):
        return []
    samples, size = [], 0
    for sample in found.values():
        if len(sample.text) <= MAX_LENGTH and size < _MAX_SAMPLED_LENGTH:
            samples.append(sample)
            size += len(sample.text)
    return samples[:_MAX_TEXTS]


def _names_a_file(use: ToolUse) -> bool:
    """Return whether a call names a file or a page, and its result does not tell of that."""
    named = (v for v in use.args.values() if isinstance(v, str) and len(v) < 500)
    is_search = not {"search", "find"}.isdisjoint(naming.words(use.call.name))
    return not is_search and any(
        _FILE_OR_URL.fullmatch(value) and value not in str(use.result) for value in named
    )


def _turn(tool: str, samples: list[Sample]) -> tuple[bool, bool, int, str]:
    lines = samples[0].text.split("\n")[:50]
    labels = {*map(label_of, lines)} - {""}
    is_labelled = len(labels) > 1 or bool(re.search(r"\w=|\||\": ", samples[0].text))
    return not is_labelled, naming.suggests_action(tool), -len(labels), tool


def _share_read(form: TextFormat, uses: list[ToolUse]) -> float:
    missed = 0
    for use in uses:
        try:
            form.read(use.result, use.call.arguments)
        except ValueError:
            missed += 1
            if 10 * missed > len(uses):
                return 0
    return 1 - missed / len(uses)


def _add_records(form: TextFormat, uses: list[ToolUse], known: Known) -> None:
    for use in uses:
        with suppress(ValueError):
            known.add(form.read(use.result, use.call.arguments), use)


def _candidates(samples: list[Sample], known: Known) -> Iterator[_Settings]:
    """Yield the settings that may fit a tool's texts, the most definite kinds first."""
    for layout in block_layouts(samples):
        for settings in (_document(layout), _table(layout, known)):
            if settings and (around := _around(layout, known)) is not None:
                yield settings | around
    for layout in list_layouts(samples):
        items = layout.bodies[:_MAX_ITEMS]
        each = _record(items, known)
        if each and (around := _around(layout, known)) is not None:
            yield {"each": str(each), "between": layout.between} | around
    record = _record(samples, known)
    if record and _tells_of_a_record(record, samples, known):
        yield {"record": str(record)}


def _document(layout: Layout) -> _Settings | None:
    """Return the style of YAML, JSON or `repr` that gives most of the texts again."""
    texts = sorted({one.text for one in layout.bodies}, key=len)
    options = list(document_styles(texts[-1]))
    if not options or (
        options[0][0] == "yaml"
        and re.search(r"\w", layout.headers[0].text + layout.footers[0].text)
    ):
        return None
    values, noted = {}, defaultdict[str, Counter[str]](Counter)
    for text in texts:
        for style in (options[0][1], options[-1][1]):
            with suppress(ValueError):
                note = lambda path, kind: noted[path].update([kind])  # noqa: E731
                values[text] = as_plain(style.read(text), note)
                break
    types = {path: kinds.most_common(1)[0][0] for path, kinds in noted.items()}
    if not mostly(_holds_records(values.get(text)) for text in texts) or any(
        is_data_key(step) or not (step.isidentifier() or step in "*")
        for path in types
        for step in path.split(".")
    ):
        return None
    layout.headers[:] = map(
        partial(_counted, layout, values), range(len(layout.headers)), layout.headers
    )
    layout.footers[:] = map(
        partial(_counted, layout, values), range(len(layout.footers)), layout.footers
    )
    odd = [text for text in values if not text.isascii() or "\\" in text]
    examples = list(dict.fromkeys([*odd[:2], *list(values)[:: len(values) // _STYLE_EXAMPLES + 1]]))

    def fits(style: Document) -> Iterator[bool]:
        return (style.write(as_typed(values[text], types)) == text for text in examples)

    name, style = next((one for one in options if all(fits(one[1]))), None) or max(
        options, key=lambda one: sum(fits(one[1]))
    )
    return {name: style.model_dump(exclude_defaults=True), "types": types}


def _counted(layout: Layout, values: dict[str, Json], at: int, sample: Sample) -> Sample:
    value = values.get(layout.bodies[at].text)
    return replace(sample, count=len(value) if isinstance(value, list) else 1)


def _holds_records(value: Json) -> bool:
    """Return whether a value has named fields. Rows without names are for the SQL simulator."""
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, dict) and len([*leaves(item)]) > 1 for item in items)


def _table(layout: Layout, known: Known) -> _Settings | None:
    longest = max(layout.bodies, key=lambda one: len(one.text)).text
    if "\n" not in longest or not (style := learn_style([one.text for one in layout.bodies])):
        return None
    tables = {one.text: found for one in layout.bodies if (found := read_table(one.text, style))}
    header = max(tables.values(), key=lambda table: len(table[1]))[0]
    names = [labelled(name.replace("#", " number ")).name for name in header]
    is_named = all(re.fullmatch(r"(?!\s)[^\d@:]{1,40}", name) for name in header)
    words = [word for name in header for word in naming.words(name)]
    is_marked = style.rule or 2 * sum(map(known.is_wording, words)) >= len(words)
    if len(header) < 2 or len(set(names)) < len(names) or not (is_named and is_marked):
        return None
    rows = {text: found[1] for text, found in tables.items() if found[0] == header}
    layout.headers[:] = map(
        partial(_counted, layout, rows), range(len(layout.headers)), layout.headers
    )
    layout.footers[:] = map(
        partial(_counted, layout, rows), range(len(layout.footers)), layout.footers
    )
    columns = {}
    for at, (title, name) in enumerate(zip(header, names, strict=True)):
        cells = [
            replace(one, text=row[at]) for one in layout.bodies for row in rows.get(one.text, [])
        ]
        signs = {re.match(r"[$€£¥#]?", cell.text)[0] for cell in cells}  # type: ignore[index]
        sign = signs.pop() if len(signs) == 1 else ""
        columns[title] = str(finished([sign, Slot(name)], cells[:_MAX_ITEMS], known))
    settings: _Settings = {"table": style.model_dump(exclude_defaults=True), "columns": columns}
    if not layout.empties and [] in rows.values():
        settings["empty"] = None
    return settings


def _record(samples: Sequence[Sample], known: Known) -> Template | None:
    """Return the template of one record, if the texts have wording and several values."""
    if (pieces := record_template(samples, known)) is None:
        return None
    has_labels = sum(slot.name.startswith(LABEL) for slot in Template(pieces).slots) > 1
    record = finished(pieces, samples, known)
    fields = [slot for slot in record.slots if slot.name != POSITION]
    # Passages of prose have commas and numbers too, but no field that anything else names.
    is_keyed = any(naming.is_id_name(slot.name) or slot.name in known.words for slot in fields)
    is_lone_id = len(fields) == 1 and naming.is_id_name(fields[0].name)
    is_record = has_labels or (is_keyed and (len(fields) > 1 or is_lone_id))
    return record if is_record and not looks_personal(str(record)) else None


def _tells_of_a_record(record: Template, samples: list[Sample], known: Known) -> bool:
    """Return whether a text shows more than a rule's own `returns` can say.

    That is so for a card, for a sentence about the record that was asked for, and for one that
    gives a new record's id.
    """
    if "\n" in str(record).strip():
        return sum(bool(label_of(line)) for line in samples[0].text.split("\n")) > 1
    rows = [(one.use, record.read(one.text) or {}) for one in samples]
    echoes = {
        slot.name
        for slot in record.slots
        if mostly(str(values.get(slot.name)) in map(str, use.args.values()) for use, values in rows)
    }
    news = [slot.name for slot in record.slots if slot.name not in echoes]
    tool = samples[0].use.call.name
    if naming.suggests_action(tool) and not naming.suggests_read_only(tool):
        return any(
            (
                naming.is_id_name(name)
                and any(str(values.get(name)) in known.by_value for _, values in rows)
            )
            or (naming.is_id_name(name) and naming.suggests_create(tool))
            for name in news
        )
    is_asked_for = any(
        naming.is_id_name(name)
        or mostly(naming.looks_like_id(values.get(name)) for _, values in rows)
        for name in echoes
    )
    return bool(news) and (is_asked_for or len(re.findall(r"\w[:=] ?\{", str(record))) > 1)


def _around(layout: Layout, known: Known) -> _Settings | None:
    """Return the settings for all that is not a record, or None if that has no fixed form."""
    settings: _Settings = {}
    slots: list[Slot] = []
    for name, samples in (("header", layout.headers), ("footer", layout.footers)):
        size = Counter(one.text.count("\n") for one in samples).most_common(1)[0][0]
        usual = [one for one in samples if one.text.count("\n") == size]
        wording = _lines(usual, known)
        settings[name] = str(wording)
        slots += wording.slots
    if any(slot.name.startswith("value_") and not slot.kind for slot in slots):
        return None  # it is a line of other data, or a record of another kind
    if layout.empties:
        size = layout.empties[0].text.count("\n")
        empty = _lines([one for one in layout.empties if one.text.count("\n") == size], known)
        if not any(map(is_field, empty.slots)):
            settings["empty"] = str(empty)
    is_counted = any(slot.name == COUNT for slot in slots)
    settings["only_plural_seen"] = is_counted and all(one.count != 1 for one in layout.headers)
    return settings


def _lines(samples: list[Sample], known: Known) -> Template:
    pieces: list[Piece] = []
    for at in range(samples[0].text.count("\n") + 1):
        lines = [replace(one, text=one.text.split("\n")[at], whole="") for one in samples]
        pieces += ["\n" * bool(at), *line_template(lines, known, around=True)]
    return finished(pieces, samples, known, around=True)
