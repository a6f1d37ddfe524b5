"""Everything that a command can ask of the store, whichever process holds the file."""

import base64
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass

import pyarrow

from afterrun.collector.otlp import Refused
from afterrun.errors import AfterrunError
from afterrun.model.grading import Grade, GradedTranscript
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.results import RunRecord, Trial
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.pipeline.backlog import Backlog
from afterrun.pipeline.health import StorageHealth
from afterrun.pipeline.ingest import Ingested, Intake
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.pipeline.processor import LocalMaker
from afterrun.pipeline.scheduler import Pipeline
from afterrun.project.settings import Project
from afterrun.replay.environment.recorded import live_outcome
from afterrun.replay.simulators.records.learning.learn import CONVERSATIONS_PER_TOOL
from afterrun.replay.simulators.records.rules import load_rules
from afterrun.service.forgetting import (
    Holdings,
    Scope,
    Subject,
    find_holdings,
    refuse_shared_session,
)
from afterrun.service.grade_operations import GradeOperations
from afterrun.service.keys import may_lack_key
from afterrun.service.redacted_trials import redacted_trial
from afterrun.service.run_operations import RunOperations
from afterrun.service.status import RefusalLog, Status, describe_retention
from afterrun.store import metadata, runs, summaries, transcripts
from afterrun.store.database import Database
from afterrun.store.retention import ResultCounts, Retention
from afterrun.store.spans import SpanStore
from afterrun.store.transcripts import TranscriptStore, TrialRecord
from afterrun.store.user_sql import run_query

TURNS_SHOWN = 50
_NEEDS_GRADING = (
    "an earlier release read the older traces, so their crashes are not in `error` yet and their "
    "grades may be wrong. Run `afterrun grade` once."
)

log = logging.getLogger(__name__)


@dataclass
class Explanation:
    transcript: Transcript
    outcome: OutcomeSummary
    grades: list[Grade]
    trial: TrialRecord | None

    def as_data(self) -> dict[str, object]:
        rest = {"outcome": self.outcome, "grades": self.grades, "trial": self.trial}
        return asdict(self.transcript) | {"tool_calls": self.transcript.tool_calls} | rest


@dataclass
class Forgotten:
    ids: list[str]
    """Of the traces and trials."""
    spellings: list[str]
    count: int
    """Of those ids, without the ones that had expired already."""
    may_lack_key: bool


