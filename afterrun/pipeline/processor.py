"""The two costly steps from stored records to graded transcripts: assembling and grading.

Neither step needs other traces or writes to the store, so each can be split into jobs and run
anywhere: in this process, in the worker pool, or on Ray. The scheduler adds history between them.
A whole trace that has no session, or shows its own history, seldom needs any. So the job that
assembles it also grades it, and it is graded again only if the scheduler finds that it does.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from afterrun.collector.assembly import assemble
from afterrun.collector.dialects import agent_log
from afterrun.collector.evaluations import feedback_in, is_evaluation, without_feedback
from afterrun.collector.importers import chat_log
from afterrun.collector.timeline import has_root
from afterrun.errors import describe
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.graders.pool import JobFailed, worker_count
from afterrun.model.grading import Feedback, GradedTranscript
from afterrun.model.results import ImportedTrial
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.model.turns import Turn
from afterrun.pipeline.live_setup import LearnedRules, ProjectSetup
from afterrun.project.settings import Config
from afterrun.replay.environment.recorded import ServiceRules, live_episode
from afterrun.replay.simulators.records.rules import Rules
from afterrun.store.rows import StoredRecords, TranscriptRows, transcript_in

if TYPE_CHECKING:  # Workers import this module, and have no use for DuckDB.
    from afterrun.store.spans import BatchesByTrace, SpanStore

T = TypeVar("T")
Item = TypeVar("Item")

TYPICAL_RECORDS = 10
"""The size that is assumed for a trace whose records were not counted."""
WORTH_STARTING = 2000
"""For fewer records than this, starting the workers takes longer than it saves."""
_WORTH_SENDING = 100  # Below this many records, even running workers save no time.
_RECORDS_A_JOB, _JOBS_A_WORKER = 1500, 2


class Draft:
    """A transcript that is not saved yet.

    It crosses between processes as bytes or as rows, and is decoded only where `transcript` is
    read. So the scheduler's process, which all traces pass through, spends little on most.
    """

    def __init__(
        self,
        transcript: Transcript,
        records: int = TYPICAL_RECORDS,
        trial: ImportedTrial | None = None,
    ) -> None:
        self._content: Transcript | bytes | TranscriptRows = transcript
        self.session_id = transcript.session_id
        is_a_turn = self.session_id and transcript.started_at and transcript.source == "live"
        self.turn = Turn.of(transcript) if is_a_turn else None
        """Its place in its session, if it may lend or borrow history."""
        self.records = records
        self.trial = trial
        self.awaits_root = False
        """Whether to store it with no grades, since the rest of its trace may still come."""

    @property
    def rows(self) -> TranscriptRows | None:
        """Its rows, if it is graded. Reading `transcript`, which may be altered, drops them."""
        return self._content if isinstance(self._content, TranscriptRows) else None

    @rows.setter
    def rows(self, rows: TranscriptRows) -> None:
        self._content = rows

    @property
    def transcript(self) -> Transcript:
        if isinstance(content := self._content, Transcript):
            return content
        transcript: Transcript = (
            pickle.loads(content)
            if isinstance(content, bytes)
            else transcript_in(content.transcript)
        )
        self._content = transcript
        return transcript

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._content, Transcript):
            return vars(self) | {"_content": pickle.dumps(self._content)}
        return vars(self)


@dataclass
class AssembledTrace:
    """What one trace says by itself, without its session's other turns."""

    trace_id: str
    service: str | None
    records: int
    is_whole: bool
    """Whether it has its root span, or is a line of a chat log."""
    has_evaluation: bool
    draft: Draft | None = None
    """None if it has no model or tool activity."""
    feedback: list[Feedback] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What could not be read, for the scheduler's process to log."""


@dataclass
class TraceLocation:
    """Where one trace is stored, along with the groups of loose log records that belong to it."""

    trace_id: str
    batches: "BatchesByTrace"
    records: int
    """An estimate, by which work is shared out."""


