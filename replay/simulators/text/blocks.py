"""Takes a result out of what MCP puts around it, and puts it back.

The collector has taken off the content blocks by now, and kept `structuredContent` where there was
one. That must be an object, so servers put any other value under one key.
"""

from collections.abc import Iterable

from afterrun.model.values import Json

WRAPPER_KEYS = ("result", "content")


def wrapper_key(results: Iterable[Json]) -> str:
    """Return the one key under which these results hold a text or a list, or else ""."""
    objects = [result for result in results if isinstance(result, dict)]
    for key in WRAPPER_KEYS:
        if objects and all(unwrapped(result, key) is not result for result in objects):
            return key
    return ""


def unwrapped(result: Json, key: str) -> Json:
    """Return what a result holds under the key. A refusal is not wrapped, and stays as it is."""
    is_wrapped = isinstance(result, dict) and list(result) == [key]
    return result[key] if is_wrapped and isinstance(result[key], str | list) else result


def wrapped(value: Json, key: str) -> Json:
    return {key: value} if key else value
