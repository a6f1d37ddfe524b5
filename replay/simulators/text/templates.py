"""Templates such as `- #{id:d} {title}[[ (due {due})]]`, which both read and write a text.

A text that can be split in two equally good ways is not read. The work is bounded by a multiple of
the text's length, whatever the template.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from afterrun.model.values import Json, as_text

_SYNTAX = re.compile(
    r"\{\{|\}\}|\[\[(?!\[)|\]\](?!\])|\{([\w.]++)(?::([^{}|]*+))?(?:\|([^{}]*+))?\}|[{}]"
)
_NUMBER_KIND = re.compile(r"[,?]?(?:d|\.\df)|f|g")
_TEXT_KINDS = ("", "lines", "word", "code", "list")
_NUMERAL = re.compile(r"-?\d[\d,]{0,24}(?:\.\d{1,20})?")
_WORK_PER_CHARACTER = 200
_UNBALANCED_COST = 100


@dataclass(frozen=True)
class Slot:
    """The place of one value in a template."""

    name: str = ""
    kind: str = ""
    null: str | None = None
    """How the text spells a missing value."""

    def read(self, text: str) -> Json:
        """Return the value that a text spells, or raise ValueError."""
        if text == self.null:
            return None
        value: Json = text
        if _NUMBER_KIND.fullmatch(self.kind) and _NUMERAL.fullmatch(text):
            value = (float if "." in text else int)(text.replace(",", ""))
        elif "/" in self.kind and text in self.kind.split("/"):
            value = self.kind.split("/")[0] == text
        elif self.kind == "list":
            value = text.split(", ") if text else []
        is_split = self.kind in ("word", "code") and text.split() != [text]
        if is_split or (self.kind == "code" and not re.search(r"[\d@]", text)):
            raise ValueError(text)
        if self.write(value) != text:
            raise ValueError(text)
        return value

    def write(self, value: Json) -> str | None:
        """Return the text of a value, or None if the template does not say how it is spelled."""
        if value is None:
            return self.null
        if "/" in self.kind:
            return self.kind.split("/")[value != 1] if isinstance(value, int) else None
        if self.kind == "list":
            return ", ".join(map(as_text, value)) if isinstance(value, list) else None
        if type(value) not in (str, int, float):
            return None
        if self.kind in _TEXT_KINDS:
            return str(value)
        if isinstance(value, str) or (self.kind.endswith("d") and isinstance(value, float)):
            return None
        if self.kind == "g" or abs(value) > 1e300:
            return str(value)
        return str(float(value)) if self.kind == "f" else format(value, self.kind.lstrip("?"))

    def is_sure_of(self, value: Json) -> bool:
        """Return whether the slot says how a value is spelled. `?` leaves thousands open."""
        return self.write(value) is not None and not (
            self.kind[:1] == "?" and abs(value or 0) >= 1000
        )

    def __str__(self) -> str:
        kind = f":{self.kind}" if self.kind else ""
        return f"{{{self.name}{kind}{'' if self.null is None else f'|{self.null}'}}}"


@dataclass(frozen=True)
class Maybe:
    """A part that is left out when it has no value."""

    pieces: tuple[str | Slot, ...]


Piece = str | Slot | Maybe


class _Split(NamedTuple):
    cost: int
    is_ambiguous: bool
    texts: tuple[str | None, ...]


class Template:
    """Literal texts, slots and optional parts."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = tuple(pieces)
        self._steps: list[str | Slot | int] = []
        """A number opens an optional part, and is the step after its end."""
        for piece in _joined(pieces):
            inner = _joined(piece.pieces) if isinstance(piece, Maybe) else [piece]
            self._steps += [len(self._steps) + 1 + len(inner)] * isinstance(piece, Maybe)
            self._steps += [one for one in inner if not isinstance(one, Maybe)]
        self.slots = [step for step in self._steps if isinstance(step, Slot)]

    def __str__(self) -> str:
        def spelled(piece: Piece) -> str:
            if isinstance(piece, Maybe):
                return f"[[{''.join(map(spelled, piece.pieces))}]]"
            return re.sub("[{}]", r"\g<0>\g<0>", piece) if isinstance(piece, str) else str(piece)

        return "".join(map(spelled, self.pieces))

    def with_slots(self, others: Sequence[Sequence[str | Slot]]) -> "Template":
        """Return the same wording with other pieces in place of each slot, given in order."""
        rest = iter(others)

        def swapped(*parts: str | Slot) -> tuple[str | Slot, ...]:
            return tuple(new for p in parts for new in (next(rest) if isinstance(p, Slot) else [p]))

        pieces: list[Piece] = []
        for one in self.pieces:
            pieces += [Maybe(swapped(*one.pieces))] if isinstance(one, Maybe) else swapped(one)
        return Template(pieces)

    def read(self, text: str) -> dict[str, Json] | None:
        """Return the values by name, or None if the text does not fit in just one way."""
        if (texts := self.split(text)) is None:
            return None
        values: dict[str, Json] = {}
        for slot, part in zip(self.slots, texts, strict=True):
            values.setdefault(slot.name, None if part is None else slot.read(part))
        return values

    def write(self, values: Mapping[str, Json]) -> tuple[str, bool]:
        """Return the text, and whether the template says how each of its values is spelled."""
        text, is_sure = "", True
        for piece in self.pieces:
            parts = piece.pieces if isinstance(piece, Maybe) else (piece,)
            given = [values.get(part.name) for part in parts if isinstance(part, Slot)]
            if isinstance(piece, Maybe) and all(value is None for value in given):
                continue
            for part in parts:
                if isinstance(part, str):
                    text += part
                    continue
                value = values.get(part.name)
                spelled, guess = part.write(value), str(values.get(part.name, "?"))
                text += guess if spelled is None else spelled
                is_sure = is_sure and part.is_sure_of(value)
        return text, is_sure

    def split(self, text: str, any_way: bool = False) -> tuple[str | None, ...] | None:
        """Return the text of each slot, with None for one that is left out.

        The best split has the fewest values with an unclosed bracket, and leaves out least.
        """
        reached: list[dict[int, _Split]] = [{} for _ in range(len(self._steps) + 1)]
        reached[0][0] = _Split(0, False, ())
        work = _WORK_PER_CHARACTER * (len(text) + 100)

        def reach(step: int, at: int, before: _Split, cost: int, *texts: str | None) -> None:
            new = _Split(before.cost + cost, before.is_ambiguous, before.texts + texts)
            old = reached[step].get(at)
            if old is None or new.cost < old.cost:
                reached[step][at] = new
            elif new.cost == old.cost:
                reached[step][at] = old._replace(is_ambiguous=True)

        for number, step in enumerate(self._steps):
            for at, split in reached[number].items():
                if isinstance(step, str):
                    if text.startswith(step, at):
                        reach(number + 1, at + len(step), split, 0)
                elif isinstance(step, int):
                    skipped = [None for one in self._steps[number:step] if isinstance(one, Slot)]
                    reach(number + 1, at, split, 0)
                    reach(step, at, split, 1, *skipped)
                else:
                    last = len(text) if step.kind == "lines" else _line_end(text, at)
                    work -= (last - at) // 20
                    for end in self._ends(number + 1, text, at, last):
                        work -= end - at + 20
                        if work < 0:
                            break
                        if _spells(step, part := text[at:end]):
                            reach(number + 1, end, split, _cost(part), part)
                if work < 0:
                    return None
        best = reached[-1].get(len(text))
        return best.texts if best and (any_way or not best.is_ambiguous) else None

    def _ends(self, number: int, text: str, first: int, last: int) -> list[int]:
        """Return the places from `first` to `last` at which this step could start."""
        ends, waiting, seen = set[int](), [number], set[int]()
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            step = self._steps[number] if number < len(self._steps) else None
            if isinstance(step, int):
                waiting += [number + 1, step]
            elif isinstance(step, str):
                ends.update(_places(step, text, first, last))
            elif step is None and last == len(text):
                ends.add(last)
        return sorted(ends)


