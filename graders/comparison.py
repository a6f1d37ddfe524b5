"""Decides whether two values say the same thing, forgiving differences that are only of form.

Prose is compared by its tokens, so case, accents, punctuation and the format of numbers do not
count. They do count in code, commands, paths, URLs and keys, where mostly spacing is forgiven.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate
from typing import Literal
from urllib.parse import unquote

from afterrun.errors import Unknown
from afterrun.graders.tokens import (
    PERCENT,
    SYMBOL,
    Role,
    Token,
    decimal_marks,
    is_within,
    possible_numbers,
    role_by_name,
    same_number,
    tokens_of,
)
from afterrun.model.naming import word_set, words
from afterrun.model.values import Json, as_text, decoded, quoted, same

Synonyms = Sequence[Sequence[str]]
NEAR_MISS = "A near miss: the grader may be the one at fault."

# These signs may be mere layout in an answer, and are skipped unless the wanted text has them.
_LAYOUT = frozenset("|=*~≈@!%\"'")
# Accountants write a negative amount in brackets.
_DEBIT = re.compile(rf"\s*\((?:{SYMBOL} ?[\d.,]+|[\d.,]+[.,]\d\d)\)\s*")
# Matches a phone number or a postcode, but no decimal, date, version or IP address.
_GROUPED_CODE = re.compile(
    r"(?!\d+\.\d+$|\d{1,3}(?:\.\d{1,3}){2,3}$|\d\d?[./-]\d\d?[./-]\d{2,4}$|\d{4}[./-]\d\d?[./-]\d$)"
    r"(?:\+?\(?\d[\d\s()./-]{6,40}|\d{5,6}|\d{3} \d{2,3}|\d\d-\d{3})"
)
_LONGEST_NEAR = 500

# A list under one of these names has an order that matters.
_SEQUENCES = word_set(
    "steps stops route waypoints legs segments flights itinerary ranking rank queue playlist "
    "tracks sequence ordering sort priority priorities argv args arguments command cmd commands "
    "path lines rows columns coordinates coords position point range size shape vector"
)

# These patterns tell code from prose, and normalise it.
_CodeKind = Literal["sql", "command", "source"]
_VERBATIM_FIELDS = word_set(
    "password passwd secret token path paths filepath file filename dir directory folder cwd "
    "command cmd argv script regex regexp pattern glob cron"
)
_SQL = re.compile(
    r"\s*+(?:select\b(?=[^;]{1,2000}\bfrom\b)(?=[^;]{0,2000}(?:[*=;(_]|\bwhere\b|(?-i:FROM)))"
    r"|insert\s+into\s|delete\s+from\s|update\s+\S+\s+set\s|with\s+\w+\s+as\s*\("
    r"|(?:create|drop|alter|truncate)\s+(?:table|index|view|database)\s)",
    re.IGNORECASE,
)
_COMMAND = re.compile(
    r"\s*+(?:(?:sudo|git|ls|cd|rm|mv|cp|mkdir|chmod|chown|grep|sed|awk|echo|curl|wget|ssh|npm|npx"
    r"|pip|pytest|docker|kubectl)\s"
    r"|[a-z./~][\w./~-]*+(?: \S++){0,4}? (?:--?[A-Za-z]|&&|\|\|? |2?>>? ?[/&]))"
)
_SOURCE = re.compile(
    r"""[\w\])"'] ?(?:[-+*/%|&^:<>!=]?=|&&|\|\||<<|\*\*(?= ?\d)|::) ?[\w\[({"'$-]"""
    r"|\w\((?!e?s\))[^()\n]{0,200}[()]|\w\[[^\]\n]{0,80}\]|[{}][ \t\r]*+$"
    r"|\);|\\[dwsb.]|\.[*+]|\$\{"
    r"|</\w+>|^\^|^[\d*/,-]++(?: [\d*/,-]++){3} \*"
    r"|(?<![\w'.-])[a-z] ?[+*%^&|] ?[a-z\d](?![\w'])"
    r"|(?<![\w'.-])[a-z] (?:[-/<>]|\*\*) [a-z\d](?![\w'])"
    r"|^[ \t]*+(?:return|yield) [\w.]++ ?[-+*/%&|<>]++ ?[\w.]++;?$",
    re.MULTILINE,
)
_INDENTED = re.compile(
    r"[:{(\[]\r?\n[ \t]++(?![-*•] |\d+\. )\S|^[ \t]*+[\w-]++:\r?\n[ \t]++-", re.M
)
_STRING = re.compile(
    r"""((?<!\\)"(?:[^"\\\n]|\\.){0,2000}+"|(?<![\w\\])'(?:[^'\\\n]|\\.){0,2000}+')"""
)
_SENTENCE = re.compile(r"(?<!\S)(?:[^\W\d_]++,? ){5}|^[A-Z][a-z]++,? [^\W\d_]++ [^\W\d_]{2}")
_OPERATOR = re.compile(r" ?([-+*/%=<>!&|^]++) ?")
_PUNCTUATION = re.compile(r" ?([,;:()\[\]{}]) ?")

