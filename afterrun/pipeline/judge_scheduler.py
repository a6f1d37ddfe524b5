"""Hands out the judges' queue within the day's budget, and takes the answers back.

Works through the queue of live judges, apart from ingest and from the code graders.
"""

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Set
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from afterrun.collector.steps import ModelCall, Usage, cost_of
from afterrun.errors import Unknown
from afterrun.graders.grader import Grader
from afterrun.graders.judging import judge
from afterrun.graders.judging.judge import (
    MOST_OUTPUT_TOKENS,
    Judge,
    Question,
    Reply,
    question_digest,
)
from afterrun.llm import Misconfigured, Unavailable
from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.project.settings import Config, JudgeSettings
from afterrun.store.database import Database
from afterrun.store.grades import FinishedJob, GradeStore, JudgeJob, JudgeQueue, Spending
from afterrun.store.metadata import read_metadata, write_metadata
from afterrun.store.transcripts import load_transcripts

MOST_ATTEMPTS = 10
_ROUNDS_A_BATCH = 4
_BYTES_A_TOKEN = 2  # too few for prose, so that what is set aside is enough
_TOOL_TOKENS = 1000
_TROUBLES = "judge troubles"


@dataclass
class JudgeRequest:
    job: JudgeJob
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
    asks: list[JudgeRequest] = field(default_factory=list)
    settled: int = 0
    """How many jobs needed no call."""

    def problems(self) -> dict[str, Unavailable | None]:
        """Of each model that was tried, the one that asks for the longest wait."""
        tried = [ask for ask in self.asks if ask.reply or ask.problem]
        tried.sort(key=lambda ask: _wait_for(ask.problem))
        return {ask.question.model: ask.problem for ask in tried}


@dataclass
class JudgeStatus:
    waiting: int
    latest_ns: int
    usd_today: float
    calls_today: int
    problem: str | None
    resume_at: float | None
    """When a provider is asked again. None if all that waits needs a person, or another day."""


class _Trouble(NamedTuple):
    model: str
    problem: str
    resume_at: float | None


