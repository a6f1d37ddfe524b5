"""Templates, and how values are written in them. Every value is escaped: no template marks one
as safe."""

import hashlib
import re
from datetime import UTC, datetime
from difflib import unified_diff
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_json

from afterrun.model import values as words
from afterrun.model.outcome import Difference
from afterrun.model.transcript import how_it_ended
from afterrun.model.values import Json, decoded, quoted

STATIC = Path(__file__).with_name("static")
UNKNOWN = "\N{EN DASH}"


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def url(path: str, name: str | None = None, /, **query: object) -> str:
    """With no part of the query that is empty."""
    given = {key: value for key, value in query.items() if value not in (None, "", [])}
    tail = "" if name is None else f"/{quote(name, safe='')}"
    return f"{path}{tail}{'?' * bool(given)}{urlencode(given, doseq=True)}"


def laid_out(value: Json) -> str:
    """Many tools answer with JSON inside a string."""
    inner = decoded(value)
    value = inner if isinstance(inner, dict | list) else value
    return value if isinstance(value, str) else to_json(value, indent=2).decode()


def diff_lines(change: Difference) -> list[str]:
    """Of a large value, only the lines that differ and those around them."""

    def lines(value: Json) -> list[str]:
        return to_json(value, indent=1).decode().split("\n")

    old = lines(change.before) if change.before_seen else ["(never seen)"]
    new = lines(change.after) if change.after_known else ["(written; the result is not known)"]
    old, new = old * (change.kind != "created"), new * (change.kind != "deleted")
    return list(unified_diff(old, new, n=2, lineterm=""))[2:]


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return f"${amount:,.{2 if amount >= 1 or not amount else 4 if amount >= 0.001 else 6}f}"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if ms < 1000:
        return f"{ms:.{1 if ms < 10 else 0}f} ms"
    return f"{ms / 1000:.1f} s" if ms < 120_000 else f"{ms / 60_000:,.0f} min"


def rate(share: float | None) -> str:
    """Never rounds a failure away, nor a pass."""
    if share is None:
        return UNKNOWN
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def moment(time: datetime | None) -> str:
    return UNKNOWN if time is None else f"{time.astimezone(UTC):%Y-%m-%d %H:%M}"


def for_a_field(time: datetime | None) -> str | None:
    return time.astimezone(UTC).isoformat(timespec="seconds")[:19] if time else None


def _sentence(text: str) -> str:
    """A path, an id or a tool's name keeps its letters."""
    return text[:1].upper() + text[1:] if re.match(r"[a-z']+[,:]?(\s|$)", text) else text


def _visible(value: object) -> object:
    """Marks that reorder text could make a call look like another."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return words.escape_controls(value.replace("\r\n", "\n"))
    return "" if value is None else value


@cache
def _asset(name: str) -> str:
    return f"/static/{name}?{hashlib.sha256((STATIC / name).read_bytes()).hexdigest()[:8]}"


@cache
def _environment() -> Environment:
    here = Path(__file__).parent
    environment = Environment(
        loader=FileSystemLoader([here / "templates", STATIC]),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"url": url, "asset": _asset, "zip": zip}
    own = (laid_out, diff_lines, dollars, duration, rate, moment, for_a_field, quoted)
    shared = (words.one_line, words.short_id, words.pluralize, how_it_ended)
    environment.filters |= {one.__name__: one for one in (*own, *shared)}
    environment.filters |= {"sentence": _sentence, "commas": "{:,}".format}
    return environment
