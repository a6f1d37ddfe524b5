"""`run`."""

from typing import Any

import click

from afterrun.cli.agent_options import agent_options
from afterrun.cli.command import Command
from afterrun.cli.output import format_option, print_json, progress_bars

_EXIT_STATUS = {"holds": 0, "failed": 1, "undecided": 2}


@click.command(cls=Command)
@click.argument("tasks", metavar="[TASK...]", nargs=-1)
@click.option(
    "-k", default=3, type=click.IntRange(1, 10_000), show_default=True, help="Trials a task."
)
@agent_options
@click.option(
    "--concurrency",
    default=8,
    type=click.IntRange(1, 1000),
    show_default=True,
    help="Trials at once.",
)
@format_option()
def run(
    tasks: tuple[str, ...],
    k: int,
    concurrency: int,
    form: str,
    **choice: Any,
) -> int:
    """Run the agent on tasks, named or all.

    Exits with 0 if the gate holds, 1 if the agent failed it, and 2 if that could not be told.
    """
    from afterrun.cli.run_view import print_run
    from afterrun.project import Project
    from afterrun.replay.agents.choice import AgentChoice
    from afterrun.service import workflows

    options = workflows.RunOptions(AgentChoice(**choice), k, concurrency)
    with progress_bars() as bar:
        report = workflows.run(Project.find(), tasks, options, bar("Trials"))
    if form == "json":
        print_json(report)
    else:
        print_run(report)
    return _EXIT_STATUS[report.gate]
