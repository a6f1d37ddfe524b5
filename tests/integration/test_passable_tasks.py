"""`promote` and `check` approve only tasks that a fixed agent can pass."""

import pytest

from afterrun.client import connect
from afterrun.errors import AfterrunError
from afterrun.project.settings import Project
from afterrun.replay.promote.build import PromoteOptions
from afterrun.workflows import promote as promoting
from afterrun.workflows import validate
from helpers import NEW, OLD, call, conversation, request, take, trace_id
from trials import judged


def updates(**parts):
    return {"updates": "orders", "key": "order_id", "returns": {"ok": True}} | parts


OPEN_ONLY = [{"when": "record.status != 'open'", "error": "not open"}]
RULES = {
    "tables": {"orders": {"key": "order_id"}},
    "tools": {
        "get_order": {"reads": "orders", "key": "order_id"},
        "move": updates(sets={"address": "$args.address"}, refuses=OPEN_ONLY),
        "cancel": updates(sets={"status": "cancelled", "refund": "$unknown"}, refuses=OPEN_ONLY),
        "send_back": updates(sets={"returned": "${sorted(args.items)}"}),
        "notify": updates(sets={"watchers": "$args.people"}),
        "plan": updates(sets={"stops": "$args.stops"}),
        "pay": updates(appends={"payments": [{"kind": "card", "amount": "$args.amount"}]}),
        "credit": updates(appends={"payments": [{"kind": "credit", "amount": "$unknown"}]}),
        "tag": updates(appends={"tags": "$args.tag"}),
    },
}
ORDER = {"order_id": "A-100", "status": "open", "address": OLD, "tags": ["web"], "note": "n"}
ORDER |= dict.fromkeys(["refund", "returned", "watchers", "stops", "payments"])
ASK = f"About A-100: items 11 and 22, ana and bo, Faro and Beja, gift, {NEW}."


def act(tool, **arguments):
    return tool, {"order_id": "A-100"} | arguments


def made(tool, **arguments):
    return call(*act(tool, **arguments), {"ok": True})


def look(**fields):
    return call(*act("get_order"), ORDER | fields)


@pytest.fixture
def promote(project):
    """Stores the runs, and promotes the first."""
    project.write("afterrun.yaml", {"live": []})
    project.write("evals/tools.yaml", RULES)

    def promote(*runs, expect=(), **options):
        with connect(Project(project.root)) as service:
            take(service, *(request(*run) for run in runs))
        selection = promoting.Selection([trace_id(1)], like=trace_id(2) if runs[1:] else None)
        expect = tuple(f"orders.A-100.{one}" for one in expect)
        options = PromoteOptions(name="t", raw=True, force=True, expect=expect, **options)
        done = promoting.promote(Project(project.root), selection, options, lambda *_: None)
        return done.promotions[0]

    return promote


def run(*calls, text=ASK, **more):
    return conversation(*calls, text=text, **more)


def faults(project, task=None):
    if task:
        project.write(
            "evals/tasks/t.yaml", {"input": ASK, "seed": {"orders": {"A-100": ORDER}}} | task
        )
    [checked] = validate.check(Project(project.root), ["t"], False, lambda *_: None).tasks
    return [f"{f.cause}. {f.next_step}" for f in checked.findings if f.level == "unsound"]


def state(field, value, **more):
    return {"graders": [{"state": {"path": f"orders.A-100.{field}", "equals": value, **more}}]}


@pytest.mark.parametrize(
    ("field", "value", "status", "cause"),
    [
        ("refund", "12.5", "open", "the rule of cancel cannot work out orders.A-100.refund"),
        ("note", "gift", "open", "no tool rule sets note in orders"),
        ("status", "canceled", "open", 'cancel sets orders.A-100.status to "cancelled"'),
        ("address", NEW, "shipped", "move does not accept orders.A-100"),
        ("address", "depot-77", "open", "is not in the input"),
    ],
)
def test_an_expectation_out_of_reach_is_refused(project, promote, field, value, status, cause):
    with pytest.raises(AfterrunError, match="no agent could pass") as refusal:
        promote(run(look(status=status)), expect=[f"{field}={value}"])
    assert cause in str(refusal.value)
    assert not (project.root / "evals/tasks").exists()
    seed = {"seed": {"orders": {"A-100": ORDER | {"status": status}}}}
    [fault] = faults(project, state(field, value) | seed)
    assert cause in fault


def test_an_item_is_out_of_reach_if_only_a_tool_that_guesses_adds_such(promote):
    assert promote(run(look()), expect=['payments={"kind": "card", "amount": 11}']).reproduced
    with pytest.raises(AfterrunError, match="the rule of credit cannot work out"):
        promote(run(look()), expect=['payments={"kind": "credit", "amount": 11}'])


def test_a_refusal_that_another_write_lifts_is_no_obstacle(project, promote):
    tools = RULES["tools"] | {"reopen": updates(sets={"status": "open"})}
    project.write("evals/tools.yaml", RULES | {"tools": tools})
    path = promote(run(look(status="held")), expect=[f"address={NEW}"]).path
    assert judged(project, path, act("reopen"), act("move", address=NEW)).status == "pass"


