"""Two runs compared, for a person to read."""

from afterrun.cli.output import print_table, say, styled
from afterrun.model.values import one_line, percent, pluralize
from afterrun.replay.trials.comparison import (
    RateChange,
    RunComparison,
    SetupChange,
    sample_size_advice,
)

_HEADLINES = {
    "better": ("Better.", "bold green"),
    "worse": ("Worse.", "bold red"),
    "cannot tell": ("The data cannot tell which is better.", "bold yellow"),
}
_DIFF_LINES = 40


def print_comparison(found: RunComparison) -> None:
    shift = found.difference
    value, low, high = (f"{100 * share:+.1f}" for share in (shift.value, shift.low, shift.high))
    say(f"{found.before} to {found.after}, on {pluralize(found.tasks, 'task')}")
    say(
        f"Pass rate {found.pass_rate_before:.1%} to {found.pass_rate_after:.1%}: "
        f"{value} points (95% interval {low} to {high})."
    )
    say(styled(*_HEADLINES[found.verdict]), sample_size_advice(found))
    if found.undecided_before or found.undecided_after:
        say(f"Trials that are in no rate: {found.undecided_before} to {found.undecided_after}.")
    costs = [
        "not known" if c is None else f"${c:.4f}" for c in (found.cost_before, found.cost_after)
    ]
    say(f"Cost of a trial: {' to '.join(dict.fromkeys(costs))}.")
    for heading, moved in (
        ("Broken", found.broken),
        ("Fixed", found.fixed),
        ("Graders", found.graders),
    ):
        if moved:
            say("\n", styled(heading, "bold"))
            print_table(None, map(_row, moved))
    say("\n", styled("What changed", "bold"))
    for edit in found.changed:
        _print_edit(edit)
    if not found.changed:
        say("  nothing that the runs record")
    if found.unpaired:
        say(f"\nLeft out, as not decided in both: {one_line(', '.join(found.unpaired), 600)}")


def _row(one: RateChange) -> tuple[str, str, str]:
    doubt = "" if one.sure else "may be chance"
    return f"  {one_line(one.name, 80)}", f"{percent(one.before)} to {percent(one.after)}", doubt


def _print_edit(edit: SetupChange) -> None:
    values = "" if edit.diff else f": {edit.before or 'none'} to {edit.after or 'none'}"
    say(f"  {one_line(edit.what + values, 300)}")
    for line in edit.diff[:_DIFF_LINES]:
        say("    ", styled(line[:2000], {"+": "green", "-": "red"}.get(line[:1], "dim")))
    if len(edit.diff) > _DIFF_LINES:
        say("    --format json has the rest.")
