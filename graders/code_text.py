"""Text whose letter case and punctuation count: code, commands, paths, URLs and keys."""

import re
import textwrap
from collections.abc import Iterator
from typing import Literal
from urllib.parse import unquote

from afterrun.model.naming import word_set, words

Kind = Literal["sql", "command", "source"]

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
_JOINT = re.compile(
    r"(?<![^\W_])([^\W_]++)( ?)([-+*/%<>=!&|^]{1,2}|[\u2013\u2212:._])\2(?=([^\W_]++)([-/:.]\d)?)"
)
_STATEMENT = re.compile(r"[ \t]++(?![-*•] |\d+[.)] )|#|//")
_LONGEST_LITERAL = 2000


def kind_of(text: str, field: str = "") -> Kind | None:
    """Return what sort of code a text is, or None for prose, which may still quote some."""
    if _SQL.match(text):
        return "sql"
    is_sentence = _SENTENCE.search(_STRING.sub("", text))
    if _COMMAND.match(text) and not (is_sentence and text.rstrip().endswith((".", "!", "?"))):
        return "command"
    if not _VERBATIM_FIELDS.isdisjoint(words(field)[-1:]):
        return "command"
    if is_sentence:  # it may be a comment, or a document that quotes some code
        lines = list(filter(str.strip, text.splitlines()))
        coded = sum(bool(_STATEMENT.match(line) or _SOURCE.search(line)) for line in lines)
        return "source" if len(lines) > 1 and 2 * coded > len(lines) else None
    is_url = "://" in text.partition(" ")[0]
    return "source" if _INDENTED.search(text) or (not is_url and _SOURCE.search(text)) else None


def normalised(text: str, kind: Kind) -> str:
    """Return code without the spacing, and SQL without the letter case, that changes nothing."""
    if kind == "sql":
        return _outside_strings(text.strip().rstrip("; "), kind)
    lines = []
    for line in filter(str.strip, textwrap.dedent(text.replace("\r\n", "\n")).split("\n")):
        code = line.lstrip()
        lines.append(line[: len(line) - len(code)] + _outside_strings(code.rstrip(), kind))
    return "\n".join(lines)


def code_occurs(wanted: str, text: str, kind: Kind) -> bool:
    """Return whether the code stands in the text, and not as part of a longer name."""
    sought = normalised(wanted, kind)
    if "\n" not in sought:
        return _stands_in(sought, normalised(text, kind)) or _stands_in(wanted.strip(), text)
    # A block may be quoted at any depth, as long as its lines keep their places.
    lines, first, size = (
        normalised(text, kind).split("\n"),
        sought.split("\n")[0],
        sought.count("\n"),
    )
    return any(
        textwrap.dedent("\n".join(lines[at : at + size + 1])) == sought
        for at, line in enumerate(lines)
        if line.lstrip() == first.lstrip()
    )


def has_literals_of(wanted: str, text: str, whole: bool) -> bool:
    """Return whether the text has each address, URL, path, flag and key of `wanted`, as spelt.

    Unless `whole`, a file may stand in a folder, and a URL or a folder may go on.
    """
    if "@" in wanted and not _emails(wanted) <= _emails(text):
        return False
    if not (sought := set(_literals(wanted))):
        return True
    chunks = set(map(_spelled, _chunks(text)))
    if whole:
        return sought <= chunks
    joined = " ".join({*chunks, *(chunk.replace("//www.", "//") for chunk in chunks)})
    return all(_stands_in(literal, joined) for literal in sought - chunks)


def joints_clash(one: str, other: str) -> bool:
    """Return whether two operands are joined by different signs, as in 1/2 and 1-2.

    The same signs are mere punctuation in an address or a date.
    """
    if not (mine := _joints(one)):
        return False
    theirs = _joints(other)
    return any(mine[pair].isdisjoint(theirs[pair]) for pair in mine.keys() & theirs.keys())


def _outside_strings(text: str, kind: Kind) -> str:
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


def _stands_in(sought: str, text: str) -> bool:
    before = r"(?<![\w.-])" if re.match(r"[\w./~-]", sought) else ""
    after = r"(?!\w|[.-]\w)" if re.match(r"\w", sought[-1:]) else ""
    return bool(re.search(before + re.escape(sought) + after, text))


def _emails(text: str) -> set[str]:
    return set(_EMAIL.findall(text.casefold()))


def _chunks(text: str) -> Iterator[str]:
    for chunk in _CHUNK.findall(text):
        chunk = chunk.strip("*") if chunk.startswith("**") and "/" not in chunk[:3] else chunk
        yield chunk.rstrip(".:!?") or chunk


def _literals(text: str) -> Iterator[str]:
    for chunk in _chunks(text):
        if _PRODUCTS.fullmatch(chunk) or ("@" in chunk and "/" not in chunk):
            continue
        start = chunk[:_LONGEST_LITERAL]
        is_address = _URL.match(start) or _HOST.fullmatch(start)
        if is_address or _PATH.match(start) or _IDENTIFIER.match(start) or _is_key(start):
            yield _spelled(chunk)


def _is_key(chunk: str) -> bool:
    """A random token mixes both cases with digits, and holds no word as iPhone15 does."""
    if len(chunk) < 6 or not re.fullmatch(r"[A-Za-z\d_+/=-]+", chunk):
        return False
    is_mixed = re.search(r"[a-z]\d*+[A-Z]", chunk) and re.search(r"\d", chunk)
    return bool(is_mixed) and (len(chunk) >= 16 or not re.search("[a-z]{3}", chunk))


def _spelled(chunk: str) -> str:
    """The scheme and the host of a URL have no letter case."""
    if found := _URL.match(chunk) or _HOST.fullmatch(chunk):
        rest = re.sub(r"(?:%[89A-Fa-f][\dA-Fa-f])+", lambda code: unquote(code[0]), found[2] or "")
        return found[1].lower().removeprefix("www.") + ("" if rest == "/" else rest)
    return chunk


def _joints(text: str) -> dict[tuple[str, str], set[str]]:
    found: dict[tuple[str, str], set[str]] = {}
    for match in _JOINT.finditer(text):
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
