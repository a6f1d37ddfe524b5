"""Whether an agent can know the values that a task's graders expect of it."""

import re
from collections.abc import Iterator

from afterrun.graders import answer, outcome, trajectory
from afterrun.graders.comparison import Comparison
from afterrun.graders.grader import Grader
from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded, leaves, quoted
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.findings import Finding
from afterrun.replay.validate.playing import Play
from afterrun.replay.validate.writers import argument_copied, path_in, writers_of


def unknowable_values(
    task: Task, graders: list[Grader], reference: Play | None, plays: list[Play]
) -> Iterator[Finding]:
    known = "\n".join(dict.fromkeys(_within_reach(task, plays)))
    for grader in graders:
        comparison = Comparison(synonyms=grader.settings.get("synonyms", ()))
        for value in dict.fromkeys(_plain(_expected(task, grader, reference))):
            if not comparison.occurs(as_text(value), known):
                is_hopeless = grader.options.gates and _cannot_be_worked_out(value, known)
                yield Finding(
                    "unsound" if is_hopeless else "warning",
                    "value",
                    f"{grader.name} expects {quoted(value)}, which is not in the input, the "
                    "history or a tool's answer",
                    "Correct the value, or put it where the agent can find it"
                    + ("." if is_hopeless else ", unless the agent can work it out."),
                )


def _expected(task: Task, grader: Grader, reference: Play | None) -> Json:
    """What the agent has to supply. A value that a tool sets by itself is not among it."""
    settings = grader.settings
    passed = [*leaves([call.arguments for call in reference.calls])] if reference else []
    match grader.check:
        case trajectory.called:
            return settings["arguments"]
        case answer.contains:
            return settings["text"]
        case answer.number if settings["tolerance"] is None:
            return decoded(str(settings["equals"]))
        case outcome.state if _is_copied_from_an_argument(task, path_in(task, grader)):
            return settings["equals"]
        case outcome.state:
            return [value for value in leaves(settings["equals"]) if value in passed]
        case outcome.same_outcome if reference:
            written = [change.after for change in reference.trial.outcome.changes or []]
            return [value for value in leaves(written) if value in passed]
    return None


def _is_copied_from_an_argument(task: Task, path: list[str]) -> bool:
    writings = writers_of(task.rules, path).values() if len(path) > 2 else []
    templates = [writing.sets.get(path[2]) for writing in writings]
    return bool(templates) and all(map(argument_copied, templates))


def _within_reach(task: Task, plays: list[Play]) -> Iterator[str]:
    spec, rules = task.spec, task.rules
    said = [spec.input, spec.turns, spec.history, spec.context, spec.now and str(spec.now)]
    declared = [[tool.description, tool.parameters] for tool in spec.tools]
    shown = {
        one.table for rule in rules.tools.values() for one in rule.by_table if not one.written_table
    }
    seeded = [rows for table, rows in spec.seed.items() if rules.code or table in shown]
    recorded = [[call.result, call.error] for call in spec.recordings]
    yield from _texts([said, declared, seeded, [list(rows) for rows in seeded], recorded])
    for play in plays:
        # An answer that repeats what the agent passed has told it nothing.
        passed: set[str] = set()
        for call in play.calls:
            passed.update(_texts(call.arguments))
            yield from (text for text in _texts(call.result) if not _repeats(text, passed))


def _repeats(text: str, passed: set[str]) -> bool:
    return text in passed or any(len(value) > 3 and value in text for value in passed)


def _texts(value: Json) -> Iterator[str]:
    """Also those in JSON text, as a history holds its tools' answers."""
    for leaf in _plain(value):
        inner = decoded(leaf)
        yield from _texts(inner) if isinstance(inner, dict | list) else [as_text(leaf)]


def _plain(value: Json) -> Iterator[Json]:
    return (leaf for leaf in leaves(value) if leaf != "" and not isinstance(leaf, bool | None))


def _cannot_be_worked_out(value: Json, known: str) -> bool:
    """Amounts and dates can be computed, and words may be in the prompt. An id cannot."""
    if not isinstance(value, str) or naming.is_date(value) or naming.is_time(value):
        return False
    is_named = re.search(r"[^\W\d]", value) and not re.match(r"\W*\d[\d.,:]*\W*\w*$", value)
    return bool(is_named) and not {*re.findall(r"\d{2,}", value)} <= {*re.findall(r"\d+", known)}