class _LiveRules(NamedTuple):
    """The tool rules that a job gets."""

    saved: Rules
    version: str
    learned: LearnedRules

    @classmethod
    def of(cls, setup: ProjectSetup) -> "_LiveRules":
        return cls(setup.rules, setup.rules_version, setup.learned_rules.copy())


_Sized = TypeVar("_Sized", Draft, TraceLocation)


class TraceProcessor(Protocol):
    """Decides where traces are assembled and graded."""

    @property
    def records_a_round(self) -> int:
        """Return how many records the scheduler should hand over at once."""

    def assemble(self, traces: list[TraceLocation], setup: ProjectSetup) -> list[AssembledTrace]:
        """Load the traces' records, and assemble them."""

    def grade(self, drafts: list[Draft], setup: ProjectSetup) -> list[TranscriptRows]:
        """Grade the drafts, and make the rows to store."""


@dataclass
class LocalProcessor:
    """Does small amounts of work in this process, and shares large ones among the worker pool."""

    spans: "SpanStore"
    is_parallel: bool = True
    """False where something else keeps the cores busy, as Ray does."""
    records_a_round: int = field(
        default_factory=lambda: _RECORDS_A_JOB * _JOBS_A_WORKER * max(2, worker_count())
    )

    def assemble(self, traces: list[TraceLocation], setup: ProjectSetup) -> list[AssembledTrace]:
        def arguments(some: list[TraceLocation]) -> tuple[object, ...]:
            owners = {one: trace.trace_id for trace in some for one in trace.batches}
            stored = self.spans.load({k: v for trace in some for k, v in trace.batches.items()})
            return stored, owners, setup.config, _LiveRules.of(setup)

        return self._in_jobs(_assemble_all, traces, arguments, setup)

    def grade(self, drafts: list[Draft], setup: ProjectSetup) -> list[TranscriptRows]:
        return self._in_jobs(_grade_all, drafts, lambda some: (some, _LiveRules.of(setup)), setup)

    def _in_jobs(
        self,
        job: Callable[..., list[T]],
        items: list[_Sized],
        arguments: Callable[[list[_Sized]], tuple[object, ...]],
        setup: ProjectSetup,
    ) -> list[T]:
        """Split the items, and join the results of `job(live_graders, *arguments(some))`."""
        sizes = [item.records for item in items]
        enough = _WORTH_SENDING if setup.pool.is_warm else WORTH_STARTING
        is_shared = self.is_parallel and sum(sizes) >= enough
        # Sending a whole job to a worker costs less than sending each call of a grader.
        in_worker = is_shared or any(grader.runner for grader in setup.graders)

        def run(some: list[_Sized]) -> list[T]:
            given = arguments(some)
            if in_worker:
                with suppress(JobFailed):
                    return setup.pool.run(setup.config_file, "live", job, *given)
            # Even here, a grader that may stall runs in a worker.
            return job(setup.graders, *given)

        if not is_shared:
            return list(chain.from_iterable(map(run, split(items, sizes, _RECORDS_A_JOB))))
        warm_up(setup)
        shares = split(items, sizes, min(_RECORDS_A_JOB, ceil(sum(sizes) / 2)))
        # There is one thread more than workers, so that no worker waits while the store is read.
        with ThreadPoolExecutor(setup.pool.size + 1, "processing") as threads:
            return list(chain.from_iterable(threads.map(run, shares)))


def warm_up(setup: ProjectSetup) -> None:
    """Start the workers, and have them import what assembling a trace needs."""
    setup.pool.warm_up(__name__, "genai_prices.data")


def locate(
    spans: "SpanStore", trace_ids: list[str], owners: dict[str, str], records: Mapping[str, int]
) -> list[TraceLocation]:
    """Find the stored traces, ordered so that those in the same batches are together.

    `owners` maps each group of loose log records to its trace. `records` has the known sizes.
    """
    grouped: dict[str, BatchesByTrace] = defaultdict(dict)
    for trace_id, batches in spans.locate(trace_ids).items():
        grouped[owners.get(trace_id, trace_id)][trace_id] = batches
    traces = [
        TraceLocation(trace_id, own, sum(records.get(one, TYPICAL_RECORDS) for one in own))
        for trace_id, own in grouped.items()
    ]
    return sorted(traces, key=lambda trace: min(map(min, trace.batches.values())))


