"""Names the slots of a template, and finds the kind of value that each holds."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.learning.evidence import mostly
from afterrun.replay.simulators.text.formats import ARGUMENT, COUNT, POSITION
from afterrun.replay.simulators.text.learning.known import (
    FIELD_WORDS,
    LINKING_WORDS,
    Known,
    Sample,
    scalars,
)
from afterrun.replay.simulators.text.templates import Maybe, Piece, Slot, Template, template

LABEL = "label "
"""The start of the name of a slot that the text itself labels."""

_NULLS = ("None", "null", "NULL", "N/A", "n/a", "none", "(none)", "-", "—", "undefined")
_FLAGS = ("True/False", "true/false", "Yes/No", "yes/no", "x/ ", "X/ ", "✓/ ")
_NUMBERS = ("d", ".2f", ",d", ",.2f", "f", ".1f", ".3f", ".4f", "g")

_MARKS = (("`", "`"), ("**", "**"), ('"', '"'))
_RANK = re.compile(r"([A-Za-z])\d")

_Rows = list[tuple[Sample, tuple[str | None, ...]]]
"""Samples, each with the text of every slot."""
_Column = list[tuple[Sample, str]]
"""The texts in one slot, each with the sample that it is from."""


def labelled(label: str, kind: str = "") -> Slot:
    return Slot(LABEL + "_".join(naming.words(label)), kind)


def finished(
    pieces: Sequence[Piece], samples: Sequence[Sample], known: Known, around: bool = False
) -> Template:
    """Return a template whose slots have names and kinds. `around` is for a list's header."""
    draft = Template(pieces)
    _, columns = _split(draft, samples)
    draft = draft.with_slots(list(map(_with_marks, draft.slots, columns, itertools.repeat(known))))
    rows, columns = _split(draft, samples)
    names = [
        _implied_name(column, around) or slot.name.removeprefix(LABEL) * slot.name.startswith(LABEL)
        for slot, column in zip(draft.slots, columns, strict=True)
    ]
    # Two tools show the same field only if they call it the same, whatever their labels say.
    for at, name in [*_names_in_same_record(rows, known), *_names_in_same_place(draft, known)]:
        if name not in names and names[at] not in (POSITION, COUNT) and not around:
            names[at] = name
    for at, name in _names_by_value(rows, columns, known):
        if not names[at] and (name not in names or columns[names.index(name)] == columns[at]):
            names[at] = name
    options = [
        _names_by_wording(before, after, columns[at], not at and not around)
        for at, (before, after) in enumerate(_surroundings(draft))
    ]
    for rank in range(len(options[0]) if options else 0):
        for at, own in enumerate(options):
            names[at] = names[at] or own[rank] * (own[rank] not in names)
    names = [name or f"value_{at + 1}" for at, name in enumerate(names)]
    slots = [
        _typed(replace(slot, name=name), column, known, slot.name.startswith(LABEL))
        for slot, name, column in zip(draft.slots, names, columns, strict=True)
    ]
    for at, column in enumerate(columns):  # a noun after a number, as in "1 bag" and "2 bags"
        if at and slots[at - 1].kind == "d" and len(column) == len(columns[at - 1]):
            pairs = zip(columns[at - 1], column, strict=True)
            counted = [(replace(one, count=int(n == "1")), text) for (one, n), (_, text) in pairs]
            if forms := _plural_forms(counted):
                if slots[at - 1].name.startswith("value_") and forms.split("/")[1] not in names:
                    slots[at - 1] = replace(slots[at - 1], name=forms.split("/")[1])
                slots[at] = Slot(slots[at - 1].name, forms)
    return draft.with_slots([[slot] for slot in slots])


def _split(draft: Template, samples: Sequence[Sample]) -> tuple[_Rows, list[_Column]]:
    """Return the texts of the slots, by sample and by slot."""
    splits = [(one, draft.split(one.text, any_way=True)) for one in samples]
    rows = [(one, texts) for one, texts in splits if texts is not None]
    return rows, [
        [(one, text) for one, texts in rows if (text := texts[at]) is not None]
        for at in range(len(draft.slots))
    ]


