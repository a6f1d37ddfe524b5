"""Learns the template of one record: a line, or a card of headings and "key: value" lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from afterrun.model import naming
from afterrun.replay.simulators.text.learning.fields import labelled
from afterrun.replay.simulators.text.learning.known import FIELD_WORDS, Known, Sample, scalars
from afterrun.replay.simulators.text.learning.lines import line_template
from afterrun.replay.simulators.text.templates import Maybe, Piece, Slot

MAX_LINES = 200

_LABEL = r"([^\W\d_](?:[^\W\d]|[ /'#()-](?!\d)){0,30})"
_OPENING = re.compile(rf"[^\w\n]{{0,12}}{_LABEL}[*_]{{0,2}}(?::[*_]{{0,2}}(?:[ \t]++|$)| ?= ?)")
_INNER = re.compile(
    r"(?:, |; | \| | - | \(|\t| (?=\w++=))"
    r"[*_]{0,2}([^\W\d_]++(?:[ _][^\W\d_]++)?)[*_]{0,2}(?::[*_]{0,2} |=)"
)
_ROW = re.compile(rf"\| [*_]{{0,2}}{_LABEL}(?<! )[*_]{{0,2}} \| (?=[^|]*+\|$)")
_FIELD_TABLE = re.compile(r"\| (?:field|property|key|attribute) \| value \|$", re.I | re.M)
_AMOUNT = re.compile(r"([$€£¥#]?)-?\d[\d,.]*+(%| [A-Za-z]{1,7})?")
_MAX_HEADINGS = 4
_BODY = "\n\n"
"""The label of a text that follows a card's last field after a blank line, as a mail's does."""
_FREE_TEXTS = naming.word_set("description body content text note notes summary details comment")

_Entries = dict[str, Sample]
"""A record's parts, by the line breaks and the label before each. The first holds the headings."""


def label_of(line: str) -> str:
    """Return the start of a line up to its value, or "" if it has no label."""
    found = _OPENING.match(line) or (not is_field_table(line) and _ROW.match(line))
    return found[0] if found and len(found[1].split()) <= 4 else ""


def is_field_table(text: str) -> bool:
    """Return whether a text is a table with a row for each field of one record."""
    return bool(_FIELD_TABLE.search(text[:500]))


def record_template(samples: Sequence[Sample], known: Known) -> list[Piece] | None:
    """Return the pieces of a template for these records, or None if they have no layout."""
    if any(one.text.count("\n") > MAX_LINES for one in samples):
        return None
    samples = [replace(one, whole=one.text) for one in samples]
    labels = _labels(samples, known)
    records = [_entries(sample, labels) for sample in samples]
    order: list[str] = []
    for record in sorted(records, key=len, reverse=True):
        at = 0
        for label in record:
            if label not in order:
                order.insert(at, label)
            at = order.index(label) + 1
    pieces: list[Piece] = []
    for label in order:
        parts = [record[label] for record in records if label in record]
        value = _value(label, parts, known) if label else _headings(parts, known)
        if value is None:
            return None
        if len(parts) == len(records):
            pieces += [label, *value]
        elif label.startswith("\n"):
            pieces.append(Maybe((label, *(p for p in value if not isinstance(p, Maybe)))))
        elif 10 * len(parts) > len(records):
            return None
    return pieces


def _labels(samples: Sequence[Sample], known: Known) -> set[str]:
    """Return the labels that are the tool's own, and not a name or a part of somebody's text."""
    texts = {sample.text for sample in samples}
    counts = Counter(label for text in texts for label in {*map(label_of, text.split("\n"))} - {""})
    conversations = defaultdict(set)
    for sample in samples:
        for line in sample.text.split("\n"):
            conversations[label_of(line)].add(sample.use.conversation)

    def is_usual(label: str) -> bool:
        return all(map(known.is_wording, naming.words(label)))

    shared = {label for label, count in counts.items() if count == len(texts)}
    fields = sum(not FIELD_WORDS.isdisjoint(naming.words(one)) or is_usual(one) for one in shared)
    asked = {str(value) for value in scalars(samples[0].use.args).values()}
    lines = samples[0].text.split("\n")
    is_card = 3 * fields >= len(shared) or any(
        label_of(line) and line.removeprefix(label_of(line)) in asked for line in lines
    )
    return {
        label
        for label, count in counts.items()
        if is_usual(label)
        or (
            label.strip(" \t-*_:=") not in known.by_value
            and ((label in shared and is_card) or min(count, len(conversations[label])) > 2)
        )
    }


