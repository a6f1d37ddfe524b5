"""`failures`."""

from typing import TYPE_CHECKING

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, print_json, say, styled
from afterrun.model.transcript import OUTAGE_TEXT
from afterrun.model.values import one_line, pluralize, short_id

if TYPE_CHECKING:
    from afterrun.store.search import FailureGroup

_GROUPS_SHOWN = 20
_OUTAGES = (
    "select count(distinct transcript_id) as turns, max_by(reason, started_at) as latest"
    " from grades where source = 'live' and verdict = 'unknown' and starts_with(reason, '{}: ')"
).format(OUTAGE_TEXT.replace("'", "''"))


@click.command(cls=Command)
@click.option(
    "--limit",
    default=5,
    type=click.IntRange(1, 100_000),
    show_default=True,
    help="How many ids to list in each group.",
)
@click.option("--all", "show_all", is_flag=True, help=f"Go on past {_GROUPS_SHOWN} groups.")
@format_option()
def failures(limit: int, show_all: bool, form: str) -> None:
    """List the live transcripts that failed, grouped by cause."""
    from afterrun.client import connect
    from afterrun.project.settings import Project
    from afterrun.replay.tasks.task import tasks_by_cause

    project = Project.find()
    with connect(project) as service:
        groups, counts = service.failures(limit, tasks_by_cause(project)), service.counts()
        [outages] = service.query(_OUTAGES).to_pylist()
    if form == "json":
        print_json(groups)
        return
    shown = [g for at, g in enumerate(groups) if show_all or at < _GROUPS_SHOWN or g.came_back]
    for group in shown:
        _print_group(group)
    if len(shown) < len(groups):
        say(f"{pluralize(len(groups) - len(shown), 'smaller group')} more. --all lists them.")
    if outages["turns"]:
        # No grader holds them against the agent, but their users got no answer.
        turns = pluralize(outages["turns"], "turn")
        say(styled("outage", "bold yellow"), f"  {turns} ended because the model's provider failed")
        say(f"  {one_line((outages['latest'] or '').removeprefix(f'{OUTAGE_TEXT}: '), 300)}\n")
    say(_advice(counts, bool(outages["turns"])))
    for verdict, meaning in (("unknown", "could not tell"), ("error", "the grader broke")):
        if count := counts.get(verdict):
            query = f"select grader, reason, count(*) from grades where verdict = '{verdict}'"
            say(
                f"{pluralize(count, 'grade')}: {meaning}. "
                f'See `afterrun sql "{query} group by all"`.'
            )


def _print_group(group: "FailureGroup") -> None:
    where = f" in {one_line(group.service, 60)}" if group.service else ""
    say(
        styled(one_line(group.grader), "bold red"),
        styled(f" ({group.layer})", "dim"),
        f"  {pluralize(group.count, 'failure')}{where}, "
        f"last at {group.last_seen:%Y-%m-%d %H:%M} UTC",
    )
    say(f"  {one_line(group.reason, 300)}")
    if group.layer != "cost" and (group.tool or not group.error):
        error = f", which gave: {group.error}" if group.error else ""
        say(f"  path: {one_line(' > '.join(group.path) + error, 300) or 'no tool calls'}")
    say("  ", styled(_standing(group), "bold yellow" * group.came_back))
    say("  ", styled("  ".join(map(short_id, group.transcripts)), "cyan"), "\n")


def _standing(group: "FailureGroup") -> str:
    if not group.tasks:
        return f"no task yet for cause {group.id}"
    if not group.fixed_at:
        return f"task: {', '.join(group.tasks)}"
    passed = f"{group.fixed_by} passed at {group.fixed_at:%Y-%m-%d %H:%M} UTC"
    if group.came_back:
        return f"came back after {passed}"
    if group.last_seen > group.fixed_at:
        return f"not seen for a week; {passed}"
    return f"not seen since {passed}"


def _advice(counts: dict[str, int], has_outages: bool) -> str:
    transcripts = pluralize(counts["transcripts"], "transcript")
    if counts.get("fail"):
        return "Read one with `afterrun show ID`, and make it a task with `afterrun promote ID`."
    if not counts["transcripts"]:
        return "No live transcripts yet. `afterrun status` says why."
    if len(counts) == 1:
        return f"{transcripts}, none graded. List graders under `live`, then run `afterrun grade`."
    return f"No failures {'of the agent itself ' * has_outages}in {transcripts}."
