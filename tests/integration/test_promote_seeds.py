"""The seeds of a project's own simulators, in `promote`, `check`, `twin` and `tools`."""

import json
import re

import pytest

import afterrun
from helpers import call, conversation, get_order, labelled, request, trace_id, update_address

CONTACTS = """
from afterrun.replay.simulators.protocol import Answer, TrackedTables

class Contacts:
    tools = frozenset(["get_contact", "set_note"])

    def recover_seed(self, history, calls, context):
        rows = {c.arguments["handle"]: c.result for c in calls if c.name == "get_contact"}
        return PACK if rows else None

    def start(self, seed, context):
        self.tables = TrackedTables({"contacts": UNPACK if seed else {}})

    def call(self, call):
        handle = call.arguments["handle"]
        record = self.tables.get("contacts", handle)
        if record is None:
            return Answer(error=f"{handle} is not in the seed", source="gap")
        if call.name == "get_contact":
            return Answer(record)
        self.tables.put(call, "contacts", handle, record | {"note": call.arguments["note"]})
        return Answer("saved")

    def outcome(self):
        return self.tables.outcome()

SIMULATORS = {"book": Contacts}
"""
FORMS = {
    "tables": ('{"contacts": rows}', 'seed["contacts"]'),
    "records by key": ("rows", "seed"),
    "a list": ('[{"rows": rows}]', 'seed[0]["rows"]'),
    "tables by key": (
        '{k: {"card": r} for k, r in rows.items()}',
        "{k: seed[k]['card'] for k in seed}",
    ),
}
CONTACT = {"name": "Zorbek Quill", "dob": "1970-01-31", "note": "new", "ticket": "TK-4471"}


def use_contacts(project, form="tables"):
    pack, unpack = FORMS[form]
    project.write("evals/tools.py", CONTACTS.replace("UNPACK", unpack).replace("PACK", pack))


def noting(handle="zorbek", note="late"):
    return (
        call("get_contact", {"handle": handle}, CONTACT),
        call("set_note", {"handle": handle, "note": note}, "saved"),
    )


@pytest.mark.parametrize(
    ("form", "handle"), [*((form, "zorbek") for form in FORMS), ("a list", "z.quill@gmail.com")]
)
def test_a_seed_of_any_form_gets_the_stand_ins_of_its_task(project, form, handle):
    use_contacts(project, form)
    calls = *noting(handle), get_order()
    project.load(request(*conversation(*calls, text="Note: moved to 14 Plover Close")))
    expect = f"contacts.{handle}.note=moved to 14 Plover Close"
    [promotion] = project.json("promote", trace_id(1), "--expect", expect)
    assert not re.search("(?i)zorbek|quill|01-31|plover", promotion["text"])
    assert promotion["reproduced"] and promotion["warnings"] == []

    task = afterrun.load_task(promotion["path"])
    read, environment = task.recorded_calls[0], task.environment()
    assert list(task.spec.seeds) == ["book"]
    assert environment.call("get_contact", read.arguments).result == read.result != CONTACT
    note = task.spec.input.removeprefix("Note: ")
    environment.call("set_note", read.arguments | {"note": note})
    state = task.spec.graders[-1]["state"]
    assert environment.outcome.value(state["path"]) == state["equals"]


def test_a_good_run_supplies_the_seed_that_the_failure_never_saw(project):
    use_contacts(project)
    idle = conversation(text="Note that zorbek is late.")
    project.load(
        request(*idle, *conversation(*noting(), text="Note that zorbek is late.", trace=2))
    )
    [promotion] = project.json("promote", trace_id(1), "--like", trace_id(2), "--raw")
    task = project.yaml(promotion["path"])
    assert task["seeds"] == {"book": {"contacts": {"zorbek": CONTACT}}}
    assert promotion["reproduced"] and "recordings" not in task


def test_check_counts_what_another_seed_holds_as_knowable(project):
    use_contacts(project)
    task = {"input": "Which ticket?", "graders": [{"contains": "TK-4471"}]}
    project.write("evals/tasks/t.yaml", task)
    assert "expects" in project.run("check", "t", status=2).stdout
    project.write("evals/tasks/t.yaml", task | {"seeds": {"book": {"contacts": {"z": CONTACT}}}})
    assert "expects" not in project.run("check", "t").stdout


def test_a_twin_keeps_the_other_seeds_and_can_expect_their_values(support):
    use_contacts(support)
    calls = noting()[0], get_order("shipped"), update_address(), noting()[1]
    support.load(request(*conversation(*calls, text="Move A-100, and note that zorbek is late.")))
    support.run("promote", trace_id(1), "--unchanged", "--raw", "--name", "t")
    flags = "--set", "orders.A-100.status=pending", "--expect", "contacts.zorbek.note=late"
    made = support.json("twin", "t", *flags)
    twin = support.yaml(made["path"])
    assert made["sound"] and twin["seeds"] == {"book": {"contacts": {"zorbek": CONTACT}}}
    assert "get_contact" not in str([twin.get("recordings"), made["notes"]])


def test_a_reported_change_to_another_simulators_table_stays_out_of_the_records(project):
    use_contacts(project)
    change = {"table": "contacts", "key": "zorbek", "before": CONTACT, "after": {"note": "late"}}
    spans = labelled(conversation(*noting()), afterrun__outcome=json.dumps([change]))
    project.load(request(*spans))
    [promotion] = project.json("promote", trace_id(1), "--unchanged")
    assert promotion["reproduced"] and "seed" not in project.yaml(promotion["path"])


def test_claimed_tools_are_checked_and_not_learned(project):
    use_contacts(project)
    project.load(request(*conversation(*noting(), get_order())))
    assert [one["tool"] for one in project.json("tools", "learn")] == ["get_order"]
    exact = {one["tool"]: one["exact"] for one in project.json("tools", "check")}
    assert exact["get_contact"] == exact["set_note"] == 1
