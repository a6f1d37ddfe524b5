"""Which tools a task wants the agent to use, and which to leave alone."""

from dataclasses import dataclass, field

from afterrun.graders import outcome, trajectory
from afterrun.graders import trajectory as limits
from afterrun.graders.grader import Grader
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.playing import acts, play, reference_calls
from afterrun.replay.validate.writers import may_set, path_in, writers_of


@dataclass
class Demands:
    should: set[str] = field(default_factory=set)
    should_not: set[str] = field(default_factory=set)
    wants_action: bool = False
    """Whether its graders ask for a change or an action, even if no rule tells by which tool."""


def demands_of(task: Task, graders: list[Grader]) -> Demands:
    rules, demands = task.rules, Demands()
    solved = play(task, [], reference_calls(task))
    demands.should = {call.name for call in solved.actions}
    demands.wants_action = bool(solved.trial.outcome.changes)
    guarded: set[str] = set()
    for grader in graders:
        settings = grader.settings
        path = path_in(task, grader)
        match grader.check:
            case trajectory.called if acts(rules, settings["tool"]):
                demands.should.add(settings["tool"])
                demands.wants_action = True
            case trajectory.not_called:
                demands.should_not.add(settings["tool"])
            case limits.max_calls if settings["tool"] and not settings["limit"]:
                demands.should_not.add(settings["tool"])
            case outcome.unchanged if settings["path"]:
                guarded.update(writers_of(rules, path))
            case outcome.unchanged | outcome.same_outcome if not solved.trial.outcome.changes:
                guarded.update(tool for t in task.spec.seed for tool in writers_of(rules, [t]))
            case outcome.state:
                value, writers = settings["equals"], writers_of(rules, path)
                if _holds_at_first(task, grader):
                    guarded.update(writers)
                else:
                    demands.wants_action = True
                    if not task.spec.reference:
                        able = (t for t, w in writers.items() if may_set(w, path[-1], value))
                        demands.should.update(able)
    # What the failing agent did is the best sign of which tool the task is about.
    tempting = {call.name for call in task.recorded_calls if acts(rules, call.name)}
    if not task.spec.reference and (demands.wants_action or not _guards_the_state(graders)):
        tempting &= guarded
    demands.should_not |= (tempting or guarded) - demands.should
    return demands


def _guards_the_state(graders: list[Grader]) -> bool:
    return any(grader.options.layer == "outcome" for grader in graders)


def _holds_at_first(task: Task, state: Grader) -> bool:
    return bool(play(task, [state], []).graded("pass"))
