"""Whether two values say the same, with valid variation forgiven."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate

from afterrun.graders.numbers import NUMBER, SYMBOL, is_within, readings, same_amount
from afterrun.model.values import Json, as_text, same

Synonyms = Sequence[Sequence[str]]
NEAR_MISS = "A near miss: the grader may be the one at fault."

_ACCENTS = re.compile("[\u0300-\u036f]")
_STROKES = str.maketrans("łøđħ\u0131", "lodhi")  # Unicode does not take these apart
_SMALL_DIGITS = re.compile("[²³¹¼-¾\u2070-\u2089\u2150-\u215e]+")
_NOT = re.compile("(?<=n)['\u2019](?=t\\b)")
# Marks that are part of their letter, as in Devanagari, must not be dropped as punctuation.
_LETTER = "(?:[^\\W\\d_]|[\u0900-\u0dff\u0e31-\u0e4e\u3099\u309a])"
_UNSPACED = "[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_TOKEN = re.compile(
    rf"{_UNSPACED}|(?:(?!{_UNSPACED}){_LETTER})+[+#]*(?<![+#](?=\w))"
    rf"|(?:{SYMBOL} ?)?{NUMBER}(?: ?%| ?{SYMBOL}(?! ?\d))?|\d+|[<>!]=|[<>≤≥]|(?<=\w)\+(?=\w)"
    "|[\u2600-\u27bf\U0001f300-\U0001faff]"
)
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]++@[^\W\d][\w-]*+(?:\.[\w-]+)*")
_LONGEST_NEAR = 500


@dataclass(frozen=True)
class Comparison:
    exact: bool = False
    synonyms: Synonyms = ()

    def equal(self, found: Json, wanted: Json) -> bool:
        if self.exact or same(found, wanted):
            return same(found, wanted)
        if isinstance(found, dict) and isinstance(wanted, dict):
            return found.keys() == wanted.keys() and self.covers(found, wanted)
        if isinstance(found, list) and isinstance(wanted, list):
            return len(found) == len(wanted) and all(map(self.equal, found, wanted))
        if any(isinstance(value, dict | list | None) for value in (found, wanted)):
            return False
        return self._says_the_same(found, wanted)

    def covers(self, found: Json, wanted: dict[str, Json]) -> bool:
        """Whether a mapping has at least these values."""
        return isinstance(found, dict) and all(
            name in found and self.equal(found[name], value) for name, value in wanted.items()
        )

    def occurs(self, wanted: str, text: str) -> bool:
        """As whole words: `paid` is not in `unpaid`, nor 20 in 200."""
        sought = self._tokens(wanted)
        if self.exact or not sought:
            return wanted in text
        if "@" in wanted and not _emails(wanted) <= _emails(text):
            return False
        tokens, first = self._tokens(text), sought[0]
        starts = {t for t in set(tokens) if t[0] == first[0] or same_amount(first, t)}
        return any(
            _consumed(tokens, start, sought) is not None
            for start, token in enumerate(tokens)
            if token in starts
        )

    def is_near(self, found: Json, wanted: Json) -> bool:
        if Comparison(False, self.synonyms).equal(found, wanted):
            return True
        if readings(found) and readings(wanted):
            share = Decimal("0.01")
            return any(is_within(a, b, share) for a in readings(found) for b in readings(wanted))
        one, other = (" ".join(self._tokens(as_text(value))) for value in (found, wanted))
        return max(len(one), len(other)) <= _LONGEST_NEAR and _is_alike(one, other)

    def nearest_in(self, text: str, wanted: str) -> str | None:
        """The words in a text that nearly say what was wanted."""
        words, size = text[:20_000].split(), len(wanted.split())
        windows = (" ".join(words[at : at + size]) for at in range(len(words)))
        return next((window for window in windows if self.is_near(window, wanted)), None)

    def _says_the_same(self, found: Json, wanted: Json) -> bool:
        one, other = as_text(found), as_text(wanted)
        if _emails(one) != _emails(other):
            return False
        currencies = [{c for c in text if unicodedata.category(c) == "Sc"} for text in (one, other)]
        if all(currencies) and currencies[0] != currencies[1]:
            return False
        if readings(found) and readings(wanted):
            return same_amount(found, wanted)
        if _is_regrouped(one, other):
            return True
        mine, theirs = self._tokens(one), self._tokens(other)
        if not mine or not theirs:
            return one.strip() == other.strip()
        return _consumed(mine, 0, theirs) == len(mine)

    def _tokens(self, text: str) -> list[str]:
        tokens, at, result = _plain_tokens(text), 0, []
        while at < len(tokens):
            for spelling, usual in self._spellings:
                if tokens[at : at + len(spelling)] == spelling:
                    result += usual
                    at += len(spelling)
                    break
            else:
                result.append(tokens[at])
                at += 1
        return result

    @cached_property
    def _spellings(self) -> list[tuple[list[str], list[str]]]:
        """Each synonym with the first of its group, the longest first."""
        groups = [[*filter(None, map(_plain_tokens, group))] for group in self.synonyms]
        pairs = [(spelling, group[0]) for group in groups for spelling in group]
        return sorted(pairs, key=lambda pair: -len(pair[0]))


def _plain_tokens(text: str) -> list[str]:
    text = _SMALL_DIGITS.sub(r" \g<0>", _NOT.sub("", text))  # 10² is not 102, nor "can't" "can"
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return _TOKEN.findall(plain.translate(_STROKES))


def _emails(text: str) -> set[str]:
    """Each dot in one counts."""
    return set(_EMAIL.findall(text.casefold()))


def _consumed(tokens: list[str], start: int, sought: list[str]) -> int | None:
    """Where the sought tokens end, if they stand at `start`. Words may be joined or split."""
    mine = theirs = ""
    at, other = start, 0
    while other < len(sought) or mine != theirs:
        if mine == theirs:
            if at == len(tokens):
                return None
            mine, theirs, at, other = tokens[at], sought[other], at + 1, other + 1
            if mine != theirs and same_amount(theirs, mine):
                mine = theirs
        elif theirs.startswith(mine) and at < len(tokens) and (mine + tokens[at]).isalpha():
            mine, at = mine + tokens[at], at + 1
        elif mine.startswith(theirs) and other < len(sought) and (theirs + sought[other]).isalpha():
            theirs, other = theirs + sought[other], other + 1
        else:
            return None
    return at


def _is_regrouped(one: str, other: str) -> bool:
    """A postcode or a phone number may be grouped more or less finely. Moving a break, as in a date
    or an IP address, makes another value."""
    code = r"(?!\d+\.\d+$)\+?\(?\d[\d\s()./-]{4,40}"
    if not all(re.fullmatch(code, text.strip()) for text in (one, other)):
        return False
    groups = [re.findall(r"\d+", text) for text in (one, other)]
    mine, theirs = (set(accumulate(map(len, group))) for group in groups)
    return "".join(groups[0]) == "".join(groups[1]) and (mine <= theirs or theirs <= mine)


def _is_alike(one: str, other: str) -> bool:
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    return matcher.quick_ratio() >= 0.75 and matcher.ratio() >= 0.75
