"""Keeps an agent from being blamed when one of its tools would have set the run's context.

The environment answers in a tool's place, so what the tool's body sets for a later prompt stays
unset. The Python mark makes those changes itself. For any other tool, the evidence is the project's
source, or a recorded prompt that took in one of the tool's values.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

from afterrun.collector.assembly import assemble
from afterrun.collector.prompt_sources import holds, values_held
from afterrun.errors import AfterrunError
from afterrun.model.transcript import ToolCall, Transcript, calls_in
from afterrun.replay.agents.tool_source import forget_sources, has_marks, is_read, read_tool_source
from afterrun.replay.tasks.harness_file import fill_prompt
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.runner import AgentAdapter


def only_sets_context(root: Path, name: str) -> bool:
    """Return whether the source proves that a tool sets its context and touches nothing else.

    Such a tool is safe to run in a trial. In a project with marks, its mark might ask the
    environment a second time, so the answer is no.
    """
    source = read_tool_source(root, name)
    return bool(source.sets) and source.is_self_contained and not has_marks(root)


def tools_to_mark(root: Path, names: Collection[str]) -> list[str]:
    """Return those of the tools that get the context, if any of them sets it.

    The gateway cannot reach the context, so Afterrun marks these inside the agent's process.
    """
    sources = {name: read_tool_source(root, name) for name in names}
    taking = sorted(name for name, source in sources.items() if source.takes_context)
    return taking if any(sources[name].sets for name in taking) else []


class WithContextCheck:
    """Wraps the adapter of the user's own code, and casts doubt on trials that lost context."""

    def __init__(self, agent: AgentAdapter, root: Path) -> None:
        self.name, self.cancel, self.close = agent.name, agent.cancel, agent.close
        self._agent, self._root = agent, root

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        forget_sources()
        self._agent.check(url, tasks, known_tools)

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        ending = self._agent.run_trial(attempt, url)
        doubt_lost_context(attempt, self._root)
        return ending


def doubt_lost_context(attempt: Attempt, root: Path) -> None:
    """Cast doubt on a trial from the first call whose changes to the context were not made."""

    @cache
    def traced() -> Transcript:
        return assemble(attempt.id, attempt.telemetry) or Transcript(attempt.id)

    def note(call: ToolCall | None, reason: str, is_sure: bool) -> None:
        (attempt.note_handicap if is_sure else attempt.cast_doubt_after)(call, reason)

    for call in calls_in(attempt.task.history):
        if read_tool_source(root, call.name).sets:
            values = values_held(_recorded_prompt(attempt.task), call)
            if not all(holds(traced().system_prompt or "", value) for value in values):
                note(
                    None,
                    f"{call.name} set the run's context before the task's first turn, and the "
                    "recorded prompt read it. Promote again with --turn 1, or have the agent "
                    "restore its context from the history.",
                    is_sure=bool(traced().system_prompt),
                )
    for call in attempt.answered_calls:
        source = read_tool_source(root, call.name)
        parts, advice = attempt.context_lost.get(call.name, ([], ""))
        if any(is_read(root, part) for part in parts):
            attempt.note_handicap(call, advice)
        if call.name in attempt.context_kept or call.status == "refused" or call.error:
            continue
        if source.sets:
            what = f"sets {', '.join(sorted(source.sets))} in the run's context"
        elif (
            call.name in attempt.task.spec.recorded.prompt_sources
            and not source.is_self_contained
            and call.name not in traced().prompt_sources
        ):
            what = "changed the system prompt in the recorded trace"
        else:
            continue
        note(
            call,
            f"{call.name} {what}, but its body does not run in a trial. If it is safe to run, "
            "leave it unmarked and list it under `unwrapped` in afterrun.yaml. Or in Python, use "
            "afterrun.tool without `intercept`, since the mark sets the context too.",
            is_sure=bool(source.sets or traced().system_prompt),
        )


def _recorded_prompt(task: Task) -> str:
    with suppress(AfterrunError):  # An agent with its own code needs no harness file.
        if task.harness and task.harness.system_prompt:
            return fill_prompt(task.harness.system_prompt, task.spec.prompt_values)
    return ""