# These find the literals in prose, whose exact spelling counts.
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]++@[^\W\d][\w-]*+(?:\.[\w-]+)*")
_CHUNK = re.compile(r"""[^\s"'`<>()\[\]{},;|\u2018-\u201d\u3000-\u9fff\uff00-\uffef]++""")
_URL = re.compile(r"(?i)([a-z][a-z\d+]{1,20}://[^/?#]++|www\.[^/?#]++)(.*)")
_HOST = re.compile(
    r"(?i)((?:[a-z\d-]++\.){1,9}(?:com|org|net|io|dev|edu|gov)(?:\.[a-z]{2})?)(/.*)?"
)
_PATH = re.compile(
    r"(?:~|\.\.?)?/[\w.*]|[A-Za-z]:\\|\.[a-z]{2}|--[a-z]|[\w.]++\\(?!n)\w"
    r"|[a-z][\w.-]++/(?:[\w.-]++/|[A-Z][a-z]|[^\W_]*+[_*])"
    r"|[\w*/-]*[\w*]\.(?:[\w-]++\.){0,5}(?:py|js|jsx|ts|tsx|go|rs|rb|java|c|h|cpp|cs|sh|sql|md|txt"
    r"|log|csv|tsv|json|jsonl|ya?ml|toml|ini|cfg|conf|xml|html|css|pdf|docx?|xlsx?|pptx?|png|jpe?g"
    r"|gif|svg|zip|tar|gz|bak|lock|env)$"
)
_IDENTIFIER = re.compile(r"_++[^\W_]\w*(?<!_)$|__\w+__$|[a-z]{2,}+[A-Z][a-z]")
_PRODUCTS = re.compile(r"(?i)(?:node|next|vue|react|three|d3)\.js")
_OPERATION = re.compile(
    r"(?<![^\W_])([^\W_]++)( ?)([-+*/%<>=!&|^]{1,2}|[\u2013\u2212:._])\2(?=([^\W_]++)([-/:.]\d)?)"
)
_STATEMENT = re.compile(r"[ \t]++(?![-*•] |\d+[.)] )|#|//")
_LONGEST_LITERAL = 2000


