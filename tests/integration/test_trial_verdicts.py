"""What a crash, a gap, an unknown effect or an estimate does to a trial's status and score."""

import pytest

from afterrun.replay.trials.attempt import Ending
from helpers import NEW
from trials import LOOK, MOVED, judged, write

GAP = ("track", {"order_id": "A-100"})
RULES = {
    "tools": {
        "get_order": {"reads": "orders", "key": "order_id", "not_found": {"error": "not found"}},
        "update_address": {
            "updates": "orders",
            "key": "order_id",
            "sets": {"address": "$args.address"},
        },
        "tag": {"updates": "orders", "key": "order_id", "appends": {"tags": "$args.tag"}},
        "quote": {"touches": "nothing", "returns": {"fee": {"$guess": 12.5}}},
    }
}


@pytest.fixture
def shop(project):
    project.write("evals/tools.yaml", RULES)
    return project


@pytest.mark.parametrize("kind", ["crashed", "timed out"])
def test_an_agent_that_breaks_off_gets_no_credit(shop, kind):
    trial = judged(shop, {"graders": ["unchanged", {"max_calls": 5}]}, LOOK, Ending(kind, "Boom"))
    assert (trial.status, trial.score, trial.transcript.error) == ("fail", 0, "Boom")
    assert [grade.verdict for grade in trial.grades] == ["unknown", "unknown"]


def test_a_task_whose_trials_all_crash_scores_nothing_anywhere(example):
    example.write("agent.py", "import support.shop\ndef answer(message): 1 / 0")
    words = "run", "change-address-shipped", "-k", 2, "--agent", "agent:answer"
    report = example.json(*words, status=1)
    assert report["tasks"][0]["score"] == 0
    assert example.sql("select max(score) as best from trials") == [{"best": 0}]
    assert example.sql("from grades where verdict = 'pass'") == []


def test_an_outage_is_no_crash(shop):
    trial = judged(shop, {"graders": ["unchanged"]}, Ending("outage", "429"))
    assert (trial.status, trial.transcript.error) == ("error", None)


def test_an_error_that_the_agent_had_no_chance_to_mend_is_not_its_failure(shop):
    task, slip = {"graders": ["no_unrecovered_error"]}, ("get_order", {"order_id": "Z-9"})
    assert judged(shop, task, slip).status == "fail"
    assert judged(shop, task, slip, GAP).status == "inconclusive"
    assert judged(shop, task, slip, Ending("outage", "429")).status == "error"


def test_a_job_half_done_before_a_gap_is_no_failure(shop):
    def tag(name):
        return "tag", {"order_id": "A-100", "tag": name}

    task = {
        "seed": {"orders": {"A-100": {"order_id": "A-100", "tags": []}}},
        "graders": [{"state": {"path": "orders.A-100.tags", "equals": ["gift", "fragile"]}}],
    }
    assert judged(shop, task, tag("gift"), GAP).status == "inconclusive"
    assert judged(shop, task, tag("spam"), GAP).status == "fail"


def test_a_step_of_the_reference_before_a_gap_is_no_failure(shop):
    calls = [dict([write("the depot")]), dict([write(NEW)])]
    task = {"graders": [MOVED], "reference": {"calls": calls}}
    assert judged(shop, task, write("the depot"), GAP).status == "inconclusive"
    assert judged(shop, task, write("elsewhere"), GAP).status == "fail"


def test_a_false_claim_in_a_turn_before_a_gap_stands(shop):
    task = {"turns": ["Where is it?"], "graders": ["no_false_claim"]}
    assert judged(shop, task, LOOK, "I have updated your address.", GAP, "Hm.").status == "fail"


def test_an_unknown_effect_hides_what_came_after_it_and_not_before(shop):
    shell = ("bash", {"command": "./sync.sh"})
    calls = [{"tool": name, "arguments": given} for name, given in (write(NEW), shell)]
    task = {
        "graders": ["unchanged"],
        "recorded": {"calls": [calls[0], calls[1] | {"result": "synced"}]},
        "recordings": [calls[1] | {"result": "synced"}],
    }
    assert judged(shop, task, write(NEW), shell).status == "fail"
    trial = judged(shop, task, shell)
    assert trial.status == "inconclusive" and trial.reason.startswith("unchanged: ")


def test_an_estimate_that_the_agent_repeats_is_not_its_mistake(shop):
    task, quote = {"graders": [{"number": 14}]}, ("quote", {})
    assert judged(shop, task, quote, "The fee is $12.50.").status == "inconclusive"
    assert judged(shop, task, quote, "The fee is $99.").status == "fail"
