"""`trend`."""

from typing import TYPE_CHECKING

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, print_json, print_table, say, styled
from afterrun.model.values import one_line

if TYPE_CHECKING:
    from afterrun.api.monitoring import Change, Point, Trend

_DEFAULT_DAYS = {"hour": 3, "week": 182}
_WIDTH = 40


@click.command(cls=Command)
@click.argument("grader", required=False)
@click.option(
    "--by",
    default="day",
    show_default=True,
    help="hour, day, week, harness, model, or the name of any attribute.",
)
@click.option(
    "--days",
    type=click.IntRange(1, 36_500),
    help="How far back from the latest trace.  [default: 30; 3 by hour, 182 by week]",
)
@click.option("--service", metavar="NAME", help="Only this service.")
@format_option()
def trend(grader: str | None, by: str, days: int | None, service: str | None, form: str) -> None:
    """Draw live pass rates with their 95% intervals, and name what changed when they did."""
    from afterrun.client import connect
    from afterrun.project.settings import Project
    from afterrun.store.summaries import COLUMNS, PERIODS, TrendQuery

    by = by.lower() if by.lower() in PERIODS + COLUMNS else by
    with connect(Project.find()) as store:
        trends = store.trends(TrendQuery(by, days or _DEFAULT_DAYS.get(by, 30), service, grader))
    if form == "json":
        print_json(trends)
    elif not trends:
        say("No live grade has a time. See `afterrun status`; for chat logs, try --by model.")
    for one in trends if form != "json" else []:
        _print_trend(one, by in PERIODS)


def _print_trend(trend: "Trend", in_time: bool) -> None:
    where = f" in {one_line(trend.service, 60)}" if trend.service else ""
    say(styled(one_line(trend.grader), "bold"), styled(f" ({trend.layer}){where}", "dim"))
    changed, rows = {(change.at, change.version) for change in trend.changes}, []
    for before, point in zip([None, *trend.points], trend.points, strict=False):
        if before and before.version != point.version:
            rows.append(
                ["", "", "", f"grader version {before.version} ends, {point.version} starts"]
            )
        undecided = [(point.unknown, "unknown"), (point.errors, "broke")]
        notes = [f"{count:,} {word}" for count, word in undecided if count]
        notes += ["changed" if in_time else "differs"] * ((point.key, point.version) in changed)
        rows.append([*_figures(point, trend.by), ", ".join(notes)])
    print_table([trend.by, "passed", "rate (95%)", "0%".ljust(_WIDTH - 3) + "100%", ""], rows)
    for change in trend.changes:
        say(one_line(_sentence(change, trend.by, in_time)))
    if trend.groups_left_out:
        say(f"{trend.groups_left_out:,} smaller groups are left out.")
    say()


def _figures(point: "Point", by: str) -> list[str]:
    start = [_name(point.key, by), f"{point.passed:,}/{point.graded:,}"]
    if point.pass_rate is None or point.low is None or point.high is None:
        return [*start, "-", ""]
    low, rate, high = (round(share * _WIDTH) for share in (point.low, point.pass_rate, point.high))
    line = " " * low + "-" * (rate - low) + "o" + "-" * (high - rate)
    return [*start, f"{point.pass_rate:.1%} ({point.low:.0%} to {point.high:.0%})", line]


def _name(key: str | None, by: str) -> str:
    if key and by in ("hour", "day", "week"):
        return key[: 16 if by == "hour" else 10].replace("T", " ")
    return "(none)" if key is None else one_line(key, 40)


def _sentence(change: "Change", by: str, in_time: bool) -> str:
    at, others = _name(change.at, by), ", ".join(map(str, change.also_changed[:12]))
    if not in_time:
        rates = f"{change.after:.1%}, against {change.before:.1%} for {_name(change.against, by)}"
        return f"{at} passes {rates}, which is significant." + f" They differ in: {others}." * bool(
            others
        )
    moved = "fell" if change.after < change.before else "rose"
    then = (
        f"Also changed then: {others}." if others else "Nothing that the traces show changed then."
    )
    return f"At {at} it {moved} from {change.before:.1%} to {change.after:.1%}. {then}"
