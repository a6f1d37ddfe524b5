"""Fills in the template of a reply, and lists the parts that are guesses."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp

from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.sql.binding import LABEL
from afterrun.replay.simulators.sql.replies import JSON_LAYOUTS
from afterrun.replay.simulators.sql.results import Result
from afterrun.replay.simulators.sql.settings import Settings
from afterrun.replay.simulators.sql.statements import Node
from afterrun.replay.simulators.sql.values import Type, shown_as
from afterrun.replay.simulators.text.tables import TableStyle, write_table

_PLACEHOLDER = re.compile(
    r"\$(columns|names|numbered|count|id|command|name|statement|message|unknown|table|value|s)(?![a-z])"
)
_TABLES = ("table", "numbered")
_LONG_TEXT = 300
_MARKDOWN = TableStyle(row="| a | b |", rule="| a | b |", dashes=3)


@dataclass
class Filling:
    """What goes into a template."""

    settings: Settings
    words: dict[str, Json] = field(default_factory=dict)
    """The value of each plain placeholder, by its name."""
    guessed: set[str] = field(default_factory=set)
    """The placeholders whose values are guesses."""
    result: Result | None = None
    labels: list[str] = field(default_factory=list)

    def answer(self, template: Json, is_guess: bool = False, refused: bool = False) -> Answer:
        is_error = isinstance(template, dict) and "$error" in template
        estimated: list[str] = []
        value = self._filled(template["$error"] if is_error else template, "json", "", estimated)
        if is_guess or "" in estimated or (self.result and self.result.is_guess):
            estimated = [""]
        if is_error:
            return Answer(error=as_text(value), estimated=estimated, refused=True)
        return Answer(value, estimated=estimated, refused=refused)

    def _filled(self, template: Json, form: str, path: str, estimated: list[str]) -> Any:
        def at(step: object) -> str:
            return f"{path}.{step}" if path else str(step)

        if isinstance(template, list):
            return [self._filled(one, form, at(n), estimated) for n, one in enumerate(template)]
        if isinstance(template, dict) and not template.keys() & {"$json", "$python"}:
            return {n: self._filled(one, form, at(n), estimated) for n, one in template.items()}
        if template in ("$objects", "$lists", "$tuples"):
            rows, unsure = self._cells(form)
            is_named = template == "$objects"
            estimated += [at(f"{r}.{self.labels[c] if is_named else c}") for r, c in sorted(unsure)]
            if is_named:
                estimated += [path] * ("columns" in self.guessed and bool(rows))
                return [dict(zip(self.labels, row, strict=True)) for row in rows]
            return [tuple(row) if template == "$tuples" and form != "json" else row for row in rows]
        if not isinstance(template, str | dict):
            return template
        inner: list[str] = []
        if isinstance(template, dict):
            text = self._text(template.get("within", "$value"), inner, self._data(template, inner))
        elif (whole := _PLACEHOLDER.fullmatch(template)) and whole[1] not in _TABLES:
            text = self._word(whole[1], inner)
        else:
            text = self._text(template, inner)
        estimated += [path] * bool(inner)
        return text

    def _data(self, template: dict[str, Json], estimated: list[str]) -> str:
        form = "python" if "$python" in template else "json"
        value = self._filled(template[f"${form}"], form, "", estimated)
        layout = JSON_LAYOUTS.get(template.get("layout", "spaced"), {})
        parts = value if template.get("lines") and isinstance(value, list) else [value]
        if form == "python":
            return "\n".join(map(repr, parts))
        escapes = not template.get("unicode")
        return "\n".join(json.dumps(part, ensure_ascii=escapes, **layout) for part in parts)

    def _text(self, template: Json, estimated: list[str], value: str = "") -> str:
        def word(match: re.Match[str]) -> str:
            return value if match[1] == "value" else str(self._word(match[1], estimated))

        return _PLACEHOLDER.sub(word, as_text(template))

    def _word(self, name: str, estimated: list[str]) -> Json:
        if name == "s":
            return "s" * (self.words.get("count") != 1)
        if name in _TABLES:
            labels, (rows, unsure) = self.labels, self._cells("text")
            if name == "numbered":
                labels, rows = ["", *labels], [[str(at), *row] for at, row in enumerate(rows)]
            estimated += [""] * bool(unsure or "columns" in self.guessed)
            return write_table(labels, rows, self.settings.style or _MARKDOWN)
        words = self.words | {"columns": self.labels, "names": ", ".join(self.labels)}
        is_guess = ("columns" if name == "names" else name) in self.guessed
        estimated += [""] * (is_guess or name not in words)
        return words.get(name, 0)

    def _cells(self, form: str) -> tuple[list[list[Any]], set[tuple[int, int]]]:
        """Return the rows as the reply shows them, and the cells that are guesses."""
        if self.result is None:
            return [], set()
        cells, types, rows = self.settings.cells, self.result.types, []
        if self.settings.dialect == "sqlite":  # its drivers go by the value, whatever the column
            types = [Type()] * len(types)
        unsure = set(self.result.guessed)
        for number, row in enumerate(self.result.rows):
            typed = list(zip(row, types, strict=True))
            rows.append([shown_as(value, type_, cells, form) for value, type_ in typed])
            unsure |= {(number, at) for at, one in enumerate(typed) if self._is_open(*one, form)}
        return rows, unsure

    def _is_open(self, value: Json, type_: Type, form: str) -> bool:
        """Return whether it was never shown how the tool spells such a value."""
        cells = self.settings.cells
        if value is None or isinstance(value, bool):
            return form == "text" and (cells.none if value is None else cells.booleans) is None
        if isinstance(value, str):
            return form != "json" and len(value) > _LONG_TEXT  # it may cut long texts
        if type_.kind == "decimal":
            is_quoted = form != "json" or cells.quoted.get("decimal")
            return is_quoted is None or (is_quoted and type_.places is None)
        may_quote = form == "json" and self.settings.dialect == "postgres"
        return may_quote and type_.is_big and "bigint" not in cells.quoted


def labels_of(result: Result, text: str, tree: Node, dialect: str) -> tuple[list[str], bool]:
    """Return the names of a result's columns, and whether they are certain."""
    if result.labels is not None:
        return result.labels, True
    written = [one for one in _written_outputs(tree) if not one.is_star]
    unnamed = (one for one in written if not isinstance(one, exp.Alias | exp.Column))
    labels, is_sure = [], True
    for output in result.outputs:
        label = None if output.meta.get("unnamed") else output.meta.get(LABEL)
        if label is None:
            node = next(unnamed, output)
            label = _label(node, text, dialect)
            is_sure &= label is not None
            label = label or node.sql(dialect)
        labels.append(label)
    return labels, is_sure


def _written_outputs(tree: Node) -> list[Node]:
    while isinstance(tree, exp.SetOperation | exp.Subquery):
        tree = tree.this
    return list((tree.args.get("returning") or tree).expressions)


def _label(node: Node, text: str, dialect: str) -> str | None:
    """Return what the database calls an output that has no name."""
    if dialect == "postgres":
        if isinstance(
            node, exp.Count | exp.Sum | exp.Avg | exp.Min | exp.Max | exp.Round | exp.Case
        ):
            return str(node.key)
        if isinstance(node, exp.Coalesce | exp.Lower | exp.Upper | exp.Length | exp.Abs):
            return str(node.key)
        return "?column?" if isinstance(node, exp.Binary | exp.Literal) else None
    if dialect not in ("sqlite", "mysql"):
        return None
    # These repeat the expression as it was written.
    pieces = re.findall(r"\w+|\S", node.sql(dialect))
    found = re.search(r"\s*".join(map(re.escape, pieces)), text, re.IGNORECASE)
    return found[0] if found else None
