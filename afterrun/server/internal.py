"""The routes under /api/internal, through which commands use the `Api` of a running server.

Each is a POST of a JSON object of arguments, and `client.HttpApi` has a method for each. Both ends
must be the same release, so these routes are not in the OpenAPI document.
"""

import inspect
from datetime import datetime
from typing import Annotated, TypeVar

from fastapi import APIRouter, Body, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.routing import BaseRoute

from afterrun.api.forgetting import ForgetScope, Subject
from afterrun.api.labels import Calibration, Label, Labelled
from afterrun.api.monitoring import Status, Trend
from afterrun.api.operations import Api, Explanation, Forgotten
from afterrun.api.results import ARROW, as_arrow
from afterrun.client import INTERNAL_ROUTES
from afterrun.errors import AfterrunError, describe
from afterrun.model.findings import Coverage, Decision, Finding, RunFindings
from afterrun.model.grading import Grade, GradedTranscript
from afterrun.model.readings import Allowance, Checklist, Readings
from afterrun.model.results import Run, RunRecord, Trial
from afterrun.model.spans import Batch
from afterrun.model.topics import TaskInput, TopicReport
from afterrun.model.transcript import Transcript
from afterrun.pipeline.ingest import Ingested
from afterrun.pipeline.judge_scheduler import JudgeStatus
from afterrun.replay.trials.comparison import RunComparison
from afterrun.server.auth import Guard
from afterrun.server.routing import ApiRoute, Handler, Threads, wrong_method_route
from afterrun.store.grades import Spending
from afterrun.store.retention import ResultCounts
from afterrun.store.runs import RunListing
from afterrun.store.search import FailureGroup
from afterrun.store.summaries import TrendQuery
from afterrun.store.user_sql import Params

_OTHER_RELEASE = "the server runs another release of Afterrun. Match them."

T = TypeVar("T")
Arg = Annotated[T, Body(embed=True)]
"""An argument that is a member of the request's JSON object."""


