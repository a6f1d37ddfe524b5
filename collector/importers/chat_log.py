"""Chat logs: one conversation a line, in OpenAI's chat form.

A line is stored as a log record, so it is redacted, graded again and forgotten like any trace.
"""

import hashlib
import json
from collections import Counter

from afterrun.collector.attributes import text
from afterrun.collector.completeness import OBJECT_WARNING
from afterrun.collector.endings import CUT_WARNINGS, note_if_cut, note_logged_error
from afterrun.collector.harness import harness_id, harness_parts
from afterrun.collector.messages import read_definitions, read_messages
from afterrun.collector.otlp.decoding import Undecodable
from afterrun.collector.pairing import as_message, as_messages
from afterrun.collector.steps import Said
from afterrun.model.naming import is_handoff
from afterrun.model.runs import ImportedTrial
from afterrun.model.spans import Batch, Event, LogRecord
from afterrun.model.transcript import WAS_NUMBER, Transcript, calls_in
from afterrun.model.values import Json, as_text, decoded, quoted

_EVENT = "afterrun.chat_log"
_READ_KEYS = ("id", "messages", "tools", "model", "session_id", "user_id")


class ChatLogReader:
    """For one file. Reading it again, or after lines were added, gives the same ids."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._run_id: str | None = None
        self._seen: Counter[str] = Counter()

    def record(self, line: dict[str, Json]) -> LogRecord:
        messages = line["messages"]
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise Undecodable("`messages` is not a list of objects with `role` and `content`")
        # A trial that crashed before its first message still counts towards its task's score.
        if not messages and not _trial_in(line, self._name):
            raise Undecodable("`messages` is empty")
        name = text(line, "id") or "x"
        if not name.isprintable() or name in (".", ".."):  # no address could lead to it
            raise Undecodable(f"`id` cannot be {quoted(name, 60)}: use a name on one line")
        content = json.dumps(line, sort_keys=True)
        self._run_id = self._run_id or f"{self._name}-{_digest(content)[:6]}"
        run = {"run_id": self._run_id} if _trial_in(line, self._run_id) else {}
        self._seen[_digest(content)] += 1  # two customers can have the very same conversation
        digest = _digest(f"{run} {self._seen[_digest(content)]} {content}")
        return LogRecord(digest, text(line, "id") or digest, None, Event(_EVENT, 0, run, line))


def line_in(trace: Batch) -> LogRecord | None:
    """The latest, if an id was imported again with other content."""
    lines = [log for log in trace.logs if log.event.name == _EVENT]
    return next((log for log in reversed(lines) if isinstance(log.event.body, dict)), None)


def trial_of(trace: Batch) -> ImportedTrial | None:
    line = line_in(trace)
    run_id = line and text(line.event.attributes, "run_id")
    return _trial_in(line.event.body, run_id) if line and run_id else None


def transcript_of(record: LogRecord) -> Transcript:
    line = record.event.body
    said = read_messages(line.get("messages"))
    messages, tools = as_messages(said), read_definitions(line.get("tools"))
    system = "\n\n".join(s.text for s in said if s.role == "system" and s.text) or None
    parts = harness_parts(system, tools, {}, None)
    replies = [message for message in messages if message.role == "assistant"]
    opening = next((s for s in said if s.role == "user" and (s.text or s.hidden)), None)
    transcript = Transcript(
        id=record.trace_id or record.digest,
        source="trial" if "run_id" in record.event.attributes else "live",
        service=record.service,
        session_id=text(line, "session_id"),
        user_id=text(line, "user_id"),
        attributes={key: value for key, value in line.items() if key not in _READ_KEYS}
        | {k: v for k, v in record.event.attributes.items() if k.startswith(WAS_NUMBER)},
        model=text(line, "model"),
        harness=harness_id(parts),
        harness_parts=parts,
        system_prompt=system,
        tools=tools,
        messages=messages,
        input=opening.text if opening else None,
        final_message=_last_answer(said),
        llm_calls=len(replies) or None,
        dialects=["chat-log"],
        calls_known=bool(said),
        complete=bool(said),
        warnings=[] if said else ["the log holds this trial's reward, but none of its messages"],
    )
    _note_what_is_hidden(transcript, said)
    _note_how_it_ended(transcript, said, line.get("error"))
    return transcript


def _last_answer(said: list[Said]) -> str | None:
    """An empty reply is the answer only where the log ends with it, and shows the user's words."""
    for at, reply in reversed(list(enumerate(said))):
        if reply.role != "assistant":
            continue
        if reply.hidden:
            return None
        message = as_message(reply)
        if not message.tool_calls and (message.content or message.reasoning):
            return message.content
        if reply.blank and at == len(said) - 1 and not reply.calls and reply.finish != "calls":
            calls = calls_in(as_messages(said))
            if not (calls and is_handoff(calls[-1])):
                return "" if any(one.role == "user" and one.text for one in said) else None
    return None


def _note_what_is_hidden(transcript: Transcript, said: list[Said]) -> None:
    hidden = {one.hidden for one in said} | {r.hidden for one in said for r in one.results}
    missing = ["the log has placeholders where text would be"] * ("masked" in hidden)
    missing += [OBJECT_WARNING] * ("object" in hidden)
    if not missing and any(call.arguments is None for call in transcript.tool_calls):
        missing.append("the log lacks the arguments of a tool call, or masks one of them")
    transcript.warnings += missing
    transcript.complete = transcript.complete and not missing


def _note_how_it_ended(transcript: Transcript, said: list[Said], error: Json) -> None:
    finishes = [one.finish for one in said if one.role == "assistant"]
    transcript.warnings += [words for finish, words in CUT_WARNINGS.items() if finish in finishes]
    note_if_cut(transcript, finishes[-1] if finishes else None)
    last = said[-1] if said else Said("")
    ends_with_answer = last.role == "assistant" and not last.calls and (last.text or last.hidden)
    if isinstance(error, dict):
        parts = (text(error, "type") or text(error, "name"), text(error, "message"))
        error = ": ".join(filter(None, parts))
    if isinstance(error, str) and error.strip() and not ends_with_answer:
        note_logged_error(transcript, error)
    elif transcript.final_message is None and not ends_with_answer:
        transcript.end_reason = transcript.end_reason or "unknown"


def _trial_in(line: dict[str, Json], run_id: str) -> ImportedTrial | None:
    if line.get("task_id") is None or not {"trial", "reward"} <= line.keys():
        return None
    number, reward = decoded(line["trial"]), decoded(line["reward"])
    if not isinstance(number, (int, float)) or not 0 <= number < 1e9 or number % 1:
        raise Undecodable("`trial` is not a whole number")
    if reward is not None and (not isinstance(reward, (int, float)) or not 0 <= reward <= 1):
        raise Undecodable("`reward` is not a number from 0 to 1, or null")
    return ImportedTrial(run_id, as_text(line["task_id"]), int(number), reward and float(reward))


def _digest(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()[:32]
