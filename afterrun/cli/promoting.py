"""`promote`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, note, print_json, progress_bars, say
from afterrun.model.values import escape_controls, short_id

if TYPE_CHECKING:
    from afterrun.workflows.promote import PromoteReport

_LATEST_FAILURES = 10


@click.command(cls=Command)
@click.argument("ids", metavar="ID...", nargs=-1)
@click.option(
    "--failures", is_flag=True, help=f"Take each cause's latest {_LATEST_FAILURES} failures."
)
@click.option("--keep-duplicates", is_flag=True, help="Also write tasks that are like others.")
@click.option("--name", help="The task's name, which is also its file's.")
@click.option("--force", is_flag=True, help="Replace a task of the same name.")
@click.option(
    "--turn", type=click.IntRange(1), metavar="N", help="Start at the user's Nth message."
)
@click.option("--unchanged", is_flag=True, help="Expect the state not to change.")
@click.option("--expect", metavar="PATH=VALUE", multiple=True, help="Expect this final value.")
@click.option("--like", metavar="ID", help="Expect the outcome of this good run.")
@click.option("--seed-from", metavar="ID|FILE", multiple=True, help="Add its records to the seed.")
@click.option("--set", "values", metavar="PATH=VALUE", multiple=True, help="A value of the seed.")
@click.option("--personal", metavar="FIELD", multiple=True, help="Replace this field's values too.")
@click.option("--raw", is_flag=True, help="Leave personal data as it is.")
@click.option("--dry-run", is_flag=True, help="Show the task and its proof, and write nothing.")
@format_option()
def promote(
    ids: tuple[str, ...],
    failures: bool,
    keep_duplicates: bool,
    like: str | None,
    seed_from: tuple[str, ...],
    form: str,
    **wishes: Any,
) -> int:
    """Turn transcripts into tasks, and prove that the recorded behaviour fails them.

    ID is the start of a transcript's id, or a session's id for its whole conversation.
    """
    from afterrun.project.settings import Project
    from afterrun.replay.promote.build import PromoteOptions
    from afterrun.workflows import promote as promoting

    if not ids and not failures:
        raise click.UsageError("Name a transcript, or pass --failures.")
    if wishes["raw"] and wishes["personal"]:
        raise click.UsageError("--raw replaces nothing, so it cannot go with --personal.")
    selection = promoting.Selection(
        ids, _LATEST_FAILURES * failures, like, seed_from, keep_duplicates
    )
    if len(ids) == 1 and not failures:
        ask = _ask if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
        promoted = promoting.promote(
            Project.find(), selection, PromoteOptions(ask=ask, **wishes), lambda *_: None
        )
    else:
        with progress_bars() as bar:
            promoted = promoting.promote(
                Project.find(), selection, PromoteOptions(**wishes), bar("Promoting")
            )
    _report(promoted, form, wishes["dry_run"])
    return 2 if promoted.problems else 0


def _ask(path: str) -> str:
    question = f"No trace shows what {escape_controls(path)} was before. Type it, or leave it empty"
    return str(click.prompt(question, default="", show_default=False, err=True))


def _report(promoted: "PromoteReport", form: str, dry_run: bool) -> None:
    from afterrun.cli.transcript_view import print_grades
    from afterrun.project.yaml_files import short_path

    if form == "json":
        print_json(promoted.promotions)
    for promotion in promoted.promotions:
        if form != "json":
            proof = " The recorded behaviour fails it, as it should." * promotion.reproduced
            if dry_run:
                say(promotion.text)
            say(
                f"{'Would write' if dry_run else 'Wrote'} {short_path(Path(promotion.path))}.{proof}"
            )
            if promotion.grades:
                print_grades(promotion.grades)
        for warning in promotion.warnings:
            note(f"warning: {warning}")
    for transcript, task in promoted.duplicates.items():
        note(
            f"Skipped {short_id(transcript)}, a near-duplicate of {task}. "
            "--keep-duplicates writes it."
        )
    if fields := dict.fromkeys(name for one in promoted.promotions for name in one.personal):
        note(
            f"These fields still look personal: {', '.join(fields)}. Read the file before you "
            "commit it, or list them under `personal` in afterrun.yaml and promote with --force."
        )
    for problem in dict.fromkeys(promoted.problems):
        note(f"error: {problem}")