@dataclass(frozen=True)
class Comparison:
    """Compares values under a grader's settings `exact`, `synonyms` and `any_order`."""

    exact: bool = False
    synonyms: Synonyms = ()
    any_order: bool = False

    def equal(self, found: Json, wanted: Json, field: str = "") -> bool:
        """Return whether two values say the same.

        `field` is the name of the field that holds them, which hints at what they are, such as a
        path or an amount.
        """
        if same(found, wanted):
            return True
        if isinstance(found, dict) and isinstance(wanted, dict):
            return found.keys() == wanted.keys() and self.covers(found, wanted)
        if isinstance(found, list) and isinstance(wanted, list):
            return len(found) == len(wanted) and self._same_items(found, wanted, field)
        if self.exact or any(isinstance(value, dict | list | None) for value in (found, wanted)):
            return False
        return self._equal_scalars(found, wanted, field)

    def covers(self, found: Json, wanted: dict[str, Json]) -> bool:
        """Return whether `found` is a mapping with at least the wanted values."""
        return isinstance(found, dict) and all(
            name in found and self.equal(found[name], value, name) for name, value in wanted.items()
        )

    def occurs(self, wanted: str, text: str) -> bool | None:
        """Return whether `wanted` is in the text as whole words: `paid` is not in `unpaid`.

        Return None if the text has 3.1 for 3.10, and does not show whether that is an amount or a
        version.
        """
        sought = _without_units(self._tokens(wanted))
        if self.exact or not any(
            token.text[-1].isalnum() or token.text[0].isalpha() for token in sought
        ):
            return wanted in text
        if kind := _code_kind(wanted):
            return _code_occurs(wanted, text, kind)
        if not _has_literals_of(wanted, text, whole=False) or _operators_differ(wanted, text):
            return False
        if wanted.endswith("$") and wanted.casefold() in text.casefold():  # as in R$
            return True
        layout = _LAYOUT - {token.text for token in sought}
        tokens = [token for token in self._tokens(text) if token.text not in layout]
        if any(token.is_number for token in sought):
            tokens = _without_units(tokens)
        first = sought[0]
        verdicts = {
            _match_tokens(tokens, start, sought, mark, whole=False)
            for mark in decimal_marks(f"{wanted} {text}")
            for start, token in enumerate(tokens)
            if token.text[0] == first.text[0] or (token.is_number and first.is_number)
        }
        return True if True in verdicts else None if None in verdicts else False

    def is_near(self, found: Json, wanted: Json) -> bool:
        """Return whether two values are so alike that the grader may be too strict."""
        if replace(self, exact=False, any_order=True).equal(found, wanted):
            return True
        if possible_numbers(found) and possible_numbers(wanted):
            share = Decimal("0.01")
            return any(
                is_within(a, b, share)
                for a in possible_numbers(found)
                for b in possible_numbers(wanted)
            )
        one, other = (
            " ".join(token.text for token in self._tokens(as_text(value)))
            for value in (found, wanted)
        )
        return max(len(one), len(other)) <= _LONGEST_NEAR and _is_alike(one, other)

    def nearest_in(self, text: str, wanted: str) -> str | None:
        """Return the first words of the text that nearly say what was wanted, if any do."""
        words, size = text[:20_000].split(), len(wanted.split())
        windows = (" ".join(words[at : at + size]) for at in range(len(words)))
        return next((window for window in windows if self.is_near(window, wanted)), None)

    def _same_items(self, found: list[Json], wanted: list[Json], field: str) -> bool:
        if not self.any_order:
            return all(self.equal(a, b, field) for a, b in zip(found, wanted, strict=True))
        # With both lists sorted, most items find their partner at the first try.
        left = sorted(found, key=as_text, reverse=True)
        for item in sorted(wanted, key=as_text):
            places = reversed(range(len(left)))
            at = next((at for at in places if self.equal(left[at], item, field)), None)
            if at is None:
                return False
            del left[at]
        return True

    def _equal_scalars(self, found: Json, wanted: Json, field: str) -> bool:
        one, other = as_text(found), as_text(wanted)
        is_text = isinstance(found, str) and isinstance(wanted, str)
        if is_text and all(isinstance(decoded(text), dict | list) for text in (one, other)):
            return same(decoded(one), decoded(other))
        if kinds := sorted(filter(None, {_code_kind(one, field), _code_kind(other, field)})):
            kind = "sql" if "sql" in kinds else kinds[0]
            return _normalise_code(one, kind) == _normalise_code(other, kind)
        if not (_has_literals_of(one, other, True) and _has_literals_of(other, one, True)):
            return False
        if _is_regrouped(one, other):
            return True
        if _operators_differ(one, other) or bool(_DEBIT.fullmatch(one)) != bool(
            _DEBIT.fullmatch(other)
        ):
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
        return any(_match_tokens(mine, 0, theirs, mark, whole=True) for mark in marks)

    def _tokens(self, text: str, role: Role | None = None) -> list[Token]:
        """Return the text's tokens, with each synonym replaced by the first of its group."""
        tokens = tokens_of(text, role)
        if not self._synonym_tokens:
            return tokens
        texts, at, result = [token.text for token in tokens], 0, []
        while at < len(tokens):
            for spelling, usual in self._synonym_tokens:
                if texts[at : at + len(spelling)] == spelling:
                    result += [replace(one, is_unit=tokens[at].is_unit) for one in usual]
                    at += len(spelling)
                    break
            else:
                result.append(tokens[at])
                at += 1
        return result

    @cached_property
    def _synonym_tokens(self) -> list[tuple[list[str], list[Token]]]:
        """Return the tokens of each synonym and of its replacement, the longest synonym first."""
        groups = [[*filter(None, map(tokens_of, group))] for group in self.synonyms]
        pairs = [([t.text for t in one], group[0]) for group in groups for one in group]
        return sorted(pairs, key=lambda pair: -len(pair[0]))


def _without_units(tokens: list[Token]) -> list[Token]:
    """Drop the unit tokens. Each number carries its unit, on whichever side that was written."""
    return [token for token in tokens if not token.is_unit]


def _match_tokens(
    tokens: list[Token], start: int, sought: list[Token], mark: str, whole: bool
) -> bool | None:
    """Return whether the sought tokens stand at `start`, or None if a number leaves that open.

    Words may be joined or split. `mark` is the decimal mark. If `whole`, no token may follow them.
    """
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
    """Return whether a number in a text counts as the wanted one.

    50 is in "50%" and in "$50", but $50 is not in "50 items".
    """
    if not wanted.unit:
        return same_number(found, replace(wanted, unit=found.unit), mark)
    may_be_money = found.unit or found.role == "amount" or re.search(r"[.,]\d\d$", found.text)
    return bool(may_be_money) and same_number(found, wanted, mark)


