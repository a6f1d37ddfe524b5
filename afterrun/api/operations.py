"""The Api class: everything that a command or the server can ask of a store.

A command holds either an `Api` or, if a server has the store open, a `client.HttpApi` with the
same methods. To add an operation, give it a method here, a route in `server/internal.py` and a
method on `HttpApi`.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import datetime

import pyarrow
from pydantic import TypeAdapter

from afterrun.api import backups, labels, topics
from afterrun.api.forgetting import (
    ForgetScope,
    PersonalData,
    Subject,
    find_personal_data,
    refuse_shared_session,
)
from afterrun.api.labels import Calibration, Label, Labelled
from afterrun.api.monitoring import (
    OVERDUE_SECONDS,
    RefusalLog,
    Status,
    Trend,
    compute_trends,
    describe_retention,
    store_problems,
)
from afterrun.collector.otlp import Refused
from afterrun.collector.redaction import Redactor
from afterrun.errors import AfterrunError
from afterrun.model.diffs import OutcomeSummary
from afterrun.model.findings import Coverage, Decision, Finding, RunFindings
from afterrun.model.grading import Grade, GradedTranscript
from afterrun.model.readings import Allowance, Checklist, Readings
from afterrun.model.results import Run, RunRecord, Trial
from afterrun.model.spans import Batch
from afterrun.model.topics import TaskInput, TopicReport
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json
from afterrun.pipeline.background import Pipeline
from afterrun.pipeline.ingest import Ingested
from afterrun.pipeline.judge_scheduler import JudgeStatus
from afterrun.pipeline.processor import grade_live
from afterrun.project.settings import Project
from afterrun.replay.environment.recorded import live_outcome
from afterrun.replay.simulators.records.learning.learn import CONVERSATIONS_PER_TOOL
from afterrun.replay.simulators.registry import load_rules
from afterrun.replay.trials.comparison import RunComparison, compare
from afterrun.store import metadata, readings, runs, summaries, transcripts
from afterrun.store.conversations import Place, place_of
from afterrun.store.database import Database
from afterrun.store.grades import GradeStore, Spending
from afterrun.store.retention import ResultCounts, Retention, erase
from afterrun.store.runs import RunListing
from afterrun.store.search import FailureGroup, failure_groups
from afterrun.store.spans import SpanStore
from afterrun.store.summaries import TrendQuery
from afterrun.store.transcripts import HISTORY_TURNS, TranscriptStore, TrialRecord
from afterrun.store.user_sql import Params, run_query

TURNS_SHOWN = 50

_NEEDS_GRADING = (
    "an earlier release read the older traces, so their crashes are not in `error` yet and their "
    "grades may be wrong. Run `afterrun grade` once."
)
_TRIAL = TypeAdapter(Trial)
_TEXT_FIELDS = (
    *("session_id", "user_id", "attributes", "system_prompt", "input", "final_message", "error"),
)

log = logging.getLogger(__name__)


@dataclass
class Explanation:
    """A transcript with its outcome and grades, and its trial's record if it came from a trial."""

    transcript: Transcript
    outcome: OutcomeSummary
    grades: list[Grade]
    trial: TrialRecord | None
    suspected: RunFindings = field(default_factory=RunFindings)
    place: Place = field(default_factory=Place)

    def history_note(self) -> str | None:
        """Say so if the transcript's history leaves out the start of its conversation."""
        if not self.transcript.history_borrowed or self.place.earlier <= HISTORY_TURNS:
            return None
        return f"These are the latest {HISTORY_TURNS} of {self.place.earlier:,} earlier turns."

    def as_data(self) -> dict[str, object]:
        """Return the one flat object that `afterrun show --format json` prints."""
        rest = {"outcome": self.outcome, "grades": self.grades, "trial": self.trial}
        rest |= {"suspicion": self.suspected.suspicion, "findings": self.findings_as_data()}
        return asdict(self.transcript) | {"tool_calls": self.transcript.tool_calls} | rest

    def findings_as_data(self) -> list[dict[str, Json]]:
        return [
            {"id": one.id, "sentence": one.sentence, "detail": own.detail, "step": own.step}
            for one in self.suspected.findings
            for own in one.examples
        ]


@dataclass
class Forgotten:
    """What `Api.forget` deleted, or in a dry run would delete."""

    ids: list[str]
    """The ids of the traces and trials."""
    spellings: list[str]
    """The forms in which the user's or session's id may be stored, redacted or not."""
    count: int
    """How many of `ids` were still stored. Retention had deleted the others."""
    may_lack_key: bool
    """Whether the store was restored without its key, so that redacted ids may be missed."""


