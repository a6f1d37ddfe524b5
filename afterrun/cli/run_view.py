"""A run's report, for a person to read."""

from collections import Counter

from rich.text import Text

from afterrun.cli.output import VERDICT_STYLES, counted, one_line, percent, print_table, say, styled
from afterrun.cli.reading import SHORT_ID
from afterrun.cli.transcript_view import tags
from afterrun.replay.report import RunReport, TaskReport

_GATE = {
    "holds": ("The gate holds.", "bold green"),
    "failed": ("The agent failed the gate.", "bold red"),
    "undecided": ("Could not tell: too few trials were decided.", "bold yellow"),
}


def print_run(report: RunReport) -> None:
    for task in report.tasks:
        _print_task(task)
    k = report.k
    rows = [
        (
            task.task,
            f"{task.passed}/{task.passed + task.failed}",
            percent(task.score),
            percent(task.pass_at_k),
            percent(task.pass_hat_k),
        )
        for task in report.tasks
    ]
    if len(rows) > 1:
        rows.append(("all tasks", "", "", percent(report.pass_at_k), percent(report.pass_hat_k)))
    print_table(["task", "passed", "score", f"pass@{k}", f"pass^{k}"], rows)
    say("\n", styled(*_GATE[report.gate]), f" Run {report.run_id} of {report.agent}.")


def _print_task(task: TaskReport) -> None:
    suite = " (capability: does not gate)" if task.suite == "capability" else ""
    say(styled(task.task, "bold"), suite, "  ", _tally(Counter(t.status for t in task.trials)))
    rows = []
    for grades in zip(*(trial.grades for trial in task.trials), strict=True):
        telling = next((grade for grade in grades if grade.verdict != "pass"), grades[0])
        tally = _tally(Counter(grade.verdict for grade in grades))
        rows.append((f"  {telling.grader}", tags(telling), tally, one_line(telling.reason, 300)))
    if rows:
        print_table(None, rows)
    unpassed = [trial for trial in task.trials if trial.status != "pass"]
    for (status, reason), count in Counter((t.status, t.reason) for t in unpassed).most_common(3):
        example = next(trial for trial in unpassed if trial.reason == reason)
        in_table = any(reason == f"{grade.grader}: {grade.reason}" for grade in example.grades)
        headline, *fix = (reason or "").splitlines() or [""]
        cause = "" if in_table else f": {one_line(headline, 600)}"
        see = f"afterrun show {example.transcript[:SHORT_ID]}"
        say(f"  {status} in {counted(count, 'trial')} ({see}){cause}")
        for line in fix[:12] if status == "inconclusive" else ():
            say(f"    {line[:600]}")
    say()


def _tally(counts: Counter[str]) -> Text:
    parts = [styled(f"{counts[w]} {w}", style) for w, style in VERDICT_STYLES.items() if counts[w]]
    return Text(", ").join(parts)