class Service(GradeOperations, RunOperations, ABC):
    """A server offers each public method to commands, as JSON shaped by its annotations."""

    def __init__(
        self,
        project: Project,
        database: Database,
        spans: SpanStore,
        backlog: Backlog,
        key: Callable[[], bytes],
    ) -> None:
        super().__init__(database, LiveSetup(project, key))
        self.project = project
        self.key = key
        self.url: str | None = None
        self.troubles: dict[str, str] = {}
        """By name, the server's background chores that are failing."""
        self.refusals = RefusalLog(database)
        self._spans = spans
        self._transcripts = TranscriptStore(database, self.grades)
        self._backlog = backlog
        self.health = StorageHealth(database, self.setup, project.data_dir)
        self.intake = Intake(self._spans, self._backlog, self.setup, self.health)
        stores, maker = (
            (spans, self._transcripts, self.grades),
            LocalMaker(spans, database.traces_per_write),
        )
        self.pipeline = Pipeline(*stores, backlog, self.setup, maker, self._mark_progress)

    def ping(self) -> None:
        pass

    def upgrade_step(self) -> str | None:
        """What the user still has to do after the store was migrated."""
        return _NEEDS_GRADING if metadata.needs_grading(self.database) else None

    def note_all_graded(self) -> None:
        metadata.record_all_graded(self.database)

    def check_setup(self) -> list[str]:
        """The names of the live graders. Raises if the project's files are broken."""
        return [grader.name for grader in self.setup.current().graders]

    def ingest(self, batch: Batch) -> Ingested:
        try:
            return self.intake.ingest(batch)
        except Refused as refusal:
            raise AfterrunError(f"{refusal}.") from None

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        self.pipeline.finish(trace_ids, again)

    def counts(self, trace_ids: list[str]) -> dict[str, int]:
        return self._transcripts.counts(trace_ids)

    def trace_ids(self) -> list[str]:
        return self._spans.trace_ids()

    def live_counts(self) -> dict[str, int]:
        return self._transcripts.counts()

    def find(self, prefix: str) -> GradedTranscript:
        return self._transcripts.load(self._transcripts.resolve(prefix))

    def conversation(self, name: str) -> list[str]:
        """The transcripts of the session or the user with this id, unless a transcript has it."""
        return self._transcripts.conversation(self._spellings(name), TURNS_SHOWN)

    def explain(self, prefix: str) -> Explanation:
        found = self.find(prefix)
        trial, outcome = self._transcripts.trial(found.transcript.id) or (None, None)
        if outcome is None:
            outcome = OutcomeSummary.of(
                live_outcome(found.transcript, load_rules(self.project.rules_path))
            )
        return Explanation(found.transcript, outcome, found.grades, trial)

    def evidence(self, service: str | None) -> list[Transcript]:
        """What tool rules are learned from: of one service, or of all."""
        return self._transcripts.latest_using_each_tool(service, CONVERSATIONS_PER_TOOL)

    def nearby(self, source: str, values: list[str], tools: list[str]) -> list[str]:
        return transcripts.nearby_ids(self.database, source, values, tools)

    def transcripts(self, ids: list[str]) -> list[Transcript]:
        return transcripts.load_transcripts(self.database, ids)

    def tools_by_service(self) -> list[tuple[str | None, list[str]]]:
        return self._transcripts.tools_by_service()

    def save_trials(self, run: RunRecord, trials: list[Trial]) -> None:
        redactor = self.setup.redactor()
        runs.save_record(self.database, run)
        self._transcripts.save_trials(run.id, [redacted_trial(t, redactor) for t in trials])

    def query(self, sql: str) -> str:
        """Arrow's stream format in base64, which keeps the columns' types. See `as_table`."""
        table = run_query(self.database, sql)
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        return base64.b64encode(stream.getvalue()).decode()

    def status(self) -> Status:
        graders: list[str] = []
        policy = None
        problems = [*self.troubles.values(), *filter(None, [self.upgrade_step()])]
        try:
            if problem := self.health.problem():
                problems.insert(0, problem.detail)
            graders = self.check_setup()
            config = self.setup.config()
            policy = describe_retention(config.retention_days, config.retention_keeps)
            self.refusals.write(self.setup.redactor().value)
        except AfterrunError as error:
            problems.append(str(error))
        return Status(
            server=self.url,
            graders=graders,
            problems=problems,
            waiting_traces=len(self._backlog),
            services=summaries.services(self.database),
            refusals=summaries.refusals(self.database),
            undecided_grades=summaries.undecided_grades(self.database),
            judges=self.judging(),
            unseen_harnesses=runs.unseen_harnesses(self.database),
            retention=policy,
        )

    def forget(
        self, subject: Subject, name: str, dry_run: bool, scope: Scope | None = None
    ) -> Forgotten:
        """Leaves no bytes behind. If it is cut short, the same call finishes it."""
        scope, spellings = scope or Scope(), self._spellings(name)
        users = self._spellings(scope.user) if scope.user else None
        if subject == "session" and not (users or scope.everyone):
            refuse_shared_session(self.database, spellings)

        def find() -> Holdings:
            return find_holdings(
                self.database, self._spans, subject, spellings, users, scope.origins
            )

        if not dry_run and metadata.needs_grading(self.database) and (others := find().others):
            # The first release copied a user's turns into the history of all in their session.
            self.finish(sorted(others), again=True)
        with self.pipeline.settling:
            found = find()
            ids = self._erase(found, f"{subject} {name!a}" + f" {users!a}" * bool(users), dry_run)
        count = len(set(ids) - found.absent)
        return Forgotten(ids, spellings, count, may_lack_key(self.database, self.key()))

    def expire(self, days: float, dry_run: bool = False, everything: bool = False) -> int:
        """Deletes the traces and trials that are older, and gives their count. Unless it is to
        take `everything`, it leaves what `retention_keeps` names."""
        retention, count = self._retention(days, everything), 0
        if dry_run:
            return len(retention.expired(None)[0])
        while True:  # in pieces, so that memory stays flat and grading gets its turn
            with self.pipeline.settling:
                ids, log_digests = retention.expired(most := self.database.traces_per_delete)
                lost = retention.delete(ids, log_digests)
            if lost and not everything:
                log.warning("retention deleted %s, as `retention_keeps` allows.", lost)
            count += len(ids)
            if max(len(ids), len(log_digests)) < most:
                retention.leave_out_of_trends()
                return count

    def old_results(self, days: float, everything: bool) -> tuple[ResultCounts, ResultCounts]:
        """Those that `expire` would delete, and those that it would keep."""
        return self._retention(days, everything).old_results()

    @abstractmethod
    def _erase(self, found: Holdings, request: str, dry_run: bool) -> list[str]:
        """Gives the ids. `request` is the same when `forget` is asked the same again."""

    @abstractmethod
    def start_backup(self) -> tuple[str, int]:
        """Makes a copy for `backup_piece` to hand out. Gives its name and its size."""

    @abstractmethod
    def backup_piece(self, name: str, offset: int) -> str:
        """In base64. The copy is removed once its end is asked for."""

    @abstractmethod
    def _mark_progress(self) -> None:
        """Notes which traces need no more work."""

    def _retention(self, days: float, everything: bool) -> Retention:
        keeps = [] if everything else self.setup.config().retention_keeps
        return Retention(self.database, self._spans, time.time() - days * 86400, keeps)

    def _spellings(self, name: str) -> list[str]:
        return self.setup.redactor().spellings(name)


def as_table(answer: str) -> pyarrow.Table:
    return pyarrow.ipc.open_stream(base64.b64decode(answer)).read_all()