def _places(part: str, text: str, first: int, last: int) -> Iterator[int]:
    while (first := text.find(part, first, last + len(part))) >= 0:
        yield first
        first += 1


def _line_end(text: str, at: int) -> int:
    return end if (end := text.find("\n", at)) >= 0 else len(text)


def _spells(slot: Slot, text: str) -> bool:
    try:
        slot.read(text)
    except ValueError:
        return False
    return True


def is_balanced(text: str) -> bool:
    """Return whether a text closes the brackets that it opens, and no others."""
    return all(
        text.count(a) == text.count(b) and text.find(a) <= text.find(b) for a, b in ("()", "[]")
    )


def _cost(text: str) -> int:
    return 0 if is_balanced(text) else _UNBALANCED_COST


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for piece in filter(None, pieces):
        if isinstance(piece, str) and joined and isinstance(joined[-1], str):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined


@lru_cache(maxsize=1024)
def template(text: str) -> Template:
    """Return the template that a text spells, or raise ValueError with what to correct."""
    pieces: list[Piece] = []
    inner: list[str | Slot] | None = None
    done = 0
    for mark in _SYNTAX.finditer(text):
        found: list[str | Slot] = [text[done : mark.start()]]
        done = mark.end()
        if mark[1]:
            found.append(_slot(mark[1], mark[2] or "", mark[3]))
        elif mark[0] in "{}":
            raise ValueError(f"a lone {mark[0]} is no slot. Write {{name}}, or double the brace.")
        elif mark[0] != ("[[" if inner is None else "]]"):
            found.append(mark[0][0] if mark[0][0] in "{}" else mark[0])
        (pieces if inner is None else inner).extend(filter(None, found))
        if mark[0] == "[[" and inner is None:
            inner = []
        elif mark[0] == "]]" and inner is not None:
            pieces.append(Maybe(tuple(inner)))
            inner = None
    if inner is not None:
        raise ValueError("an optional part is not closed. Add ]] after it.")
    if any(isinstance(a, Slot) and isinstance(b, Slot) for a, b in itertools.pairwise(pieces)):
        raise ValueError("two slots touch, so nothing shows where one ends. Make them one.")
    return Template([*pieces, text[done:]])


def _slot(name: str, kind: str, null: str | None) -> Slot:
    if not (kind in _TEXT_KINDS or _NUMBER_KIND.fullmatch(kind) or kind.count("/") == 1):
        raise ValueError(
            f"{kind} is no kind of value. Use lines, word, code, list, d, f, g, .2f or Yes/No."
        )
    return Slot(name, kind, null)
