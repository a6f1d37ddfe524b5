"""A run's report as JUnit XML, and as Markdown for a pull request."""

import re
from collections import Counter
from xml.etree import ElementTree

from afterrun.model.runs import RunRecord
from afterrun.replay.trials.report import RunReport, TaskReport
from afterrun.stats.rates import Estimate

HEADLINES = {
    "holds": "The gate holds.",
    "failed": "The agent failed the gate.",
    "undecided": "Could not tell.",
}
_ROWS = 100  # a comment on a pull request may have 65,536 characters
_NOT_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def summary_of(task: TaskReport) -> str:
    passed = f"{task.passed} of {task.passed + task.failed} decided trials passed"
    return ", ".join([passed, *_undecided([task])])


def left_out_of(report: RunReport) -> str:
    """Said beside the verdict, since a gate can hold while much went wrong."""
    undecided = ", ".join(_undecided(report.tasks))
    return undecided and f"Trials that are in no rate: {undecided}."


def _undecided(tasks: list[TaskReport]) -> list[str]:
    counts = {
        "inconclusive": sum(task.inconclusive for task in tasks),
        "broke": sum(task.errors for task in tasks),
    }
    return [f"{count} {word}" for word, count in counts.items() if count]


def cost_of(record: RunRecord) -> str:
    if record.cost_usd is None:
        return "cost not known"
    return f"cost {'at least ' if record.unpriced else ''}${record.cost_usd:.4f}"


def reasons_of(task: TaskReport) -> list[str]:
    """Failures first, and then the commonest."""
    counts = Counter((t.status, t.reason or "") for t in task.trials if t.status != "pass")
    ordered = sorted(counts.most_common(), key=lambda item: item[0][0] != "fail")
    return [f"{status} ({count}): {reason}" for (status, reason), count in ordered]


def with_interval(figure: Estimate | None) -> str:
    return f"{figure.value:.0%} ({figure.low:.0%} to {figure.high:.0%})" if figure else "-"


def as_junit(report: RunReport) -> bytes:
    """A failure is the agent's. Where we could not tell, it is an error."""
    root = ElementTree.Element("testsuites", name=f"afterrun {report.run_id}")
    suites = {
        s.suite: ElementTree.SubElement(root, "testsuite", name=s.suite) for s in report.suites
    }

    def case(suite: str, name: str, mark: str | None, message: str, details: list[str]) -> None:
        name, message, text = (_NOT_XML.sub("?", t) for t in (name, message, "\n".join(details)))
        made = ElementTree.SubElement(suites[suite], "testcase", name=name, classname=suite)
        if mark:
            ElementTree.SubElement(made, mark, message=message).text = text
        else:
            ElementTree.SubElement(made, "system-out").text = f"{message}\n{text}".strip()

    for task in report.tasks:
        marks = {"failed": "failure", "undecided": "error", "holds": None}
        unsolved = None if task.is_solved else "skipped"
        mark = marks[task.gate] if task.gate else unsolved
        case(task.suite, task.task, mark, summary_of(task), reasons_of(task))
    if report.gate in ("failed", "undecided") and all(t.gate != report.gate for t in report.tasks):
        mark = "failure" if report.gate == "failed" else "error"
        case(report.suites[0].suite, "all tasks together", mark, report.reason, [])
    for element in (root, *root):
        totals = {
            "tests": "testcase",
            "failures": "failure",
            "errors": "error",
            "skipped": "skipped",
        }
        element.attrib |= {name: str(len([*element.iter(tag)])) for name, tag in totals.items()}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def no_run_as_junit(cause: str) -> bytes:
    root = ElementTree.Element("testsuites", tests="1", failures="0", errors="1")
    suite = ElementTree.SubElement(root, "testsuite", root.attrib, name="afterrun")
    case = ElementTree.SubElement(suite, "testcase", name="the run", classname="afterrun")
    ElementTree.SubElement(case, "error", message=_NOT_XML.sub("?", cause))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def no_run_as_markdown(cause: str) -> bytes:
    return f"### Afterrun: {HEADLINES['undecided']}\n\n{_code(cause, 2000)}\n".encode()


def as_markdown(report: RunReport) -> bytes:
    record = report.record
    facts = [f"Run {_code(report.run_id)} of {_code(record.agent or '')}"]
    facts += [f"model {_code(model)}" for model in report.models[:3]]
    facts += [f"commit {_code(record.git_commit[:12])}"] if record.git_commit else []
    facts.append(cost_of(record))
    lines = [f"### Afterrun: {HEADLINES[report.gate or 'undecided']}", ""]
    lines += [_code(report.reason), ""] if report.reason else []
    lines += [left_out, ""] if (left_out := left_out_of(report)) else []
    lines += [f"{', '.join(facts)}.", "", *_head("Suite", "Tasks", "Pass rate (95%)", "Score")]
    lines += [
        _row(suite.suite, str(suite.tasks), *map(with_interval, (suite.pass_rate, suite.score)))
        for suite in report.suites
    ]
    order = ["failed", "undecided", "holds", None]
    notable = [task for task in report.tasks if not task.is_solved or task.gate == "undecided"]
    notable.sort(key=lambda task: order.index(task.gate))
    lines += ["", *_head("Task", "Gate", "Trials", "Why")] if notable else []
    for task in notable[:_ROWS]:
        why = next(map(_code, reasons_of(task)), "too few trials ran")
        lines.append(_row(_code(task.task), task.gate or "reports", summary_of(task), why))
    lines += [f"\n{len(notable) - _ROWS} more tasks are left out."] * (len(notable) > _ROWS)
    lines.append(f"\n{len(report.tasks) - len(notable)} of the tasks passed every trial.\n")
    return "\n".join(lines).encode()


def _head(*names: str) -> list[str]:
    return [_row(*names), _row(*["---"] * len(names))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str, most: int = 300) -> str:
    """In a code span, an agent's words make no link, image or mention."""
    plain = " ".join(_NOT_XML.sub("?", text).split())[:most]
    return "` " + plain.replace("`", "'").replace("|", "\u00a6") + " `"
