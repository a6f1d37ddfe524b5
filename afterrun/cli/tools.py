"""`tools learn` and `tools check`."""

from typing import TYPE_CHECKING

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, print_json, print_table, progress_bars, say, styled
from afterrun.model.values import one_line, percent, pluralize, quoted, short_id

if TYPE_CHECKING:
    from afterrun.replay.simulators.records.rules import Rule
    from afterrun.workflows.learn_tools import ToolCheck

_service_option = click.option("--service", metavar="NAME", help="Use this service's calls only.")


@click.group()
def tools() -> None:
    """Work with the tool rules in evals/tools.yaml."""


@tools.command(cls=Command)
@_service_option
@format_option()
def learn(service: str | None, form: str) -> None:
    """Learn what each tool does from its stored calls. Rules that you edited stay."""
    from afterrun.project.settings import Project
    from afterrun.project.yaml_files import short_path
    from afterrun.replay.simulators.records.rules import as_data
    from afterrun.workflows.learn_tools import learn_tools

    project = Project.find()
    with progress_bars() as bar:
        bar("Learning")
        learned = learn_tools(project, service)
    if form == "json":
        print_json([{"tool": t.tool, "change": t.change} | as_data(t.rule) for t in learned])
    elif learned:
        rows = [(t.tool, _summary(t.rule), _evidence(t.rule), t.change) for t in learned]
        print_table(["tool", "rule", "learned from", ""], rows)
        say(f"\nRead {short_path(project.rules_path)}, and test it with `afterrun tools check`.")
    else:
        say("No stored transcript has a tool. See `afterrun status`.")


@tools.command(cls=Command)
@_service_option
@format_option()
def check(service: str | None, form: str) -> None:
    """Test the rules on recorded conversations that they were not learned from."""
    from afterrun.project.settings import Project
    from afterrun.workflows.learn_tools import check_tools

    with progress_bars() as bar:
        checks = check_tools(Project.find(), service, bar("Checking"))
    if form == "json":
        print_json(checks)
    else:
        _print_checks(checks)


def _summary(rule: "Rule") -> str:
    if rule.real:
        return "runs for real"
    if not rule.table:
        stateless = "has a fixed answer" if rule.has_reply else "answers as recorded"
        return stateless if rule.touches else "not understood: its effect is unknown"
    fields = f": {', '.join(sorted(rule.fields_written))}" if rule.updates else ""
    refusals = f"; {pluralize(len(rule.refuses), 'refusal')}" if rule.refuses else ""
    return (
        one_line(f"{'searches' if rule.searches else rule.verb} {rule.table}{fields}", 70)
        + refusals
    )


def _evidence(rule: "Rule") -> str:
    return pluralize(rule.learned.calls, "call") if rule.learned else "-"


def _print_checks(checks: "list[ToolCheck]") -> None:
    kinds = ("exact", "estimated", "gap", "wrong", "guessed_right")
    total = sum(one.calls for one in checks)
    rows = [(c.tool, f"{c.calls:,}", *(percent(getattr(c, k)) for k in kinds)) for c in checks]
    shares = (
        sum(getattr(c, k) * c.calls for c in checks) / total if total else None for k in kinds
    )
    rows.append(("all tools", f"{total:,}", *map(percent, shares)))
    print_table(["tool", "calls", *(kind.replace("_", " ") for kind in kinds)], rows)
    for one in checks:
        if one.examples or one.usual_gap:
            say("\n", styled(one.tool, "bold"))
        for wrong in one.examples:
            say(f"  wrong in {short_id(wrong.transcript)}, for {quoted(wrong.arguments, 120)}")
            place = one_line(wrong.path or "the answer", 80)
            say(f"    {place} was {quoted(wrong.answered, 100)}, really {quoted(wrong.real, 100)}")
        if one.usual_gap:
            say(f"  usual gap: {one_line(one.usual_gap, 200)}")
