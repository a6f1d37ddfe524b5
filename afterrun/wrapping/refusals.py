"""Turns a refusal's words into the exception that the real tool raises, which is what the agent's
own code catches. It is an `afterrun.ToolError` as well."""

from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from afterrun.errors import ToolError
from afterrun.wrapping.functions import Tool
from afterrun.wrapping.raise_sites import UNKNOWN, Site, raise_sites


class UntypedRefusal(ToolError):
    """Nothing tells what the real tool raises, so the agent cannot be expected to catch this."""

    tool: str

    @property
    def advice(self) -> str:
        return (
            f"{self.tool} refused ({self}), and its source does not tell which exception that is. "
            "Name it with @afterrun.tool(raises=...)."
        )


def refusal(tool: Tool, name: str, arguments: dict[str, Any], words: str) -> Exception:
    if isinstance(tool.raises, type):
        sites = [
            s for s in raise_sites(tool.function, arguments) if issubclass(s.kind, tool.raises)
        ]
        sites = sites or [Site(tool.raises, [UNKNOWN], {}, [])]
    elif tool.raises:
        return _as_tool_error(tool.raises(words))
    else:
        sites = raise_sites(tool.function, arguments)
    if not sites:
        untyped = UntypedRefusal(words)
        untyped.tool = name
        return untyped
    site = max(sites, key=lambda site: _likeness(site, words))
    if (exact := _as_written(site, words)) is not None:
        return _as_tool_error(exact)
    return _as_tool_error(_saying(site, words), words)


def _likeness(site: Site, words: str) -> tuple[int, float]:
    if (exact := _as_written(site, words)) is not None:
        return 3, len(str(exact))
    if site.kind.__name__ in words:
        return 2, len(site.kind.__name__)
    written = "".join(site.words)
    if all(piece in words for piece in site.words):
        return 1, len(written)
    return 0, SequenceMatcher(None, written, words).ratio()


def _as_written(site: Site, words: str) -> Exception | None:
    """The very exception of this site, if the refusal repeats it.

    A trace may hold it inside a framework's own words, which the framework will add again.
    """
    if any(value is UNKNOWN for value in (*site.args, *site.kwargs.values())):
        return None
    with suppress(Exception):  # the user's constructor
        error = site.kind(*site.args, **site.kwargs)
        if str(error) == words or (" " in str(error) and str(error) in words):
            return error
    return None


def _saying(site: Site, words: str) -> Exception:
    def filled(value: Any) -> Any:
        return words if value is UNKNOWN or (type(value) is str and value in site.words) else value

    with suppress(Exception):
        return site.kind(*map(filled, site.args), **{k: filled(v) for k, v in site.kwargs.items()})
    error = site.kind.__new__(site.kind)
    error.args = (words,)
    return error


def _as_tool_error(error: Exception, words: str | None = None) -> Exception:
    try:
        kind = _with_tool_error(type(error))
        both = kind.__new__(kind, *error.args)
    except TypeError:  # a class that cannot be subclassed
        return error
    both.args = error.args
    vars(both).update(vars(error), _afterrun_words=words or str(error))
    return both


def _with_tool_error(kind: type[Exception]) -> type[Exception]:
    if issubclass(ToolError, kind):
        kind = ToolError
    bases = (kind,) if issubclass(kind, ToolError) else (kind, ToolError)
    members = {"__module__": kind.__module__, "__str__": lambda self: self._afterrun_words}
    return type(kind.__name__, bases, members)
