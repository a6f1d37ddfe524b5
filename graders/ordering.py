"""Whether the order of a list's items counts, where a grader's `any_order` does not say."""

from afterrun.errors import Unknown
from afterrun.model.naming import word_set, words
from afterrun.model.values import Json, quoted

_SEQUENCES = word_set(
    "steps stops route waypoints legs segments flights itinerary ranking rank queue playlist "
    "tracks sequence ordering sort priority priorities argv args arguments command cmd commands "
    "path lines rows columns coordinates coords position point range size shape vector"
)


def is_sequence(field: str, items: Json) -> bool:
    """Return whether the name, or items that are measurements, suggest that order is meaning."""
    is_measured = isinstance(items, list) and any(type(item) is float for item in items)
    return is_measured or not _SEQUENCES.isdisjoint(words(field))


def holds_sequence(field: str, value: Json) -> bool:
    if isinstance(value, dict):
        return any(holds_sequence(name, item) for name, item in value.items())
    if not isinstance(value, list):
        return False
    return (len(value) > 1 and is_sequence(field, value)) or any(
        holds_sequence(field, item) for item in value
    )


def only_order_differs(what: str, found: Json) -> Unknown:
    return Unknown(
        f"{what} {quoted(found)}, with the expected items in another order. Say whether that "
        "counts: give the grader `any_order: true` or `any_order: false`"
    )
