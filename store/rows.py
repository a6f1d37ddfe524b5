"""Converts spans, log records and graded transcripts to the rows of their tables.

It needs no database, so worker processes can do the conversion.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import json
from pydantic import TypeAdapter

from afterrun.model.grading import Grade, GradedTranscript
from afterrun.model.repeats import LONG_TEXT, Memo
from afterrun.model.results import Cause, ImportedTrial
from afterrun.model.spans import Attributes, Batch, Event, LogRecord, Span, service_of
from afterrun.model.transcript import Transcript
from afterrun.model.turns import Turn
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

Columns = dict[str, list[Any]]

TEXT_MARK = "\x01"
"""Stands on both sides of a shared text's id in packed JSON, which texts.py makes."""

_MESSAGE = b'{"role":'
_pieces = Memo[bytes, bytes](megabytes=2)

SPAN_COLUMNS = [field.name for field in fields(Span)]
LOG_COLUMNS = ["digest", "trace_id", "span_id", "name", "time_ns", "attributes", "body", "resource"]


@dataclass
class StoredRecords:
    """Spans and log records in their stored form, which is cheap to send to another process."""

    spans: Columns
    logs: Columns
    texts: dict[str, str]
    """The texts to which the spans refer."""

    def traces(self, owners: Mapping[str, str]) -> Iterator[tuple[str, Batch]]:
        """Yield each trace with its id. Only the first copy of a record counts.

        The records of an id in `owners` go to the trace that it names. A trace is decoded when its
        turn comes, since it is many times larger then.
        """
        traces: dict[str, Batch] = defaultdict(Batch)
        spans, logs = self.spans, self.logs
        resources = {text: json.decode(text) for text in {*spans["resource"], *logs["resource"]}}
        spans = spans | {"resource": [resources[text] for text in spans["resource"]]}
        every = map(Span, *(spans[name] for name in SPAN_COLUMNS))
        seen: set[object] = set()
        for _, span in sorted(zip(spans["batch"], every, strict=True), key=itemgetter(0)):
            if (ids := (span.trace_id, span.span_id)) not in seen:
                seen.add(ids)
                traces[span.trace_id].spans.append(span)
        for row in zip(*(logs[name] for name in LOG_COLUMNS), strict=True):
            digest, trace_id, span_id, name, time_ns, attributes, body, resource = row
            if digest in seen:
                continue
            seen.add(digest)
            event = Event(name, time_ns, json.decode(attributes), json.decode(body))
            log = LogRecord(digest, trace_id, span_id, event, resources[resource])
            traces[trace_id].logs.append(log)
        for trace_id, owner in owners.items():
            if trace_id != owner and trace_id in traces:
                traces[owner].extend(traces.pop(trace_id))
        listed = '","'.join(self.texts.values())
        strings = dict(zip(self.texts, json.decode(f'["{listed}"]'), strict=False))
        for trace_id in list(traces):
            trace = traces.pop(trace_id)
            for span in trace.spans:
                self._decode(span, strings)
            yield trace_id, trace

    def _decode(self, span: Any, strings: Mapping[str, str]) -> None:
        """Decode the fields of a span that still hold their stored JSON."""
        span.attributes = _attributes(span.attributes, strings)
        events = () if span.events == "[]" else json.decode(unpacked(span.events, self.texts))
        span.events = [Event(*event) for event in events]
        span.links = json.decode(span.links)


def _attributes(packed: str, strings: Mapping[str, str]) -> Attributes:
    """Decode packed attributes. `strings` has the shared texts, which were decoded only once."""
    attributes: Attributes = {}
    *heads, tail = packed.split(f'{TEXT_MARK}"')
    for head in heads:
        plain, _, value = head.partition(f'"{TEXT_MARK}')
        parts = value.split(TEXT_MARK)  # ids, with the same separator between each two
        separator = json.decode(f'"{parts[1]}"') if len(parts) > 1 else ""
        attributes |= json.decode(f"{{{plain.lstrip('{,')}null}}")
        attributes[next(reversed(attributes))] = separator.join(
            map(strings.__getitem__, parts[::2])
        )
    attributes |= json.decode("{" + tail.lstrip("{,"))
    return attributes


def unpacked(value: str, texts: Mapping[str, str]) -> str:
    """Return the JSON that a packed value stands for. Raise KeyError if a text is gone."""
    if TEXT_MARK not in value:
        return value
    parts = value.split(TEXT_MARK)
    parts[1::2] = map(texts.__getitem__, parts[1::2])
    return "".join(parts)


def span_columns(spans: list[Span], pack: Callable[[Attributes], Attributes]) -> Columns:
    columns = {name: list(map(attrgetter(name), spans)) for name in SPAN_COLUMNS}
    return columns | {
        **_resource_columns(columns["resource"]),
        "attributes": list(map(json.encode, map(pack, columns["attributes"]))),
        "events": [
            json.encode([[e.name, e.time_ns, pack(e.attributes), e.body] for e in own])
            if own
            else b"[]"
            for own in columns["events"]
        ],
        "links": list(map(json.encode, columns["links"])),
    }


