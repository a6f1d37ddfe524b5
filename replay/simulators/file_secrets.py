"""Finds the passwords and keys that files and the output of commands assign to a name."""

import re
from collections.abc import Iterator

from afterrun.model.transcript import MARK_PREFIX
from afterrun.model.values import Json, leaves

_NAME = r"(?:password|passwd|passphrase|(?<![a-z])pass|_pwd|secret|token|key|credentials?|salt)"
_QUOTED = r"""(?P<quote>["'])(?P<quoted>(?:(?!(?P=quote)).){1,500})(?P=quote)"""
_IN_ENVIRONMENT = re.compile(
    rf"(?P<name>{_NAME.upper()})="
    rf"""(?:{_QUOTED}|(?P<bare>[^\s"'`(\\]{{1,500}})(?![^\s"'\\]))"""
)
_IN_SETTINGS = re.compile(
    rf"""(?i)(?P<name>{_NAME})["']?[ \t]*[:=][ \t]*(?:{_QUOTED}|(?P<bare>[^\s"']{{1,500}}))"""
)
_IN_CODE = re.compile(rf"""(?i)(?P<name>{_NAME})["']?(?:: ?str(?:ing)?)? ?[:=] ?{_QUOTED}""")
_IN_URL = re.compile(r"://[^\s/:@]{0,100}:(?P<bare>[^\s/@]{1,500})@")
_SETTINGS_FILE = re.compile(
    r"(?:\.(?:env\b.*|ya?ml|json|toml|ini|cfg|conf|properties|tfvars|\w+rc)|\bcredentials)$"
)
_NO_SECRET = re.compile(
    rf"[$%{{<\[|>!&*/.~].*|.*(?:\{{|://|{MARK_PREFIX}).*|credential-\d+"
    r"|(?i:true|false|null|none|yes|no),?"
)
_MIN_KEY_LENGTH = 16
_MIN_UNIQUE_LENGTH = 8


def secrets_in(document: dict[str, Json]) -> Iterator[tuple[str, str]]:
    """Yield each secret in a task's files and calls, after the text that has to stand before it.

    That text is empty for a secret that can be replaced anywhere. A password such as `postgres`
    cannot, or the code would no longer run.
    """
    seed = document.get("seeds", {}).get("files", {})
    for part in ("files", "reformatted", "lines"):
        for path, content in seed.get(part, {}).items():
            if _SETTINGS_FILE.search(path):
                yield from _found(_IN_SETTINGS, content)
    everything = [seed, *(document.get(k) for k in ("recorded", "reference", "history"))]
    yield from _found(_IN_ENVIRONMENT, everything)
    if seed:
        yield from _found(_IN_URL, everything)
        yield from (one for one in _found(_IN_CODE, everything) if not one[0])


def _found(pattern: re.Pattern[str], value: Json) -> Iterator[tuple[str, str]]:
    for text in (leaf for leaf in leaves(value) if isinstance(leaf, str)):
        for match in pattern.finditer(text):
            group = "quoted" if match.groupdict().get("quoted") else "bare"
            secret, name = match[group], match.groupdict().get("name", "").lower()
            is_unique = _looks_generated(secret)
            # Most keys and tokens name an entry or a word.
            is_plain = name in ("key", "token") and not (
                is_unique and len(secret) >= _MIN_KEY_LENGTH and " " not in secret
            )
            if not is_plain and not _NO_SECRET.fullmatch(secret):
                at = match.start()
                start = at - len(re.split(r"\W", text[max(at - 100, 0) : at])[-1])
                yield "" if is_unique else text[start : match.start(group)], secret


def _looks_generated(text: str) -> bool:
    is_mixed = re.search(r"\d[^\W\d_]|[^\W\d_]\d|\w[!#$%&*+^]", text)
    return len(text) >= _MIN_UNIQUE_LENGTH and bool(is_mixed)
