"""`show` and `sql`."""

import click

from afterrun.cli.command import Command
from afterrun.cli.output import STDOUT, format_option, note, print_json, say, styled
from afterrun.errors import AfterrunError


@click.command(cls=Command)
@click.argument("prefix", metavar="ID")
@format_option()
def show(prefix: str, form: str) -> None:
    """Show a transcript with its outcome and grades, or those of a session or a user.

    ID is the start of a transcript's id, or a whole session id or user id.
    """
    from afterrun.api.operations import TURNS_SHOWN
    from afterrun.cli.transcript_view import print_explanation
    from afterrun.client import connect
    from afterrun.pipeline.sessions import is_shared
    from afterrun.project.settings import Project

    with connect(Project.find()) as service:
        turns = service.conversation(prefix)
        found = [service.explain(one) for one in turns or [prefix]]
    if form == "json":
        print_json([one.as_data() for one in found] if turns else found[0].as_data())
    for at, one in enumerate(found if form != "json" else []):
        if at:
            say("\n", styled("-" * 60, "dim"))
        print_explanation(one, with_history=at == 0)
    if is_shared([one.transcript for one in found]):
        note("These turns are of several users or services, which share no history.")
    if len(turns) == TURNS_SHOWN:
        note(f"These are the latest {TURNS_SHOWN} turns. `afterrun sql` has any earlier ones.")


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("query")
@format_option("csv", "parquet")
def sql(query: str, form: str) -> None:
    """Run one read-only query, or with - read it from standard input.

    The views are spans, transcripts, messages, tool_calls, grades, grade_history, grade_trends,
    runs, trials and pass_k.
    """
    from afterrun.cli.query_view import print_result
    from afterrun.client import connect
    from afterrun.project.settings import Project

    if form == "parquet" and STDOUT.isatty():
        raise AfterrunError("Parquet is binary. Send it to a file with `> result.parquet`.")
    if query == "-":
        query = click.open_file("-", encoding="utf-8-sig", errors="replace").read()
    with connect(Project.find()) as service:
        answer = service.query(query)
    print_result(answer, form)
