"""An agent whose only tool is a real shell, from its chat log to grades and to a task."""

import json

import afterrun
from shells import WORDINGS, Folder, need_gnu_tools

EMAIL = "ana.souza@example-shop.com"
FILES = {"owners.txt": f"billing {EMAIL}\nsupport help\n", "logs/old.log": "x\n"}


def chat_log(name, folder, commands):
    messages = [{"role": "user", "content": f"Take {EMAIL} out of owners.txt."}]
    for at, command in enumerate(commands):
        function = {"name": "terminal", "arguments": json.dumps({"cmd": command})}
        call = {"id": f"c{at}", "type": "function", "function": function}
        result = WORDINGS["labelled"](*folder.run(command))
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{at}", "content": result})
    return json.dumps({"id": name, "messages": [*messages, {"role": "assistant", "content": "Ok"}]})


def test_commands_are_graded_live_and_promoted_without_personal_data(project, tmp_path_factory):
    need_gnu_tools()
    root, look = tmp_path_factory.mktemp("real"), ["ls", "cat owners.txt"]
    plans = {
        "emptied": [*look, "echo > owners.txt"],
        "looked": [*look, f"grep -c {EMAIL} owners.txt"],
        "scripted": [*look, "touch run.sh && bash run.sh"],
    }
    logs = [chat_log(name, Folder(root, FILES), commands) for name, commands in plans.items()]
    project.write("runs.jsonl", "\n".join(logs))
    project.write("afterrun.yaml", {"live": [{"unchanged": ["files", "owners.txt"]}]})
    project.run("import", "runs.jsonl")
    grades = project.json("sql", "select transcript_id, verdict from grades")
    verdicts = {grade["transcript_id"]: grade["verdict"] for grade in grades}
    assert verdicts == {"emptied": "fail", "looked": "pass", "scripted": "unknown"}

    [promoted] = project.json("promote", "emptied")
    assert not any("souza" in path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    task = afterrun.load_task(project.root / promoted["path"])
    address, environment = task.spec.input.split()[1], task.environment()
    answer = environment.call("terminal", {"cmd": f"sed -i '/{address}/d' owners.txt; cat *.txt"})
    assert (answer.result, answer.estimated) == ("STDOUT:\nsupport help\n\nExit code: 0", [])
    assert environment.outcome.value(["files", "owners.txt", "text"]) == "support help\n"
