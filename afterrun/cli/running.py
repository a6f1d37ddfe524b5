"""`run`, `runs` and `compare`."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from afterrun.cli.agent_options import agent_options
from afterrun.cli.command import Command
from afterrun.cli.output import format_option, print_json, progress_bars
from afterrun.errors import AfterrunError

_EXIT_STATUS = {"holds": 0, "failed": 1}
_FILE = click.Path(dir_okay=False, path_type=Path)
_RUNS_LISTED = 50


@click.command(cls=Command)
@click.argument("tasks", metavar="[TASK...]", nargs=-1)
@click.option(
    "-k",
    type=click.IntRange(1, 1000),
    help="Trials a task.  [default: 3, and more for a task in doubt]",
)
@agent_options
@click.option(
    "--concurrency",
    default=8,
    type=click.IntRange(1, 1000),
    show_default=True,
    help="Trials at once.",
)
@click.option(
    "--max-cost",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="USD",
    help="Start no trial that could take the run past this.",
)
@click.option("--ray", metavar="ADDRESS", help="Spread the trials over this Ray cluster.")
@click.option("--resume", is_flag=True, help="Go on with the latest run, which was cut short.")
@click.option("--junit", type=_FILE, help="Also write JUnit XML.")
@click.option("--markdown", type=_FILE, help="Also write a summary for a pull request.")
@click.option("--html", type=_FILE, help="Also write a self-contained page, with transcripts.")
@format_option()
def run(
    tasks: tuple[str, ...],
    k: int | None,
    concurrency: int,
    max_cost: float | None,
    ray: str | None,
    resume: bool,
    junit: Path | None,
    markdown: Path | None,
    html: Path | None,
    form: str,
    **choice: Any,
) -> int:
    """Run the agent on tasks, named or all.

    Exits with 0 if the gate holds, 1 if the agent failed it, and 2 if that could not be told.
    """
    from afterrun.cli.run_view import print_run
    from afterrun.project.settings import Project
    from afterrun.replay.agents import AgentChoice
    from afterrun.replay.trials import report as ci_files
    from afterrun.server.web.report import as_html, no_run_as_html
    from afterrun.workflows import run as running

    if resume and (tasks or k or any(choice.values())):
        raise click.UsageError("--resume takes the tasks, -k and the agent from the run itself.")

    def write_no_run(cause: str) -> None:
        _write(junit, lambda: ci_files.no_run_as_junit(cause))
        _write(markdown, lambda: ci_files.no_run_as_markdown(cause))
        _write(html, lambda: no_run_as_html(cause))

    # A bad path should show before the trials, and no old report outlive a run that is killed.
    write_no_run("The run was cut short. See its log.")
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)  # a closed terminal is a Ctrl-C
    options = running.RunOptions(AgentChoice(**choice), k, concurrency, max_cost, ray)
    try:
        with progress_bars() as bar:
            if resume:
                report = running.resume(Project.find(), options, bar("Trials"))
            else:
                report = running.run(Project.find(), tasks, options, bar("Trials"))
    except AfterrunError as problem:
        write_no_run(str(problem))
        raise
    _write(junit, lambda: ci_files.as_junit(report))
    _write(markdown, lambda: ci_files.as_markdown(report))
    _write(html, lambda: as_html(Project.find(), report))
    if form == "json":
        print_json(report)
    else:
        print_run(report)
    return _EXIT_STATUS.get(report.gate or "", 2)


def _write(path: Path | None, make: Callable[[], bytes]) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make())


@click.command(cls=Command)
@click.argument("name", metavar="[RUN]", required=False)
@click.option("--html", type=_FILE, help="Also write the run as a self-contained page.")
@format_option()
def runs(name: str | None, html: Path | None, form: str) -> None:
    """List the latest runs, or report on one. RUN is any unique part of its id."""
    from afterrun.cli.run_view import print_run, print_runs
    from afterrun.client import connect
    from afterrun.project.settings import Project
    from afterrun.replay.trials.report import report_run
    from afterrun.server.web.report import as_html

    if html and not name:
        raise click.UsageError("--html writes one run. Name it.")
    with connect(Project.find()) as service:
        found = report_run(service.run(name)) if name else service.runs(_RUNS_LISTED)
    if not isinstance(found, list):
        _write(html, lambda: as_html(Project.find(), found))
    if form == "json":
        print_json(found)
    elif isinstance(found, list):
        print_runs(found)
    else:
        print_run(found)


@click.command(cls=Command)
@click.argument("before", required=False)
@click.argument("after", required=False)
@format_option()
def compare(before: str | None, after: str | None, form: str) -> None:
    """Compare two runs, task by task. The latest runs fill in for those not named."""
    from afterrun.cli.comparison_view import print_comparison
    from afterrun.client import connect
    from afterrun.project.settings import Project

    with connect(Project.find()) as service:
        found = service.compare([name for name in (before, after) if name])
    if form == "json":
        print_json(found)
    else:
        print_comparison(found)
