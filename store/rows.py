"""A graded transcript as rows of the tables that hold it."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from afterrun.model.causes import Cause
from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript
from afterrun.model.trials import TrialResult
from afterrun.model.values import as_text, dump_json
from afterrun.store.database import Row

DOCUMENT = TypeAdapter(Transcript)

_PLAIN_COLUMNS = [
    *("id", "source", "service", "session_id", "user_id", "started_at", "duration_ms", "model"),
    *("harness", "system_prompt", "input", "final_message", "llm_calls", "input_tokens"),
    *("output_tokens", "cost_usd", "complete", "warnings", "tool_names", "dialects"),
    *("cache_read_tokens", "cache_write_tokens", "reasoning_tokens", "response_ids"),
]
_REPEATED_COLUMNS = ("source", "service", "started_at", "harness")
_GRADE_COLUMNS = ("grader", "verdict", "score", "reason", "step", "layer", "weight", "gates")


def transcript_row(transcript: Transcript, recorded: bool) -> Row:
    return {name: getattr(transcript, name) for name in _PLAIN_COLUMNS} | {
        "recorded": recorded,
        "attributes": dump_json(transcript.attributes),
        "harness_parts": dump_json(transcript.harness_parts),
        "document": DOCUMENT.dump_json(transcript, exclude_defaults=True).decode(),
    }


def message_rows(transcript: Transcript) -> Iterator[Row]:
    spoken = []
    for message in transcript.messages:
        spoken.append((message.role, message.content, message.reasoning, message.agent))
        spoken += [
            ("tool", as_text(call.error or call.result), None, message.agent)
            for call in message.tool_calls
            if call.answered
        ]
    for seq, (role, content, reasoning, agent) in enumerate(spoken):
        yield {
            "transcript_id": transcript.id,
            "seq": seq,
            "role": role,
            "content": content,
            "reasoning": reasoning,
            "agent": agent,
        }


def tool_call_rows(transcript: Transcript) -> Iterator[Row]:
    calls = [(call, said.agent) for said in transcript.messages for call in said.tool_calls]
    for seq, (call, agent) in enumerate(calls):
        returned = call.result is not None or (call.answered and call.error is None)
        yield {
            "transcript_id": transcript.id,
            "seq": seq,
            "name": call.name,
            "arguments": None if call.arguments is None else dump_json(call.arguments),
            "result": dump_json(call.result) if returned else None,
            "error": call.error,
            "agent": agent,
        }


def grade_row(transcript: Transcript, grade: Grade, seq: int) -> Row:
    cause = Cause.of(transcript, grade) if grade.verdict == "fail" else None
    return {
        "transcript_id": transcript.id,
        **{name: getattr(transcript, name) for name in _REPEATED_COLUMNS},
        "seq": seq,
        "grader_version": grade.version,
        **{name: getattr(grade, name) for name in _GRADE_COLUMNS},
        "origin": None,
        "cause": cause and cause.id,
        **{name: getattr(cause, name, None) for name in ("tool", "error", "path")},
    }


def imported_trial_row(transcript_id: str, result: TrialResult) -> Row:
    status = "inconclusive" if result.reward is None else "pass" if result.reward == 1 else "fail"
    return {
        "run_id": result.run_id,
        "task_id": result.task_id,
        "trial": result.number,
        "transcript_id": transcript_id,
        "status": status,
        "score": result.reward,
    }
