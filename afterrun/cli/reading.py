"""`failures`, `show` and `sql`."""

import click

from afterrun.cli.command import Command
from afterrun.cli.output import (
    STDOUT,
    counted,
    format_option,
    note,
    one_line,
    print_json,
    say,
    styled,
)
from afterrun.errors import AfterrunError

SHORT_ID = 12


@click.command(cls=Command)
@click.option(
    "--limit",
    default=5,
    type=click.IntRange(1, 100_000),
    show_default=True,
    help="How many ids to list in each group.",
)
@format_option()
def failures(limit: int, form: str) -> None:
    """List the live transcripts that failed, grouped by grader."""
    from afterrun.project import Project
    from afterrun.service.access import connect

    with connect(Project.find()) as service:
        groups, counts = service.failures(limit), service.live_counts()
    if form == "json":
        print_json(groups)
        return
    for group in groups:
        where = f" in {group.service}" if group.service else ""
        when = f", last at {group.last_seen:%Y-%m-%d %H:%M} UTC" if group.last_seen else ""
        say(styled(group.grader, "bold red"), f"  {counted(group.count, 'failure')}{where}{when}")
        say(f"  {one_line(group.reason, 300)}")
        say("  ", styled("  ".join(found[:SHORT_ID] for found in group.transcripts), "cyan"), "\n")
    say(_advice(counts))
    for verdict, meaning in (("unknown", "could not tell"), ("error", "the grader broke")):
        if count := counts.get(verdict):
            query = f"select grader, reason, count(*) from grades where verdict = '{verdict}'"
            say(f'{counted(count, "grade")}: {meaning}. See `afterrun sql "{query} group by all"`.')


def _advice(counts: dict[str, int]) -> str:
    transcripts = counted(counts["transcripts"], "transcript")
    if counts.get("fail"):
        return "Read one with `afterrun show ID`, and make it a task with `afterrun promote ID`."
    if not counts["transcripts"]:
        return "No live transcripts yet. `afterrun status` says why."
    if len(counts) == 1:
        return f"{transcripts}, none graded. List graders under `live`, then run `afterrun grade`."
    return f"No failures in {transcripts}."


@click.command(cls=Command)
@click.argument("prefix", metavar="ID")
@format_option()
def show(prefix: str, form: str) -> None:
    """Show a transcript with its outcome and grades, or those of a session or a user.

    ID is the start of a transcript's id, or a whole session id or user id.
    """
    from afterrun.cli.transcript_view import as_data, print_explanation
    from afterrun.project import Project
    from afterrun.service.access import connect
    from afterrun.service.operations import TURNS_SHOWN

    with connect(Project.find()) as service:
        turns = service.conversation(prefix)
        found = [service.explain(one) for one in turns or [prefix]]
    if form == "json":
        print_json(list(map(as_data, found)) if turns else as_data(found[0]))
    for at, one in enumerate(found if form != "json" else []):
        if at:
            say("\n", styled("-" * 60, "dim"))
        print_explanation(one, with_history=at == 0)
    if len(turns) == TURNS_SHOWN:
        note(f"These are the latest {TURNS_SHOWN} turns. `afterrun sql` has any earlier ones.")


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("query")
@format_option("csv", "parquet")
def sql(query: str, form: str) -> None:
    """Run one read-only query, or with - read it from standard input.

    The views are spans, transcripts, messages, tool_calls, grades, trials, pass_k and grade_trends.
    """
    from afterrun.cli.query_view import print_result
    from afterrun.project import Project
    from afterrun.service.access import connect
    from afterrun.service.operations import as_table

    if form == "parquet" and STDOUT.isatty():
        raise AfterrunError("Parquet is binary. Send it to a file with `> result.parquet`.")
    if query == "-":
        query = click.open_file("-", encoding="utf-8-sig", errors="replace").read()
    with connect(Project.find()) as service:
        answer = service.query(query)
    print_result(as_table(answer), form)
