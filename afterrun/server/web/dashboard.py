"""The overview of live traffic, and the page that waits for the first trace."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from afterrun.api.monitoring import (
    PERIOD_OF_DAYS,
    Change,
    Point,
    Traffic,
    Trend,
    compute_traffic,
    describe_lag,
)
from afterrun.discovery.advice import has_own_graders
from afterrun.errors import AfterrunError
from afterrun.model.values import pluralize
from afterrun.replay.tasks.task import tasks_by_cause
from afterrun.server.web.charts import (
    Chart,
    Column,
    Dot,
    Mark,
    number_axis,
    short_number,
    time_axis,
)
from afterrun.server.web.page import PageRequest, datetime_input, dollars, rate, redirect, url
from afterrun.stats.rates import Estimate, wilson
from afterrun.store import search
from afterrun.store.releases import MAX_RELEASES, Release
from afterrun.store.summaries import Volume
from afterrun.workflows import Progress
from afterrun.workflows.grading import grade_again

_GRADERS_SHOWN = 24
_GROUPS_SHOWN = 8


@dataclass
class GraderCard:
    """One grader's figures on the overview.

    The counts are of its latest version, except for the `older_` ones.
    """

    trend: Trend
    pass_rate: Estimate | None
    passed: int
    failed: int
    unknown: int
    errors: int
    older_graded: int
    older_failed: int
    chart: Chart | None
    changes: list[Change]


def overview_page(request: PageRequest) -> Response:
    """Show how production is doing, or how to send traces if none has arrived."""
    if (job := request.jobs.find(request.text("job"))) and not job.ended.is_set():
        return request.render("working", job=job, section="Overview")
    # These are read first, so that a grade which lands meanwhile is either shown or awaited.
    lag, judges = request.api.pipeline.lag(), request.api.judging()
    service = request.text("service")
    traffic = compute_traffic(request.api.database, service, request.number("days"))
    if not traffic.extent.live and not service:
        return request.render(
            "waiting",
            status_now=request.api.status(),
            trials=traffic.extent.trials,
            origin=request.origin,
            needs_token=request.guard.needs_ingest_token,
            needs_read_token=request.guard.needs_read_token,
        )
    charts = _TrafficCharts(traffic, service)
    timed = {(trend.service, trend.grader): trend for trend in traffic.trends}
    cards = [
        _grader_card(one, timed.get((one.service, one.grader)), charts) for one in traffic.totals
    ]
    cards.sort(key=lambda card: (-card.failed - card.older_failed, -card.errors))
    groups = request.api.failures(1, tasks_by_cause(request.project), service, traffic.since)
    graders, problems = _graders_and_problems(request)
    unseen = set(graders) - {card.trend.grader for card in cards}
    return request.render(
        "overview",
        traffic=traffic,
        service=service,
        services=search.commonest(request.api.database, "service"),
        ranges=PERIOD_OF_DAYS,
        problems=[*problems, *filter(None, [judges.problem, job and job.problem])],
        behind=describe_lag(lag.traces, lag.seconds),
        upgrade_step=request.api.upgrade_step(),
        has_graders=bool(graders),
        awaits_grades=bool(unseen and (judges.waiting or (lag.traces and not cards))),
        can_grade=not request.api.database.lake_url,
        most_releases=MAX_RELEASES,
        change_url=_change_url,
        partial_periods=charts.describe_partial_periods(),
        findings=[one for one in request.api.findings(1, service) if one.decision == "open"],
        has_own_graders=has_own_graders([*graders, *(trend.grader for trend in traffic.totals)]),
        totals=_total_volume(traffic.volumes),
        cards=cards[:_GRADERS_SHOWN],
        more_cards=len(cards[_GRADERS_SHOWN:]),
        volume=charts.volume(),
        cost=charts.cost(),
        groups=groups if request.text("groups") else groups[:_GROUPS_SHOWN],
        group_count=len(groups),
    )


def submit_grade(request: PageRequest) -> Response:
    """Grade the stored traces again, as `afterrun grade` does."""

    def work(progress: Progress) -> dict[str, object]:
        grade_again(request.project, progress)
        return {}

    job = request.jobs.start("Grading the stored runs", work)
    return redirect(url("/", service=request.text("service"), job=job.id))


def _graders_and_problems(request: PageRequest) -> tuple[list[str], list[str]]:
    try:
        return request.api.check_setup(), list(request.api.pipeline.troubles.values())
    except AfterrunError as problem:
        return [], [str(problem)]


def _change_url(release: Release) -> str:
    return url("/change", before=release.before_id, after=release.after_id)


def _total_volume(volumes: list[Volume]) -> Volume:
    counts = ("transcripts", "decided", "failed", "priced")
    costs = [volume.cost_usd for volume in volumes if volume.cost_usd is not None]
    sums = {name: sum(getattr(volume, name) for volume in volumes) for name in counts}
    return Volume(None, **sums, cost_usd=sum(costs) if costs else None)


def _grader_card(trend: Trend, timed: Trend | None, charts: "_TrafficCharts") -> GraderCard:
    """Return a grader's card. `timed` is its trend by period, if its transcripts have times."""
    points = [point for point in trend.points if point.version == trend.points[-1].version]
    older = [point for point in trend.points if point.version != trend.points[-1].version]
    passed, graded = sum(p.passed for p in points), sum(p.graded for p in points)
    return GraderCard(
        trend=trend,
        pass_rate=wilson(passed, graded),
        passed=passed,
        failed=graded - passed,
        unknown=sum(p.unknown for p in points),
        errors=sum(p.errors for p in points),
        older_graded=sum(p.graded for p in older),
        older_failed=sum(p.graded - p.passed for p in older),
        chart=charts.pass_rate(timed) if timed else None,
        changes=timed.changes if timed else [],
    )


