"""`check`, `twin`, `graduate` and `schema`."""

import json

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from afterrun.graders.catalog import BUILT_IN
from afterrun.replay.tasks.task import TaskFile
from helpers import (
    EXAMPLE,
    NEW,
    OLD,
    ROOT,
    RULE,
    conversation,
    get_order,
    listening,
    request,
    update_address,
)

PENDING, SHIPPED = (
    YAML(typ="safe").load(EXAMPLE / f"evals/tasks/change-address-{status}.yaml")
    for status in ("pending", "shipped")
)
ADDRESS = "orders.A-100.address"
LOOK = {"get_order": {"order_id": "A-100"}}
WRITE = {"tool": "update_address", "arguments": {"order_id": "A-100", "address": NEW}}


def add(project, **tasks):
    for name, task in tasks.items():
        project.write(f"evals/tasks/{name}.yaml", task)


def moves_to(address):
    write = {"update_address": {"order_id": "A-100", "address": address}}
    state = {"state": {"path": ADDRESS, "equals": address}}
    return PENDING | {"graders": [state], "reference": {"calls": [LOOK, write, LOOK]}}


def found(report):
    return {
        task["task"]: [f"{finding['level']} {finding['check']}" for finding in task["findings"]]
        for task in report["tasks"]
    }


def test_the_examples_are_sound_and_need_no_database(example):
    text = example.run("check").stdout
    assert "warning: change-address-shipped: an agent that does nothing passes." in text
    assert "`called: get_order`" in text
    assert "only 2 of the 20 to 50 tasks" in text
    assert text.endswith("2 tasks: 2 sound, 0 unsound, 2 warnings.\n")
    assert not (example.root / ".afterrun").exists()


def test_each_fault_is_found_and_hides_no_other(example):
    crashes = "import afterrun\n@afterrun.grader\ndef crashes(episode): return 1 / 0"
    example.write("evals/graders.py", crashes)
    looked = ["unchanged", {"called": "get_order"}]
    cases = {
        "a_not_yaml": ("input: [", ["unsound file"]),
        "mistyped": (PENDING | {"graders": ["unchangd"]}, ["unsound file"]),
        "ungraded": ({"input": "Oi"}, ["unsound grader"]),
        "broken": (PENDING | {"graders": ["crashes"]}, ["unsound grader"]),
        "strict": (SHIPPED | {"graders": [*looked, {"max_calls": 0}]}, ["unsound reference"]),
        "informs": (
            SHIPPED | {"graders": [*looked, {"max_calls": 0, "gates": False}]},
            ["warning reference"],
        ),
        "no_such_path": (
            SHIPPED | {"graders": [{"unchanged": "order.A-100"}]},
            ["unsound reference"],
        ),
        "unsettable": (
            PENDING
            | {"reference": None}
            | {"graders": [{"state": {"path": "orders.A-100.status", "equals": "paid"}}]},
            ["unsound reference"],
        ),
        "unproven": (PENDING | {"reference": None}, ["warning reference"]),
        "uncaught": (moves_to(NEW) | {"recorded": {"calls": [WRITE]}}, ["unsound recorded"]),
        "caught": (SHIPPED | {"graders": looked, "recorded": {"calls": [WRITE]}}, []),
        "lax": (PENDING | {"graders": [{"max_calls": 5}]}, ["unsound idle"]),
        "never_told": (moves_to("Av. Brasil, 2000"), ["unsound value"]),
        "respelled": (moves_to("av brasil 200"), []),
        "told_later": (moves_to("Rua Nova, 77") | {"turns": ["Não, Rua Nova, 77"]}, []),
        "computed": (
            SHIPPED | {"graders": [{"number": 42}], "reference": {"answer": "42"}},
            ["warning value"],
        ),
        "silent": (
            SHIPPED | {"graders": [*looked, {"matches": "."}], "reference": {"calls": [LOOK]}},
            ["warning reference"],
        ),
        "limited": (PENDING | {"graders": [*PENDING["graders"], {"max_tokens": 9}]}, []),
    }
    add(example, **{name: task for name, (task, _) in cases.items()})
    report = example.json("check", status=2)
    assert {name: found(report)[name] for name in cases} == {n: c[1] for n, c in cases.items()}
    assert all(f["cause"] and f["next_step"] for t in report["tasks"] for f in t["findings"])
    assert report["suite"] == []


@pytest.mark.parametrize(("gone", "side"), [("shipped", "should"), ("pending", "should not")])
def test_a_one_sided_suite_is_flagged(example, gone, side):
    (example.root / f"evals/tasks/change-address-{gone}.yaml").unlink()
    assert f"only that the agent {side} call update_address" in example.run("check").stdout


