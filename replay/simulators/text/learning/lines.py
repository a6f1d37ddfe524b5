"""Finds the wording that several lines share, and the slots in which they differ.

Whatever may be somebody's data is a slot, even if all the lines agree on it.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal

from afterrun.replay.simulators.text.learning.known import Known, Sample, scalars, spans_of
from afterrun.replay.simulators.text.templates import Maybe, Piece, Slot, Template, is_balanced

MAX_LINE_LENGTH = 600

_MAX_TOKENS = 150
_MAX_SAMPLES = 40
_STARTS_TRIED = 4
_MAX_CHANGES = 12
_MAX_OPTIONAL_TOKENS = 10
_MIN_SUPPORT = 3
_BEFORE_A_NAME = re.compile(r"(?:\b(?:to|by|for|from|of|with|is|was) |[@:] ?)$")
_Support = Literal["none", "shared", "proven"]
"""Whether several records have the wording, and whether they are from several conversations."""
_TOKEN = re.compile(
    r"(?P<quoted>(?<=(?<!\w)')[^'\n]++(?='(?!\w))|(?<=(?<![\w.!?])\")[^\"\n]++(?=\"(?!\w)))"
    r"|(?P<word>\w++(?:(?:[-.@+/'\u2019]|:(?://)?|(?<=\d),(?=\d{3}))\w++)*+)|\s++|.",
    re.DOTALL,
)
_TEXT, _WORD, _CODE = Slot(), Slot(kind="word"), Slot(kind="code")
_KNOWN = Slot("known")
"""A value of any length that another call names, so that both of its ends are certain."""


def line_template(samples: Sequence[Sample], known: Known, around: bool = False) -> list[Piece]:
    """Return the pieces of a template that fits all the samples. At worst it is one slot.

    `around` is for a list's header, which is the same for many lists.
    """
    distinct = list({sample.text: sample for sample in samples}.values())
    if any(len(one.text) > MAX_LINE_LENGTH for one in distinct):
        return [_TEXT]
    records = {_identity(sample.whole or sample.text) for sample in samples}
    is_shared = around or len(records) >= _MIN_SUPPORT
    is_proven = is_shared and len({sample.use.conversation for sample in samples}) >= _MIN_SUPPORT
    support: _Support = "proven" if is_proven else "shared" if is_shared else "none"
    # The odd line is the one that shows most, so long and short ones both get a place.
    distinct.sort(key=lambda one: len(one.text))
    step = len(distinct) // _MAX_SAMPLES + 1
    drafts = {one.text: _draft(one, known, support) for one in distinct[::step] + distinct[-1:]}
    if any(len(draft) > _MAX_TOKENS for draft in drafts.values()):
        return [_TEXT]
    usual = Counter(map(tuple, drafts.values()))
    starts = sorted(usual, key=lambda draft: (-draft.count(_KNOWN), -usual[draft]))[:_STARTS_TRIED]
    starts.append(max(usual, key=lambda draft: sum(isinstance(p, Slot) for p in draft)))
    options = []
    for start in dict.fromkeys(starts):
        pieces, changes = _tidy(start), 0
        while changes < _MAX_CHANGES and (odd := _first_misfit(pieces, distinct)):
            draft = drafts.get(odd.text) or _draft(odd, known, support)
            pieces, changes = _widened(pieces, draft[:_MAX_TOKENS], odd.text), changes + 1
        if changes < _MAX_CHANGES:
            options.append(_without_needless_options(pieces, distinct))
    return max(options, key=_detail, default=[_TEXT])


def _first_misfit(pieces: list[Piece], samples: list[Sample]) -> Sample | None:
    wording = Template(pieces)
    return next((one for one in samples if wording.split(one.text, any_way=True) is None), None)


def _without_needless_options(pieces: list[Piece], samples: list[Sample]) -> list[Piece]:
    """Make each optional part a fixed one if, after later changes, every line has it."""
    for at, piece in reversed(list(enumerate(pieces))):
        if isinstance(piece, Maybe):
            fixed = [*pieces[:at], *piece.pieces, *pieces[at + 1 :]]
            pieces = pieces if _first_misfit(fixed, samples) else fixed
    return pieces


def _detail(pieces: list[Piece]) -> tuple[int, int]:
    """Rank templates by how much wording they have, and then by how many values they tell apart."""
    flat = [one for p in pieces for one in (p.pieces if isinstance(p, Maybe) else [p])]
    wording = "".join(one for one in flat if isinstance(one, str))
    return len("".join(wording.split())), flat.count(_KNOWN)


def _draft(sample: Sample, known: Known, support: _Support) -> list[Piece]:
    """Return a line's tokens, with a slot for each that is known or may be private."""
    text = sample.text
    seen = known.values_in(sample.whole or text)
    record = known.best_record(seen, sample.use)
    named = [
        *map(str, scalars(sample.use.args).values()),
        *(record.texts.values() if record else ()),
    ]
    if support != "proven":
        named += [value for value in seen if not known.is_wording(value)]
    spans: list[tuple[int, int]] = []
    for value in sorted(set(named), key=lambda value: (-len(value), value)):
        for start, end in spans_of(value, text):
            if all(end < first or last < start for first, last in spans):
                spans.append((start, end))
    draft: list[Piece] = []
    done = 0
    for start, end in [*sorted(spans), (len(text), len(text))]:
        draft += [_piece(token, known, support) for token in _TOKEN.finditer(text, done, start)]
        value, done = text[start:end], end
        if value:
            draft.append(_CODE if " " not in value and re.search(r"\d", value) else _KNOWN)
    return draft


