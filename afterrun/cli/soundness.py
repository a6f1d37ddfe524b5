"""`check`, `twin`, `graduate` and `schema`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, note, print_json, progress_bars, say, styled
from afterrun.model.values import one_line, pluralize

if TYPE_CHECKING:
    from afterrun.replay.validate.solvability import Finding
    from afterrun.workflows.validate import CheckReport

_STYLES = {"unsound": "red", "warning": "yellow"}


@click.command(cls=Command)
@click.argument("tasks", metavar="[TASK...]", nargs=-1)
@click.option("--judges", is_flag=True, help="Also ask the tasks' judges, which costs money.")
@format_option()
def check(tasks: tuple[str, ...], judges: bool, form: str) -> int:
    """See whether tasks, named or all, test what they mean to.

    Exits with 0 if there are only warnings, and with 2 if a task is unsound.
    """
    from afterrun.project.settings import Project
    from afterrun.workflows import validate

    with progress_bars() as bar:
        report = validate.check(Project.find(), tasks, judges, bar("Checking"))
    if form == "json":
        print_json(report)
    else:
        _print_report(report)
    return 0 if all(task.sound for task in report.tasks) else 2


@click.command(cls=Command)
@click.argument("task")
@click.option("--set", "values", metavar="PATH=VALUE", multiple=True, help="Flip this seed value.")
@click.option("--expect", metavar="PATH=VALUE", multiple=True, help="Expect this final value.")
@click.option("--unchanged", is_flag=True, help="Expect the state not to change.")
@click.option("--name", help="The twin's name, which is also its file's.")
@click.option("--force", is_flag=True, help="Replace a task of the same name.")
@format_option()
def twin(task: str, form: str, **wishes: Any) -> int:
    """Write a task's counter-case: the same input, another seed, the opposite expectation."""
    from afterrun.model.values import quoted
    from afterrun.project.settings import Project
    from afterrun.project.yaml_files import short_path
    from afterrun.workflows import validate as twinning

    made = twinning.twin(Project.find(), task, twinning.TwinOptions(**wishes))
    if form == "json":
        print_json(made)
    else:
        if made.sound:
            say(f"Wrote {short_path(Path(made.path))}. It is sound.")
        for path, value in made.flipped.items():
            say(one_line(f"Seed: {path} is {quoted(value)}"))
        for entry in made.graders:
            say(f"Grader: {quoted(entry)}")
        for text in made.notes:
            say(one_line(text))
        _print_findings(made.task, made.findings)
    if not made.sound:
        note(
            "error: the twin would be unsound, so it was not written. "
            "Try another --set or --expect, or copy the task and edit it."
        )
    return 0 if made.sound else 2


@click.command(cls=Command)
@click.argument("tasks", metavar="[TASK...]", nargs=-1)
@click.option(
    "--trials",
    default=10,
    type=click.IntRange(1),
    metavar="N",
    show_default=True,
    help="How many of its latest decided trials a task must have passed.",
)
@click.option("--dry-run", is_flag=True, help="Say what would move, and edit nothing.")
@format_option()
def graduate(tasks: tuple[str, ...], trials: int, dry_run: bool, form: str) -> int:
    """Move consistently solved capability tasks to the regression suite."""
    from afterrun.project.settings import Project
    from afterrun.workflows import validate

    with progress_bars() as bar:
        found, problems = validate.graduate(Project.find(), tasks, trials, dry_run, bar("Tasks"))
    if form == "json":
        print_json(found)
    else:
        moved = "would move to regression" if dry_run else "moved to regression"
        for one in found:
            say(one_line(f"{one.task} {moved if one.graduates else 'stays'}, as {one.reason}."))
        if not found and not problems:
            say("Nothing to graduate: only a task with `suite: capability` can.")
    for problem in problems:
        note(f"error: {problem}")
    return 2 if problems else 0


@click.command(cls=Command)
@format_option()
def schema(form: str) -> None:
    """Print the JSON Schema of task files, for editors."""
    from afterrun.replay.validate.schema import task_schema

    print_json(task_schema())


def _print_report(report: "CheckReport") -> None:
    for task in report.tasks:
        _print_findings(task.task, task.findings)
    _print_findings("the suite", report.suite)
    if skipped := dict.fromkeys(name for task in report.tasks for name in task.skipped):
        say(one_line(f"Not checked, as they need --judges or a real run: {', '.join(skipped)}."))
    findings = [*report.suite, *(finding for task in report.tasks for finding in task.findings)]
    sound = sum(task.sound for task in report.tasks)
    warnings = pluralize(sum(finding.level == "warning" for finding in findings), "warning")
    total = pluralize(len(report.tasks), "task")
    say(f"{total}: {sound} sound, {len(report.tasks) - sound} unsound, {warnings}.")


def _print_findings(subject: str, findings: list["Finding"]) -> None:
    for finding in findings:
        level = styled(finding.level, _STYLES[finding.level])
        say(level, ": ", one_line(f"{subject}: {finding.cause}."))
        say("  ", one_line(finding.next_step))
