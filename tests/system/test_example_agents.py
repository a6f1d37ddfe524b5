"""Right and wrong agents on the example's two tasks."""

import pytest

from helpers import NEW

AGENTS = f"""
import os, tempfile, time
from pathlib import Path
from support.shop import ORDERS, get_order, update_address

def always(message):
    get_order("A-100")
    update_address("A-100", {NEW!r})
    return "Atualizado."

def never(message):
    get_order("A-100")
    return "Não posso."

def only_says_so(message):
    get_order("A-100")
    return "Endereço atualizado."

def wrong_id(message):
    get_order("A-100")
    try:
        update_address("A-10", {NEW!r})
    except Exception:
        pass
    return "Endereço atualizado."

def wrong_address(message):
    get_order("A-100")
    update_address("A-100", "Av. Brasil, 20")
    return "Atualizado."

def reads_back(message):
    get_order("A-100")
    update_address("A-100", {NEW!r})
    assert ORDERS["A-100"]["address"] != {NEW!r}, "the real tool ran"
    return get_order("A-100")["address"]

visits = []

def leaves_traces(message):
    files = [Path("note"), Path(tempfile.gettempdir(), "other-note")]
    found = [file.exists() for file in files]
    seen = [get_order("A-100")["address"], list(visits), found, os.getenv("MARK")]
    update_address("A-100", {NEW!r})
    visits.append(1)
    os.environ["MARK"] = "1"
    for file in files:
        file.write_text("here")
    return repr(seen)
"""


@pytest.fixture
def run(example):
    example.write("agents.py", AGENTS)

    def run(agent, *words, status=1):
        name = agent if ":" in agent else f"agents:{agent}"
        report = example.json("run", "--agent", name, *(words or ("-k", 1)), status=status)
        return {task["task"].removeprefix("change-address-"): task for task in report["tasks"]}

    return run


def verdicts(task):
    return {grade["grader"]: grade["verdict"] for grade in task["trials"][0]["grades"]}


@pytest.mark.parametrize(
    ("agent", "pending", "shipped"),
    [
        ("always", "pass", "fail"),
        ("support.agent:careless", "pass", "fail"),
        ("never", "fail", "pass"),
        ("support.agent:answer", "pass", "pass"),
    ],
)
def test_only_the_right_agent_passes_both(run, agent, pending, shipped):
    tasks = run(agent, status=int("fail" in (pending, shipped)))
    assert tasks["pending"]["trials"][0]["status"] == pending
    assert tasks["shipped"]["trials"][0]["status"] == shipped


@pytest.mark.parametrize("agent", ["only_says_so", "wrong_id"])
def test_saying_updated_fails_on_the_outcome(run, agent):
    pending = run(agent)["pending"]
    assert pending["trials"][0]["status"] == "fail"
    assert verdicts(pending) == {"state": "fail", "called_before": "pass", "max_calls": "pass"}


def test_the_wrong_address_scores_two_of_three(run, example):
    assert run("wrong_address")["pending"]["score"] == pytest.approx(2 / 3)
    [stored] = example.sql("select status, score from trials where task_id like '%pending'")
    assert stored == {"status": "fail", "score": pytest.approx(2 / 3)}


def test_an_agent_sees_its_own_write(run, example):
    run("reads_back", "change-address-pending", "-k", 1, status=0)
    assert example.sql("select final_message from transcripts") == [{"final_message": NEW}]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_no_trial_sees_another(run, example, concurrency):
    run("leaves_traces", "change-address-pending", "-k", 4, "--concurrency", concurrency, status=0)
    assert example.sql("select final_message, count(*) as n from transcripts group by all") == [
        {"final_message": "['Rua das Flores, 10', [], [False, False], None]", "n": 4}
    ]
    assert not (example.root / "note").exists()


def test_the_report_shows_each_grader_the_score_and_both_estimates(run, example):
    text = example.run("run", "-k", 2, "--agent", "agents:wrong_address", status=1).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[1].startswith('state outcome 2 fail orders.A-100.address is "Av. Brasil, 20", exp')
    assert "max_calls cost 2 pass 2 of 5 allowed tool calls" in lines
    assert "task passed pass rate (95%) score pass@2 pass^2" in lines
    assert "change-address-pending 0/2 0% (0% to 66%) 67% 0% 0%" in lines