def _piece(token: re.Match[str], known: Known, support: _Support) -> Piece:
    word = token["word"]
    if token["quoted"]:
        return _TEXT
    if not word:
        return token[0]
    if re.search(r"[\d@]|://", word):
        return _CODE if re.search(r"[\d@]", word) else _WORD
    before, after = token.string[: token.start()], token.string[token.end() : token.end() + 2]
    if all(map(known.is_wording, word.split("_"))) or (len(word) == 1 and word.islower()):
        return word
    opens = before.endswith((". ", "! ")) or not re.search(r"\w", before)
    may_be_name = word[0].isupper() and after[:1] != ":" and (not opens or after.strip().isupper())
    may_be_name = may_be_name or (word[0].isupper() and known.starts_a_value(word))
    may_be_name = may_be_name or before.endswith((" by ", " from ", "@"))
    if support != "proven":
        may_be_name = may_be_name or word[0].isupper() or bool(_BEFORE_A_NAME.search(before))
    return _TEXT if support == "none" or may_be_name or word in known.by_value else word


def _identity(text: str) -> str:
    """Return what tells a record from others, even after it has changed: its id, if it has one."""
    codes = (token for token in text.split(maxsplit=20) if len(re.findall(r"\d", token[:50])) > 1)
    return next(codes, text)


def _widened(pieces: list[Piece], draft: list[Piece], text: str) -> list[Piece]:
    """Return the template with as little changed as makes it fit one more line."""
    for option in _with_an_optional_part(pieces):
        if Template(option).split(text, any_way=True) is not None:
            return option
    for start, end in _optional_spans(draft):
        rest = draft[:start] + draft[end:]
        if _keys(_tidy(rest)) == _keys([p for p in pieces if not isinstance(p, Maybe)]):
            at = len(_tidy(draft[:start]))
            option = [*pieces[:at], _optional(draft[start:end]), *pieces[at:]]
            if Template(option).split(text, any_way=True) is not None:
                return option
    merged: list[Piece] = []
    draft = _tidy(draft)
    matcher = SequenceMatcher(None, _keys(pieces), _keys(draft), autojunk=False)
    for change, start, end, first, last in matcher.get_opcodes():
        if change == "equal":
            pairs = zip(pieces[start:end], draft[first:last], strict=True)
            merged += [_wider(mine, theirs) for mine, theirs in pairs]
        elif change == "delete" and all(isinstance(p, Maybe) for p in pieces[start:end]):
            merged += pieces[start:end]
        else:
            merged.append(_TEXT)
    return _tidy(merged)


def _keys(pieces: Sequence[Piece]) -> list[Piece]:
    return [_TEXT if isinstance(piece, Slot) else piece for piece in pieces]


def _wider(mine: Piece, theirs: Piece) -> Piece:
    return mine if mine == theirs else _KNOWN if _KNOWN in (mine, theirs) else _TEXT


def _with_an_optional_part(pieces: list[Piece]) -> Iterator[list[Piece]]:
    for start, end in _optional_spans(pieces):
        yield [*pieces[:start], _optional(pieces[start:end]), *pieces[end:]]


def _optional(pieces: Sequence[Piece]) -> Maybe:
    return Maybe(tuple(piece for piece in pieces if not isinstance(piece, Maybe)))


def _optional_spans(pieces: list[Piece]) -> Iterator[tuple[int, int]]:
    """Yield the parts that a line might leave out, such as `, due {date}`, the shortest first."""
    for size in range(2, _MAX_OPTIONAL_TOKENS + 1):
        for start in range(1, len(pieces) - size + 1):
            part, before = pieces[start : start + size], pieces[start - 1]
            words = "".join(piece for piece in part if isinstance(piece, str))
            slots = [piece for piece in part if not isinstance(piece, str)]
            if len(slots) != 1 or isinstance(slots[0], Maybe) or not is_balanced(words):
                continue
            opens = isinstance(part[0], str) and not part[0].isalnum()
            closes = isinstance(part[-1], Slot) or part[-1] in (")", "]", "'", '"')
            # Without a mark, two free texts that happen to share a word would look the same.
            is_marked = bool(re.match(r" ?[^\w\s]", words)) or _TEXT not in (before, slots[0])
            is_told = re.search(r"\w", words) or (slots[0] != _TEXT and words.strip())
            is_apart = is_told or (slots[0] == _KNOWN and before != _TEXT)
            if opens and closes and is_marked and is_apart:
                yield start, start + size


def _tidy(pieces: Sequence[Piece]) -> list[Piece]:
    """Join the slots whose border cannot be told, as with two texts that only a space parts."""
    tidy: list[Piece] = []
    for piece in pieces:
        at = len(tidy)
        if isinstance(piece, Slot) and tidy and isinstance(tidy[-1], Slot):
            at, piece = at - 1, _TEXT
        while piece in (_TEXT, _KNOWN) and (earlier := _open_slot_before(tidy[:at])) is not None:
            if piece == tidy[earlier] == _KNOWN:
                break
            at, piece = earlier, _TEXT
        tidy[at:] = [piece]
    return tidy


def _open_slot_before(pieces: list[Piece]) -> int | None:
    """Return the place of a slot of any length that only spaces and other slots follow."""
    for at in range(len(pieces) - 1, -1, -1):
        if pieces[at] in (_TEXT, _KNOWN):
            return at
        if pieces[at] not in (" ", _WORD, _CODE):
            break
    return None