@pytest.mark.parametrize(
    ("expect", "right", "wrong"),
    [
        ("returned=11", act("send_back", items=["11"]), act("send_back", items=["11", "22"])),
        ("returned=22,11", act("send_back", items=["11", "22"]), act("send_back", items=["11"])),
        ("watchers=ana", act("notify", people=["ana"]), act("notify", people=["bo"])),
        (
            'watchers=["bo", "ana"]',
            act("notify", people=["ana", "bo"]),
            act("notify", people=["bo"]),
        ),
        ("tags=gift", act("tag", tag="gift"), act("tag", tag="fragile")),
        (
            'stops=["Faro", "Beja"]',
            act("plan", stops=["Faro", "Beja"]),
            act("plan", stops=["Beja", "Faro"]),
        ),
    ],
)
def test_a_list_is_expected_as_a_right_agent_writes_it(project, promote, expect, right, wrong):
    promotion = promote(run(look()), expect=[expect])
    assert promotion.reproduced and faults(project) == []
    assert [judged(project, promotion.path, one).status for one in (right, wrong)] == [
        "pass",
        "fail",
    ]


def test_order_counts_where_it_is_all_that_the_run_got_wrong(project, promote):
    bad = run(look(), made("notify", people=["bo", "ana"]))
    assert promote(bad, expect=['watchers=["ana", "bo"]']).reproduced


def test_a_good_runs_list_may_come_in_any_order(project, promote):
    good = run(look(), made("notify", people=["bo", "ana"]), trace=2)
    path = promote(run(look()), good).path
    assert judged(project, path, act("notify", people=["ana", "bo"])).status == "pass"
    assert judged(project, path, act("notify", people=["ana"])).status == "fail"


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (state("returned", ["22", "11"]), "any_order: true"),
        (state("watchers", ["bo", "ana"]), "any_order: true"),
        (state("tags", "gift"), "Expect the whole list"),
    ],
)
def test_check_finds_a_list_that_a_right_agent_would_miss(project, promote, task, words):
    [fault] = faults(project, task)
    assert words in fault


@pytest.mark.parametrize(
    ("mistake", "options", "fixed"),
    [
        (made("cancel"), {"expect": ["status=open"]}, []),
        (made("cancel"), {"expect": [f"address={NEW}"]}, [act("move", address=NEW)]),
        (made("move", address="Rua 9"), {"expect": [f"address={NEW}"]}, [act("move", address=NEW)]),
        (made("move", address=NEW), {"unchanged": True}, []),
    ],
)
def test_a_task_starts_where_the_mistake_was(project, promote, mistake, options, fixed):
    thanks = run(text="Thanks.", answer="Bye.", after=[["Hello."], [ASK, look(), mistake]])
    promotion = promote(thanks, **options)
    task = project.yaml(promotion.path)
    assert promotion.reproduced and "starts at turn 2" in promotion.warnings[0]
    assert (task["input"], task["seed"]["orders"]["A-100"]) == (ASK, ORDER)
    assert judged(project, promotion.path, *fixed, "Done.", "Bye.").status == "pass"
    if "expect" in options:
        with pytest.raises(AfterrunError, match="Start there with --turn 2"):
            promote(thanks, turn=3, **options)


def test_a_task_may_ask_for_a_mistake_to_be_mended(project, promote):
    earlier = [[ASK, look(), made("move", address="Rua 9")]]
    promotion = promote(run(text=f"No, {NEW}!", after=earlier), expect=[f"address={NEW}"])
    assert project.yaml(promotion.path)["input"] == f"No, {NEW}!"


def test_check_names_the_turn_of_a_mistake_in_the_history(project, promote):
    task = project.yaml(promote(run(text="Thanks.", after=[[ASK, look(), made("cancel")]])).path)
    [fault] = faults(project, task | state("status", "open"))
    assert "starts after the mistake" in fault and "--turn 1" in fault


def test_a_good_run_is_aligned_by_its_writes_and_not_by_its_turns(project, promote):
    tagged, moved = made("tag", tag="gift"), made("move", address=NEW)
    bad = run(text="Go on.", after=[[ASK, look(), tagged]])
    good = run(text="Thanks.", after=[[ASK, look(), tagged, moved]], trace=2)
    path = promote(bad, good).path
    assert project.yaml(path)["input"] == "Go on."
    assert judged(project, path, act("move", address=NEW)).status == "pass"
    assert judged(project, path).status == "fail"


def test_a_write_that_the_good_run_lacks_is_the_mistake(project, promote):
    bad = run(text="Thanks.", after=[[ASK, look(), made("cancel")]])
    promotion = promote(bad, run(look(), made("move", address=NEW), trace=2))
    assert promotion.reproduced and project.yaml(promotion.path)["input"] == ASK


@pytest.mark.parametrize(
    ("status", "options", "cause"),
    [("shipped", {}, "move is refused"), ("open", {"unchanged": True}, "would not pass")],
)
def test_a_good_run_that_cannot_pass_is_refused(promote, status, options, cause):
    good = run(look(), made("move", address=NEW), trace=2)
    with pytest.raises(AfterrunError, match=cause):
        promote(run(look(status=status)), good, **options)


def test_a_live_grader_of_another_record_is_left_out(project, promote):
    project.write("afterrun.yaml", {"live": [{"unchanged": "orders.B-7"}]})
    promotion = promote(run(look(), made("cancel")), unchanged=True)
    assert "orders.B-7 was left out" in promotion.warnings[0]
    assert judged(project, promotion.path).status == "pass"


def test_a_crash_is_reproduced(project, promote):
    project.write("afterrun.yaml", {"live": ["no_crash"]})
    spans = run(look())[:3]
    spans[0]["status"] = {"code": 2, "message": "KeyError: 'total'"}
    assert promote(spans).reproduced and faults(project) == []
