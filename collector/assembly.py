"""The records of one trace to its transcript. Their order and repetition make no difference."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from afterrun.collector import labels
from afterrun.collector.completeness import note_what_is_missing
from afterrun.collector.conversation import read_conversation
from afterrun.collector.dialects import langgraph
from afterrun.collector.endings import note_how_it_ended
from afterrun.collector.exceptions import signal_in
from afterrun.collector.harness import harness_id, harness_parts
from afterrun.collector.importers import chat_log
from afterrun.collector.pairing import is_answer_tool
from afterrun.collector.prices import Prices, cost_of
from afterrun.collector.steps import AgentRun, ModelCall, Placed, Retrieval, Step, ToolRun, Usage
from afterrun.collector.timeline import Timeline, read_timeline
from afterrun.model.spans import Batch
from afterrun.model.transcript import ToolDefinition, Transcript

Number = TypeVar("Number", int, float)


def assemble(transcript_id: str, trace: Batch, prices: Prices | None = None) -> Transcript | None:
    """None for a trace with no model or tool activity, unless an agent in it crashed first."""
    if line := chat_log.line_in(trace):
        return chat_log.transcript_of(line)
    timeline = read_timeline(trace)
    active = [placed for placed in timeline.steps if _is_activity(placed.step)]
    active = active or [placed for placed in timeline.steps if _is_failed_agent(placed)]
    if not active:
        return None
    conversation, places = read_conversation(timeline), labels.places_in(timeline)
    main = conversation.main_call or ModelCall()
    version = labels.first_in(places, ("gen_ai.agent.version", "service.version"))
    parts = harness_parts(conversation.system_prompt, main.tools, main.settings, version)
    transcript = Transcript(
        id=transcript_id,
        service=active[0].span.service,
        session_id=labels.session_in(places),
        user_id=labels.user_in(places),
        attributes=labels.custom_attributes(timeline, active[0].span.resource),
        model=main.model or _commonest_model(timeline),
        harness=labels.first_in(places, ("afterrun.harness",)) or harness_id(parts),
        harness_parts=parts,
        system_prompt=conversation.system_prompt,
        tools=_declared_tools(timeline),
        history=conversation.history,
        messages=conversation.messages,
        input=conversation.input,
        final_message=conversation.final_message,
        response_ids=[c.response_id for _, c in timeline.of_kind(ModelCall) if c.response_id],
        llm_calls=len(timeline.of_kind(ModelCall)) or None,
        dialects=sorted({placed.dialect.name for placed in active}),
    )
    _add_times(transcript, timeline)
    billed = [call for p, call in timeline.of_kind(ModelCall) if call.usage or not p.failed]
    _add_use(transcript, billed or [main], prices or {})
    note_what_is_missing(transcript, timeline)
    note_how_it_ended(transcript, timeline, conversation)
    return transcript


def _is_activity(step: Step) -> bool:
    return isinstance(step, (ModelCall, ToolRun)) or (
        isinstance(step, AgentRun) and bool(step.opaque)
    )


def _is_failed_agent(placed: Placed) -> bool:
    """Some dialects read any traced function as a run, so the span must say it is an agent's."""
    if not isinstance(placed.step, AgentRun) or not placed.failed or signal_in(placed.span):
        return False
    attributes = placed.span.attributes
    return bool(
        placed.step.name
        or attributes.get("gen_ai.operation.name") == "invoke_agent"
        or attributes.get("openinference.span.kind") == "AGENT"
        or langgraph.GRAPH in attributes
    )


def _commonest_model(timeline: Timeline) -> str | None:
    models = Counter(call.model for _, call in timeline.of_kind(ModelCall) if call.model)
    return models.most_common(1)[0][0] if models else None


def _declared_tools(timeline: Timeline) -> list[ToolDefinition]:
    tools: dict[str, ToolDefinition] = {}
    for step in (placed.step for placed in timeline.steps):
        for tool in () if isinstance(step, Retrieval) else step.tools:
            known = tools.get(tool.name)
            if not is_answer_tool(tool.name) and (known is None or known.parameters is None):
                tools[tool.name] = tool
    return list(tools.values())


def _add_times(transcript: Transcript, timeline: Timeline) -> None:
    if start := timeline.start_ns:
        end = max(span.end_ns for span in timeline.spans)
        epoch = datetime.fromtimestamp(0, UTC)
        transcript.started_at = epoch + timedelta(microseconds=start // 1000)
        transcript.duration_ms = (end - start) / 1e6 if end >= start else None


def _add_use(transcript: Transcript, calls: list[ModelCall], prices: Prices) -> None:
    used = [call.usage or Usage() for call in calls]
    transcript.input_tokens = _total([usage.input for usage in used])
    transcript.output_tokens = _total([usage.output for usage in used])
    # Senders leave these out of a call that had none.
    transcript.cache_read_tokens = _reported([usage.cache_read for usage in used])
    transcript.cache_write_tokens = _reported([usage.cache_write for usage in used])
    transcript.reasoning_tokens = _reported([usage.reasoning for usage in used])
    transcript.cost_usd = _total([cost_of(call, transcript.started_at, prices) for call in calls])


def _total(amounts: Sequence[Number | None]) -> Number | None:
    """A sum with an unknown part is unknown."""
    return None if None in amounts else _reported(amounts)


def _reported(amounts: Sequence[Number | None]) -> Number | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None