def _entries(sample: Sample, labels: set[str]) -> _Entries:
    entries: dict[str, str] = {}
    last, seen = "", set()
    for at, line in enumerate(sample.text.split("\n")):
        label = label_of(line)
        if label in labels and label not in seen:
            seen.add(label)
            before = entries.get(last, "")
            if at:
                entries[last] = before.rstrip("\n")
            last = "\n" * (bool(at) + len(before) - len(before.rstrip("\n"))) + label
            entries[last] = line[len(label) :]
        else:
            entries[last] = f"{entries[last]}\n{line}" if at else line
    line, gap, body = entries[last].partition(_BODY)
    is_free_text = not _FREE_TEXTS.isdisjoint(naming.words(last))
    if last and line and body.strip() and "\n" not in line and not is_free_text:
        entries |= {last: line, gap: body}
    return {label: replace(sample, text=text) for label, text in entries.items()}


def _headings(parts: list[Sample], known: Known) -> list[Piece] | None:
    """Return the pieces for lines without labels, if every record has as many of them."""
    split = [part.text.split("\n") for part in parts]
    if len({len(lines) for lines in split}) > 1 or len(split[0]) > 2 * _MAX_HEADINGS:
        return None
    pieces: list[Piece] = []
    for at in range(len(split[0])):
        lines = [replace(part, text=own[at]) for part, own in zip(parts, split, strict=True)]
        pieces += ["\n" * bool(at), *line_template(lines, known)]
    return [piece for piece in pieces if piece]


def _value(label: str, parts: list[Sample], known: Known) -> list[Piece] | None:
    """Return the pieces for what follows a label."""
    texts = [part.text for part in parts]
    if label == _BODY:
        return [labelled("body", "lines")]
    if any("\n" in text for text in texts):
        ends = {re.sub(r"\A[^\n]*+", "", text) for text in texts}
        if len(ends) > 1 or re.search(r"\w", end := ends.pop()):
            return [labelled(label, "lines")]
        firsts = [replace(part, text=part.text.partition("\n")[0]) for part in parts]
        return [*(_value(label, firsts, known) or []), end]
    if label.endswith("| ") and all(text.endswith(" |") for text in texts):
        return [*_amount(label, [text.removesuffix(" |") for text in texts]), " |"]
    if not any(texts):
        return [labelled(label)] if label.endswith(" ") else []
    inner = [list(_INNER.finditer(text)) for text in texts]
    marks = max(([one[0] for one in found] for found in inner), key=len)
    usual = [mark for mark in marks if all(mark in text for text in texts)]
    marks = [
        mark for mark in marks if mark in usual or all(map(known.is_wording, naming.words(mark)))
    ]
    if len(set(texts)) < 3 and not any(map(known.is_wording, naming.words("".join(usual)))):
        marks = []  # it may be a part of one free text
    if not marks or not usual or len(set(marks)) < len(marks):
        return [*_amount(label, texts)]
    pieces: list[Piece] = []
    rests = texts
    closes = " (" in "".join(marks) and all(text.endswith(")") for text in texts)
    for mark, following in zip(["", *marks], [*marks, None], strict=True):
        own = [
            _up_to(rest.partition(mark)[2] if mark else rest, marks)
            for rest in rests
            if mark in rest
        ]
        own = [text.removesuffix(")") if closes and following is None else text for text in own]
        part = [mark, *_amount(mark or label, own)]
        pieces += part if len(own) == len(texts) else [Maybe(tuple(part))]
    return [*pieces, ")" * closes]


def _up_to(text: str, marks: list[str]) -> str:
    return text[: min((text.find(mark) for mark in marks if mark in text), default=len(text))]


def _amount(label: str, texts: list[str]) -> list[str | Slot]:
    """Return a label's slot, with the sign or the unit that all of its numbers have."""
    found = [_AMOUNT.fullmatch(text) for text in texts]
    signs = {(one[1], one[2] or "") if one else None for one in found}
    sign, unit = (signs.pop() if len(signs) == 1 else None) or ("", "")
    unit *= not unit.istitle()  # as in "12 Elm"
    return [piece for piece in (sign, labelled(label), unit) if piece]
