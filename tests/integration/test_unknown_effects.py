"""Tools that no rule fully explains, in `tools check`, `tools learn` and promoted tasks."""

from collections import Counter

import pytest

import afterrun
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.simulator import fidelity, is_equal
from backends import BACKENDS, play
from recorded import load

KEY = {"order_id": "A-100"}


def test_check_tests_the_recordings_that_trials_would_serve(project):
    def editing(n):
        show = ("show", {"path": f"{n}.txt"})
        return [(*show, "old"), ("edit", {"path": f"{n}.txt"}, {"ok": True}), (*show, "new")]

    load(project, {n: editing(n) for n in range(3)})
    rules = {tool: {"touches": "nothing"} for tool in ("show", "edit")}
    project.write("evals/tools.yaml", {"tools": rules})
    assert {one["tool"]: one["wrong"] for one in project.json("tools", "check")} == {
        "edit": 0,
        "show": 0.5,
    }


def test_a_task_gives_its_own_calls_their_real_answers_whatever_the_rule(example):
    moved = KEY | {"address": "elsewhere"}
    before = {"order_id": "A-100", "status": "pending", "address": "here"}
    calls = [
        ("get_order", KEY, before),
        ("update_address", moved, {"ok": True, "order_id": "A-100", "address": "ELSEWHERE"}),
        ("get_order", KEY, before | {"address": "ELSEWHERE"}),
    ]
    load(example, {1: calls})
    env = afterrun.load_task(example.json("promote", "run-1.", "--raw")[0]["path"]).environment()
    assert [env.call(*one[:2]).result for one in calls] == [one[2] for one in calls]


def test_one_customers_details_stay_out_of_the_rules(project):
    def paying(n):
        key = {"bill_id": f"B-{n}00"}
        bill = key | {"status": "open", "amount": n}
        paid = bill | {"status": "paid", "iban": "DE89370400440532013000"}
        return [("get_bill", key, bill), ("pay_bill", key, paid)]

    load(project, {n: paying(n) for n in range(5)})
    project.run("tools", "learn")
    assert project.yaml("evals/tools.yaml")["tools"]["pay_bill"]["sets"] == {
        "status": "paid",
        "iban": "$unknown",
    }


@pytest.mark.parametrize("names", ["real names", "names that say nothing"])
@pytest.mark.parametrize("kind", BACKENDS, ids=lambda kind: kind.__name__)
def test_backends_that_are_no_plain_records_get_no_wrong_verdict(project, kind, names):
    def named(steps):
        tools = sorted(vars(kind))
        return [
            (t if names == "real names" else f"op_{tools.index(t)}", *more) for t, *more in steps
        ]

    numbers = range(10, 40)
    load(project, {n: named(play(kind, n, 0)[0]) for n in numbers})
    ids = [f"run-{n}." for n in numbers[:12]]
    promoted = project.json("promote", *ids, "--raw", "--keep-duplicates")
    answers, verdicts = Counter(), Counter()
    for number, promotion in zip(numbers, promoted, strict=False):
        task, (_, wanted, goal) = afterrun.load_task(promotion["path"]), play(kind, number, "gold")
        gold = task.environment()
        for step in named(wanted):
            gold.call(*step)
        for trial, acts in enumerate([None, wanted, wanted[::-1], None]):
            (calls, _, state), env = play(kind, number, trial, acts), task.environment()
            for tool, arguments, result in named(calls):
                answer, real = env.call(tool, arguments), ToolCall(tool, arguments, result)
                answers[fidelity(answer, real)] += 1
                assert trial or is_equal(answer, real), "its own conversation"
            verdicts[env.outcome.same_as(gold.outcome), state == goal] += 1
    assert answers["wrong"] <= 0.02 * answers.total() < answers["exact"]
    assert verdicts[True, False] == verdicts[False, True] == 0 < verdicts[True, True]