def _is_regrouped(one: str, other: str) -> bool:
    """Return whether two postcodes or phone numbers differ only in how finely they are grouped.

    A break may be added or dropped, but moving one makes another value.
    """
    if not all(_GROUPED_CODE.fullmatch(text.strip()) for text in (one, other)):
        return False
    groups = [re.findall(r"\d+", text) for text in (one, other)]
    mine, theirs = (set(accumulate(map(len, group))) for group in groups)
    return "".join(groups[0]) == "".join(groups[1]) and (mine <= theirs or theirs <= mine)


def _is_alike(one: str, other: str) -> bool:
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    return matcher.quick_ratio() >= 0.75 and matcher.ratio() >= 0.75


def holds_sequence(field: str, value: Json) -> bool:
    """Return whether a value holds, at any depth, a list whose order seems to have a meaning."""
    if isinstance(value, dict):
        return any(holds_sequence(name, item) for name, item in value.items())
    if not isinstance(value, list):
        return False
    return (len(value) > 1 and _is_sequence(field, value)) or any(
        holds_sequence(field, item) for item in value
    )


def _is_sequence(field: str, items: Json) -> bool:
    """Return whether a list's name, or items that are measurements, suggest that order matters."""
    is_measured = isinstance(items, list) and any(type(item) is float for item in items)
    return is_measured or not _SEQUENCES.isdisjoint(words(field))


def unknown_order(what: str, found: Json) -> Unknown:
    """Return the Unknown to raise when only a list's order differs, and `any_order` is not set."""
    return Unknown(
        f"{what} {quoted(found)}, with the expected items in another order. Say whether that "
        "counts: give the grader `any_order: true` or `any_order: false`"
    )


def _code_kind(text: str, field: str = "") -> _CodeKind | None:
    """Return what sort of code a text is, or None for prose, which may still quote some code."""
    if _SQL.match(text):
        return "sql"
    is_sentence = _SENTENCE.search(_STRING.sub("", text))
    if _COMMAND.match(text) and not (is_sentence and text.rstrip().endswith((".", "!", "?"))):
        return "command"
    if not _VERBATIM_FIELDS.isdisjoint(words(field)[-1:]):
        return "command"
    if is_sentence:  # it may be code with comments, or a document that quotes code
        lines = list(filter(str.strip, text.splitlines()))
        coded = sum(bool(_STATEMENT.match(line) or _SOURCE.search(line)) for line in lines)
        return "source" if len(lines) > 1 and 2 * coded > len(lines) else None
    is_url = "://" in text.partition(" ")[0]
    return "source" if _INDENTED.search(text) or (not is_url and _SOURCE.search(text)) else None


def _normalise_code(text: str, kind: _CodeKind) -> str:
    """Return code without its insignificant spacing, and SQL in lower case too."""
    if kind == "sql":
        return _outside_strings(text.strip().rstrip("; "), kind)
    lines = []
    for line in filter(str.strip, textwrap.dedent(text.replace("\r\n", "\n")).split("\n")):
        code = line.lstrip()
        lines.append(line[: len(line) - len(code)] + _outside_strings(code.rstrip(), kind))
    return "\n".join(lines)


def _outside_strings(text: str, kind: _CodeKind) -> str:
    """Normalise the parts of a piece of code that lie outside its string literals."""
    parts = _STRING.split(text)
    for at, part in enumerate(parts):
        if at % 2 == 0:
            part = re.sub(r"\s+", " ", part.casefold() if kind == "sql" else part)
            part = part.replace("≥", ">=").replace("≤", "<=").replace("≠", "!=")
            if kind != "command":  # a shell splits at each space
                part = _PUNCTUATION.sub(r"\1", _OPERATOR.sub(r"\1", part))
            parts[at] = part
        elif kind != "sql" and not re.search(r"""["'$`\\]""", part[1:-1]):
            parts[at] = f'"{part[1:-1]}"'
    return "".join(parts)


def _code_occurs(wanted: str, text: str, kind: _CodeKind) -> bool:
    """Return whether the code stands in the text, and not as part of a longer name."""
    sought = _normalise_code(wanted, kind)
    if "\n" not in sought:
        return _occurs_whole(sought, _normalise_code(text, kind)) or _occurs_whole(
            wanted.strip(), text
        )
    # A block may be quoted at any depth, as long as its lines keep their places.
    lines, first, size = (
        _normalise_code(text, kind).split("\n"),
        sought.split("\n")[0],
        sought.count("\n"),
    )
    return any(
        textwrap.dedent("\n".join(lines[at : at + size + 1])) == sought
        for at, line in enumerate(lines)
        if line.lstrip() == first.lstrip()
    )


