"""Hands out the judges' queue within the day's budget, and takes the answers back."""

import time
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from afterrun.collector.prices import cost_of
from afterrun.collector.steps import ModelCall, Usage
from afterrun.errors import Unknown
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge, digest
from afterrun.graders.judging.provider import (
    MOST_OUTPUT_TOKENS,
    Misconfigured,
    Question,
    Reply,
    Unavailable,
)
from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript
from afterrun.project import Config, JudgeSettings
from afterrun.service.live_setup import LiveSetup
from afterrun.store import nearby
from afterrun.store.database import Database
from afterrun.store.grades import GradeStore
from afterrun.store.judge_queue import Finished, Job, JudgeQueue, Spending
from afterrun.store.marks import read_mark, write_mark

MOST_ATTEMPTS = 10
_ROUNDS_A_BATCH = 4
_BYTES_A_TOKEN = 2  # too few for prose, so that what is set aside is enough
_TOOL_TOKENS = 1000
_TROUBLE = "judge trouble"


@dataclass
class Ask:
    job: Job
    transcript: Transcript
    grader: Grader
    question: Question
    reserved: Spending
    sent: bool = False
    reply: Reply | None = None
    problem: Unavailable | None = None


@dataclass
class JudgeBatch:
    settings: JudgeSettings
    day: date
    asks: list[Ask] = field(default_factory=list)
    settled: int = 0
    """How many jobs needed no call."""


@dataclass
class JudgeStatus:
    waiting: int
    latest_ns: int
    usd_today: float
    calls_today: int
    problem: str | None
    resume_at: float | None
    """When the provider is asked again. None if the problem needs a person, or another day."""


class Desk:
    def __init__(self, database: Database, grades: GradeStore, setup: LiveSetup) -> None:
        self._database = database
        self._queue = JudgeQueue(database, grades)
        self._setup = setup

    def status(self, until_ns: int | None) -> JudgeStatus:
        waiting, latest = self._queue.waiting(until_ns)
        spent = self._queue.spent(_today())
        problem, resume_at = (waiting and read_mark(self._database, _TROUBLE)) or (None, None)
        return JudgeStatus(waiting, latest, spent.usd, spent.calls, problem, resume_at)

    def take(self) -> JudgeBatch:
        """The most that each call can cost is booked before it is made, in case of a crash."""
        setup = self._setup.last_good()
        batch = JudgeBatch(setup.config.judges, _today())
        jobs = self._queue.next(batch.settings.concurrency * _ROUNDS_A_BATCH)
        if not jobs or (self.status(None).resume_at or 0) > time.time():
            return batch
        ids = list({job.transcript_id for job in jobs})
        transcripts = {one.id: one for one in nearby.load_all(self._database, ids)}
        graders = {grader.name: grader for grader in setup.graders}
        finished, dropped, asks = [], [], []
        for job in jobs:
            grader, transcript = graders.get(job.grader), transcripts.get(job.transcript_id)
            if not (grader and transcript and isinstance(grader.check, Judge)):
                dropped.append(job)
                continue
            try:
                question = grader.check.question(transcript)
                asks.append(Ask(job, transcript, grader, question, _cost(question, setup.config)))
            except Unknown as missing:
                grade = grader.signed(Grade("unknown", str(missing)))
                finished.append(Finished(job, transcript, grade))
        known = self._queue.answers([digest(ask.question) for ask in asks])
        unasked: dict[str, Ask] = {}
        for ask in asks:
            if answer := known.get(key := digest(ask.question)):
                finished.append(Finished(ask.job, ask.transcript, ask.grader.signed(answer)))
            else:
                unasked.setdefault(key, ask)  # a twin waits, and then finds the answer
        batch.asks = self._affordable(list(unasked.values()), batch, setup.config)
        batch.settled = len(finished) + len(dropped)
        if batch.asks or batch.settled:
            reserved = sum((ask.reserved for ask in batch.asks), Spending())
            self._queue.update(finished, [], dropped, reserved, batch.day)
        return batch

    def hand_in(self, batch: JudgeBatch) -> None:
        config, refund = self._setup.last_good().config, Spending()
        finished, failed = [], []
        for ask in batch.asks:
            cost, grade = ask.reserved, ask.reply and ask.reply.grade
            if ask.reply:
                cost = _cost(ask.question, config, ask.reply)
            elif not ask.sent or (ask.problem and not ask.problem.billed):
                cost = Spending()
            refund += Spending(cost.usd - ask.reserved.usd, cost.calls - ask.reserved.calls)
            if ask.problem and not isinstance(ask.problem, Misconfigured):
                if ask.job.attempts + 1 < MOST_ATTEMPTS:
                    failed.append(ask.job)
                else:
                    grade = Grade("error", f"after {MOST_ATTEMPTS} tries, {ask.problem}")
            if grade:
                key = None if grade.verdict == "error" else digest(ask.question)
                finished.append(Finished(ask.job, ask.transcript, ask.grader.signed(grade), key))
        self._queue.update(finished, failed, [], refund, batch.day)
        problems = [ask.problem for ask in batch.asks if ask.problem]
        worst = max(problems, key=lambda problem: problem.retry_after or 0, default=None)
        if worst is None or isinstance(worst, Misconfigured):
            self._note(str(worst) if worst else None, None)
        else:
            self._note(str(worst), time.time() + (worst.retry_after or 0))

    def _affordable(self, asks: list[Ask], batch: JudgeBatch, config: Config) -> list[Ask]:
        caps, spent = batch.settings, self._queue.spent(batch.day)
        chosen: list[Ask] = []
        for ask in asks:
            spent += ask.reserved
            problem = None
            if "daily_usd" in caps.model_fields_set and _price(ask.question, config, 1, 1) is None:
                problem = f"`daily_usd` needs a price for {ask.question.model}. Add it to `prices`"
            elif ask.reserved.usd and spent.usd > caps.daily_usd:
                problem = f"today's cap of ${caps.daily_usd:g} (`judges.daily_usd`) is reached"
            elif spent.calls > caps.daily_calls:
                problem = (
                    f"today's cap of {caps.daily_calls:,} calls (`judges.daily_calls`) is reached"
                )
            if problem:
                if not chosen:
                    self._note(problem, None)
                break
            chosen.append(ask)
        return chosen

    def _note(self, problem: str | None, resume_at: float | None) -> None:
        trouble = problem and [self._setup.redactor().value(problem), resume_at]
        if trouble != read_mark(self._database, _TROUBLE):
            write_mark(self._database, _TROUBLE, trouble)


def _cost(question: Question, config: Config, reply: Reply | None = None) -> Spending:
    """What a reply does not report is taken at its most."""
    sent = len(f"{question.instructions}{question.record.text}".encode())
    tokens = [sent // _BYTES_A_TOKEN + _TOOL_TOKENS, MOST_OUTPUT_TOKENS]
    for at, used in enumerate((reply.input_tokens, reply.output_tokens) if reply else ()):
        tokens[at] = tokens[at] if used is None else used
    return Spending(_price(question, config, *tokens) or 0, 1)


def _price(question: Question, config: Config, sent: int, received: int) -> float | None:
    for name in (question.model, question.model.partition(":")[2]):
        call = ModelCall(model=name, usage=Usage(input=sent, output=received))
        if (price := cost_of(call, None, config.prices)) is not None:
            return price
    return None


def _today() -> date:
    return datetime.now(UTC).date()