class _TrafficCharts:
    """Makes the overview's charts, which share one time axis.

    Each method returns None if there is nothing to draw, as for chat logs, which have no times.
    """

    def __init__(self, traffic: Traffic, service: str | None) -> None:
        self._traffic, self._service = traffic, service
        self._length = timedelta(**{f"{traffic.period}s": 1})
        latest = traffic.extent.latest
        self._volumes = {
            v.start: v for v in traffic.volumes if v.start and latest and v.start <= latest
        }

    def describe_partial_periods(self) -> list[str]:
        """Say what the first and the last column cover, where that is not a whole period."""
        ends = sorted({min(self._volumes), max(self._volumes)}) if self._volumes else []
        return [self._name(start) for start in ends if self._covered_part(start)]

    def pass_rate(self, trend: Trend) -> Chart | None:
        if not self._volumes:
            return None
        points = [(datetime.fromisoformat(point.key or ""), point) for point in trend.points]
        points = [(start, point) for start, point in points if start in self._volumes]
        lowest = min((point.low for _, point in points if point.low is not None), default=0)
        chart = self._chart(f"Pass rate of {trend.grader}", min(lowest, 0.96), 1, "{:.0%}".format)
        self._mark_releases(chart, lambda service: service == trend.service)
        lines_by_end: dict[tuple[str, datetime], list[Dot]] = {}
        for start, point in points:
            filters = {"service": trend.service, "grader": trend.grader}
            filters["verdict"] = "fail" if point.passed < point.graded else None
            chart.columns.append(self._column(start, _describe_point(point), filters))
            if point.pass_rate is not None:
                # A line breaks where a period has no verdicts, or the grader itself changed.
                line = lines_by_end.get((point.version, start), [])
                lines_by_end[point.version, start + self._length] = line
                if not line:
                    chart.lines.append(line)
                middle = (start + self._length / 2).timestamp()
                line.append(Dot(middle, point.pass_rate, point.low, point.high))
        return chart

    def volume(self) -> Chart | None:
        if not self._volumes:
            return None
        most = max(volume.transcripts for volume in self._volumes.values())
        chart = self._chart("Transcripts", 0, max(most, 4), short_number)
        for start, one in self._volumes.items():
            description = f"{pluralize(one.transcripts, 'transcript')}, {one.failed:,} failed"
            chart.columns.append(self._column(start, description, {}, one.transcripts, one.failed))
        return self._mark_releases(chart, lambda _: True)

    def cost(self) -> Chart | None:
        costs = {start: v.cost_usd for start, v in self._volumes.items() if v.cost_usd is not None}
        if not costs:
            return None
        chart = self._chart("Cost", 0, max(costs.values()), lambda usd: f"${short_number(usd)}")
        for start, cost in costs.items():
            volume = self._volumes[start]
            description = (
                f"{dollars(cost)} for {volume.priced:,} of {volume.transcripts:,} transcripts"
            )
            chart.columns.append(self._column(start, description, {}, cost))
        return self._mark_releases(chart, lambda _: True)

    def _chart(
        self, label: str, low: float, high: float, label_of: Callable[[float], str]
    ) -> Chart:
        times = time_axis(min(self._volumes), max(self._volumes) + self._length)
        return Chart(f"{label} by {self._traffic.period}", times, number_axis(low, high, label_of))

    def _mark_releases(self, chart: Chart, is_shown: Callable[[str | None], bool]) -> Chart:
        for number, (release, shifts) in enumerate(self._traffic.releases, 1):
            if is_shown(release.service) and release.at.timestamp() <= chart.x.high:
                changed = ", ".join(map(str, shifts)) or "the harness"
                title = f"{number}. Changed: {changed}"
                chart.marks.append(
                    Mark(release.at.timestamp(), number, title, _change_url(release))
                )
        return chart

    def _column(
        self, start: datetime, description: str, filters: dict[str, str | None], *bar: float
    ) -> Column:
        """Return a period's column, which links to its transcripts that match the filters."""
        end, since = start + self._length, max(start, self._traffic.since or start)
        times = {"since": datetime_input(since), "until": datetime_input(end)}
        link = url("/transcripts", **{"source": "live", "service": self._service} | filters | times)
        title, is_partial = f"{self._name(start)}: {description}", bool(self._covered_part(start))
        return Column(start.timestamp(), end.timestamp(), title, link, is_partial, *bar)

    def _name(self, start: datetime) -> str:
        forms = {"hour": "%b %d, %H:%M", "day": "%b %d", "week": "Week of %b %d"}
        part = self._covered_part(start)
        return start.strftime(forms[self._traffic.period]) + f" (only {part})" * bool(part)

    def _covered_part(self, start: datetime) -> str:
        """Say which part of a period the shown traffic covers, or nothing if it covers all."""
        extent, minute = self._traffic.extent, timedelta(minutes=1)
        first, latest = max(filter(None, (extent.first, self._traffic.since))), extent.latest
        form = "%a %H:%M" if self._traffic.period == "week" else "%H:%M"
        ends = [f"from {first.astimezone(UTC):{form}}"] if first >= start + minute else []
        if latest and latest < start + self._length - minute:
            ends.append(f"up to {latest.astimezone(UTC):{form}}")
        return " ".join(ends)


def _describe_point(point: Point) -> str:
    share, low, high = map(rate, (point.pass_rate, point.low, point.high))
    figures = f"{share} of {point.graded:,} ({low} to {high})"
    others = {"unknown": point.unknown, "broke": point.errors}
    parts = [figures] if point.graded else []
    parts += [f"{n:,} {word}" for word, n in others.items() if n]
    return ", ".join(parts)
