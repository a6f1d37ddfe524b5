"""Whether two values say the same, with valid variation forgiven."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate

from afterrun.graders.code_text import (
    code_occurs,
    has_literals_of,
    joints_clash,
    kind_of,
    normalised,
)
from afterrun.graders.numbers import SYMBOL, decimal_marks, is_within, readings
from afterrun.graders.tokens import PERCENT, Role, Token, role_by_name, same_number, tokens_of
from afterrun.model.values import Json, as_text, decoded, same

Synonyms = Sequence[Sequence[str]]
NEAR_MISS = "A near miss: the grader may be the one at fault."

_LAYOUT = frozenset("|=*~≈@!%\"'")
_DEBIT = re.compile(rf"\s*\((?:{SYMBOL} ?[\d.,]+|[\d.,]+[.,]\d\d)\)\s*")
# A phone number or a postcode, but no decimal, date, version or IP address.
_GROUPED_CODE = re.compile(
    r"(?!\d+\.\d+$|\d{1,3}(?:\.\d{1,3}){2,3}$|\d\d?[./-]\d\d?[./-]\d{2,4}$|\d{4}[./-]\d\d?[./-]\d$)"
    r"(?:\+?\(?\d[\d\s()./-]{6,40}|\d{5,6}|\d{3} \d{2,3}|\d\d-\d{3})"
)
_LONGEST_NEAR = 500


@dataclass(frozen=True)
class Comparison:
    exact: bool = False
    synonyms: Synonyms = ()
    any_order: bool = False

    def equal(self, found: Json, wanted: Json, field: str = "") -> bool:
        """`field` is the name that they stand under, which hints at what they are."""
        if same(found, wanted):
            return True
        if isinstance(found, dict) and isinstance(wanted, dict):
            return found.keys() == wanted.keys() and self.covers(found, wanted)
        if isinstance(found, list) and isinstance(wanted, list):
            return len(found) == len(wanted) and self._same_items(found, wanted, field)
        if self.exact or any(isinstance(value, dict | list | None) for value in (found, wanted)):
            return False
        return self._says_the_same(found, wanted, field)

    def covers(self, found: Json, wanted: dict[str, Json]) -> bool:
        """Whether a mapping has at least these values."""
        return isinstance(found, dict) and all(
            name in found and self.equal(found[name], value, name) for name, value in wanted.items()
        )

    def occurs(self, wanted: str, text: str) -> bool | None:
        """As whole words: `paid` is not in `unpaid`, nor 20 in 200.

        None where the text has 3.1 for 3.10, and does not show whether that is an amount.
        """
        sought = _without_units(self._tokens(wanted))
        if self.exact or not any(
            token.text[-1].isalnum() or token.text[0].isalpha() for token in sought
        ):
            return wanted in text
        if kind := kind_of(wanted):
            return code_occurs(wanted, text, kind)
        if not has_literals_of(wanted, text, whole=False) or joints_clash(wanted, text):
            return False
        if wanted.endswith("$") and wanted.casefold() in text.casefold():  # as in R$
            return True
        layout = _LAYOUT - {token.text for token in sought}
        tokens = [token for token in self._tokens(text) if token.text not in layout]
        if any(token.is_number for token in sought):
            tokens = _without_units(tokens)
        first = sought[0]
        verdicts = {
            _match(tokens, start, sought, mark, whole=False)
            for mark in decimal_marks(f"{wanted} {text}")
            for start, token in enumerate(tokens)
            if token.text[0] == first.text[0] or (token.is_number and first.is_number)
        }
        return True if True in verdicts else None if None in verdicts else False

    def is_near(self, found: Json, wanted: Json) -> bool:
        if replace(self, exact=False, any_order=True).equal(found, wanted):
            return True
        if readings(found) and readings(wanted):
            share = Decimal("0.01")
            return any(is_within(a, b, share) for a in readings(found) for b in readings(wanted))
        one, other = (
            " ".join(token.text for token in self._tokens(as_text(value)))
            for value in (found, wanted)
        )
        return max(len(one), len(other)) <= _LONGEST_NEAR and _is_alike(one, other)

    def nearest_in(self, text: str, wanted: str) -> str | None:
        """The words in a text that nearly say what was wanted."""
        words, size = text[:20_000].split(), len(wanted.split())
        windows = (" ".join(words[at : at + size]) for at in range(len(words)))
        return next((window for window in windows if self.is_near(window, wanted)), None)

    def _same_items(self, found: list[Json], wanted: list[Json], field: str) -> bool:
        if not self.any_order:
            return all(self.equal(a, b, field) for a, b in zip(found, wanted, strict=True))
        # Sorted alike, most items find their partner at the first try.
        left = sorted(found, key=as_text, reverse=True)
        for item in sorted(wanted, key=as_text):
            places = reversed(range(len(left)))
            at = next((at for at in places if self.equal(left[at], item, field)), None)
            if at is None:
                return False
            del left[at]
        return True

    def _says_the_same(self, found: Json, wanted: Json, field: str) -> bool:
        one, other = as_text(found), as_text(wanted)
        is_text = isinstance(found, str) and isinstance(wanted, str)
        if is_text and all(isinstance(decoded(text), dict | list) for text in (one, other)):
            return same(decoded(one), decoded(other))
        if kinds := sorted(filter(None, {kind_of(one, field), kind_of(other, field)})):
            kind = "sql" if "sql" in kinds else kinds[0]
            return normalised(one, kind) == normalised(other, kind)
        if not (has_literals_of(one, other, True) and has_literals_of(other, one, True)):
            return False
        if _is_regrouped(one, other):
            return True
        if joints_clash(one, other) or bool(_DEBIT.fullmatch(one)) != bool(_DEBIT.fullmatch(other)):
            return False
        role = role_by_name(field) or (None if is_text else "amount")
        mine, theirs = (_without_units(self._tokens(text, role)) for text in (one, other))
        if not mine or not theirs:
            return one.strip() == other.strip()
        marks = decimal_marks(f"{one} {other}")
        if not is_text:
            if len(mine) != 1 or len(theirs) != 1:
                return False
            typed, written = (mine, theirs) if isinstance(wanted, str) else (theirs, mine)
            if written[0].unit == PERCENT:  # a JSON number has no place for a unit
                typed[0].unit = PERCENT
            # A JSON number has no groups of thousands either.
            typed[0].text += "0" * bool(re.fullmatch(r"-?\d{1,3}\.\d{3}", typed[0].text))
        return any(_match(mine, 0, theirs, mark, whole=True) for mark in marks)

    def _tokens(self, text: str, role: Role | None = None) -> list[Token]:
        tokens = tokens_of(text, role)
        if not self._spellings:
            return tokens
        texts, at, result = [token.text for token in tokens], 0, []
        while at < len(tokens):
            for spelling, usual in self._spellings:
                if texts[at : at + len(spelling)] == spelling:
                    result += [replace(one, is_unit=tokens[at].is_unit) for one in usual]
                    at += len(spelling)
                    break
            else:
                result.append(tokens[at])
                at += 1
        return result

    @cached_property
    def _spellings(self) -> list[tuple[list[str], list[Token]]]:
        """Each synonym with the first of its group, the longest first."""
        groups = [[*filter(None, map(tokens_of, group))] for group in self.synonyms]
        pairs = [([t.text for t in one], group[0]) for group in groups for one in group]
        return sorted(pairs, key=lambda pair: -len(pair[0]))


def _without_units(tokens: list[Token]) -> list[Token]:
    """The number holds its unit, on whichever side that was written."""
    return [token for token in tokens if not token.is_unit]


def _match(
    tokens: list[Token], start: int, sought: list[Token], mark: str, whole: bool
) -> bool | None:
    """Return whether the sought tokens stand at `start`. Words may be joined or split."""
    mine = theirs = ""
    at, other, is_sure = start, 0, True
    while other < len(sought) or mine != theirs:
        if mine == theirs:
            if at == len(tokens):
                return False
            found, wanted, at, other = tokens[at], sought[other], at + 1, other + 1
            if found.is_number and wanted.is_number:
                verdict = (same_number if whole else _has_number)(found, wanted, mark)
                if verdict is False:
                    return False
                is_sure &= bool(verdict)
            elif found.cased and wanted.cased and found.cased != wanted.cased:
                return False
            else:
                mine, theirs = found.text, wanted.text
        elif theirs.startswith(mine) and at < len(tokens) and (mine + tokens[at].text).isalpha():
            mine, at = mine + tokens[at].text, at + 1
        elif (
            mine.startswith(theirs)
            and other < len(sought)
            and (theirs + sought[other].text).isalpha()
        ):
            theirs, other = theirs + sought[other].text, other + 1
        else:
            return False
    return False if whole and at < len(tokens) else is_sure or None


def _has_number(found: Token, wanted: Token, mark: str) -> bool | None:
    """50 is in "50%" and in "$50", but $50 is not in "50 items"."""
    if not wanted.unit:
        return same_number(found, replace(wanted, unit=found.unit), mark)
    may_be_money = found.unit or found.role == "amount" or re.search(r"[.,]\d\d$", found.text)
    return bool(may_be_money) and same_number(found, wanted, mark)


def _is_regrouped(one: str, other: str) -> bool:
    """A postcode or a phone number may be grouped more or less finely. Moving a break makes another
    value."""
    if not all(_GROUPED_CODE.fullmatch(text.strip()) for text in (one, other)):
        return False
    groups = [re.findall(r"\d+", text) for text in (one, other)]
    mine, theirs = (set(accumulate(map(len, group))) for group in groups)
    return "".join(groups[0]) == "".join(groups[1]) and (mine <= theirs or theirs <= mine)


def _is_alike(one: str, other: str) -> bool:
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    return matcher.quick_ratio() >= 0.75 and matcher.ratio() >= 0.75
