"""`tools learn` and `tools check`, and the answers of tasks that use learned rules."""

import cProfile
import pstats

import afterrun
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rules
from helpers import (
    NEW,
    call,
    conversation,
    get_order,
    labelled,
    request,
    trace_id,
    update_address,
)
from recorded import after
from worlds import ARTICLES, Helpdesk


def changes(project):
    return {entry["tool"]: entry["change"] for entry in project.json("tools", "learn")}


def test_learning_again_keeps_edits_and_improves_the_rest(support):
    declared = [{"name": "refund"}]
    support.load(request(*conversation(get_order(), update_address(), tool__definitions=declared)))
    assert set(changes(support).values()) == {"added"}
    path = support.root / "evals/tools.yaml"
    assert support.yaml(path)["tools"]["get_order"]["learned"]["calls"] == 1

    edit = "    updates: orders  # checked with the shop\n    ignores: [note]\n"
    path.write_text(path.read_text().replace("    updates: orders\n", edit))
    missing = call("get_order", {"order_id": "A-9"}, error="no such order")
    support.load(request(*conversation(missing, get_order(), update_address("x"), trace=2)))
    assert changes(support) == {
        "get_order": "changed",
        "update_address": "kept as edited",
        "refund": "same",
    }
    assert edit in path.read_text()
    assert support.yaml(path)["tools"]["get_order"]["not_found"] == {"error": "no such order"}


def test_check_never_tests_a_rule_on_the_conversation_that_it_came_from(support):
    support.load(request(*conversation(get_order(), update_address())))
    assert "tools learn" in support.error("tools", "check")
    support.run("tools", "learn")
    alone = support.json("tools", "check")
    assert [tool["gap"] for tool in alone] == [1, 1]
    assert all("one conversation" in tool["usual_gap"] for tool in alone)

    moved = update_address(key="A-2")
    moved.result["address"] = NEW.upper()
    support.load(request(*conversation(get_order(key="A-2"), moved, text="A-2", trace=2)))
    reads, writes = support.json("tools", "check")
    assert (reads["exact"], writes["wrong"]) == (0.5, 0.5)
    assert writes["examples"][0]["transcript"] == trace_id(2)
    assert f'address was "{NEW}", really "{NEW.upper()}"' in support.run("tools", "check").stdout


def promoted(project, traces):
    project.load(request(*(span for trace in traces for span in trace)))
    return afterrun.load_task(project.json("promote", trace_id(1))[0]["path"]).environment()


def test_a_reworded_query_gets_the_best_recorded_passages(project):
    queries = ["when is a refund paid", "reset a forgotten password", "where are invoices sent"]
    calls = [Helpdesk().call("search_articles", {"query": query}) for query in queries]
    text = "A refund, and I lost my password."
    environment = promoted(
        project, [conversation(made, text=text, trace=n) for n, made in enumerate(calls, 1)]
    )
    assert environment.call("search_articles", {"query": queries[0]}).estimated == []
    answer = environment.call("search_articles", {"query": "Passwords: how to reset?"})
    assert answer.result["hits"][0]["text"] == ARTICLES["Passwords"] and answer.estimated


def test_one_users_answer_is_never_anothers(project):
    def visit(trace, user, *calls):
        return labelled(conversation(*calls, trace=trace), user__id=user)

    def plan(name):
        return call("my_plan", {}, {"plan": name, "seats": len(name)})

    others = [visit(2, "u2", plan("enterprise")), visit(3, "u3", plan("team"))]
    assert promoted(project, [visit(1, "u1", get_order()), *others]).call("my_plan").source == "gap"
    environment = promoted(project, [visit(9, "u1", plan("free"))])
    assert environment.call("my_plan").result == {"plan": "free", "seats": 4}


def test_the_work_grows_less_than_the_square_of_a_conversations_length():
    active = {"line_id": "L10", "status": "active", "gb": 4, "roaming": False}
    paused, ids = active | {"status": "paused"}, {"customer_id": "C10", "line_id": "L10"}
    cycle = [
        ("get_details", {"id": "L10"}, active),
        ("suspend_line", ids, paused),
        ("get_details", {"id": "L10"}, paused),
        ("resume_line", ids, active),
    ]

    def function_calls(cycles):
        calls = [call(*one) for one in cycle * cycles]
        with cProfile.Profile() as profile:
            env = after(learn([Conversation(calls)], Rules()), *calls)
            results = [env.call(one.name, one.arguments).result for one in calls]
        assert results == [one.result for one in calls]
        return pstats.Stats(profile).total_calls

    assert function_calls(500) < 4**2 * function_calls(125)