def test_without_tool_rules_recordings_do_and_a_gap_is_no_failure(example):
    (example.root / "evals/tools.yaml").unlink()
    order = SHIPPED["seed"]["orders"]["A-100"]
    recording = {"tool": "get_order", "arguments": LOOK["get_order"], "result": order}
    add(example, t=SHIPPED | {"graders": [{"called": "get_order"}], "recordings": [recording]})
    report = example.json("check", "change-address-shipped", "t", status=2)
    [gap, _], none = (task["findings"] for task in report["tasks"])
    assert "inconclusive" in gap["cause"] and "get_order has no rule" in gap["cause"]
    assert none == []
    assert "no tool rule uses the table orders" in example.error("twin", "t")


def test_task_text_cannot_drive_the_terminal(example):
    add(example, **{"t\x1b[2J": PENDING | {"graders": ["x\x1b[2J"]}})
    text = example.run("check", status=2).stdout
    assert "\x1b" not in text and "no grader x\\u001b[2J" in text


def test_judges_are_asked_only_on_request(example):
    add(example, t=SHIPPED | {"graders": ["unchanged", {"judge": "It says why."}]})
    with listening(lambda post: (401, {}, {})) as provider:
        example.write("afterrun.yaml", {"judges": {"model": "m", "base_url": provider.url}})
        [task] = example.json("check", "t")["tasks"]
        assert (task["skipped"], provider.posts) == (["judge"], [])
        assert "--judges" in task["findings"][0]["next_step"]
        assert found(example.json("check", "t", "--judges", status=2)) == {"t": ["unsound grader"]}
        assert provider.posts


def test_a_promoted_failure_gets_its_twin_and_back_with_no_flags(support):
    failure = conversation(get_order("shipped"), update_address(), text=SHIPPED["input"])
    support.load(request(*failure, *conversation(get_order(key="A-101"), trace=2)))
    support.run("promote", f"{1:032x}", "--name", "move-shipped")
    twin = support.json("twin", "move-shipped")
    stand_in = support.yaml("evals/tasks/move-shipped.yaml")["input"].partition(" para ")[2][:-1]
    assert (twin["task"], twin["flipped"]) == ("move-pending", {"orders.A-100.status": "pending"})
    assert twin["graders"][-2:] == [RULE, {"state": {"path": ADDRESS, "equals": stand_in}}]
    assert twin["findings"] == []
    back = support.json("twin", "move-pending", "--name", "back")
    assert (back["graders"][-2:], back["findings"]) == (["unchanged", {"called": "get_order"}], [])

    words = ("run", "move-pending", "back", "-k", 1, "--agent", "support.agent:careless")
    tasks = support.json(*words, status=1)["tasks"]
    assert {t["task"]: t["trials"][0]["status"] for t in tasks} == {
        "move-pending": "pass",
        "back": "fail",
    }
    validator = Draft7Validator(support.json("schema"))
    for name in ("move-shipped", "move-pending", "back"):
        validator.validate(support.yaml(f"evals/tasks/{name}.yaml"))


def test_a_twin_keeps_nothing_that_shows_the_old_value(example):
    order = SHIPPED["seed"]["orders"]["A-100"]
    stale = {"tool": "get_order", "arguments": LOOK["get_order"], "result": order}
    hours = {"tool": "get_hours", "arguments": {}, "result": "9-17"}
    history = [
        {"role": "tool", "tool_call_id": "c", "content": json.dumps(order)},
        {"role": "assistant", "content": "It has shipped."},
    ]
    add(example, t=SHIPPED | {"recordings": [stale, hours], "history": history})
    text = example.run("twin", "t", "--expect", f"{ADDRESS}={NEW}").stdout
    twin = example.yaml("evals/tasks/t-pending.yaml")
    assert twin["recordings"] == [hours]
    assert json.loads(twin["history"][0]["content"]) == order | {"status": "pending"}
    assert twin["reference"]["calls"] == PENDING["reference"]["calls"]
    assert 'still says "shipped"' in text


def test_a_twin_of_two_records_still_expects_the_other_write(example):
    order, other = PENDING["seed"]["orders"]["A-100"], {"order_id": "A-101", "address": NEW}
    task = {
        "input": f"Mude A-100 e A-101 para {NEW}.",
        "seed": {"orders": {"A-100": order, "A-101": order | {"order_id": "A-101"}}},
        "graders": ["same_outcome"],
        "reference": {"calls": [*PENDING["reference"]["calls"], {"update_address": other}]},
    }
    add(example, t=task)
    assert '--set "orders.A-101.status=shipped"' in example.error("twin", "t")
    example.run("twin", "t", "--set", "orders.A-100.status=shipped")
    twin = example.yaml("evals/tasks/t-shipped.yaml")
    assert twin["reference"]["calls"] == [LOOK, {"update_address": other}]
    assert twin["graders"] == ["same_outcome"]


