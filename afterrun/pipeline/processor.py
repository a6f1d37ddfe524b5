"""The two costly steps from records to graded transcripts. Neither needs the other traces."""

import logging
from dataclasses import dataclass, field
from typing import Protocol

from afterrun.collector.assembly import assemble, has_root
from afterrun.collector.evaluations import feedback_in, is_evaluation, without_feedback
from afterrun.collector.importers import chat_log
from afterrun.errors import describe
from afterrun.model.grading import Feedback, GradedTranscript
from afterrun.model.results import ImportedTrial
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.pipeline.live_setup import ProjectSetup
from afterrun.store.rows import TranscriptRows
from afterrun.store.spans import BatchesByTrace, SpanStore

log = logging.getLogger(__name__)


@dataclass
class AssembledTrace:
    """What one trace says by itself."""

    trace_id: str
    service: str | None
    records: int
    has_root: bool
    has_evaluation: bool
    transcript: Transcript | None = None
    result: ImportedTrial | None = None
    feedback: list[Feedback] = field(default_factory=list)


@dataclass
class Draft:
    """A transcript with its history."""

    transcript: Transcript
    result: ImportedTrial | None = None
    is_waiting: bool = False


class TraceProcessor(Protocol):
    @property
    def at_once(self) -> int:
        """How many traces to give it."""

    def read(
        self, places: BatchesByTrace, owners: dict[str, str], setup: ProjectSetup
    ) -> list[AssembledTrace]:
        """`owners` has the trace of each group of loose log records."""

    def grade(self, drafts: list[Draft], setup: ProjectSetup) -> list[TranscriptRows]: ...


@dataclass
class LocalProcessor:
    spans: SpanStore
    at_once: int

    def read(
        self, places: BatchesByTrace, owners: dict[str, str], setup: ProjectSetup
    ) -> list[AssembledTrace]:
        traces = self.spans.load(places)
        for loose, owner in owners.items():
            if loose in traces:
                traces.setdefault(owner, Batch()).extend(traces.pop(loose))
        return [_reading(trace_id, trace, setup) for trace_id, trace in traces.items()]

    def grade(self, drafts: list[Draft], setup: ProjectSetup) -> list[TranscriptRows]:
        return [graded_rows(draft, setup) for draft in drafts]


def graded_rows(draft: Draft, setup: ProjectSetup) -> TranscriptRows:
    graded = (
        GradedTranscript(draft.transcript, [])
        if draft.is_waiting
        else setup.grade(draft.transcript)
    )
    return TranscriptRows.of_recorded(graded, draft.result)


def unreadable(trace_id: str, service: str | None, error: Exception) -> Transcript:
    warning = f"Afterrun could not read this trace; please report it: {describe(error)[:300]}"
    log.warning("%s: %s", trace_id, warning)
    return Transcript(
        trace_id, service=service, calls_known=False, complete=False, warnings=[warning]
    )


def _reading(trace_id: str, trace: Batch, setup: ProjectSetup) -> AssembledTrace:
    """Its transcript and its feedback do not cost each other if one cannot be read."""
    records, names = trace.records, {grader.name for grader in setup.graders}
    service, evaluates = records[0].service, any(map(is_evaluation, trace.logs))
    reading = AssembledTrace(trace_id, service, len(records), has_root(trace.spans), evaluates)
    try:
        reading.feedback = list(feedback_in(trace_id, trace, setup.config.feedback, names))
    except Exception as error:
        log.warning("%s: its feedback was not read: %s", trace_id, describe(error))
    try:
        reading.transcript = assemble(trace_id, without_feedback(trace), setup.config.prices)
        reading.result = chat_log.trial_of(trace)
    except Exception as error:
        reading.transcript = unreadable(trace_id, service, error)
    return reading
