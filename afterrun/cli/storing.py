"""`import` and `grade`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from afterrun.cli.command import Command
from afterrun.cli.output import counted, format_option, note, print_json, progress_bars, say

if TYPE_CHECKING:
    from afterrun.service.importing import Grading


@click.command("import", cls=Command)
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=Path)
@click.option("--service", metavar="NAME", help="Store everything under this service's name.")
@format_option()
def import_(files: tuple[Path, ...], service: str | None, form: str) -> int:
    """Store and grade trace files: .pb, .json or .jsonl, gzipped or not."""
    from afterrun.project import Project
    from afterrun.service.importing import import_files

    with progress_bars() as bar:
        read, grading = import_files(Project.find(), files, service, bar("Reading"), bar("Grading"))
    if form == "json":
        print_json(asdict(read) | asdict(grading))
    elif read.spans:
        say(f"Read {counted(read.spans, 'span')}, {read.new_spans:,} of them new.")
        _print_grading(grading)
    for problem in read.problems:
        note(f"error: {problem}")
    return 2 if read.problems else 0


@click.command(cls=Command)
@format_option()
def grade(form: str) -> None:
    """Read the stored traces again, and grade them with today's graders."""
    from afterrun.project import Project
    from afterrun.service.importing import grade_again

    with progress_bars() as bar:
        grading = grade_again(Project.find(), bar("Grading"))
    if form == "json":
        print_json(grading)
    else:
        _print_grading(grading)


def _print_grading(grading: "Grading") -> None:
    transcripts = counted(grading.transcripts, "transcript")
    if not grading.transcripts:
        say("No transcripts: no trace shows a model or a tool call in a dialect that is read.")
    elif not grading.graders:
        say(f"{transcripts}. To grade them, list graders under `live` in afterrun.yaml.")
    else:
        counts = ", ".join(f"{n:,} {verdict}" for verdict, n in grading.verdicts.items() if n)
        advice = " See `afterrun failures`." if grading.verdicts["fail"] else ""
        say(f"{transcripts}, graded: {counts or 'none yet'}.{advice}")