def split(items: Iterable[Item], sizes: list[int], most: int) -> list[list[Item]]:
    """Split the items into the fewest lists whose sizes add up to about `most` or less, evenly."""
    total = sum(sizes) or 1
    share = total / ceil(total / most)
    starts = zip(items, accumulate(sizes, initial=0), strict=False)
    return [[item for item, _ in some] for _, some in groupby(starts, lambda s: s[1] // share)]


def unreadable(trace_id: str, service: str | None, error: Exception) -> Draft:
    """Return a placeholder for a trace that raised an error, so that the user sees it listed."""
    warning = f"Afterrun could not read this trace; please report it: {describe(error)[:300]}"
    return Draft(
        Transcript(trace_id, service=service, calls_known=False, complete=False, warnings=[warning])
    )


def _assemble_all(
    graders: list[Grader],
    stored: StoredRecords,
    owners: dict[str, str],
    config: Config,
    rules: _LiveRules,
) -> list[AssembledTrace]:
    names = {grader.name for grader in graders}
    results = [
        _assemble(trace_id, trace, config, names) for trace_id, trace in stored.traces(owners)
    ]
    for result in results:
        draft = result.draft if result.is_whole and not result.has_evaluation else None
        if draft and (not draft.turn or draft.transcript.history):
            # After an error it stays ungraded, and the scheduler reports the trace.
            with suppress(Exception):
                draft.rows = _grade(graders, draft, rules)
    return results


def _assemble(trace_id: str, trace: Batch, config: Config, graders: set[str]) -> AssembledTrace:
    """Read a trace's transcript and its feedback. An error in one does not cost the other."""
    records = trace.records
    service, has_evaluation = records[0].service, any(map(is_evaluation, trace.logs))
    is_whole = has_root(trace.spans) or chat_log.line_in(trace) is not None
    result = AssembledTrace(trace_id, service, len(records), is_whole, has_evaluation)
    try:
        result.feedback = list(feedback_in(trace_id, trace, config.feedback, graders))
    except Exception as error:
        result.problems.append(f"its feedback was not read: {describe(error)}")
    try:
        if transcript := assemble(trace_id, without_feedback(trace), config.prices):
            trial = chat_log.trial_of(trace) or agent_log.trial_of(trace)
            result.draft = Draft(transcript, len(records), trial)
    except Exception as error:
        result.draft = unreadable(trace_id, service, error)
        result.problems += result.draft.transcript.warnings
    return result


def _grade_all(
    graders: list[Grader], drafts: list[Draft], rules: _LiveRules
) -> list[TranscriptRows]:
    return [_grade(graders, draft, rules) for draft in drafts]


def _grade(graders: list[Grader], draft: Draft, rules: _LiveRules) -> TranscriptRows:
    transcript = draft.transcript
    if draft.awaits_root:
        return TranscriptRows.of_recorded(GradedTranscript(transcript, []), draft.trial, None)
    graded = grade_live(transcript, graders, rules.saved, rules.learned.get(transcript.service))
    return TranscriptRows.of_recorded(graded, draft.trial, rules.version)


def grade_live(
    transcript: Transcript, graders: list[Grader], rules: Rules, learned: ServiceRules | None = None
) -> GradedTranscript:
    """Grade a live transcript with the graders that select it. Judges are only listed, to queue."""
    chosen = [grader for grader in graders if grader.options.selects(transcript)]
    judges = [grader.name for grader in chosen if isinstance(grader.check, Judge)]
    episode = live_episode(transcript, rules, learned)
    grades = [grader(episode) for grader in chosen if grader.name not in judges]
    return GradedTranscript(transcript, grades, judges)