def internal_routes(api: Api, guard: Guard, threads: Threads) -> list[BaseRoute]:
    """Return one route for each operation of `api`."""
    router = APIRouter(
        prefix=INTERNAL_ROUTES, route_class=_route_class(guard), include_in_schema=False
    )

    @router.post("/ping")
    async def ping() -> None:
        pass

    @router.post("/check_setup")
    async def check_setup() -> list[str]:
        return await threads.run(api.check_setup)

    @router.post("/upgrade_step")
    async def upgrade_step() -> str | None:
        return await threads.run(api.upgrade_step)

    @router.post("/note_all_graded")
    async def note_all_graded() -> None:
        await threads.run(api.note_all_graded)

    @router.post("/status")
    async def status() -> Status:
        return await threads.run(api.status)

    @router.post("/ingest")
    async def ingest(batch: Arg[Batch]) -> Ingested:
        return await threads.run(api.ingest, batch)

    @router.post("/finish")
    async def finish(trace_ids: Arg[list[str]], again: Arg[bool]) -> None:
        await threads.run(api.finish, trace_ids, again)

    @router.post("/grade_with")
    async def grade_with(grader: Arg[str], ids: Arg[list[str]]) -> dict[str, str]:
        return await threads.run(api.grade_with, grader, ids)

    @router.post("/trace_ids")
    async def trace_ids() -> list[str]:
        return await threads.run(api.trace_ids)

    @router.post("/imported_responses")
    async def imported_responses() -> dict[str, str]:
        return await threads.run(api.imported_responses)

    @router.post("/counts")
    async def counts(trace_ids: Arg[list[str] | None] = None) -> dict[str, int]:
        return await threads.run(api.counts, trace_ids)

    @router.post("/judging")
    async def judging(until_ns: Arg[int | None] = None) -> JudgeStatus:
        return await threads.run(api.judging, until_ns)

    @router.post("/query")
    async def query(sql: Arg[str], params: Arg[Params] = None) -> Response:
        # Unlike /api/sql, this takes a query of any size, as a command without a server does.
        stream = await threads.run(lambda: as_arrow(api.query(sql, params)))
        return Response(stream, media_type=ARROW)

    @router.post("/find")
    async def find(prefix: Arg[str]) -> GradedTranscript:
        return await threads.run(api.find, prefix)

    @router.post("/explain")
    async def explain(prefix: Arg[str]) -> Explanation:
        return await threads.run(api.explain, prefix)

    @router.post("/conversation")
    async def conversation(name: Arg[str]) -> list[str]:
        return await threads.run(api.conversation, name)

    @router.post("/transcripts")
    async def transcripts(ids: Arg[list[str]]) -> list[Transcript]:
        return await threads.run(api.transcripts, ids)

    @router.post("/failures")
    async def failures(
        limit: Arg[int],
        tasks: Arg[dict[str, list[str]] | None] = None,
        service: Arg[str | None] = None,
        since: Arg[datetime | None] = None,
    ) -> list[FailureGroup]:
        return await threads.run(api.failures, limit, tasks, service, since)

    @router.post("/trends")
    async def trends(chosen: Arg[TrendQuery]) -> list[Trend]:
        return await threads.run(api.trends, chosen)

    @router.post("/tools_by_service")
    async def tools_by_service(recent: Arg[bool] = False) -> list[tuple[str | None, list[str]]]:
        return await threads.run(api.tools_by_service, recent)

    @router.post("/evidence")
    async def evidence(
        service: Arg[str | None] = None, tools: Arg[list[str] | None] = None
    ) -> list[Transcript]:
        return await threads.run(api.evidence, service, tools)

    @router.post("/nearby")
    async def nearby(source: Arg[str], values: Arg[list[str]], tools: Arg[list[str]]) -> list[str]:
        return await threads.run(api.nearby, source, values, tools)

    @router.post("/label")
    async def label(given: Arg[list[Label]]) -> Labelled:
        return await threads.run(api.label, given)

    @router.post("/next_to_label")
    async def next_to_label(count: Arg[int], grader: Arg[str | None] = None) -> list[str]:
        return await threads.run(api.next_to_label, grader, count)

    @router.post("/mine_patterns")
    async def mine_patterns(asked: Arg[bool], service: Arg[str | None] = None) -> bool:
        return await threads.run(api.mine_patterns, service, asked)

    @router.post("/scan_runs")
    async def scan_runs(service: Arg[str | None] = None) -> int:
        return await threads.run(api.scan_runs, service)

    @router.post("/rank_runs")
    async def rank_runs(service: Arg[str | None] = None) -> None:
        await threads.run(api.rank_runs, service)

    @router.post("/discovery")
    async def discovery() -> list[Coverage]:
        return await threads.run(api.discovery)

    @router.post("/findings")
    async def findings(examples: Arg[int], service: Arg[str | None] = None) -> list[Finding]:
        return await threads.run(api.findings, examples, service)

    @router.post("/finding")
    async def finding(prefix: Arg[str], limit: Arg[int], offset: Arg[int]) -> Finding:
        return await threads.run(api.finding, prefix, limit, offset)

    @router.post("/topics")
    async def topics(tasks: Arg[list[TaskInput]], service: Arg[str | None] = None) -> TopicReport:
        return await threads.run(api.topics, tasks, service)

    @router.post("/findings_in")
    async def findings_in(transcript_id: Arg[str]) -> RunFindings:
        return await threads.run(api.findings_in, transcript_id)

    @router.post("/checklists")
    async def checklists() -> list[Checklist]:
        return await threads.run(api.checklists)

    @router.post("/save_readings")
    async def save_readings(answers: Arg[Readings]) -> None:
        await threads.run(api.save_readings, answers)

    @router.post("/judge_answers")
    async def judge_answers(digests: Arg[list[str]]) -> dict[str, Grade]:
        return await threads.run(api.judge_answers, digests)

    @router.post("/book_judging")
    async def book_judging(wanted: Arg[Spending]) -> Allowance:
        return await threads.run(api.book_judging, wanted)

    @router.post("/refund_judging")
    async def refund_judging(unspent: Arg[Allowance]) -> None:
        await threads.run(api.refund_judging, unspent)

    @router.post("/decide")
    async def decide(prefix: Arg[str], decision: Arg[Decision]) -> Finding:
        return await threads.run(api.decide, prefix, decision)

    @router.post("/calibrate")
    async def calibrate(
        grader: Arg[str], against: Arg[str | None] = None, by_verdict: Arg[bool | None] = None
    ) -> Calibration:
        return await threads.run(api.calibrate, grader, against, by_verdict)

    @router.post("/save_trials")
    async def save_trials(run: Arg[RunRecord], trials: Arg[list[Trial]]) -> None:
        await threads.run(api.save_trials, run, trials)

    @router.post("/runs")
    async def runs(limit: Arg[int]) -> list[RunListing]:
        return await threads.run(api.runs, limit)

    @router.post("/run")
    async def run(name: Arg[str]) -> Run:
        return await threads.run(api.run, name)

    @router.post("/compare")
    async def compare(names: Arg[list[str]]) -> RunComparison:
        return await threads.run(api.compare, names)

    @router.post("/forget")
    async def forget(
        subject: Arg[Subject],
        name: Arg[str],
        dry_run: Arg[bool],
        scope: Arg[ForgetScope | None] = None,
    ) -> Forgotten:
        return await threads.run(api.forget, subject, name, dry_run, scope)

    @router.post("/expire")
    async def expire(days: Arg[float], dry_run: Arg[bool], everything: Arg[bool]) -> int:
        return await threads.run(api.expire, days, dry_run, everything)

    @router.post("/old_results")
    async def old_results(
        days: Arg[float], everything: Arg[bool]
    ) -> tuple[ResultCounts, ResultCounts]:
        return await threads.run(api.old_results, days, everything)

    @router.post("/start_backup")
    async def start_backup() -> tuple[str, int]:
        return await threads.run(api.start_backup)

    @router.post("/backup_piece")
    async def backup_piece(name: Arg[str], offset: Arg[int]) -> Response:
        piece = await threads.run(api.backup_piece, name, offset)
        return Response(piece, media_type="application/octet-stream")

    @router.post("/{unknown}")
    async def unknown() -> None:
        raise AfterrunError(_OTHER_RELEASE)

    return [*router.routes, wrong_method_route(f"{INTERNAL_ROUTES}/{{name}}", ["POST"])]


def _route_class(guard: Guard) -> type[ApiRoute]:
    class InternalRoute(ApiRoute):
        async def respond(self, request: Request, handler: Handler) -> Response:
            # A dependency would check the token only after FastAPI had read the body.
            guard.check_command(request.headers)
            try:
                arguments = await request.json()
            except ValueError:
                arguments = None
            # FastAPI would ignore an unknown argument, such as one that narrows a deletion.
            known = inspect.signature(self.endpoint).parameters.keys()
            if not isinstance(arguments, dict) or not arguments.keys() <= known:
                raise AfterrunError(_OTHER_RELEASE)
            try:
                return await handler(request)
            except RequestValidationError:
                raise AfterrunError(_OTHER_RELEASE) from None
            except AfterrunError:
                raise
            except Exception as error:
                raise AfterrunError(f"unexpected {describe(error)}, in the server.") from error

    return InternalRoute
