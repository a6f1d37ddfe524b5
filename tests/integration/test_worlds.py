"""Traces in, tasks out, and then other conversations against both the task and the real service."""

import copy
from collections import Counter
from itertools import combinations

import pytest

import afterrun
from afterrun.replay.simulators.records.simulator import fidelity, is_equal
from helpers import conversation, labelled, request, trace_id
from worlds import PEOPLE, WORLDS

STORED, PROMOTED, OTHER_RUNS = 90, 8, 6
# These differ from run to run in the real services.
VOLATILE = {"loanId", "createdAt", "em", "ref", "id", "at", "updated_at"}


def settled(value):
    """Without times and fresh ids."""
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items() if key not in VOLATILE}
    return [settled(item) for item in value] if isinstance(value, list) else value


def truth(world, before):
    return {
        name: sorted(str((key in before.data[name] and key, settled(r))) for key, r in rows.items())
        for name, rows in world.data.items()
    }


def store(project, world, rename):
    """Gives the service as it was before each of the last conversations."""
    spans, snapshots = [], {}
    for number in range(1, STORED + 1):
        if number > STORED - PROMOTED:
            snapshots[number] = copy.deepcopy(world)
        made = world.converse(number, rename=rename)
        trace = conversation(*made.tool_calls, text=made.input, trace=number)
        spans += labelled(trace, user__id=made.user_id)
    project.load(request(*spans))
    return snapshots


@pytest.mark.parametrize("names", ["real names", "names that say nothing"])
@pytest.mark.parametrize("kind", WORLDS, ids=lambda kind: kind.__name__)
def test_a_task_answers_conversations_that_it_never_saw(project, kind, names):
    opaque = {tool: f"op_{at}" for at, tool in enumerate(kind.tools())}
    rename = str if names == "real names" else opaque.get
    snapshots = store(project, kind(), rename)
    promoted = project.json("promote", *map(trace_id, snapshots), "--raw", "--keep-duplicates")

    answers, verdicts = Counter(), Counter()
    for promotion, (number, snapshot) in zip(promoted, snapshots.items(), strict=True):
        task, endings = afterrun.load_task(promotion["path"]), []
        for other in [number, *range(100 * number, 100 * number + OTHER_RUNS)]:
            world, environment, kinds = copy.deepcopy(snapshot), task.environment(), []
            for real in world.converse(other, number % 12, rename).tool_calls:
                answer = environment.call(real.name, real.arguments)
                kinds.append(fidelity(answer, real))
                assert other != number or is_equal(answer, real), "its own conversation"
                if kinds[-1] == "wrong" or answer.source == "gap":
                    break  # an agent would not have gone on as this one did
            else:
                endings.append((environment.outcome, truth(world, snapshot)))
            answers.update(kinds)
        for (one, true_one), (other, true_other) in combinations(endings, 2):
            verdicts[one.same_as(other), true_one == true_other] += 1

    assert answers["wrong"] <= 0.03 * answers.total()
    assert answers["exact"] + answers["estimated"] >= 0.8 * answers.total()
    assert verdicts[True, False] == verdicts[False, True] == 0
    assert verdicts[True, True] and verdicts[False, False]

    rules = (project.root / "evals/tools.yaml").read_text()
    private = [*PEOPLE, "@mail.test", "user-4", "CC-7", "T-5", "P10"]
    assert [value for value in private if value in rules] == []