class JudgeScheduler:
    def __init__(self, database: Database, grades: GradeStore, setup: LiveSetup) -> None:
        self._database = database
        self._queue = JudgeQueue(database, grades)
        self._setup = setup

    def status(self, until_ns: int | None) -> JudgeStatus:
        waiting, latest = self._queue.waiting(until_ns)
        spent, troubles = self._queue.spent(_today()), self._troubles()
        problems = dict.fromkeys(troubles[name].problem for name in waiting if name in troubles)
        times = [troubles[name].resume_at if name in troubles else time.time() for name in waiting]
        return JudgeStatus(
            sum(waiting.values()),
            latest,
            spent.usd,
            spent.calls,
            "; ".join(problems) or None,
            min(filter(None, times), default=None),
        )

    def take(self, resting: Set[str]) -> JudgeBatch:
        """The most that each call can cost is booked before it is made, in case of a crash."""
        setup = self._setup.last_good()
        batch = JudgeBatch(setup.config.judges, _today())
        if not (jobs := self._due(batch.settings.concurrency * _ROUNDS_A_BATCH, resting)):
            return batch
        ids = list({job.transcript_id for job in jobs})
        transcripts = {one.id: one for one in load_transcripts(self._database, ids)}
        graders = {grader.name: grader for grader in setup.graders}
        finished, dropped, asks = [], [], []
        for job in jobs:
            grader, transcript = graders.get(job.grader), transcripts.get(job.transcript_id)
            if not (grader and transcript and isinstance(grader.check, Judge)):
                dropped.append(job)
                continue
            try:
                question = grader.check.question(transcript)
                asks.append(
                    JudgeRequest(job, transcript, grader, question, _cost(question, setup.config))
                )
            except Unknown as missing:
                grade = grader.signed(Grade("unknown", str(missing)))
                finished.append(FinishedJob(job, transcript, grade))
        known = self._queue.answers([question_digest(ask.question) for ask in asks])
        unasked: dict[str, JudgeRequest] = {}
        for ask in asks:
            if answer := known.get(key := question_digest(ask.question)):
                finished.append(FinishedJob(ask.job, ask.transcript, ask.grader.signed(answer)))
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
        answering = {ask.question.model for ask in batch.asks if ask.reply}
        finished, failed = [], []
        for ask in batch.asks:
            cost, grade = ask.reserved, ask.reply and ask.reply.grade
            if ask.reply:
                cost = _cost(ask.question, config, ask.reply)
            elif not ask.sent or (ask.problem and not ask.problem.billed):
                cost = Spending()
            refund += Spending(cost.usd - ask.reserved.usd, cost.calls - ask.reserved.calls)
            if ask.problem and ask.problem.status == 403:
                # Either the key is refused, or a firewall refuses this one text. It is the text
                # if that happens a second time while others are answered.
                if ask.question.model not in answering:
                    failed.append(replace(ask.job, attempts=0))
                elif ask.job.attempts:
                    grade, ask.problem = Grade("error", str(ask.problem)), None
                else:
                    failed.append(ask.job)
                    ask.problem = None
            elif ask.problem and not isinstance(ask.problem, Misconfigured):
                if ask.job.attempts + 1 < MOST_ATTEMPTS:
                    failed.append(ask.job)
                else:
                    grade = Grade("error", f"after {ask.job.attempts + 1} tries, {ask.problem}")
            if grade:
                key = None if grade.verdict == "error" else question_digest(ask.question)
                finished.append(FinishedJob(ask.job, ask.transcript, ask.grader.signed(grade), key))
        self._queue.update(finished, failed, [], refund, batch.day)
        for model, problem in batch.problems().items():
            if problem is None or isinstance(problem, Misconfigured):
                self._note(model, str(problem) if problem else None)
            else:
                self._note(model, str(problem), time.time() + (problem.retry_after or 0))

    def _due(self, limit: int, resting: Set[str]) -> list[JudgeJob]:
        """So many for each model, so that one that is held up keeps no other waiting."""
        if not (jobs := self._queue.next(limit)):
            return []
        told = {t.model for t in self._troubles().values() if (t.resume_at or 0) > time.time()}
        models, due = self._models(), []
        counts: Counter[str | None] = Counter()
        for job in jobs:
            counts[model := models.get(job.grader)] += 1
            if counts[model] <= limit and model not in told and model not in resting:
                due.append(job)
        return due

    def _affordable(
        self, asks: list[JudgeRequest], batch: JudgeBatch, config: Config
    ) -> list[JudgeRequest]:
        spent, chosen = self._queue.spent(batch.day), []
        problems: dict[str, str] = {}
        for ask in asks:
            if (model := ask.question.model) in problems:
                continue
            if problem := _over_budget(ask, spent + ask.reserved, config):
                problems[model] = problem
            else:
                spent += ask.reserved
                chosen.append(ask)
        if not chosen:  # until then, what was set aside and is not spent may make room
            for model, problem in problems.items():
                self._note(model, problem)
        outdated = {t.model for t in self._troubles().values() if t.resume_at is None}
        for model in outdated & {ask.question.model for ask in chosen}:
            self._note(model, None)
        return chosen

    def _models(self) -> dict[str, str]:
        """By the judge's name."""
        graders = self._setup.last_good().graders
        return {one.name: one.check.model for one in graders if isinstance(one.check, Judge)}

    def _troubles(self) -> dict[str, _Trouble]:
        """By the judge's name, which is all that the queue knows of it."""
        stored = read_metadata(self._database, _TROUBLES) or {}
        return {name: _Trouble(*trouble) for name, trouble in stored.items()}

    def _note(self, model: str, problem: str | None, resume_at: float | None = None) -> None:
        before, models = self._troubles(), self._models()
        after = {name: t for name, t in before.items() if models.get(name) == t.model != model}
        if problem:
            trouble = _Trouble(model, self._setup.redactor().value(problem), resume_at)
            after |= {name: trouble for name in models if models[name] == model}
        if after != before:
            write_metadata(self._database, _TROUBLES, after)


