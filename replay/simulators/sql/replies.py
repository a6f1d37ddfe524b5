"""Takes a real reply apart into its rows or its count, and a template with those taken out.

docs/reference/sql-simulator.md lists the placeholders of a template.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from afterrun.model.values import Json, decoded, dump_json
from afterrun.replay.simulators.text.reprs import read_repr
from afterrun.replay.simulators.text.tables import TableStyle, read_table

JSON_LAYOUTS: dict[str | int, dict[str, Any]] = {
    "spaced": {},
    "compact": {"separators": (",", ":")},
    2: {"indent": 2},
    4: {"indent": 4},
    1: {"indent": 1},
}

_MAX_DEPTH = 6
_MAX_WORDS = 300
_COUNT_KEY = re.compile(
    r"(?!.*(?:time|warning|field|column|changed_?rows|duration|status|code))"
    r".*(?:affected|changes|count|rows|updated|deleted|inserted|modified|total|returned)"
)
_ID_KEY = re.compile(r"(?:last|insert|new).*id|id")
_COLUMNS_KEY = re.compile(r"(?:col(?:umn)?s?|header|headers|fields|keys)(?:_?names)?")
_WORDING_KEY = re.compile(r"status|message|msg|info|type|operation|action|note|summary")
_COLUMNS_LINE = re.compile(r"(\W{0,5}columns: )([^\n]{1,5000})(?=\n)", re.IGNORECASE)
_CUT_KEY = re.compile(r"truncat|has_?more|more_|limited|capped|next_?(?:page|cursor|token)")
_CUT = re.compile(r"truncat|more rows?|first \d|showing \d|limited to|omitted", re.IGNORECASE)
_COUNT_IN_TEXT = re.compile(
    r"(?:^(?:UPDATE|DELETE|INSERT 0) (\d{1,15})$)|\b(\d{1,15}) (?:row|record|result)"
    r"|(?:affected|row_?count|rows|changes|updated|deleted|inserted|modified)\W{1,4}(\d{1,15})\b",
    re.IGNORECASE,
)
_ID_IN_TEXT = re.compile(r"id\W{1,4}(\d{1,18})\b", re.IGNORECASE)
_NO_ROWS = re.compile(
    r"\b(?:no|0|zero) (?:\w+ )?(?:rows?|results?|records?|data|matches)\b|\bempty\b|^\W*$",
    re.IGNORECASE,
)
_FRAME = re.compile(
    r"(?i)\s*|```\w*|[^|\t]*:|[^|\t,]*(?:\d (?:row|record|result)|rows?: \d|truncat)[^|\t]*"
)


@dataclass
class Shown:
    """What a reply shows. Cells are as the reply has them."""

    template: Json = None
    rows: list[list[Any]] | None = None
    labels: list[str] | None = None
    form: str = "json"
    is_cut: bool = False
    count: int | None = None
    last_id: int | None = None


@dataclass(frozen=True)
class Asked:
    """What a reply may repeat of its call."""

    text: str = ""
    command: str = ""
    table: str = ""
    values: frozenset[str] = frozenset()
    wants_rows: bool = True


def take_apart(result: Json, asked: Asked, style: TableStyle | None) -> Shown:
    """Return what a reply shows. Its `rows` are None if none could be read from it."""
    reader = _Reader(asked, style)
    shown = reader.shown
    shown.template = reader.template(result, "", 0)
    if shown.rows is None and asked.wants_rows and reader.says_no_rows:
        shown.rows = []
    if shown.rows is not None:
        widths = {*map(len, shown.rows), *([len(shown.labels)] if shown.labels else [])}
        shown.is_cut |= shown.count is not None and shown.count > len(shown.rows)
        if len(widths) > 1 or reader.tables > 1:
            shown.rows = None
    words = dump_json(shown.template)
    cells = {cell for row in shown.rows or [] for cell in row if isinstance(cell, str)}
    if repeated := {cell for cell in cells if len(cell) > 2 and cell in words}:
        shown.template = _without(shown.template, repeated)
    return shown


def _without(template: Json, values: set[str]) -> Json:
    """Return a template whose sentences hold none of these values."""
    if isinstance(template, dict):
        return {name: _without(item, values) for name, item in template.items()}
    if isinstance(template, str) and " " in template:
        for value in sorted(values, key=len, reverse=True):
            template = re.sub(rf"(?<![\w$]){re.escape(value)}(?!\w)", "$unknown", template)
    return template


def table_part(text: str) -> tuple[str, str, str]:
    """Split a text into the lines before a table, the table, and the lines after it."""
    lines = text.split("\n")
    start, end = 0, len(lines)
    while start < min(end - 1, 4) and _FRAME.fullmatch(lines[start][:_MAX_WORDS]):
        start += 1
    while end > max(start + 1, len(lines) - 4) and _FRAME.fullmatch(lines[end - 1][:_MAX_WORDS]):
        end -= 1
    after = "\n".join(["", *lines[end:]])
    if not after.strip() or re.fullmatch(r"\n\(\d+ rows?\)\s*", after):
        end, after = len(lines), ""  # a table's style has these
    return "\n".join([*lines[:start], ""]), "\n".join(lines[start:end]), after


class _Reader:
    def __init__(self, asked: Asked, style: TableStyle | None) -> None:
        self._asked, self._style = asked, style
        self.shown = Shown()
        self.tables = 0
        self.says_no_rows = False
        self._form = "json"

    def template(self, value: Any, key: str, depth: int) -> Json:
        if depth > _MAX_DEPTH:
            return "$unknown"
        if isinstance(value, str):
            return self._text(value, key, depth)
        if isinstance(value, list | tuple):
            return self._list(list(value), key, depth)
        if isinstance(value, dict):
            names = {str(name): item for name, item in value.items()}
            return {n: self.template(item, n.lower(), depth + 1) for n, item in names.items()}
        if _CUT_KEY.search(key):
            self.shown.is_cut |= bool(value)
            return value and False
        if type(value) is int and (not key or _COUNT_KEY.match(key)):
            self.shown.count = max(value, self.shown.count or 0) if value >= 0 else None
            return "$count" if value >= 0 else value
        if (
            type(value) is int
            and _ID_KEY.fullmatch(key)
            and value
            and self._asked.command == "INSERT"
        ):
            self.shown.last_id = value
            return "$id"
        is_plain = value is None or isinstance(value, bool) or (type(value) is int and not value)
        return (
            value if is_plain and not (key.startswith("last") or "changed" in key) else "$unknown"
        )

    def _list(self, items: list[Any], key: str, depth: int) -> Json:
        shown = self.shown
        if _COLUMNS_KEY.fullmatch(key) and self._asked.wants_rows:
            names = [one.get("name") if isinstance(one, dict) else one for one in items]
            if names and all(isinstance(name, str) for name in names):
                shown.labels = shown.labels or list(map(str, names))
            return "$columns" if names == items and items else "$unknown" if items else []
        if not items:
            self.says_no_rows = True
            return []
        if self._asked.wants_rows:
            kinds = {type(item) for item in items}
            if kinds in ({dict}, {list}, {tuple}):
                self.tables, shown.form = self.tables + 1, self._form
                if kinds != {dict}:
                    shown.rows = [list(item) for item in items]
                    return "$lists" if kinds == {list} else "$tuples"
                labels = shown.labels = list(map(str, items[0]))
                self.tables += any(list(item) != labels for item in items)
                shown.rows = [list(item.values()) for item in items]
                return "$objects"
        return (
            [self.template(item, key, depth + 1) for item in items]
            if len(items) < 3
            else "$unknown"
        )

    def _text(self, text: str, key: str, depth: int) -> Json:
        if text.strip() == self._asked.text.strip() != "":
            return "$statement"
        if self._asked.wants_rows and (named := self._named_data_in(text, depth)):
            return named
        if found := self._data_in(text, depth):
            return found
        before, body, after = table_part(text)
        is_table = self._style and self._asked.wants_rows and not _is_sentence(body, self._style)
        if self._style and is_table and (table := read_table(body, self._style)):
            labels, rows = table
            # pandas numbers its rows in a first column with no name.
            is_numbered = not labels[0] and [r[0] for r in rows] == [*map(str, range(len(rows)))]
            self.shown.labels = labels[is_numbered:]
            self.shown.rows = [row[is_numbered:] for row in rows]
            is_spaced = not self._style.is_csv and "|" not in self._style.row
            is_clear = all(one and not (is_spaced and " " in one) for one in self.shown.labels)
            self.tables += not is_clear
            name = "$numbered" if is_numbered else "$table"
            self.tables, self.shown.form = self.tables + 1, "text"
            return f"{self._words(before)}{name}{self._words(after)}"
        is_main = depth == 0 or key in ("", "result", "content", "message", "text", "output")
        self.says_no_rows |= is_main and len(text) < 100 and bool(_NO_ROWS.search(text))
        # Text under any other key may be about the user or the data.
        is_wording = is_main or _WORDING_KEY.search(key) or text == self._asked.command
        return self._words(text) if is_wording or not text else "$unknown"

    def _named_data_in(self, text: str, depth: int) -> Json:
        """Return the template of a line of column names that data follows, or None."""
        line = _COLUMNS_LINE.match(text)
        if not line or not (found := self._data_in(text[line.end() :], depth)):
            return None
        self.shown.labels = [name.strip("[]'") for name in line[2].split(", ")]
        names = "$columns" if line[2].startswith("[") else "$names"
        return found | {"within": f"{line[1]}{names}{found.get('within', '$value')}"}

    def _data_in(self, text: str, depth: int) -> Json:
        """Return the template of a text that holds JSON or a Python value, or None."""
        spans = [(text.find(a), text.rfind(b) + 1) for a, b in ("[]", "{}", "()")]
        for start, end in sorted(span for span in spans if 0 <= span[0] < min(span[1], _MAX_WORDS)):
            body, found = text[start:end], dict[str, Json]()
            if len(text) - end > _MAX_WORDS or re.search(r"[|\t]|\w,\w", text[:start] + text[end:]):
                continue
            lines = body.split("\n")
            for spelled in (body, f"[{', '.join(lines)}]")[: 1 + (body[0] != "[")]:
                is_single = spelled is body and self._asked.wants_rows and body[0] == "("
                if not is_single and (found := self._data(spelled, depth)):
                    found |= {} if spelled is body else {"lines": True}
                    break
            if found:
                around = f"{self._words(text[:start])}$value{self._words(text[end:])}"
                return found | ({} if around == "$value" else {"within": around})
        return None

    def _data(self, text: str, depth: int) -> dict[str, Json]:
        form = self._form
        try:
            if isinstance(value := decoded(text), dict | list):
                self._form = "json"
                for name, layout in JSON_LAYOUTS.items():
                    for escapes in (True, False):
                        if json.dumps(value, ensure_ascii=escapes, **layout) == text:
                            made = {"$json": self.template(value, "", depth + 1), "layout": name}
                            return made | ({} if escapes else {"unicode": True})
                return {"$json": self.template(value, "", depth + 1)}
            with suppress(ValueError):
                if isinstance(value := read_repr(text), dict | list):
                    self._form = "python"
                    return {"$python": self.template(value, "", depth + 1)}
            return {}
        finally:
            self._form = form

    def _words(self, text: str) -> str:
        """Return a sentence with a placeholder for each value in it."""
        asked, shown = self._asked, self.shown
        if len(text) > _MAX_WORDS + len(asked.text):
            return "$unknown"
        text = text.replace(asked.text, "$statement") if asked.text else text
        shown.is_cut |= bool(_CUT.search(text))
        text = _without(text, {value for value in asked.values if value in text})
        if found := _COUNT_IN_TEXT.search(text) or re.fullmatch(r"(\d{1,15})", text):
            start, end = found.span(found.lastindex or 0)
            shown.count = int(text[start:end])
            text = f"{text[:start]}$count{text[end:]}"
            text = re.sub(r"(\$count (?:row|record|result))\b(?!\()", r"\1$s", text)
        if asked.command == "INSERT" and (found := _ID_IN_TEXT.search(text)):
            shown.last_id = int(found[1])
            text = f"{text[: found.start(1)]}$id{text[found.end(1) :]}"
        if asked.table:
            text = re.sub(rf"(?<![\w$]){re.escape(asked.table)}\b", "$name", text)
        text = re.sub(r"(?<!INSERT )(?<![\w$])[\w.+]*[\d@][\w.@]*(?<!\.)", "$unknown", text)
        return "$command" if text == asked.command != "" else text


def _is_sentence(text: str, style: TableStyle) -> bool:
    """Return whether a text that would pass for a header with no rows is rather a sentence."""
    return "\n" not in text.strip() and (not text.strip() or (" " in text.strip() and style.is_csv))