def _with_marks(slot: Slot, column: _Column, known: Known) -> list[str | Slot]:
    """Return a slot with the marks that all its texts have around the value, as backticks are."""
    texts = [text for _, text in column]
    for start, end in _MARKS if texts else ():
        inner = [text.removeprefix(start).removesuffix(end) for text in texts]
        is_marked = all(f"{start}{one}{end}" == t for one, t in zip(inner, texts, strict=True))
        if is_marked and not any(start in one for one in inner):
            is_part = any(text in known.by_value for text in texts)  # calls give it that way
            return [slot] if is_part else [start, slot, end]
    # A tool that takes the priority 1 may show it as P1.
    if slot.name.removeprefix(LABEL) in known.numbers and texts:
        letters = {found and found[1] for found in map(_RANK.fullmatch, texts)}
        if len(letters) == 1 and (letter := letters.pop()):
            return [letter, slot]
    return [slot]


def _names_in_same_record(rows: _Rows, known: Known) -> list[tuple[int, str]]:
    """Return the slots whose texts another tool's result shows for the same record, with names."""
    found: dict[int, list[set[str]]] = defaultdict(list)
    for sample, texts in rows:
        record = known.best_record([text for text in texts if text], sample.use)
        for at, text in enumerate(texts):
            if record and record.is_result and text and len(text) > 2:
                found[at].append({name for name, value in record.texts.items() if value == text})
    return [
        (at, min(shared))
        for at, options in found.items()
        if len(shared := set.intersection(*options)) == 1
    ]


def _names_in_same_place(draft: Template, known: Known) -> list[tuple[int, str]]:
    """Return the names of the slots that another tool's card has between the same words."""

    def places(wording: Template) -> list[tuple[str, str]]:
        return [(before.rpartition("\n")[2], after) for before, after in _surroundings(wording)]

    cards = [template(form.record or form.each) for form in known.formats]
    named = {
        place: slot.name
        for card in reversed(cards)
        for place, slot in zip(places(card), card.slots, strict=True)
        if "\n" in place[1] and ":" in place[1]
    }
    return [
        (at, named[place])
        for at, place in enumerate(places(draft))
        if place in named and not draft.slots[at].name.startswith(LABEL)
    ]


def _implied_name(column: _Column, around: bool) -> str:
    """Return the name of a slot that only numbers the items, counts them or repeats an argument."""
    if not column:
        return ""
    if not around:
        return POSITION * all(text == str(one.position) != "0" for one, text in column)
    echoes = [
        name
        for name in scalars(column[0][0].use.args)
        if all(text == str(one.use.args.get(name)) for one, text in column)
    ]
    if all(text == str(one.count) for one, text in column) or _plural_forms(column):
        return COUNT
    return ARGUMENT + echoes[0] if echoes else ""


def _plural_forms(column: _Column) -> str:
    """Return `issue/issues` if a slot has one word for a list of one, and another for the rest."""
    forms = [{text for one, text in column if (one.count == 1) == alone} for alone in (True, False)]
    if any(len(found) != 1 for found in forms):
        return ""
    one, many = (found.pop() for found in forms)
    is_plural = many.startswith(one[:-1]) or (one, many) in (("is", "are"), ("was", "were"))
    return f"{one}/{many}" if one != many and f"{one}{many}".isalpha() and is_plural else ""


def _names_by_value(rows: _Rows, columns: list[_Column], known: Known) -> list[tuple[int, str]]:
    """Return slots with the names under which their values are known, the best grounds first."""
    votes: Counter[tuple[int, int, str]] = Counter()
    for sample, texts in rows:
        record = known.best_record([text for text in texts if text], sample.use)
        for at, text in enumerate(texts):
            if record:
                rank = 0 if record.is_result else 2
                votes.update((rank, at, name) for name, v in record.texts.items() if v == text)
            given = scalars(sample.use.args).items()
            votes.update((1, at, name) for name, value in given if str(value) == text)
            # A small number equals some other by chance.
            for one in known.by_value.get(text, []) if text and len(text) > 2 else []:
                rank = 3 if one.is_result else 4
                votes.update((rank, at, name) for name, v in one.texts.items() if v == text)

    def is_sound(rank: int, at: int, name: str) -> bool:
        given = [(one, text) for one, text in columns[at] if name in one.use.args]
        is_echo = mostly(str(one.use.args[name]) == text for one, text in given)
        return (rank != 1 or is_echo) and name not in ("query", "q", "search", "keyword", POSITION)

    ranked = sorted(votes, key=lambda vote: (vote[0], -votes[vote]))
    return [
        (at, name.removeprefix("new_")) for rank, at, name in ranked if is_sound(rank, at, name)
    ]


