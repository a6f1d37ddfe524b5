"""Turns the text of a search into a SQL condition on transcripts.

People type and paste text in another form than it is stored in. So letter case, the kind of
quotation mark and the kind of white space make no difference, and a redacted value is found by its
real one.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from afterrun.errors import AfterrunError

Spellings = Callable[[str], list[str]]
"""Returns the forms in which redaction may have stored a text."""

_MAX_WORDS = 300
_NARROWING_WORDS = 4
_SHORTEST_PREFIX = 8  # A short word such as "bad" is also the start of some ids.

_QUOTES = "\"'\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u02bc"
_TERM = re.compile('"([^"]+)"|[\u201c\u201e]([^\u201c\u201d]+)[\u201c\u201d]|«([^»]+)»|(\\S+)')
# Tools' arguments and results are JSON, which escapes line breaks and quotation marks.
_ANY_SPACE = r"(?:[\s\p{Z}]|\\+[nrt])+"
_ANY_QUOTE = rf"\\*[{_QUOTES}]"

_TEXTS = (
    "(SELECT transcript_id, lower(content) AS text FROM internal.messages WHERE {0} UNION ALL"
    " SELECT transcript_id, lower(arguments::VARCHAR) FROM internal.tool_calls WHERE {0})"
)


class Condition(NamedTuple):
    sql: str
    parameters: list[object]


def text_condition(text: str, spellings: Spellings, read: str) -> Condition:
    """Return the condition that a transcript has this text as an id, or holds all its words.

    Only the messages and tool calls that meet the condition `read` are searched.
    """
    text, texts = text.strip(), _TEXTS.format(read)
    terms = _terms(text)
    if len(terms) > _MAX_WORDS:
        raise AfterrunError(
            f"a search has at most {_MAX_WORDS} different words. Shorten it, or put it in quotes."
        )

    def forms(typed: str) -> list[str]:
        stored = [*spellings(typed), *spellings(typed.lower())]
        composed = [unicodedata.normalize(form, typed) for form in ("NFC", "NFD")]
        return list({one.lower(): one for one in stored + composed}.values())

    tests = [_is_named(one) for one in dict.fromkeys([*forms(text), *forms(text.strip(_QUOTES))])]
    if terms:
        tests.append(_holds_all(texts, [forms(term) for term in terms]))
    if len(terms) > 1:  # One redacted value, such as a card's number, may be several words.
        for one in spellings(text)[1:]:
            tests.append(_holds_all(texts, [[term] for term in _terms(one)]))
    return _joined(" OR ", tests)


def _terms(text: str) -> list[str]:
    """Return the words and quoted phrases, the longest first."""
    found = ("".join(groups).strip().strip(_QUOTES) for groups in _TERM.findall(text))
    return sorted(dict.fromkeys(filter(str.strip, found)), key=len, reverse=True)


def _is_named(name: str) -> Condition:
    test = "starts_with(lower(id), lower(?))" if len(name) >= _SHORTEST_PREFIX else "id = ?"
    return Condition(f"{test} OR lower(?) IN (lower(session_id), lower(user_id))", [name, name])


def _holds_all(texts: str, terms: list[list[str]]) -> Condition:
    """Return the condition that a transcript holds each term, in any of its forms."""
    tests = [_joined(" OR ", [_holds(form) for form in forms]) for forms in terms]
    any_term = _joined(" OR ", tests)
    read = any_term
    if len(terms) > 2 * _NARROWING_WORDS:
        # Each word is another pass over the text, so the longest ones choose what the rest read.
        first = _holds_all(texts, terms[:_NARROWING_WORDS])
        read = Condition(f"transcript_{first.sql}", first.parameters)
    return Condition(
        f"id IN (SELECT transcript_id FROM {texts} WHERE {read.sql}"
        f" GROUP BY ALL HAVING {' AND '.join(f'bool_or({test.sql})' for test in tests)})",
        read.parameters + any_term.parameters,
    )


def _holds(term: str) -> Condition:
    words = [re.split(f"[{_QUOTES}]", word) for word in term.split()]
    longest = max((piece for word in words for piece in word), key=len)
    if longest == term:
        return Condition("contains(text, lower(?))", [term])
    pattern = _ANY_SPACE.join(_ANY_QUOTE.join(map(re.escape, word)) for word in words)
    return Condition(
        "contains(text, lower(?)) AND regexp_matches(text, ?, 'i')", [longest, pattern]
    )


def _joined(operator: str, tests: list[Condition]) -> Condition:
    parameters = [value for test in tests for value in test.parameters]
    return Condition(f"({operator.join(f'({test.sql})' for test in tests)})", parameters)
