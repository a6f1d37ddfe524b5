"""A graded transcript as rows of the tables that hold it."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from msgspec import json
from pydantic import TypeAdapter

from afterrun.model.causes import Cause
from afterrun.model.grading import Grade, Graded
from afterrun.model.transcript import Transcript
from afterrun.model.trials import TrialResult
from afterrun.model.values import Json, as_text

Row = dict[str, Any]

DOCUMENT = TypeAdapter(Transcript)

_PLAIN_COLUMNS = [
    *("id", "source", "service", "session_id", "user_id", "started_at", "duration_ms", "model"),
    *("harness", "input", "final_message", "error", "llm_calls", "input_tokens"),
    *("output_tokens", "cost_usd", "complete", "warnings", "tool_names", "dialects"),
    *("cache_read_tokens", "cache_write_tokens", "reasoning_tokens", "response_ids"),
]
_GRADE_COLUMNS = ("grader", "verdict", "score", "reason", "step", "layer", "weight", "gates")
_plain_values, _grade_values = attrgetter(*_PLAIN_COLUMNS), attrgetter(*_GRADE_COLUMNS)


@dataclass
class Rows:
    """All that is stored of one transcript. Making them needs no database."""

    transcript: Row
    messages: list[Row]
    tool_calls: list[Row]
    grades: list[Row]
    awaited: list[str]
    """The judges whose grades are still to come."""
    trials: list[Row]

    @classmethod
    def of(cls, graded: Graded, recorded: bool, trials: list[Row]) -> "Rows":
        made = graded.transcript
        grades = [grade_row(made, grade, seq) for seq, grade in enumerate(graded.grades)]
        said = list(message_rows(made)), list(tool_call_rows(made))
        return cls(transcript_row(made, recorded), *said, grades, graded.awaited, trials)

    @classmethod
    def of_recorded(cls, graded: Graded, result: TrialResult | None) -> "Rows":
        trials = [imported_trial_row(graded.transcript.id, result)] if result else []
        return cls.of(graded, True, trials)


def transcript_row(transcript: Transcript, recorded: bool) -> Row:
    return dict(zip(_PLAIN_COLUMNS, _plain_values(transcript), strict=True)) | {
        "recorded": recorded,
        "attributes": _json(transcript.attributes),
        "harness_parts": _json(transcript.harness_parts),
        "document": DOCUMENT.dump_json(transcript, exclude_defaults=True),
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
            "arguments": None if call.arguments is None else _json(call.arguments),
            "result": _json(call.result) if returned else None,
            "error": call.error,
            "agent": agent,
        }


def grade_row(transcript: Transcript, grade: Grade, seq: int) -> Row:
    cause = Cause.of(transcript, grade) if grade.verdict == "fail" else None
    return {
        "transcript_id": transcript.id,
        "source": transcript.source,
        "service": transcript.service,
        "started_at": transcript.started_at,
        "harness": transcript.harness,
        "seq": seq,
        "grader_version": grade.version,
        **dict(zip(_GRADE_COLUMNS, _grade_values(grade), strict=True)),
        "origin": None,
        "cause": cause and cause.id,
        "tool": cause and cause.tool,
        "error": cause and cause.error,
        "path": cause and cause.path,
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


def _json(value: Json) -> str:
    return json.encode(value).decode()