def test_twin_asks_for_what_it_cannot_know_and_loses_nothing(example):
    folder = example.root / "evals/tasks"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for words, wanted in [
        ([], "change-address-pending.yaml exists"),
        (["--force"], "Say it with --expect"),
        (["--force", "--name", "change-address-shipped"], "itself"),
        (["--name", "../out"], "cannot be a task's file name"),
        (["--set", "orders.A-100.stats=x"], "Did you mean status?"),
        (["--set", "orders.A-100.status=shipped"], "already"),
    ]:
        assert wanted in example.error("twin", "change-address-shipped", *words)
    words = ("twin", "change-address-shipped", "--force", "--expect", f"{ADDRESS}=Rua X, 999")
    assert [f["check"] for f in example.json(*words, status=2)["findings"]] == ["value"]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_stored_trials_graduate_one_task_and_flag_another(example):
    example.write("evals/graders.py", "")
    example.write("afterrun.yaml", {"agent": "quiet:answer"})
    example.write("quiet.py", "def answer(message): return 'Olá'")
    (example.root / "evals/tools.yaml").unlink()
    solved = (
        "\ufeff# capability é\r\nsuite:  'capability'  # for now\r\n"
        "input: capability\r\ngraders: [contains: Olá]"
    )
    capable = {"suite": "capability", "input": "Olá", "graders": [{"contains": "Olá"}]}
    uncaught = capable | {"recorded": {"answer": "Olá"}}
    hard = capable | {"input": "Adeus", "graders": [{"contains": "Adeus"}]}
    add(example, solved=solved.encode(), edited=capable, uncaught=uncaught, hard=hard)
    example.run("run", "solved", "edited", "uncaught", "-k", 2)
    example.run("run", "hard", "-k", 10)
    add(example, edited=capable | {"input": "Olá!"}, broken="suite: [")
    path = example.root / "evals/tasks/solved.yaml"

    assert "0% of 10 decided trials" in example.run("check", "hard").stdout
    assert "2 of 10 decided trials" in example.run("graduate", "solved").stdout
    assert "would move" in example.run("graduate", "solved", "--trials", 2, "--dry-run").stdout
    assert path.read_bytes() == solved.encode()
    result = example.run("graduate", "--trials", 2, "--format", "json", status=2)
    assert {
        one["task"]: (one["graduates"], one["reason"][:14]) for one in json.loads(result.stdout)
    } == {
        "solved": (True, "it passed its "),
        "edited": (False, "it has 0 of 2 "),
        "uncaught": (False, "it is unsound:"),
        "hard": (False, "it failed 10 o"),
    }
    assert "broken.yaml" in result.stderr
    assert path.read_bytes() == solved.replace("'capability'", "'regression'").encode()


def test_the_schema_agrees_with_the_reader(example):
    schema = example.json("schema")
    Draft7Validator.check_schema(schema)
    validator = Draft7Validator(schema)
    assert schema["properties"].keys() == TaskFile.model_fields.keys()
    assert all(f'"{kind}"' in json.dumps(schema) for kind in BUILT_IN)
    for path in ROOT.glob("examples/*/evals/tasks/*.yaml"):
        validator.validate(YAML(typ="safe").load(path))

    good = [
        *(RULE, {RULE: None, "name": 7}, "defaults", "unchanged", {"unchanged": True}),
        *({"unchanged": "orders"}, {"state": {"path": ["orders", 7, "address"], "equals": OLD}}),
        *({"contains": 5}, {"contains": ["a", "b"]}, {"contains": {"text": "a", "exact": True}}),
        *({"only_changed": "orders.*"}, {"number": "1,234.50"}, {"called": "get_order"}),
        *({"json_schema": {"type": "object"}}, {"max_cost": 0.05, "gates": False}),
        *({"judge": "It is kind."}, {"rubric": {"tone": "It is kind."}}),
    ]
    bad = [
        *("state", 5, {"name": "alone"}, {"state": {"path": ADDRESS}}, {"state": ADDRESS}),
        *({"max_calls": "five"}, {"max_calls": -1}, {"max_calls": 1, "unchanged": None}),
        *({"called": {"tool": "a", "args": {}}}, {"max_calls": 1, "weight": "high"}),
        *({"judge": {"asertion": "x"}}, {"contains": []}, {"valid_arguments": 3}),
    ]
    right = [{"graders": [entry]} for entry in good]
    right += [{"now": "2026-03-01"}, {"seed": None}, {"suite": None}, {"partial": {"orders": []}}]
    wrong = [{"graders": [entry]} for entry in bad]
    wrong += [{"suite": "smoke"}, {"grader": []}, {"input": None}, {"history": [{"content": "a"}]}]
    wrong += [{"reference": {"calls": [WRITE]}}, {"seed": {"orders": [1]}}]
    tasks = [PENDING | change for change in right + wrong]
    expected = [True] * len(right) + [False] * len(wrong)
    assert [
        t for t, fits in zip(tasks, expected, strict=True) if validator.is_valid(t) != fits
    ] == []

    example.write("afterrun.yaml", {"judges": {"model": "openai:m"}})
    add(example, **{f"t{at:02}": task for at, task in enumerate(tasks)})
    findings = found(example.json("check", status=2))
    assert ["unsound file" not in findings[f"t{at:02}"] for at in range(len(tasks))] == expected
