"""A server learns a busy service's rules once, and that changes no verdict."""

import pytest

from afterrun.client import connect
from afterrun.pipeline import rule_learning
from afterrun.project.settings import Project
from afterrun.replay.environment import recorded
from helpers import call, conversation, get_order, labelled, request, take, trace_id, update_address


@pytest.fixture
def store(project, monkeypatch):
    monkeypatch.setattr(rule_learning, "_BUSY_RUNS", 12)
    project.write("afterrun.yaml", {"live": [{"only_changed": ["orders"]}]})
    with connect(Project(project.root)) as api:
        yield api


@pytest.fixture
def learned_alone(monkeypatch):
    """The number of conversations of each learning in this process."""
    sizes, learn = [], recorded.learn_rules
    monkeypatch.setattr(
        recorded, "learn_rules", lambda some, *more: sizes.append(len(some)) or learn(some, *more)
    )
    return sizes


def moving(n, service="shop"):
    calls = get_order(key=f"A-{n}", address=f"Rua {n}"), update_address(f"Av. {n}", f"A-{n}")
    spans = labelled(conversation(*calls, trace=n), user__id=f"u{n}")
    return request(*spans, resource={"service.name": service})


def verdict(store, n):
    [grade] = store.find(trace_id(n)).grades
    return grade.verdict, grade.reason


def test_a_busy_service_is_not_learned_again_for_each_trace(store, learned_alone):
    take(store, *map(moving, range(1, 12)))
    store.pipeline.rule_learner.keep_up()
    take(store, moving(12))
    assert learned_alone == [1] * 12
    store.pipeline.rule_learner.keep_up()
    take(store, moving(13))
    assert len(learned_alone) == 12
    take(store, moving(14, "other"))
    assert len(learned_alone) == 13
    for n in (12, 13, 14):
        assert verdict(store, n) == ("pass", f"only orders.A-{n}.address changed")

    store.forget("user", "u1", dry_run=False)
    take(store, moving(15))
    assert len(learned_alone) == 14


def test_a_tool_that_the_sample_lacked_is_still_learned(store):
    take(store, *map(moving, range(1, 13)))
    store.pipeline.rule_learner.keep_up()
    user = {"user_id": "U-1", "email": "old"}
    calls = (
        call("get_user", {"user_id": "U-1"}, user),
        call("update_user", user | {"email": "new"}, user | {"email": "new"}),
    )
    take(store, request(*conversation(*calls, trace=13), resource={"service.name": "shop"}))
    assert verdict(store, 13)[0] == "fail"


def test_a_table_keeps_the_name_that_it_has_in_each_conversation(store):
    def by_purchase(n):
        record = {"id": f"A-{n}", "status": "open", "address": f"Rua {n}"}
        calls = (
            call("get_order" if n % 3 == 0 else "get_purchase", {"id": f"A-{n}"}, record),
            call("change", {"id": f"A-{n}", "address": "Av."}, record | {"address": "Av."}),
        )
        return request(*conversation(*calls, trace=n))

    take(store, *map(by_purchase, range(1, 19)))
    store.pipeline.rule_learner.keep_up()
    take(store, by_purchase(20), by_purchase(21))
    assert verdict(store, 3)[0] == verdict(store, 21)[0] == "pass"
    assert verdict(store, 2)[0] == verdict(store, 20)[0] == "fail"


def ticket(n, **fields):
    record = {"ticket_id": f"T-{n}", "status": "open", "title": f"Title {n}", "owner": f"o{n}"}
    return record | fields


def get_ticket(n, **fields):
    return call("get_ticket", {"ticket_id": f"T-{n}"}, ticket(n, **fields))


def grades_before_and_after_learning(store, usual, unusual):
    def run(n, calls):
        return request(*conversation(*calls, trace=n))

    take(store, run(50, unusual), *(run(n, usual(n)) for n in range(1, 13)))
    before = verdict(store, 50)
    store.database.forget({trace_id(50)}, set(), "", dry_run=False)
    store.pipeline.rule_learner.keep_up()
    take(store, run(51, unusual))
    return before, verdict(store, 51)


@pytest.mark.parametrize("last", [[], [get_ticket(52)]])
def test_a_value_of_other_conversations_reaches_no_grade(store, last):
    def close(n):
        return get_ticket(n), call("close_ticket", {"ticket_id": f"T-{n}"}, {"ok": True})

    def usual(n):
        return *close(n), get_ticket(n, status="closed", owner="Ana Lima")

    before, after = grades_before_and_after_learning(store, usual, [*close(50), *last])
    assert before == after and after[0] == "unknown"


def test_known_tools_in_a_new_order_are_learned_alone(store):
    def rename(n):
        return call("update_ticket", {"ticket_id": f"T-{n}", "title": "B"}, ticket(n, title="B"))

    before, after = grades_before_and_after_learning(
        store, lambda n: (get_ticket(n), rename(n)), [rename(50)]
    )
    assert before == after
