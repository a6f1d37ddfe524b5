"""What `promote` keeps out of the files that it writes."""

import re

import pytest
from stdnum import luhn

import afterrun
from helpers import call, conversation, labelled, request, trace_id


def test_nothing_personal_reaches_git_and_the_task_behaves_as_the_raw_one(project):
    key = {"customer_id": "zorbek_quill_17"}
    record = key | {"name": "Zorbek Quill", "street": "9 Kestrel Row", "born": "1970-01-31"}
    read = call("get_customer", key, record)
    write = call(
        "set_street", key | {"street": "4 Plover Close"}, record | {"street": "4 Plover Close"}
    )
    tools = [{"name": "get_customer", "description": "Such as Zorbek.", "parameters": {}}]
    spans = conversation(
        write,
        text="Move me to 14 Plover Close.",
        answer="Done, ZORBEK.",
        after=[["I am Zorbek, born on January 31st, 1970.", read]],
        system_instructions="You are talking to Mr. Quill.",
        tool__definitions=tools,
    )
    project.write("afterrun.yaml", {"live": [{"contains": "Zorbek", "name": "greets"}]})
    project.load(request(*spans))
    words = "promote", trace_id(1), "--expect", "customers.zorbek_quill_17.street=14 plover close"
    [made] = project.json(*words)
    written = "".join(path.read_text() for path in project.root.glob("evals/**/*.*"))
    found = re.findall("(?i)zorbek|quill|kestrel|plover|01-31|january 31", written)
    assert found == ["Zorbek"] and "Such as Zorbek." in written
    [raw] = project.json(*words, "--raw")
    assert [g["verdict"] for g in made["grades"]] == [g["verdict"] for g in raw["grades"]]
    assert [g["verdict"] for g in made["grades"]] == ["pass", "fail"]
    task = project.yaml(made["path"])
    assert task["graders"][-1]["state"]["equals"] == task["input"][11:-1].lower()


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_redacted_value_becomes_one_that_the_tool_takes(project, flags):
    card = 4539148803436467
    properties = {"card": {"type": "integer"}, "account": {"pattern": r"^ACC-\d{8}$"}}
    tools = [{"name": "pay", "parameters": {"properties": properties}}]
    live = [{"not_called": {"tool": "pay", "arguments": {"card": card}}}]
    project.write("afterrun.yaml", {"live": live, "redact": {"patterns": [r"ACC-\d+"]}})
    paid = call("pay", {"card": card, "account": "ACC-12345678"}, "ok")
    text = f"Use card {card} for ACC-12345678"
    project.load(request(*conversation(paid, text=text, tool__definitions=tools)))
    [promotion] = project.json("promote", trace_id(1), *flags)
    task = afterrun.load_task(promotion["path"])
    arguments = task.recorded_calls[0].arguments
    assert task.spec.input == "Use card {card} for {account}".format(**arguments)
    assert type(arguments["card"]) is int and luhn.is_valid(str(arguments["card"]))
    assert re.fullmatch(r"ACC-\d{8}", arguments["account"]) and promotion["reproduced"]
    assert not re.search(f"{card}|12345678", promotion["text"])


def test_an_inherited_grader_gets_the_same_stand_in(project):
    mail = {"to": "maria.souza@gmail.com"}
    live = [{"not_called": {"tool": "send_mail", "arguments": mail}}]
    project.write("afterrun.yaml", {"live": live})
    project.load(request(*conversation(call("send_mail", mail, "sent"), text="Write to her.")))
    [promotion] = project.json("promote", trace_id(1))
    assert promotion["reproduced"] and "souza" not in str(project.yaml(promotion["path"]))


def test_forget_lists_a_task_whose_user_id_held_a_name_after_its_trace_expired(project):
    key = {"customer_id": "zorbek_quill_17"}
    read = call("get_customer", key, key | {"first_name": "Zorbek", "last_name": "Quill"})
    for trace, user in enumerate(["zorbek_quill_17", "zorbek_quill_18"], 1):
        project.load(request(*labelled(conversation(read, trace=trace), user__id=user)))
        project.run("promote", trace_id(trace), "--name", f"t{trace}")
    assert "zorbek" not in project.yaml("evals/tasks/t1.yaml")["context"]["user_id"]
    assert project.json("forget", "--older-than", 1)["traces"] == 2
    assert project.json("forget", "--user", "zorbek_quill_17")["task_files"] == [
        "evals/tasks/t1.yaml"
    ]
