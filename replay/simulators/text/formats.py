"""The translation of a tool whose results are text: records in, the same wording out.

A result is read only if writing its records again gives the very same text.
"""

import re
from copy import deepcopy
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from afterrun.collector.messages import decode_nested
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, dump_json
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.translation import Translation, Untranslatable
from afterrun.replay.simulators.text.blocks import unwrapped, wrapped
from afterrun.replay.simulators.text.documents import Document, JsonStyle, PythonStyle, YamlStyle
from afterrun.replay.simulators.text.reprs import MAX_LENGTH, as_plain, as_typed
from afterrun.replay.simulators.text.tables import TableStyle, read_table, write_table
from afterrun.replay.simulators.text.templates import Slot, template

COUNT, POSITION, ARGUMENT = "count", "n", "args."

_FORMS = ("record", "each", "table", "yaml", "python", "json")
_REMEMBERED = 500


def _checked(text: str) -> str:
    template(text)
    return text


Wording = Annotated[str, AfterValidator(_checked)]


class TextFormat(Translation):
    """How one tool's results spell records."""

    inside: str = ""
    """The one key of the object that holds the text, as in MCP's `structuredContent`."""
    header: Wording = ""
    record: Wording = ""
    each: Wording = ""
    between: Annotated[str, Field(min_length=1)] = "\n"
    table: TableStyle | None = None
    columns: dict[str, Wording] = {}
    yaml: YamlStyle | None = None
    python: PythonStyle | None = None
    json_style: JsonStyle | None = Field(None, alias="json")
    types: dict[str, str] = {}
    """The type of each path whose values JSON has no type for."""
    footer: Wording = ""
    empty: Wording | None = None
    """The whole text for an empty list."""
    only_seen: Literal["one", "several"] | None = None
    """How many items every recorded list had, if the wording for other lists is a guess."""

    _read: dict[str, Json] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [self.record, self.each, self.table, self.yaml, self.python, self.json_style]
        if sum(map(bool, forms)) != 1:
            raise ValueError(f"give just one of {', '.join(f'`{form}`' for form in _FORMS)}.")
        if bool(self.table) != bool(self.columns):
            raise ValueError("`table` and `columns` go together. Add the one that is missing.")
        return self

    def plain_calls(self, call: ToolCall) -> list[ToolCall]:
        if not call.answered or call.error is not None or is_refusal(call):
            return [call]
        try:
            return [replace(call, result=self.read(call.result, call.arguments))]
        except ValueError:
            raise Untranslatable(
                "its result does not fit its `text` in evals/tools.yaml. Correct that, or run "
                "`afterrun tools learn` again"
            ) from None

    def real_answer(self, call: ToolCall, answers: list[Answer]) -> Answer:
        [answer] = answers
        if answer.refused or answer.error is not None:
            return answer
        if not isinstance(answer.result, dict | list):
            if answer.result is None:
                raise Untranslatable("its rule gives no record to write as text")
            return answer
        text, is_sure = self.write(answer.result, call.arguments)
        # Traces are read this way too, so that `[]` is an empty list and not a text.
        result = wrapped(text, self.inside) if self.inside else decode_nested(text)
        return replace(
            answer, result=result, estimated=[""] * (not is_sure or bool(answer.estimated))
        )

    def read(self, result: Json, arguments: Json) -> Json:
        """Return the record or the records in a result, or raise ValueError."""
        text = unwrapped(result, self.inside)
        if text == [] or (self.document and isinstance(text, dict | list)):
            is_item = isinstance(text, dict) and self.json_style and self.json_style.one_by_one
            return [text] if is_item else text
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise ValueError("it is not a text of this kind")
        key = dump_json([text, arguments])
        if (value := self._read.get(key)) is None:  # every trial reads its task's recordings again
            value, around = self._value_in(text, arguments)
            if self.write(value, arguments, around)[0] != text:
                raise ValueError("its records would be written otherwise")
            if len(self._read) >= _REMEMBERED:
                self._read.clear()
            self._read[key] = value
        return deepcopy(value)

    def write(
        self, value: Json, arguments: Json, around: dict[str, Json] | None = None
    ) -> tuple[str, bool]:
        """Return the text of a record or of records, and whether that is sure to be its wording.

        `around` gives the other values of the header and the footer, which no record holds.
        """
        given = arguments.items() if isinstance(arguments, dict) else ()
        around = (around or {}) | {f"{ARGUMENT}{name}": one for name, one in given}
        if value == [] and self.empty is not None:
            return template(self.empty).write(around | {COUNT: 0})
        around[COUNT] = len(value) if isinstance(value, list) else 1
        parts = [template(self.header).write(around), self._body(value)]
        parts.append(template(self.footer).write(around))
        size = "one" if around[COUNT] == 1 else "several"
        is_untested = (
            not self._is_bare_document if value == [] else self.only_seen not in (None, size)
        )
        return "".join(text for text, _ in parts), all(s for _, s in parts) and not is_untested

    @property
    def document(self) -> Document | None:
        return self.yaml or self.python or self.json_style

    @property
    def _is_bare_document(self) -> bool:
        is_apart = self.json_style and self.json_style.one_by_one
        return bool(self.document) and not (self.header or is_apart)

    def _body(self, value: Json) -> tuple[str, bool]:
        if document := self.document:
            return document.write(as_typed(value, self.types)), True
        items = value if isinstance(value, list) else [value]
        records = [item if isinstance(item, dict) else {} for item in items]
        if self.table:
            rows = [
                [template(cell).write(one) for cell in self.columns.values()] for one in records
            ]
            text = write_table([*self.columns], [[t for t, _ in row] for row in rows], self.table)
            return text, all(is_sure for row in rows for _, is_sure in row)
        wording = template(self.each or self.record)
        parts = [wording.write({POSITION: n} | one) for n, one in enumerate(records, 1)]
        return self.between.join(text for text, _ in parts), all(is_sure for _, is_sure in parts)

    def _value_in(self, text: str, arguments: Json) -> tuple[Json, dict[str, Json]]:
        """Return the records in a text, and the values in its header and footer."""
        if self.empty is not None and self.write([], arguments)[0] == text:
            return [], {}
        lines = text.split("\n")
        first, last = self.header.count("\n"), len(lines) - self.footer.count("\n")
        around = _fitted(self.header, "".join(f"{line}\n" for line in lines[:first]))
        around |= _fitted(self.footer, "".join(f"\n{line}" for line in lines[last:]))
        fields = {name: one for name, one in around.items() if is_field(Slot(name))}
        return self._records_in("\n".join(lines[first:last])), fields

    def _records_in(self, body: str) -> Json:
        if document := self.document:
            value = as_plain(document.read(body))
            # Many a sentence is also a mapping in YAML, as "Note: nothing to do" is.
            if isinstance(value, dict) and [*map(type, value.values())] == [str]:
                raise ValueError("it is a sentence")
            if not isinstance(value, dict | list):
                raise ValueError("it holds no record")
            return value
        if self.table:
            header, rows = read_table(body, self.table) or ([], [])
            if header != [*self.columns]:
                raise ValueError("it has other columns")
            cells = [map(_fitted, self.columns.values(), row) for row in rows]
            return [{k: v for cell in row for k, v in cell.items()} for row in cells]
        if self.record:
            return _fitted(self.record, body)
        items = (_fitted(self.each, item) for item in self._items_in(body))
        return [{name: v for name, v in item.items() if name != POSITION} for item in items]

    def _items_in(self, body: str) -> list[str]:
        """Split a list wherever its separator is followed by what an item starts with."""
        start = ""
        for piece in template(self.each).pieces:
            if isinstance(piece, Slot) and piece.name == POSITION:
                start += r"\d++"
            elif isinstance(piece, str):
                start += re.escape(piece)
            else:
                break
        return re.split(f"{re.escape(self.between)}(?={start})", body)


def is_field(slot: Slot) -> bool:
    """Return whether a slot of a header or a footer holds data, and not what the call implies."""
    return slot.name != COUNT and not slot.name.startswith(ARGUMENT)


def _fitted(wording: str, text: str) -> dict[str, Json]:
    if (values := template(wording).read(text)) is None:
        raise ValueError("it does not fit the template")
    return values
