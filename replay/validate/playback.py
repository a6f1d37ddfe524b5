"""Plays fixed calls against a task, as the reference, the recorded agent or an idle one would.

What the tool rules say of who writes a field, and from what.
"""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.model import naming
from afterrun.model.grading import Grade, Verdict
from afterrun.model.outcome import Effects
from afterrun.model.results import Trial
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, resolve_path, same
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.recordings import observe
from afterrun.replay.simulators.records.rules import Rules, Writing
from afterrun.replay.simulators.records.state import Seed, State
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.verdict import decide_trial


@dataclass(frozen=True)
class Playback:
    trial: Trial
    calls: list[ToolCall]
    """With the environment's answers."""
    gap: str | None
    actions: list[ToolCall]
    """The accepted calls that do more than look."""

    def graded(self, verdict: Verdict) -> list[Grade]:
        return [g for g in self.trial.grades if g.verdict == verdict and not is_unmeasured(g)]

    def gating(self, verdict: Verdict) -> list[Grade]:
        return [grade for grade in self.graded(verdict) if grade.gates]

    @property
    def passes(self) -> bool:
        return not (
            self.gap or self.gating("fail") or self.gating("unknown") or self.gating("error")
        )


def play(
    task: Task,
    graders: list[Grader],
    calls: Sequence[ToolCall],
    answer: str | None = None,
    error: str | None = None,
) -> Playback:
    """With `error`, the agent then crashes."""
    attempt = Attempt(task)
    attempt.user = lambda _: None  # fixed calls ask the user nothing
    with closing(attempt.environment):
        for call in calls:
            if isinstance(call.arguments, dict):
                attempt.call(call.name, call.arguments)
    trial = decide_trial(
        attempt, Ending("crashed", error) if error else Ending("answered", answer), graders, 0
    )
    gap = None if attempt.first_gap is None else attempt.calls[attempt.first_gap].error
    actions = [c for c in attempt.calls if is_action(task.rules, c.name) and is_accepted(c)]
    return Playback(trial, attempt.calls, gap and gap.partition("\n")[0], actions)


def play_recorded(task: Task, graders: list[Grader]) -> Playback:
    recorded = task.spec.recorded
    return play(task, graders, task.recorded_calls, recorded.answer, recorded.error)


def play_reference(task: Task, graders: list[Grader]) -> Playback:
    reference = task.spec.reference
    return play(task, graders, reference_calls(task), reference.answer if reference else None)


def reference_calls(task: Task) -> list[ToolCall]:
    entries = task.spec.reference.calls if task.spec.reference else []
    return [ToolCall(name, given or {}) for entry in entries for name, given in entry.items()]


def effects_of(
    calls: Sequence[ToolCall], seed: Seed, rules: Rules, context: CallContext
) -> Effects:
    """Return what calls that really happened did to each record."""
    state = State(seed, rules, context, adopts=True)
    for step, call in enumerate(calls):
        observe(state, call, step)
    return state.effects


def is_action(rules: Rules, tool: str) -> bool:
    """Where no rule names a table, as for a tool in Python, only the tool's name can tell."""
    rule = rules[tool]
    return bool(rule.written_table) if rule.table else naming.suggests_action(tool)


def is_unmeasured(grade: Grade) -> bool:
    """Fixed calls use no model, so they have no tokens, cost or duration."""
    return grade.layer == "cost" and grade.verdict == "unknown"


def without_judges(graders: list[Grader]) -> list[Grader]:
    return [grader for grader in graders if not isinstance(grader.check, Judge)]


def grader_path(task: Task, grader: Grader) -> list[str]:
    """Return a grader's path as the task's seed resolves it, or nothing if it has none."""
    path = grader.settings.get("path")
    is_parts = isinstance(path, list) and all(isinstance(part, str) for part in path)
    return resolve_path(path or [], task.spec.seed) if is_parts else []


def writers_of(rules: Rules, path: Sequence[str]) -> dict[str, Writing]:
    """By tool, the part of its rule that may write at or under this path."""
    return {
        tool: writing
        for tool, rule in rules.tools.items()
        for writing in (rule, *rule.also)
        if writing.written_table == path[0]
        and (len(path) < 3 or not writing.updates or path[2] in writing.fields_written)
    }


def copied_argument(template: Json) -> str | None:
    found = isinstance(template, str) and re.fullmatch(r"\$args\.(\w+)", template)
    return found[1] if found else None


def may_set(writing: Writing, field: str, value: Json) -> bool:
    template = writing.sets.get(field)
    return not isinstance(template, str) or "$" in template or same(template, value)