class Api:
    """The operations on one open store, which may be a file or a lake.

    Threads may share it. `key` returns the secret from which redaction makes stand-ins.
    """

    def __init__(
        self, project: Project, database: Database, spans: SpanStore, key: Callable[[], bytes]
    ) -> None:
        self.project = project
        self.database = database
        self.key = key
        self.url: str | None = None
        """The address of the server, if this process is one."""
        self.refusals = RefusalLog(database)
        self.grades = GradeStore(database)
        self._spans = spans
        self._transcripts = TranscriptStore(database, self.grades)
        self._backups = backups.BackupCopies(database)
        self.pipeline = Pipeline(project, database, spans, self.grades, key)
        self.setup = self.pipeline.setup

    @property
    def spans(self) -> SpanStore:
        """The raw records. Like `database`, they are only for code in the store's own process."""
        return self._spans

    # The state of the project

    def check_setup(self) -> list[str]:
        """Return the names of the live graders, or raise if the project's files do not load."""
        return [grader.name for grader in self.setup.current().graders]

    def upgrade_step(self) -> str | None:
        """Return what the user still has to do after an upgrade, if anything."""
        return _NEEDS_GRADING if metadata.needs_grading(self.database) else None

    def note_all_graded(self) -> None:
        """Record that every trace was graded again, which completes the upgrade step."""
        metadata.record_all_graded(self.database)

    def status(self) -> Status:
        """Return what has arrived, what is waiting and what is wrong."""
        graders: list[str] = []
        policy = None
        problems = [*self.pipeline.troubles.values(), *filter(None, [self.upgrade_step()])]
        try:
            if problem := self.pipeline.health.problem():
                problems.insert(0, problem.detail)
            graders = self.check_setup()
            config = self.setup.config()
            policy = describe_retention(config.retention_days, config.retention_keeps)
            self.refusals.write(self.setup.redactor().value)
        except AfterrunError as error:
            problems.append(str(error))
        lag = self.pipeline.lag()
        return Status(
            server=self.url,
            graders=graders,
            problems=problems + store_problems(self.project, self.database, lag.since),
            waiting_traces=lag.traces,
            seconds_behind=lag.seconds,
            services=summaries.services(self.database),
            refusals=summaries.refusals(self.database),
            undecided_grades=summaries.undecided_grades(self.database),
            judges=self.judging(),
            unseen_harnesses=runs.unseen_harnesses(self.database),
            lake=self.database.lake_url,
            retention=policy,
            rising_findings=self.pipeline.discovery.rising(),
        )

    # Importing and grading

    def ingest(self, batch: Batch) -> Ingested:
        """Redact and store imported records. `finish` then grades their traces."""
        try:
            return self.pipeline.intake.ingest(batch)
        except Refused as refusal:
            raise AfterrunError(f"{refusal}.") from None

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        """Treat these traces as ended, and grade them. With `again`, also those already graded."""
        # In a lake another process may have taken them in, so none is skipped as already graded.
        self.pipeline.scheduler.finish(trace_ids, again or bool(self.database.lake_url))

    def grade_with(self, grader: str, ids: list[str]) -> dict[str, str]:
        """Grade stored transcripts with one live code grader, and return its verdicts by id.

        Their other grades stay as they are, so no judge is asked.
        """
        setup = self.setup.current()
        chosen = [one for one in setup.graders if one.name == grader]
        with self.pipeline.scheduler.lock:
            # A trace that is still arriving is graded when it ends.
            waiting = {arrival.trace_id for arrival in self.pipeline.backlog.among(ids)}
            stored = self.transcripts([one for one in ids if one not in waiting])
            grades = [(t, g) for t in stored for g in grade_live(t, chosen, setup.rules).grades]
            with self.database.writing() as tables:
                self.grades.replace_some(tables, grades)
        return {transcript.id: grade.verdict for transcript, grade in grades}

    def trace_ids(self) -> list[str]:
        return self._spans.trace_ids()

    def imported_responses(self) -> dict[str, str]:
        return self._transcripts.imported_responses()

    def counts(self, trace_ids: list[str] | None = None) -> dict[str, int]:
        """Count these transcripts, or else all live ones, and their grades by verdict."""
        return self._transcripts.counts(trace_ids)

    def judging(self, until_ns: int | None = None) -> JudgeStatus:
        """Return the state of the judge queue, counting only jobs up to `until_ns` if given."""
        return self.pipeline.judges.status(until_ns)

    # Reading transcripts and grades

    def query(self, sql: str, params: Params = None) -> pyarrow.Table:
        """Run one read-only query."""
        return run_query(self.database, sql, params)

    def find(self, prefix: str) -> GradedTranscript:
        """Return the one transcript whose id starts with `prefix`, with its grades."""
        return self._transcripts.load(self._transcripts.resolve(prefix))

    def explain(self, prefix: str) -> Explanation:
        """Return what `find` does, and the outcome. A live one comes from today's tool rules."""
        found = self.find(prefix)
        trial, outcome = self._transcripts.trial(found.transcript.id) or (None, None)
        if outcome is None:
            rules = load_rules(self.project.rules_path)
            outcome = OutcomeSummary.of(live_outcome(found.transcript, rules))
        suspected = self.findings_in(found.transcript.id)
        place = place_of(self.database, found.transcript)
        return Explanation(found.transcript, outcome, found.grades, trial, suspected, place)

    def conversation(self, name: str) -> list[str]:
        """Return the ids of the latest turns of the session or user whose id is `name`.

        The list is empty if `name` is a transcript's own id.
        """
        return self._transcripts.conversation(self._spellings(name), TURNS_SHOWN)

    def transcripts(self, ids: list[str]) -> list[Transcript]:
        return transcripts.load_transcripts(self.database, ids)

    def failures(
        self,
        limit: int,
        tasks: dict[str, list[str]] | None = None,
        service: str | None = None,
        since: datetime | None = None,
    ) -> list[FailureGroup]:
        """Return live failures grouped by cause, with up to `limit` ids in each group.

        `tasks` maps a cause to the names of the tasks that were made for it.
        """
        return failure_groups(self.database, limit, tasks or {}, service, since)

    def trends(self, chosen: TrendQuery) -> list[Trend]:
        return compute_trends(self.database, chosen)

    # Evidence for tool rules and seeds

    def tools_by_service(self, recent: bool = False) -> list[tuple[str | None, list[str]]]:
        return self._transcripts.tools_by_service(recent)

    def evidence(self, service: str | None, tools: list[str] | None = None) -> list[Transcript]:
        """Return the transcripts from which tool rules are learned, of one service or of all.

        With `tools`, a large store is searched only for those and for the tools of recent runs.
        """
        return self._transcripts.latest_using_each_tool(service, CONVERSATIONS_PER_TOOL, tools)

    def nearby(self, source: str, values: list[str], tools: list[str]) -> list[str]:
        """Return the ids of transcripts near `source` in time that may hold records for a seed."""
        return transcripts.nearby_ids(self.database, source, values, tools)

    # Labels

    def label(self, given: list[Label]) -> Labelled:
        """Record the valid labels, and report what is wrong with the others."""
        labelled = labels.record_labels(self.database, self.grades, self.setup, given)
        if not (self.url and self.pipeline.discovery.is_large()):  # Else the server's job does it.
            self.rank_runs()
        return labelled

    def next_to_label(self, grader: str | None, count: int) -> list[str]:
        return labels.next_to_label(self.database, self.pipeline.discovery, grader, count)

    def calibrate(
        self, grader: str, against: str | None, by_verdict: bool | None = None
    ) -> Calibration:
        return labels.calibrate(self.database, grader, against, by_verdict)

    # Discovery

    def mine_patterns(self, service: str | None, asked: bool) -> bool:
        return self.pipeline.discovery.mine(service, asked)

    def scan_runs(self, service: str | None) -> int:
        return self.pipeline.discovery.scan(service)

    def rank_runs(self, service: str | None = None) -> None:
        self.pipeline.discovery.rank(service)

    def discovery(self) -> list[Coverage]:
        """Return for each service how many of its runs were checked, and when."""
        return self.pipeline.discovery.coverage()

    def findings(self, examples: int, service: str | None = None) -> list[Finding]:
        """Return the findings that lead a group, the best first, whatever was decided on them."""
        return self.pipeline.discovery.findings(examples, service)

    def finding(self, prefix: str, limit: int, offset: int = 0) -> Finding:
        """Return one finding, whose examples are a page of its runs, the most suspicious first."""
        return self.pipeline.discovery.finding(prefix, limit, offset)

    def topics(self, tasks: list[TaskInput], service: str | None = None) -> TopicReport:
        """Return the topics of the stored conversations, with these tasks assigned to them."""
        return topics.report(self.database, tasks, service)

    def findings_in(self, transcript_id: str) -> RunFindings:
        return self.pipeline.discovery.findings_in(transcript_id)

    def checklists(self) -> list[Checklist]:
        """Return the rules that a model has found in system prompts."""
        return readings.load_checklists(self.database)

    def save_readings(self, answers: Readings) -> None:
        """Store what a model made of prompts, runs and findings, for the next ranking."""
        readings.save_readings(self.database, answers)

    def judge_answers(self, digests: list[str]) -> dict[str, Grade]:
        """Return the cached answers to the judges' questions that have these digests."""
        return self.pipeline.judges.answers(digests)

    def book_judging(self, wanted: Spending) -> Allowance:
        """Set aside as much of this as the judges' daily caps leave."""
        return self.pipeline.judges.book(wanted)

    def refund_judging(self, unspent: Allowance) -> None:
        self.pipeline.judges.refund(unspent)

    def decide(self, prefix: str, decision: Decision) -> Finding:
        """Record a decision on the finding whose id starts with `prefix`, and rank again."""
        return self.pipeline.discovery.decide(prefix, decision)

    # Runs

    def save_trials(self, run: RunRecord, trials: list[Trial]) -> None:
        """Store the run's record, and add these trials to it, redacted."""
        redactor = self.setup.redactor()
        runs.save_record(self.database, run)
        self._transcripts.save_trials(run.id, [redacted_trial(t, redactor) for t in trials])

    def runs(self, limit: int) -> list[RunListing]:
        """Return the latest runs, the newest first."""
        return runs.latest(self.database, limit)

    def run(self, name: str) -> Run:
        return runs.load(self.database, name)

    def compare(self, names: list[str]) -> RunComparison:
        """Compare two runs. If fewer are named, the latest runs take the missing places."""
        latest = [line.run_id for line in reversed(self.runs(2 - len(names)))]
        if len(names + latest) < 2:
            raise AfterrunError("there are not two runs to compare. Make them with `afterrun run`.")
        old, new = map(self.run, names + latest)
        if old.record.id == new.record.id:
            raise AfterrunError(f"both are the run {old.record.id}. `afterrun runs` lists others.")
        before, after = (runs.one_of_each_harness(self.database, r.record.id) for r in (old, new))
        return compare((old, new), (before, after))

    # Deleting and backing up

    def forget(
        self, subject: Subject, name: str, dry_run: bool, scope: ForgetScope | None = None
    ) -> Forgotten:
        """Delete all that is stored of a user or a session, and leave none of its bytes on disk.

        If the deletion is interrupted, the same call finishes it.
        """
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
        request = f"{subject} {name!a} {users!a}" if users else f"{subject} {name!a}"
        with self.pipeline.scheduler.lock:
            found = find()
            with self.pipeline.discovery.forgetting([] if dry_run else sorted(found.ids)):
                ids = self.database.forget(found.ids, found.log_digests, request, dry_run)
            if not dry_run:
                self.setup.drop_learned_rules()  # They may quote what a tool said.
        if ids and not dry_run:
            self.rank_runs()
        count = len(set(ids) - found.absent)
        return Forgotten(ids, spellings, count, backups.may_lack_key(self.database, self.key()))

    def expire(self, days: float, dry_run: bool = False, everything: bool = False) -> int:
        """Delete the traces and trials that are over `days` old, and return their count.

        What `retention_keeps` names is kept, unless `everything` is true.
        """
        if dry_run:
            return len(self._retention(days, everything).expired(None)[0])
        cutoff = time.time() - max(days * 86400, OVERDUE_SECONDS)
        if unlisted := self._spans.unlisted_traces(cutoff):
            erase(self.database, unlisted)
        retention, count = self._retention(days, everything), 0
        while True:  # in pieces, so that memory stays flat and grading gets its turn
            with self.pipeline.scheduler.lock:
                ids, log_digests = retention.expired(most := self.database.traces_per_delete)
                lost = retention.delete(ids, log_digests)
            if lost and not everything:
                log.warning("retention deleted %s, as `retention_keeps` allows.", lost)
            count += len(ids)
            if max(len(ids), len(log_digests)) < most:
                retention.leave_out_of_trends()
                if count and not self.url:  # A server's own job does it.
                    self.rank_runs()
                return count

    def old_results(self, days: float, everything: bool) -> tuple[ResultCounts, ResultCounts]:
        """Count the labels and trials that `expire` would delete, and those that it would keep."""
        return self._retention(days, everything).old_results()

    def start_backup(self) -> tuple[str, int]:
        """Copy the store, and return the copy's name, for `backup_piece`, and its size."""
        return self._backups.start(self.key())

    def backup_piece(self, name: str, offset: int) -> bytes:
        """Return the copy's next bytes. At its end, return none and remove the copy."""
        return self._backups.read(name, offset)

    def _retention(self, days: float, everything: bool) -> Retention:
        keeps = [] if everything else self.setup.config().retention_keeps
        return Retention(self.database, self._spans, time.time() - days * 86400, keeps)

    def _spellings(self, name: str) -> list[str]:
        return self.setup.redactor().spellings(name)


def redacted_trial(trial: Trial, redactor: Redactor) -> Trial:
    """Return the trial redacted as a trace is, because an agent may repeat its own secrets."""
    plain = _TRIAL.dump_python(trial, mode="json")
    transcript, outcome = plain["transcript"], plain["outcome"]
    messages = transcript["history"] + transcript["messages"]
    # Redact only the values, or a field name in the user's settings could match one of our keys.
    places = [
        (holder, key)
        for holders, keys in (
            ([transcript], _TEXT_FIELDS),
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
