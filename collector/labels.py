"""Whose conversation a trace is, and the application's own attributes on it."""

from collections.abc import Iterator

from afterrun.collector.attributes import mapping, text, under
from afterrun.collector.dialects import DIALECTS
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
    return first_in(places, SESSION_KEYS) or first_in(list(map(_own, places)), _SESSION_NAMES)


def user_in(places: list[Attributes]) -> str | None:
    return first_in(places, USER_KEYS) or first_in(list(map(_own, places)), _USER_NAMES)


def first_in(places: list[Attributes], keys: tuple[str, ...]) -> str | None:
    return next((found for place in places if (found := text(place, *keys))), None)


def places_in(timeline: Timeline) -> list[Attributes]:
    """Everywhere that a label can stand, from the root down."""
    events = [event.attributes for span in timeline.spans for event in span.events]
    return [*(span.attributes for span in timeline.spans), *events, timeline.spans[0].resource]


def custom_attributes(timeline: Timeline, resource: Attributes) -> Attributes:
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
    return {key: value for key, value in merged.items() if not key.startswith(_NOT_CUSTOM)}


def _own(attributes: Attributes) -> Attributes:
    """With what a framework passed on as metadata under its plain names."""
    # LiteLLM writes every field that it knows of, most of them empty.
    passed_on = {k: v for k, v in under(attributes, *_METADATA_PREFIXES).items() if v != ""}
    for key in _METADATA:
        passed_on |= mapping(attributes.get(key))
    return passed_on | attributes if passed_on else attributes
