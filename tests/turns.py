"""Builders and readers for the tests of how a turn ends."""

from afterrun.collector.assembly import assemble
from afterrun.collector.importers.chat_log import ChatLogReader
from afterrun.collector.otlp.decoding import from_protobuf
from afterrun.errors import Unknown
from afterrun.graders.catalog import BUILT_IN
from afterrun.model.grading import Episode
from afterrun.model.spans import Batch
from helpers import event, said

ASKED = [said("user", "Which plan am I on?")]
UNANSWERED = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": ASKED}


def verdicts(transcript, *kinds):
    def verdict(kind):
        try:
            return BUILT_IN[kind](Episode(transcript, None)).verdict
        except Unknown:
            return "unknown"

    return " ".join(map(verdict, kinds or ("no_crash", "no_empty_answer")))


def failed(message="", type=None):
    raised = [event("exception", **{"exception.type": type, "exception.message": message})]
    status = {"status": {"code": 2, "message": "" if type else message}}
    return status | ({"events": raised} if type else {})


def logged(line):
    return assemble("log", Batch(logs=[ChatLogReader("log").record(line)]))


def transcripts_in(bodies):
    traces = {}
    for body in bodies:
        for record in (batch := from_protobuf(body).batch).records:
            trace = traces.setdefault(record.trace_id, Batch())
            (trace.spans if record in batch.spans else trace.logs).append(record)
    made = filter(None, (assemble(name, trace) for name, trace in traces.items()))
    return sorted(made, key=lambda transcript: transcript.started_at)
