"""What commands can ask about grades. It is part of the Service.

What commands can ask about runs. It is part of the Service.

A trial is stored under the same redaction as a trace: an agent may say its own keys.

Everything that a command can ask of the store, whichever process holds the file.

The service of the one process that holds the file. It grades what it takes in.
"""

import base64
import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime

import pyarrow
from pydantic import TypeAdapter

from afterrun.api import labels as calibration
from afterrun.api.backups import adopt_key, may_lack_key
from afterrun.api.forgetting import (
    ForgetScope,
    PersonalData,
    Subject,
    find_personal_data,
    refuse_shared_session,
)
from afterrun.api.labels import Calibration, Label
from afterrun.api.monitoring import RefusalLog, Status, Trend, compute_trends, describe_retention
from afterrun.collector.otlp import Refused
from afterrun.collector.redaction import Redactor
from afterrun.errors import AfterrunError
from afterrun.model.grading import Feedback, Grade, GradedTranscript, label_name
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.results import Run, RunRecord, Trial
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.pipeline.ingest import Ingested, Intake, StorageHealth
from afterrun.pipeline.judge_scheduler import JudgeScheduler, JudgeStatus
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.pipeline.processor import LocalProcessor
from afterrun.pipeline.scheduler import Backlog, Scheduler
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.replay.environment.recorded import live_outcome
from afterrun.replay.simulators.records.learning.learn import CONVERSATIONS_PER_TOOL
from afterrun.replay.simulators.registry import load_rules
from afterrun.replay.trials.comparison import RunComparison, compare
from afterrun.store import labels, metadata, retention, runs, summaries, transcripts
from afterrun.store.database import Database
from afterrun.store.file import FileDatabase, FileSpans, add_backup_key
from afterrun.store.grades import GradeStore
from afterrun.store.retention import ResultCounts, Retention
from afterrun.store.runs import RunListing
from afterrun.store.search import FailureGroup, failure_groups
from afterrun.store.spans import SpanStore
from afterrun.store.summaries import TrendQuery
from afterrun.store.transcripts import TranscriptStore, TrialRecord
from afterrun.store.user_sql import run_query


@dataclass
class Labelled:
    recorded: int
    problems: list[str]


class GradeOperations:
    def __init__(self, database: Database, setup: LiveSetup) -> None:
        self.database = database
        self.setup = setup
        self.grades = GradeStore(database)
        self.judge_desk = JudgeScheduler(database, self.grades, setup)

    def failures(
        self,
        limit: int,
        tasks: dict[str, list[str]] | None = None,
        service: str | None = None,
        since: datetime | None = None,
    ) -> list[FailureGroup]:
        """`tasks` names those that were made for each cause."""
        return failure_groups(self.database, limit, tasks or {}, service, since)

    def trends(self, chosen: TrendQuery) -> list[Trend]:
        return compute_trends(self.database, chosen)

    def judging(self, until_ns: int | None = None) -> JudgeStatus:
        return self.judge_desk.status(until_ns)

    def calibrate(
        self, grader: str, against: str | None, by_verdict: bool | None = None
    ) -> Calibration:
        return calibration.calibrate(self.database, grader, against, by_verdict)

    def label_counts(self) -> list[labels.LabelCount]:
        return labels.counts_by_grader(self.database)

    def next_to_label(self, grader: str | None, count: int) -> list[str]:
        return calibration.next_to_label(self.database, grader, count)

    def label(self, given: list[Label]) -> Labelled:
        """Records those that are sound."""
        ids = labels.ids_starting_with(self.database, [label.transcript for label in given])
        graders = {name: self._grader_problem(name) for name in {one.grader for one in given}}
        by_target: dict[tuple[str, str], list[Label]] = {}
        problems, feedback, redact = [], [], self.setup.redactor().value
        for label in given:
            found = ids.get(label.transcript, [])
            if problem := graders[label.grader] or _id_problem(label.transcript, found):
                problems.append(label.place + problem)
            else:
                by_target.setdefault((found[0], label_name(label.grader)), []).append(label)
        for (target, name), [*earlier, last] in by_target.items():
            if other := next((one for one in earlier if one.verdict != last.verdict), None):
                problems.append(
                    f"{last.place}{target} is labelled {last.verdict} here and {other.verdict} at "
                    f"{other.place.removesuffix(': ')}. Keep one."
                )
            else:
                note = redact(last.note[:10_000]) or f"labelled {last.verdict}"
                feedback.append(Feedback(target, name, last.verdict, note, time.time_ns()))
        self.grades.add_feedback(feedback)
        return Labelled(len(feedback), problems)

    def _grader_problem(self, name: str | None) -> str | None:
        try:
            if name and all(grader.name != name for grader in self.setup.last_good().graders):
                calibration.version_of(self.database, name)
        except AfterrunError as problem:
            return str(problem)
        return None


