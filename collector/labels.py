"""Whose conversation a trace is, and the application's own attributes on it."""

from collections.abc import Iterator
from functools import lru_cache

from afterrun.collector.attributes import mapping, text, under
from afterrun.collector.dialects import DIALECTS
from afterrun.collector.parts import joined
from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import Timeline
from afterrun.model.spans import Attributes, Span

SESSION_KEYS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id", "conversation.id"),
    *("gcp.vertex.agent.session_id", "mlflow.trace.session"),
)
USER_KEYS = ("user.id", "enduser.id", "langfuse.user.id", "mlflow.trace.user", "gen_ai.user.id")

# Where a convention has no field for them, applications use these names by habit.
_SESSION_NAMES = ("session_id", "sessionId", "thread_id", "threadId", "conversation_id")
_USER_NAMES = ("user_id", "userId")
_METADATA = tuple(key for dialect in DIALECTS for key in dialect.metadata)
_METADATA_PREFIXES = tuple(f"{key}." for key in _METADATA)
_NOT_CUSTOM = (
    *(prefix for dialect in DIALECTS for prefix in dialect.prefixes),
    *SESSION_KEYS,
    *USER_KEYS,
    *("telemetry.", "server.", "service.name", "service.instance.id", "otel.", "error.type"),
    *("ls_", "lc_", "LANGSMITH_", "LANGCHAIN_"),
)
# On a model call's span these describe the request to the provider, not the application's.
_TRANSPORT = ("http.", "url.", "network.", "user_agent.")


def session_in(places: list[Attributes]) -> str | None:
    return first_in(places, SESSION_KEYS) or _by_habit(places, _SESSION_NAMES)


def user_in(places: list[Attributes]) -> str | None:
    return first_in(places, USER_KEYS) or _by_habit(places, _USER_NAMES)


def first_in(places: list[Attributes], keys: tuple[str, ...]) -> str | None:
    for place in places:
        # Logfire scrubs whatever is named like a session, which would join everyone's into one.
        if not place.keys().isdisjoint(keys) and (found := joined(None, text(place, *keys))):
            return found
    return None


def _by_habit(places: list[Attributes], names: tuple[str, ...]) -> str | None:
    has_metadata = any(map(_is_metadata, set().union(*places)))
    return first_in(list(map(_own, places)) if has_metadata else places, names)


def places_in(timeline: Timeline) -> list[Attributes]:
    """Everywhere that a label can stand, from the root down."""
    events = [event.attributes for span in timeline.spans for event in span.events]
    return [*(span.attributes for span in timeline.spans), *events, timeline.spans[0].resource]


def custom_attributes(timeline: Timeline, resource: Attributes) -> Attributes:
    keys = set(resource).union(*(span.attributes for span in timeline.spans))
    if not any(map(_is_custom, keys)) and not any(map(_is_metadata, keys)):
        return {}
    model_calls = {placed.span.span_id for placed, _ in timeline.of_kind(ModelCall)}

    def of(span: Span) -> Attributes:
        if span.span_id not in model_calls:
            return span.attributes
        return {k: v for k, v in span.attributes.items() if not k.startswith(_TRANSPORT)}

    def weakest_first() -> Iterator[Attributes]:
        yield resource
        bare = {p.span.span_id for p in timeline.steps if p.dialect.bare_attributes}
        for placed in reversed(timeline.steps):
            if not placed.dialect.bare_attributes:
                # Frameworks add metadata of their own to the steps inside.
                yield _own(of(placed.span)) if placed.outermost else of(placed.span)
        if timeline.spans[0].span_id not in bare:
            yield _own(of(timeline.spans[0]))

    merged = {key: value for place in weakest_first() for key, value in place.items()}
    return {key: value for key, value in merged.items() if _is_custom(key)}


@lru_cache(maxsize=4096)
def _is_custom(key: str) -> bool:
    return not key.startswith(_NOT_CUSTOM)


@lru_cache(maxsize=4096)
def _is_metadata(key: str) -> bool:
    return key in _METADATA or key.startswith(_METADATA_PREFIXES)


def _own(attributes: Attributes) -> Attributes:
    """With what a framework passed on as metadata under its plain names."""
    if not any(map(_is_metadata, attributes)):
        return attributes
    # LiteLLM writes every field that it knows of, most of them empty.
    passed_on = {k: v for k, v in under(attributes, *_METADATA_PREFIXES).items() if v != ""}
    for key in _METADATA:
        passed_on |= mapping(attributes.get(key))
    return passed_on | attributes if passed_on else attributes