def _surroundings(draft: Template) -> list[tuple[str, str]]:
    """Return the wording before and after each slot."""
    flat = [one for p in draft.pieces for one in (p.pieces if isinstance(p, Maybe) else [p])]
    parts = "".join(one.replace("\0", "") if isinstance(one, str) else "\0" for one in flat)
    texts = parts.split("\0")
    return list(itertools.pairwise(texts))


def _names_by_wording(before: str, after: str, column: _Column, is_first: bool) -> list[str]:
    """Return names for a slot that no other call names, the best first. "" is no name."""
    texts = [text for _, text in column]
    words = re.findall(r"[^\W\d_]+", before.rpartition("\n")[2].lower())
    last = next((word for word in words[:-3:-1] if word not in LINKING_WORDS), "")
    following = "".join(re.findall(r"^ ([^\W\d_]+)", after.lower()))
    is_code = mostly(naming.looks_like_id(text) and ":" not in text for text in texts)
    return [
        last * before.endswith((": ", "=")),
        "id" * (before.endswith("#") or (is_first and is_code)),
        "done" * (before.endswith("[") and " " in texts),
        following * (following in FIELD_WORDS),
        last * (last in FIELD_WORDS),
        "status" * (words[-1:] in (["is"], ["was"]) and all(map(naming.is_enum_value, texts))),
        "date" * mostly(map(naming.is_date, texts)),
        "price" * before.endswith(("$", "€", "£")),
        "name" * all(text.istitle() and " " in text for text in texts),
        "title" * any(" " in text for text in texts),
        last * (len(last) > 1),
        following * (len(following) > 1 and following not in LINKING_WORDS),
    ]


def _typed(slot: Slot, column: _Column, known: Known, is_labelled: bool) -> Slot:
    """Give a slot the narrowest kind that its texts allow and that other calls agree with."""
    texts = list(dict.fromkeys(text for _, text in column))
    if slot.name == COUNT and (forms := _plural_forms(column)):
        return replace(slot, kind=forms)
    if slot.name.startswith(ARGUMENT) or slot.kind == "lines":
        return replace(slot, kind=slot.kind * (slot.kind == "lines"))
    nulls = [text for text in _NULLS if text in texts] + [t for t in texts if _is_unset(t, slot)]
    slot = replace(slot, null=next(iter(nulls), None))
    if slot.null is None and "" in texts and slot.name not in known.blank:
        slot = replace(slot, null="")
    texts = [text for text in texts if text != slot.null]
    elsewhere = _values_elsewhere(slot.name, texts, column, known)
    kinds = [*_NUMBERS, *_FLAGS]
    if slot.name in (COUNT, POSITION):
        kinds = ["d"]
    elif elsewhere and all(isinstance(value, str) for value in elsewhere):
        kinds = []
    elif any(isinstance(value, list) for value in elsewhere):
        kinds = ["list"]
    for kind in kinds if texts else ():
        for null in dict.fromkeys([slot.null, slot.null or ""]):
            typed = replace(slot, kind=kind, null=null)
            if any(texts) and all(Template([typed]).split(text) is not None for text in texts):
                is_small = all(len(text.partition(".")[0].lstrip("-")) < 4 for text in texts)
                return replace(typed, kind=f"?{kind}") if kind[0] == "." and is_small else typed
    is_word = bool(texts) and all(text.split() == [text] for text in texts)
    return replace(slot, kind="word" * (is_word and not is_labelled))


def _is_unset(text: str, slot: Slot) -> bool:
    """Return whether a text says that its field has no value, as "No due date" does."""
    said, own = naming.words(text[:40]), naming.words(slot.name)
    is_denial = said[:1] == ("no",) and said[1:] in (own, (*own, "date"))
    is_blank = said in (("not", "set"), ("unassigned",)) and not naming.is_status(slot.name)
    return is_denial or is_blank


def _values_elsewhere(name: str, texts: list[str], column: _Column, known: Known) -> list[Json]:
    """Return what arguments and other results hold for a field, so that 7 is not read as "7"."""
    found = [
        value
        for text in texts
        for record in known.by_value.get(text, [])
        for other, value in record.values.items()
        if str(value) == text
        if naming.same_field(other, name) or (naming.is_id_name(other) and naming.is_id_name(name))
    ]
    conversations = dict.fromkeys(sample.use.conversation for sample, _ in column)
    uses = (use for conversation in conversations for use in conversation.uses)
    return found + [use.args[name] for use in uses if name in use.args]
