"""The first page: how production is doing, or how to get it here."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from starlette.responses import Response

from afterrun.api.monitoring import PERIOD_OF_DAYS, Change, Point, Traffic, Trend, compute_traffic
from afterrun.errors import AfterrunError
from afterrun.model.values import pluralize
from afterrun.replay.tasks.task import tasks_by_cause
from afterrun.server.web.charts import Chart, Column, Dot, number_axis, short_number, time_axis
from afterrun.server.web.rendering import dollars, for_a_field, rate, url
from afterrun.server.web.visit import Visit
from afterrun.stats.rates import Estimate, wilson
from afterrun.store import search
from afterrun.store.summaries import Volume

GRADERS_SHOWN = 24
GROUPS_SHOWN = 8


@dataclass
class GraderCard:
    """Its figures are of the grader's latest version."""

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


def overview(visit: Visit) -> Response:
    service = visit.text("service")
    traffic = compute_traffic(visit.store.database, service, visit.number("days"))
    if not traffic.extent.live and not service:
        return visit.page(
            "waiting",
            status_now=visit.store.status(),
            trials=traffic.extent.trials,
            origin=visit.origin,
            needs_token=visit.guard.needs_ingest_token,
        )
    plots = _Plots(traffic, service)
    timed = {(trend.service, trend.grader): trend for trend in traffic.trends}
    cards = [_card(one, timed.get((one.service, one.grader)), plots) for one in traffic.totals]
    cards.sort(key=lambda card: (-card.failed - card.older_failed, -card.errors))
    groups = visit.store.failures(1, tasks_by_cause(visit.project), service, traffic.since)
    return visit.page(
        "overview",
        traffic=traffic,
        service=service,
        services=search.commonest(visit.store.database, "service"),
        ranges=PERIOD_OF_DAYS,
        problems=_problems(visit),
        totals=_summed(traffic.volumes),
        cards=cards[:GRADERS_SHOWN],
        more_cards=len(cards[GRADERS_SHOWN:]),
        volume=plots.volume(),
        cost=plots.cost(),
        groups=groups if visit.text("groups") else groups[:GROUPS_SHOWN],
        group_count=len(groups),
    )


def _problems(visit: Visit) -> list[str]:
    try:
        visit.store.check_setup()
    except AfterrunError as problem:
        return [str(problem)]
    return [*visit.store.pipeline.troubles.values(), *filter(None, [visit.store.upgrade_step()])]


def _summed(volumes: list[Volume]) -> Volume:
    counts = ("transcripts", "decided", "failed", "priced")
    costs = [volume.cost_usd for volume in volumes if volume.cost_usd is not None]
    sums = {name: sum(getattr(volume, name) for volume in volumes) for name in counts}
    return Volume(None, **sums, cost_usd=sum(costs) if costs else None)


def _card(trend: Trend, timed: Trend | None, plots: "_Plots") -> GraderCard:
    points = [point for point in trend.points if point.version == trend.points[-1].version]
    older = [point for point in trend.points if point.version != trend.points[-1].version]
    passed, graded = sum(p.passed for p in points), sum(p.graded for p in points)
    return GraderCard(
        *(trend, wilson(passed, graded), passed, graded - passed),
        *(sum(p.unknown for p in points), sum(p.errors for p in points)),
        *(sum(p.graded for p in older), sum(p.graded - p.passed for p in older)),
        plots.pass_rate(timed) if timed else None,
        timed.changes if timed else [],
    )


class _Plots:
    """Charts that share one stretch of time. With no times, as from chat logs, there are none."""

    def __init__(self, traffic: Traffic, service: str | None) -> None:
        self._traffic, self._service = traffic, service
        self._length = timedelta(**{f"{traffic.period}s": 1})
        latest = traffic.extent.latest
        self._volumes = {
            v.start: v for v in traffic.volumes if v.start and latest and v.start <= latest
        }

    def pass_rate(self, trend: Trend) -> Chart | None:
        if not self._volumes:
            return None
        points = [(datetime.fromisoformat(point.key or ""), point) for point in trend.points]
        points = [(start, point) for start, point in points if start in self._volumes]
        lowest = min((point.low for _, point in points if point.low is not None), default=0)
        chart = self._chart(f"Pass rate of {trend.grader}", min(lowest, 0.96), 1, "{:.0%}".format)
        self._mark_releases(chart, lambda service: service == trend.service)
        ends: dict[tuple[str, datetime], list[Dot]] = {}
        for start, point in points:
            wanted = {"service": trend.service, "grader": trend.grader}
            wanted["verdict"] = "fail" if point.passed < point.graded else None
            chart.columns.append(self._column(start, _told(point), wanted))
            if point.pass_rate is not None:
                # A line breaks where a period has no verdicts, or the grader itself changed.
                line = ends[point.version, start + self._length] = ends.get(
                    (point.version, start), []
                )
                chart.lines += [] if line else [line]
                middle = (start + self._length / 2).timestamp()
                line.append(Dot(middle, point.pass_rate, point.low, point.high))
        return chart

    def volume(self) -> Chart | None:
        if not self._volumes:
            return None
        most = max(volume.transcripts for volume in self._volumes.values())
        chart = self._chart("Transcripts", 0, max(most, 4), short_number)
        for start, one in self._volumes.items():
            told = f"{pluralize(one.transcripts, 'transcript')}, {one.failed:,} failed"
            chart.columns.append(self._column(start, told, {}, one.transcripts, one.failed))
        return self._mark_releases(chart, lambda _: True)

    def cost(self) -> Chart | None:
        costs = {start: v.cost_usd for start, v in self._volumes.items() if v.cost_usd is not None}
        if not costs:
            return None
        chart = self._chart("Cost", 0, max(costs.values()), lambda usd: f"${short_number(usd)}")
        for start, cost in costs.items():
            volume = self._volumes[start]
            told = f"{dollars(cost)} for {volume.priced:,} of {volume.transcripts:,} transcripts"
            chart.columns.append(self._column(start, told, {}, cost))
        return self._mark_releases(chart, lambda _: True)

    def _chart(self, label: str, low: float, high: float, write: Callable[[float], str]) -> Chart:
        times = time_axis(min(self._volumes), max(self._volumes) + self._length)
        return Chart(f"{label} by {self._traffic.period}", times, number_axis(low, high, write))

    def _mark_releases(self, chart: Chart, concerns: Callable[[str | None], bool]) -> Chart:
        for number, (release, shifts) in enumerate(self._traffic.releases, 1):
            if concerns(release.service) and release.at.timestamp() <= chart.x.high:
                changed = ", ".join(map(str, shifts)) or "the harness"
                chart.marks.append((release.at.timestamp(), str(number), f"Changed: {changed}"))
        return chart

    def _column(
        self, start: datetime, told: str, wanted: dict[str, str | None], *bar: float
    ) -> Column:
        end = start + self._length
        times = {"since": for_a_field(start), "until": for_a_field(end)}
        link = url("/transcripts", **{"source": "live", "service": self._service} | wanted | times)
        name = f"{start:%b %d, %H:%M}" if self._traffic.period == "hour" else f"{start:%b %d}"
        return Column(start.timestamp(), end.timestamp(), f"{name}: {told}", link, *bar)


def _told(point: Point) -> str:
    share, low, high = map(rate, (point.pass_rate, point.low, point.high))
    figures = f"{share} of {point.graded:,} ({low} to {high})"
    others = {"unknown": point.unknown, "broke": point.errors}
    parts = [figures] * bool(point.graded) + [f"{n:,} {word}" for word, n in others.items() if n]
    return ", ".join(parts)
