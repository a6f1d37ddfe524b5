"""Rules out most text quickly, before a slow pattern has to search it.

pydantic's regex engine is many times faster than `re`. But it only tells whether there is a match,
and it cannot look ahead or behind.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from pydantic_core import SchemaValidator, core_schema

_LOOKAROUND = re.compile(r"\(\?<?[=!](?:[^()]|\([^()]*\))*\)")
# The engine's own classes cover Unicode, which makes a repeated one too large for it.
_IN_ASCII = {r"\w": "[[:word:]]", r"\W": "[[:^word:]]", r"\b": r"(?-u:\b)"}


@lru_cache(maxsize=64)
def hint_matcher(*hints: str) -> Callable[[str | bytes], bool]:
    """Return a function that tests text for any of these patterns, in any letter case."""
    schema = core_schema.str_schema(pattern=f"(?i){'|'.join(hints)}", regex_engine="rust-regex")
    return SchemaValidator(schema).isinstance_python


def prefilter(*patterns: str) -> Callable[[str], bool]:
    """Return a function that is False for a text only if no line of it matches any of these.

    They are patterns for `re`. Without their lookarounds they can only match more.
    """
    loose = _LOOKAROUND.sub("", f"(?m){'|'.join(patterns)}")
    hint = re.sub(r"\\.", lambda escape: _IN_ASCII.get(escape[0], escape[0]), loose)
    return lambda text: not text.isascii() or hint_matcher(hint)(text)
