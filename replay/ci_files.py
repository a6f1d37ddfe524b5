"""A run's report as JUnit XML, and as Markdown for a pull request."""

import re
from collections import Counter
from xml.etree import ElementTree

from afterrun.replay.report import RunReport, TaskReport
from afterrun.stats.rates import Estimate

HEADLINES = {
    "holds": "The gate holds.",
    "failed": "The agent failed the gate.",
    "undecided": "Could not tell.",
}
_ROWS = 100  # a comment on a pull request may have 65,536 characters
_NOT_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def summary_of(task: TaskReport) -> str:
    others = [(task.inconclusive, "inconclusive"), (task.errors, "broke")]
    rest = "".join(f", {count} {word}" for count, word in others if count)
    return f"{task.passed} of {task.passed + task.failed} decided trials passed{rest}"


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
        unsolved = "skipped" if task.passed < len(task.trials) else None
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


def as_markdown(report: RunReport) -> bytes:
    record = report.record
    facts = [f"Run {_code(report.run_id)} of {_code(record.agent or '')}"]
    facts += [f"model {_code(model)}" for model in report.models[:3]]
    facts += [f"commit {_code(record.git_commit[:12])}"] if record.git_commit else []
    facts.append("cost not known" if record.cost_usd is None else f"cost ${record.cost_usd:.4f}")
    lines = [f"### Afterrun: {HEADLINES[report.gate or 'undecided']}", ""]
    lines += [_code(report.reason), ""] if report.reason else []
    lines += [f"{', '.join(facts)}.", "", *_head("Suite", "Tasks", "Pass rate (95%)", "Score")]
    lines += [
        _row(suite.suite, str(suite.tasks), *map(with_interval, (suite.pass_rate, suite.score)))
        for suite in report.suites
    ]
    order = ["failed", "undecided", "holds", None]
    notable = [task for task in report.tasks if task.passed < len(task.trials) or not task.trials]
    notable.sort(key=lambda task: order.index(task.gate))
    lines += ["", *_head("Task", "Gate", "Trials", "Why")] if notable else []
    for task in notable[:_ROWS]:
        why = [_code(reason) for reason in reasons_of(task)[:1]]
        lines.append(_row(_code(task.task), task.gate or "reports", summary_of(task), *why))
    lines += [f"\n{len(notable) - _ROWS} more tasks are left out."] * (len(notable) > _ROWS)
    lines.append(f"\n{len(report.tasks) - len(notable)} of the tasks passed every trial.\n")
    return "\n".join(lines).encode()


def _head(*names: str) -> list[str]:
    return [_row(*names), _row(*["---"] * len(names))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    """In a code span, an agent's words make no link, image or mention."""
    plain = " ".join(_NOT_XML.sub("?", text).split())[:300]
    return "` " + plain.replace("`", "'").replace("|", "\u00a6") + " `"