def log_columns(logs: list[LogRecord]) -> Columns:
    return {
        **_resource_columns([log.resource for log in logs]),
        "seq": list(range(len(logs))),
        "digest": [log.digest for log in logs],
        "trace_id": [log.trace_id for log in logs],
        "span_id": [log.span_id for log in logs],
        "name": [log.event.name for log in logs],
        "time_ns": [log.event.time_ns for log in logs],
        "attributes": [json.encode(log.event.attributes) for log in logs],
        "body": [json.encode(log.event.body) for log in logs],
    }


def _resource_columns(resources: list[Attributes]) -> Columns:
    """Return the columns `resource` and `service`.

    The records of one request share a few resources, so each is encoded only once.
    """
    distinct = {id(resource): resource for resource in resources}
    texts = {key: json.encode(resource) for key, resource in distinct.items()}
    services = {key: service_of(resource) for key, resource in distinct.items()}
    keys = list(map(id, resources))
    return {"resource": [texts[key] for key in keys], "service": [services[key] for key in keys]}


@dataclass
class TranscriptRows:
    """All the rows that are stored for one transcript."""

    transcript: Row
    messages: list[Row]
    tool_calls: list[Row]
    grades: list[Row]
    awaited: list[str]
    """The judges whose grades are still to come."""
    trials: list[Row]

    @classmethod
    def of(cls, graded: GradedTranscript, recorded: bool, trials: list[Row]) -> "TranscriptRows":
        """Make the rows of a transcript.

        `recorded` says that its tools were real, not simulated.
        """
        transcript = graded.transcript
        grades = [grade_row(transcript, grade, seq) for seq, grade in enumerate(graded.grades)]
        messages, calls = list(_message_rows(transcript)), list(_tool_call_rows(transcript))
        return cls(
            transcript_row(transcript, recorded), messages, calls, grades, graded.awaited, trials
        )

    @classmethod
    def of_recorded(
        cls, graded: GradedTranscript, result: ImportedTrial | None, rules_version: str | None
    ) -> "TranscriptRows":
        """Make the rows of a live or imported transcript, with its imported trial if it has one.

        `rules_version` names the tool rules that gave its calls their statuses.
        """
        trials = [_imported_trial_row(graded.transcript.id, result)] if result else []
        rows = cls.of(graded, True, trials)
        rows.transcript["rules_version"] = rules_version
        return rows


def transcript_row(transcript: Transcript, recorded: bool) -> Row:
    """Return a row for `Transaction.insert_transcripts`, which joins its document's parts."""
    document = DOCUMENT.dump_json(transcript, exclude_defaults=True)
    turn = Turn.of(transcript) if transcript.session_id else None
    return dict(zip(_PLAIN_COLUMNS, _plain_values(transcript), strict=True)) | {
        "recorded": recorded,
        "attributes": _json(transcript.attributes),
        "harness_parts": _json(transcript.harness_parts),
        "document": _in_parts(document),
        "checksum": zlib.crc32(document),
        "rules_version": None,
        "lent": turn and turn.lent,
        "shown": turn and turn.shown,
    }


def transcript_in(row: Row) -> Transcript:
    """Return the transcript of a row that was read from the store, or is about to be saved."""
    document = row["document"]
    return DOCUMENT.validate_json(b"".join(document) if isinstance(document, list) else document)


def _in_parts(document: bytes) -> list[bytes]:
    """Cut a document so that every second part is one that other transcripts may have too.

    Those are its system prompt, its tools and each message of its history. Equal ones become one
    object, which takes no more memory and is sent to another process only once.
    """
    sections = [document]
    for key in (b',"messages":[', b',"history":[', b',"tools":[', b',"system_prompt":'):
        sections[:1] = sections[0].partition(key)
    # Each value follows its key. Any cut is safe, since the parts are only joined again.
    parts = [b""]
    for at, section in enumerate(sections):
        if at not in (2, 4, 6) or len(section) < LONG_TEXT:
            parts[-1] += section
            continue
        for piece in section.split(_MESSAGE):
            parts += _pieces.get(piece) or _pieces.add(piece, piece, len(piece)), _MESSAGE
        parts[-1] = b""
    return parts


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


def _message_rows(transcript: Transcript) -> Iterator[Row]:
    entries = []
    for message in transcript.messages:
        entries.append((message.role, message.content, message.reasoning, message.agent))
        entries += [
            ("tool", as_text(call.error or call.result), None, message.agent)
            for call in message.tool_calls
            if call.answered
        ]
    for seq, (role, content, reasoning, agent) in enumerate(entries):
        yield {
            "transcript_id": transcript.id,
            "seq": seq,
            "role": role,
            "content": content,
            "reasoning": reasoning,
            "agent": agent,
        }


def _tool_call_rows(transcript: Transcript) -> Iterator[Row]:
    calls = [(call, m.agent) for m in transcript.messages for call in m.tool_calls]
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


def _imported_trial_row(transcript_id: str, result: ImportedTrial) -> Row:
    status = "inconclusive" if result.reward is None else "pass" if result.reward == 1 else "fail"
    return {
        "run_id": result.run_id,
        "task_id": result.task_id,
        "trial": result.number,
        "transcript_id": transcript_id,
        "status": "error" if result.broke else status,
        "score": result.reward,
    }


def _json(value: Json) -> str:
    return json.encode(value).decode()
