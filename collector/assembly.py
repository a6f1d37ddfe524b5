"""The spans of one trace to its transcript. Their order and repetition make no difference."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from afterrun.collector.attributes import text
from afterrun.collector.completeness import note_what_is_missing
from afterrun.collector.conversation import is_answer_tool, read_conversation
from afterrun.collector.dialects import DIALECTS
from afterrun.collector.harness import harness_id
from afterrun.collector.prices import cost_of
from afterrun.collector.steps import AgentRun, ModelCall
from afterrun.collector.timeline import Timeline, read_timeline
from afterrun.model.spans import Attributes, Batch
from afterrun.model.transcript import ToolDefinition, Transcript

_SESSION_KEYS = ("gen_ai.conversation.id", "session.id")
_USER_KEYS = ("user.id", "enduser.id")
_NOT_CUSTOM = (
    *(prefix for dialect in DIALECTS for prefix in dialect.PREFIXES),
    *_SESSION_KEYS,
    *_USER_KEYS,
    "telemetry.",
    "server.",
    "service.name",
    "service.instance.id",
    "model_request_parameters",
    "final_result",
)

Number = TypeVar("Number", int, float)


def assemble(transcript_id: str, trace: Batch) -> Transcript | None:
    """None for a trace with no model or tool activity."""
    timeline = read_timeline(trace.spans)
    active = [placed for placed in timeline.steps if not isinstance(placed.step, AgentRun)]
    if not active:
        return None
    conversation = read_conversation(timeline)
    transcript = Transcript(
        id=transcript_id,
        service=active[0].span.service,
        session_id=_first_said(timeline, _SESSION_KEYS),
        user_id=_first_said(timeline, _USER_KEYS),
        attributes=_custom_attributes(timeline, active[0].span.resource),
        system_prompt=conversation.system_prompt,
        tools=_declared_tools(timeline),
        history=conversation.history,
        messages=conversation.messages,
        input=conversation.input,
        final_message=conversation.final_message,
    )
    _add_times(transcript, timeline)
    _add_model_use(transcript, timeline)
    main = conversation.main_call or ModelCall()
    transcript.model = main.model or transcript.model
    transcript.harness = _first_said(timeline, ("afterrun.harness",)) or harness_id(
        transcript.system_prompt,
        main.tools,
        main.settings,
        _first_said(timeline, ("gen_ai.agent.version", "service.version")),
    )
    note_what_is_missing(transcript, timeline)
    return transcript


def _first_said(timeline: Timeline, keys: tuple[str, ...]) -> str | None:
    places = [span.attributes for span in timeline.spans] + [timeline.spans[0].resource]
    return next((found for place in places if (found := text(place, *keys))), None)


def _custom_attributes(timeline: Timeline, resource: Attributes) -> Attributes:
    """The application's own attributes. Those on the root win."""
    spans = [*(placed.span for placed in reversed(timeline.steps)), timeline.spans[0]]
    return {
        key: value
        for attributes in [resource, *(span.attributes for span in spans)]
        for key, value in attributes.items()
        if not key.startswith(_NOT_CUSTOM)
    }


def _declared_tools(timeline: Timeline) -> list[ToolDefinition]:
    tools: dict[str, ToolDefinition] = {}
    for placed in timeline.steps:
        for tool in placed.step.tools:
            known = tools.get(tool.name)
            if not is_answer_tool(tool.name) and (known is None or known.parameters is None):
                tools[tool.name] = tool
    return list(tools.values())


def _add_times(transcript: Transcript, timeline: Timeline) -> None:
    starts = [span.start_ns for span in timeline.spans if span.start_ns]
    if starts:
        start, end = min(starts), max(span.end_ns for span in timeline.spans)
        epoch = datetime.fromtimestamp(0, UTC)
        transcript.started_at = epoch + timedelta(microseconds=start // 1000)
        transcript.duration_ms = (end - start) / 1e6 if end >= start else None


def _add_model_use(transcript: Transcript, timeline: Timeline) -> None:
    made = [(p, p.step) for p in timeline.steps if isinstance(p.step, ModelCall)]
    if not made:
        return
    transcript.llm_calls = len(made)
    models = Counter(call.model for _, call in made if call.model)
    transcript.model = models.most_common(1)[0][0] if models else None
    billed = [call for placed, call in made if call.usage or not placed.failed]
    transcript.input_tokens = _total([c.usage.input if c.usage else None for c in billed])
    transcript.output_tokens = _total([c.usage.output if c.usage else None for c in billed])
    transcript.cost_usd = _total([cost_of(call, transcript.started_at) for call in billed])


def _total(amounts: Sequence[Number | None]) -> Number | None:
    """A sum with an unknown part is unknown."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known and len(known) == len(amounts) else None
