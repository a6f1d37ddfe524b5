"""The marks that redaction leaves in place of values, such as `redacted-card-kqzhwmbdxrta`."""

import re

from afterrun.model.values import Json, as_text

MARK_START = "redacted-"
MARK = re.compile(rf"{MARK_START}(?P<kind>[a-z]+)-[a-z]{{12}}(?:@example\.invalid)?")
WAS_NUMBER = "afterrun.redacted_number."
"""With a mark after it, the attribute that says that the mark replaced a JSON number."""


def holds_mark(value: Json) -> bool:
    return MARK.search(as_text(value)) is not None


def kind_of(mark: str) -> str:
    """`card`, `key`, `email`, `phone`, or `value` for a field or pattern that the user named."""
    return mark.split("-")[1]


def with_check_digit(digits: str) -> str:
    """Appends the Luhn digit that card numbers end in."""
    doubled = (sum(divmod(int(d) * (2 - at % 2), 10)) for at, d in enumerate(reversed(digits)))
    return f"{digits}{-sum(doubled) % 10}"
