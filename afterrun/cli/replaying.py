"""`promote`, `tools` and `run`."""

from pathlib import Path

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, note, print_json, print_table, progress_bars, say

_EXIT_STATUS = {"holds": 0, "failed": 1, "undecided": 2}


@click.command(cls=Command)
@click.argument("prefixes", metavar="ID...", nargs=-1, required=True)
@click.option("--name", help="The task's name, which is also its file's.")
@click.option("--unchanged", is_flag=True, help="Expect the state not to change.")
@click.option("--expect", metavar="PATH=VALUE", multiple=True, help="Expect this final value.")
@click.option("--raw", is_flag=True, help="The trace's own values may go into the file.")
@click.option("--force", is_flag=True, help="Replace a task of the same name.")
@format_option()
def promote(
    prefixes: tuple[str, ...],
    name: str | None,
    unchanged: bool,
    expect: tuple[str, ...],
    raw: bool,
    force: bool,
    form: str,
) -> None:
    """Turn transcripts into tasks, and prove that the recorded behaviour fails them."""
    from afterrun.cli.transcript_view import print_grades
    from afterrun.project import Project
    from afterrun.replay.promote import Wishes
    from afterrun.service import workflows
    from afterrun.yaml_files import shown

    promotions = workflows.promote(Project.find(), prefixes, Wishes(name, unchanged, expect, force))
    if form == "json":
        print_json(promotions)
    for promotion in promotions:
        if form != "json":
            proof = " The recorded behaviour fails it, as it should." * promotion.reproduced
            say(f"Wrote {shown(Path(promotion.path))}.{proof}")
            if promotion.grades:
                print_grades(promotion.grades)
        for warning in promotion.warnings:
            note(f"warning: {warning}")
    if not raw:
        note(
            "A task holds the trace's own values. Check it for personal data before you commit it."
        )


@click.group()
def tools() -> None:
    """Work with the tool rules in evals/tools.yaml."""


@tools.command(cls=Command)
@click.option("--service", metavar="NAME", help="Learn from this service's calls only.")
@format_option()
def learn(service: str | None, form: str) -> None:
    """Add a rule for each stored tool that has none."""
    from afterrun.project import Project
    from afterrun.service.workflows import learn_tools
    from afterrun.yaml_files import shown

    project = Project.find()
    added = learn_tools(project, service)
    if form == "json":
        print_json([{"tool": t} | r.model_dump(exclude_unset=True) for t, r in added.items()])
    elif added:
        say(f"Added to {shown(project.rules_path)}:")
        print_table(None, [(tool, rule.summary) for tool, rule in added.items()])
    else:
        say("The stored calls add nothing new. To learn a rule again, delete it first.")


@click.command(cls=Command)
@click.argument("tasks", metavar="[TASK...]", nargs=-1)
@click.option(
    "-k", default=3, type=click.IntRange(1, 10_000), show_default=True, help="Trials a task."
)
@click.option("--agent", metavar="MODULE:FUNCTION", help="In place of the one in afterrun.yaml.")
@click.option(
    "--concurrency",
    default=8,
    type=click.IntRange(1, 1000),
    show_default=True,
    help="Trials at once.",
)
@click.option("--timeout", type=click.IntRange(1), help="Seconds for one trial.")
@format_option()
def run(
    tasks: tuple[str, ...],
    k: int,
    agent: str | None,
    concurrency: int,
    timeout: int | None,
    form: str,
) -> int:
    """Run the agent on tasks, named or all.

    Exits with 0 if the gate holds, 1 if the agent failed it, and 2 if that could not be told.
    """
    from afterrun.cli.run_view import print_run
    from afterrun.project import Project
    from afterrun.service import workflows

    options = workflows.RunOptions(agent, k, concurrency, timeout)
    with progress_bars() as bar:
        report = workflows.run(Project.find(), tasks, options, bar("Trials"))
    if form == "json":
        print_json(report)
    else:
        print_run(report)
    return _EXIT_STATUS[report.gate]
