"""A run's report, for a person to read."""

from collections import Counter

from rich.text import Text

from afterrun.cli.output import VERDICT_STYLES, print_table, say, styled
from afterrun.cli.transcript_view import tags
from afterrun.model import results
from afterrun.model.grading import Grade
from afterrun.model.values import one_line, percent, pluralize, short_id
from afterrun.replay.trials.report import (
    HEADLINES,
    RunReport,
    SuiteReport,
    TaskAtK,
    TaskReport,
    cost_text,
    undecided_note,
    with_interval,
)
from afterrun.store.runs import RunListing

_STYLES = {"holds": "bold green", "failed": "bold red", "undecided": "bold yellow"}
_KS_SHOWN = 10


def print_run(report: RunReport) -> None:
    for task in report.tasks if report.gate else ():
        _print_task(task)
    k = max(len(task.pass_k) for task in report.tasks) or 1
    headers = ["task", "passed", "pass rate (95%)", "score", f"pass@{k}", f"pass^{k}"]
    print_table(headers, [_task_row(task, k) for task in report.tasks])
    for suite in report.suites if len(report.tasks) > 1 else ():
        _print_suite(suite)
    record = report.record
    facts = [f"Run {record.id} of {record.agent}" if record.agent else f"Run {record.id}"]
    facts += [f"model {model}" for model in report.models[:3]]
    facts += [f"commit {record.git_commit[:8]}"] if record.git_commit else []
    facts.append(cost_text(record))
    say(f"\n{one_line(', '.join(facts))}.")
    if left_out := undecided_note(report):
        say(left_out)
    if report.gate:
        say(styled(HEADLINES[report.gate], _STYLES[report.gate]), f" {report.reason}".rstrip())


def print_runs(lines: list[RunListing]) -> None:
    if not lines:
        say("No runs yet. Start one with `afterrun run`.")
        return
    rows = [
        (
            one_line(run.run_id + " (unfinished)" * (not run.finished)),
            *(one_line(text or "-", 40) for text in (run.agent, run.model)),
            (run.git_commit or "-")[:8],
            f"{run.tasks:,}",
            f"{run.passed:,}/{run.decided:,}",
            "-" if run.cost_usd is None else f"${run.cost_usd:.4f}",
        )
        for run in lines
    ]
    print_table(["run", "agent", "model", "commit", "tasks", "passed", "cost"], rows)


def _task_row(task: TaskReport, k: int) -> list[str]:
    first, extra = ([t for t in task.trials if t.extra == which] for which in (False, True))
    passed = "{}/{}".format(*results.count_passes(first))
    passed += ", then {}/{}".format(*results.count_passes(extra)) if extra else ""
    at_k = task.pass_k[k - 1] if len(task.pass_k) >= k else TaskAtK(k, None, None)
    shares = map(percent, (task.score, at_k.pass_at_k, at_k.pass_hat_k))
    return [one_line(task.task), passed, with_interval(task.pass_rate), *shares]


def _print_suite(suite: SuiteReport) -> None:
    say(
        "\n",
        styled(f"{suite.suite} suite", "bold"),
        f"  {pluralize(suite.tasks, 'task')}, pass rate {with_interval(suite.pass_rate)}, "
        f"score {with_interval(suite.score)}",
    )
    rows = [
        (str(at.k), str(at.tasks), with_interval(at.pass_at_k), with_interval(at.pass_hat_k))
        for at in suite.pass_k
        if at.k < _KS_SHOWN or at.k == len(suite.pass_k)
    ]
    if len(rows) > 1:
        print_table(["k", "tasks", "pass@k", "pass^k"], rows)


def _print_task(task: TaskReport) -> None:
    suite = " (capability: does not gate)" if task.suite == "capability" else ""
    statuses = _tally(Counter(trial.status for trial in task.trials)) or "no trials"
    say(styled(task.task, "bold"), suite, "  ", statuses)
    rows = []
    by_grader: dict[str, list[Grade]] = {}
    for grade in (grade for trial in task.trials for grade in trial.grades):
        by_grader.setdefault(grade.grader, []).append(grade)
    for grades in by_grader.values():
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
        see = f"afterrun show {short_id(example.transcript)}"
        say(f"  {status} in {pluralize(count, 'trial')} ({see}){cause}")
        for line in fix[:12] if status == "inconclusive" else ():
            say(f"    {line[:600]}")
    say()


def _tally(counts: Counter[str]) -> Text:
    parts = [styled(f"{counts[w]} {w}", style) for w, style in VERDICT_STYLES.items() if counts[w]]
    return Text(", ").join(parts)