def _wait_for(problem: Unavailable | None) -> float:
    if isinstance(problem, Misconfigured):
        return math.inf
    return (problem.retry_after or 0) if problem else -1


def _over_budget(ask: JudgeRequest, spent: Spending, config: Config) -> str | None:
    caps = config.judges
    if "daily_usd" in caps.model_fields_set and _price(ask.question, config, 1, 1) is None:
        return f"`daily_usd` needs a price for {ask.question.model}. Add it to `prices`"
    if ask.reserved.usd > caps.daily_usd > 0:
        most = f"one call may cost ${ask.reserved.usd:.2g}"
        return f"{most}, over the cap of ${caps.daily_usd:g} (`judges.daily_usd`)"
    if ask.reserved.usd and spent.usd > caps.daily_usd:
        return f"today's cap of ${caps.daily_usd:g} (`judges.daily_usd`) is reached"
    if spent.calls > caps.daily_calls:
        return f"today's cap of {caps.daily_calls:,} calls (`judges.daily_calls`) is reached"
    return None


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


LONGEST_BACKOFF = 300
_MISCONFIGURED_WAIT = 30


class JudgeWorker:
    """It has the store only to take work and to hand it in, never while a model answers."""

    def __init__(
        self, desk: Callable[[], AbstractContextManager[JudgeScheduler | None]], folder: Path
    ) -> None:
        self._desk = desk
        self._lock = FileLock(folder / "judging.lock")
        self._failures: dict[str, int] = {}
        self._resume_at: dict[str, float] = {}

    def work(self, stop: threading.Event) -> bool:
        """One batch. Says whether the queue got shorter."""
        resting = {model for model, at in self._resume_at.items() if time.time() < at}
        with suppress(Timeout), self._lock.acquire(blocking=False):
            with self._desk() as desk:
                if desk is None:
                    return False
                batch = desk.take(resting)
            if not batch.asks:
                return batch.settled > 0
            try:
                asyncio.run(_ask_all(batch.asks, batch.settings, stop))
            finally:  # also after Ctrl-C: these answers are paid for
                with self._desk() as desk:
                    if desk:
                        desk.hand_in(batch)
            self._back_off(batch)
            return any(ask.reply for ask in batch.asks)
        return False

    def _back_off(self, batch: JudgeBatch) -> None:
        answering = {ask.question.model for ask in batch.asks if ask.reply}
        for model, problem in batch.problems().items():
            earlier = 0 if model in answering else self._failures.get(model, 0)
            self._failures[model] = earlier + bool(problem)
            if isinstance(problem, Misconfigured):
                self._resume_at[model] = time.time() + _MISCONFIGURED_WAIT
            elif problem:
                wait = problem.retry_after or min(2**earlier, LONGEST_BACKOFF)
                self._resume_at[model] = time.time() + wait


async def _ask_all(
    asks: list[JudgeRequest], settings: JudgeSettings, stop: threading.Event
) -> None:
    """Once a model has had trouble with one, no other of its questions is started."""
    waiting, models, troubled = iter(asks), {}, set()
    async with AsyncExitStack() as stack:
        for name, ask in {ask.question.model: ask for ask in asks}.items():
            try:
                client = judge.judge_endpoint(name, settings).opened()
                models[name] = await stack.enter_async_context(client)
            except Misconfigured as problem:
                ask.problem = problem
                troubled.add(name)

        async def work() -> None:
            for ask in waiting:
                if (name := ask.question.model) in troubled:
                    continue
                ask.sent = True
                try:
                    ask.reply = await judge.ask_judge(models[name], ask.question, settings.timeout)
                except Unavailable as problem:
                    ask.problem = problem
                    troubled.add(name)

        workers = {asyncio.create_task(work()) for _ in range(settings.concurrency)}
        while workers and not stop.is_set():
            _, workers = await asyncio.wait(workers, timeout=0.2)
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