def _occurs_whole(sought: str, text: str) -> bool:
    """Return whether `sought` is in the text, other than as part of a longer name or path."""
    before = r"(?<![\w.-])" if re.match(r"[\w./~-]", sought) else ""
    after = r"(?!\w|[.-]\w)" if re.match(r"\w", sought[-1:]) else ""
    return bool(re.search(before + re.escape(sought) + after, text))


def _has_literals_of(wanted: str, text: str, whole: bool) -> bool:
    """Return whether the text has each address, URL, path, flag and key of `wanted`, as spelt.

    Unless `whole`, a file may be inside a folder, and a URL or a folder may continue.
    """
    if "@" in wanted and not _emails(wanted) <= _emails(text):
        return False
    if not (sought := set(_literals(wanted))):
        return True
    chunks = set(map(_normalise_url, _chunks(text)))
    if whole:
        return sought <= chunks
    joined = " ".join({*chunks, *(chunk.replace("//www.", "//") for chunk in chunks)})
    return all(_occurs_whole(literal, joined) for literal in sought - chunks)


def _emails(text: str) -> set[str]:
    return set(_EMAIL.findall(text.casefold()))


def _chunks(text: str) -> Iterator[str]:
    """Yield the runs of text between spaces, quotes and brackets, without closing punctuation."""
    for chunk in _CHUNK.findall(text):
        chunk = chunk.strip("*") if chunk.startswith("**") and "/" not in chunk[:3] else chunk
        yield chunk.rstrip(".:!?") or chunk


def _literals(text: str) -> Iterator[str]:
    """Yield the chunks that must match exactly: URLs, paths, flags, identifiers and keys."""
    for chunk in _chunks(text):
        if _PRODUCTS.fullmatch(chunk) or ("@" in chunk and "/" not in chunk):
            continue
        start = chunk[:_LONGEST_LITERAL]
        is_address = _URL.match(start) or _HOST.fullmatch(start)
        if is_address or _PATH.match(start) or _IDENTIFIER.match(start) or _is_key(start):
            yield _normalise_url(chunk)


def _is_key(chunk: str) -> bool:
    """Return whether a chunk looks like a random token.

    Such a token mixes both cases with digits and, unless it is long, holds no word as iPhone15
    does.
    """
    if len(chunk) < 6 or not re.fullmatch(r"[A-Za-z\d_+/=-]+", chunk):
        return False
    is_mixed = re.search(r"[a-z]\d*+[A-Z]", chunk) and re.search(r"\d", chunk)
    return bool(is_mixed) and (len(chunk) >= 16 or not re.search("[a-z]{3}", chunk))


def _normalise_url(chunk: str) -> str:
    """Return a URL with its scheme and host in lower case, and any other chunk as it is."""
    if found := _URL.match(chunk) or _HOST.fullmatch(chunk):
        rest = re.sub(r"(?:%[89A-Fa-f][\dA-Fa-f])+", lambda code: unquote(code[0]), found[2] or "")
        return found[1].lower().removeprefix("www.") + ("" if rest == "/" else rest)
    return chunk


def _operators_differ(one: str, other: str) -> bool:
    """Return whether the texts join the same operands with different signs, as 1/2 and 1-2 do.

    In an address or a date those signs are only punctuation, and do not count.
    """
    if not (mine := _operators_by_operands(one)):
        return False
    theirs = _operators_by_operands(other)
    return any(mine[pair].isdisjoint(theirs[pair]) for pair in mine.keys() & theirs.keys())


def _operators_by_operands(text: str) -> dict[tuple[str, str], set[str]]:
    """Return the signs that stand between each pair of operands in the text."""
    found: dict[tuple[str, str], set[str]] = {}
    for match in _OPERATION.finditer(text):
        left, space, sign, right, goes_on = match.groups()
        if left.isdecimal() and right.isdecimal():
            is_date = goes_on or re.match(
                r"\d[-/.]", text[max(0, match.start() - 2) : match.start()]
            )
            counts = not is_date and sign != "."
        else:
            is_spaced_operand = space and right.isdecimal()
            counts = left.islower() and (right.islower() or bool(is_spaced_operand))
        if counts:
            sign = "-" if sign in "\u2013\u2212" else sign
            found.setdefault((left, right), set()).add(sign)
    return found