def _id_problem(prefix: str, found: list[str]) -> str | None:
    if len(found) > 1:
        return f"{prefix!r} is the start of several ids, such as {' and '.join(found)}. Give more."
    if found:
        return None
    if re.fullmatch(r"\d[.,]?\d*E\+\d+", prefix, re.IGNORECASE):
        return f"a spreadsheet has turned this id into the number {prefix}. Format ids as text."
    return f"no transcript's id starts with {prefix[:80]!r}. Check it with `afterrun show`."


class RunOperations:
    database: Database

    def runs(self, limit: int) -> list[RunListing]:
        return runs.latest(self.database, limit)

    def run(self, name: str) -> Run:
        return runs.load(self.database, name)

    def compare(self, names: list[str]) -> RunComparison:
        """With fewer than two names, the latest runs fill in."""
        latest = [line.run_id for line in reversed(self.runs(2 - len(names)))]
        if len(names + latest) < 2:
            raise AfterrunError("there are not two runs to compare. Make them with `afterrun run`.")
        old, new = map(self.run, names + latest)
        if old.record.id == new.record.id:
            raise AfterrunError(f"both are the run {old.record.id}. `afterrun runs` lists others.")
        before, after = (runs.one_of_each_harness(self.database, r.record.id) for r in (old, new))
        return compare((old, new), (before, after))


_TRIAL = TypeAdapter(Trial)
_HOLD_TEXT = (
    *("session_id", "user_id", "attributes", "system_prompt", "input", "final_message", "error"),
)


def redacted_trial(trial: Trial, redactor: Redactor) -> Trial:
    plain = _TRIAL.dump_python(trial, mode="json")
    transcript, outcome = plain["transcript"], plain["outcome"]
    messages = transcript["history"] + transcript["messages"]
    # Only the values: a field that the user names must not match one of the model's own keys.
    places = [
        (holder, key)
        for holders, keys in (
            ([transcript], _HOLD_TEXT),
            (messages, ("content", "reasoning")),
            (
                [call for m in messages for call in m["tool_calls"]],
                ("arguments", "result", "error"),
            ),
            (outcome["changes"] or [], ("path", "before", "after")),
            ([outcome], ("unknown",)),
            ([plain, *plain["grades"]], ("reason",)),
        )
        for holder in holders
        for key in keys
    ]
    cleaned = redactor.value([holder[key] for holder, key in places])
    for (holder, key), value in zip(places, cleaned, strict=True):
        holder[key] = value
    return _TRIAL.validate_python(plain)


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


class Api(GradeOperations, RunOperations, ABC):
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
            LocalProcessor(spans, database.traces_per_write),
        )
        self.pipeline = Scheduler(*stores, backlog, self.setup, maker, self._mark_progress)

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
        self, subject: Subject, name: str, dry_run: bool, scope: ForgetScope | None = None
    ) -> Forgotten:
        """Leaves no bytes behind. If it is cut short, the same call finishes it."""
        scope, spellings = scope or ForgetScope(), self._spellings(name)
        users = self._spellings(scope.user) if scope.user else None
        if subject == "session" and not (users or scope.everyone):
            refuse_shared_session(self.database, spellings)

        def find() -> PersonalData:
            return find_personal_data(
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
    def _erase(self, found: PersonalData, request: str, dry_run: bool) -> list[str]:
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


REPLACED_PREFIX = "replaced-"
"""The start of the name of a folder with a store that `restore` set aside."""
_BACKUP_PIECE = 16 * 2**20


class FileService(Api):
    database: FileDatabase
    _spans: FileSpans

    def __init__(self, project: Project, database: FileDatabase) -> None:
        adopt_key(project, database)
        spans = FileSpans(database)
        backlog = Backlog(spans.unprocessed())
        super().__init__(project, database, spans, backlog, lambda: secret_key(project))

    def finish_all(self) -> None:
        self.finish([arrival.trace_id for arrival in self._spans.unprocessed()])

    def status(self) -> Status:
        status = super().status()
        status.problems += [
            f"{short_path(folder)} holds the store that `restore` replaced, and `forget` does not "
            "reach it. Delete it once you have checked."
            for folder in sorted(self.project.data_dir.glob(f"{REPLACED_PREFIX}*"))
        ]
        return status

    def start_backup(self) -> tuple[str, int]:
        copy = self.database.copy()
        add_backup_key(copy, self.key())
        return copy.name, copy.stat().st_size

    def backup_piece(self, name: str, offset: int) -> str:
        copy = next((path for path in self.database.copies.glob("*") if path.name == name), None)
        if copy is None:
            raise AfterrunError("the server no longer has this backup. Start it again.")
        with copy.open("rb") as file:
            file.seek(offset)
            piece = file.read(_BACKUP_PIECE)
        if not piece:
            copy.unlink()
        return base64.b64encode(piece).decode()

    def _erase(self, found: PersonalData, request: str, dry_run: bool) -> list[str]:
        ids = sorted(found.ids)
        if not dry_run and (ids or found.log_digests or self.database.needs_purging):
            with self.database.purging():
                retention.erase(self.database, ids, sorted(found.log_digests))
                retention.erase_owners(self.database, ids)
        return ids

    def _mark_progress(self) -> None:
        with self.intake.committing:
            self._spans.mark_processed(self._backlog.oldest_batch())
