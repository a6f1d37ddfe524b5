"""Splits a tool's texts into a header, records and a footer, in each way that their lines allow."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from afterrun.replay.simulators.text.learning.cards import label_of
from afterrun.replay.simulators.text.learning.known import Sample

_MAX_HEADER_LINES = 4
_MARKER = re.compile(r"\s*+(?:\d++[.)] |\[\d++\] |#++ |[^\w\s]++)?")
_NOTHING = re.compile(
    r"\b(?:no|0|none|nothing|empty|nenhuma?|ninguna?|aucune?|keine?)\b|\A\W*+\Z", re.IGNORECASE
)


@dataclass
class Layout:
    """The parts of several texts."""

    headers: list[Sample] = field(default_factory=list)
    bodies: list[Sample] = field(default_factory=list)
    """The items of the lists, or the one table or document of each text."""
    footers: list[Sample] = field(default_factory=list)
    empties: list[Sample] = field(default_factory=list)
    between: str = "\n"

    def add(self, sample: Sample, first: int, last: int) -> None:
        """Note the header and the footer of a text whose records are in these lines."""
        lines = sample.text.split("\n")
        self.headers.append(replace(sample, text="".join(f"{line}\n" for line in lines[:first])))
        self.footers.append(replace(sample, text="".join(f"\n{line}" for line in lines[last:])))

    def count(self, sizes: Mapping[str, int]) -> None:
        """Tell each header and footer how many records its table or document has."""
        for parts in (self.headers, self.footers):
            pairs = zip(parts, self.bodies, strict=True)
            parts[:] = [replace(part, count=sizes.get(body.text, 0)) for part, body in pairs]


def says_nothing_found(text: str) -> bool:
    return text.strip().count("\n") < 2 and bool(_NOTHING.search(text[:200]))


def block_layouts(samples: Sequence[Sample]) -> Iterator[Layout]:
    """Yield the ways to find one table or document in each text."""
    longest = max(samples, key=lambda one: one.text.count("\n")).text.split("\n")
    blank = len(longest) - len("\n".join(longest).rstrip("\n").split("\n"))
    blank *= not samples[0].text.endswith("\r\n")  # a table's style holds such an ending
    for first in range(min(_MAX_HEADER_LINES, len(longest) - blank - 1) + 1):
        for after in range(blank, min(blank + 3, len(longest) - first)):
            layout = Layout()
            for sample in samples:
                lines = sample.text.split("\n")
                if _is_empty_sentence(sample.text):
                    layout.empties.append(sample)
                elif len(lines) > first + after:
                    layout.add(sample, first, len(lines) - after)
                    body = "\n".join(lines[first : len(lines) - after])
                    layout.bodies.append(replace(sample, text=body))
            if layout.bodies:
                yield layout


def _is_empty_sentence(text: str) -> bool:
    return says_nothing_found(text) and bool(re.fullmatch(r"[^\n=|{\[]*+", text.strip()))


def list_layouts(samples: Sequence[Sample]) -> Iterator[Layout]:
    """Yield the ways to find a list in each text, by what the first line of an item starts with."""
    longest = max(samples, key=lambda one: one.text.count("\n")).text.split("\n")
    lines = [line for line in longest[: _MAX_HEADER_LINES + 1] if re.search(r"\w", line)]
    for start_of in (_labelled_start, _start):
        for start in dict.fromkeys(map(start_of, lines)):
            if layout := _list_layout(samples, start_of, start):
                yield layout


def _start(line: str) -> str | None:
    """Return what a line starts with, such as a bullet. Blank lines and captions give None."""
    marker = re.sub(r"\d+", "1", found[0]) if (found := _MARKER.match(line)) else ""
    is_caption = not marker and line.rstrip("* ").endswith(":")
    return None if is_caption or not re.search(r"\w", line) else marker


def _labelled_start(line: str) -> str | None:
    return label_of(line) or _start(line)


def _list_layout(
    samples: Sequence[Sample], start_of: Callable[[str], str | None], start: str | None
) -> Layout | None:
    found = []
    layout, separators, blanks = Layout(), Counter[str](), Counter[int]()
    for sample in samples:
        lines = sample.text.split("\n")
        starts = [at for at, line in enumerate(lines) if start_of(line) == start]
        if _is_empty_sentence(sample.text) and not (start and starts):
            layout.empties.append(sample)
        elif starts and start is not None and starts[0] <= _MAX_HEADER_LINES:
            spans = [
                (a, _end(lines, a, b))
                for a, b in zip(starts, [*starts[1:], len(lines)], strict=True)
            ]
            found.append((sample, lines, spans))
            for (first, last), following in zip(spans, starts[1:], strict=False):
                separators["\n".join(["", *lines[last:following], ""])] += 1
                blanks[lines[first:last].count("") if last - first > 1 else -1] += 1
    is_counted = all(
        re.search(r"\b1\b", " ".join(lines[: spans[0][0]])) for _, lines, spans in found
    )
    is_bulleted = start in ("-", "*", "•", "1. ") and all(b - a == 1 for *_, [(a, b), *_] in found)
    if not found or not (separators or is_counted or is_bulleted):
        return None
    layout.between = separators.most_common(1)[0][0] if separators else "\n"
    for sample, lines, spans in found:
        first, last = spans[-1]
        # The last item ends where the others do: after one line, or at one blank line too many.
        gaps = [at for at in range(first, last) if not lines[at]][max([0, *blanks]) :]
        spans[-1] = first, _end(lines, first, first + 1 if {*blanks} == {-1} else [*gaps, last][0])
        counted = replace(sample, count=len(spans))
        layout.add(counted, spans[0][0], spans[-1][1])
        for position, (first, last) in enumerate(spans, 1):
            item = "\n".join(lines[first:last])
            layout.bodies.append(replace(counted, text=item, position=position))
    return layout


def _end(lines: list[str], first: int, last: int) -> int:
    """Return where an item ends, without the blank lines and rules after it."""
    while last > first + 1 and not re.search(r"\w", lines[last - 1]):
        last -= 1
    return last
