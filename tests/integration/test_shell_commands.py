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


def promoted_environment(project, folder, commands):
    project.write("runs.jsonl", chat_log("run", folder, commands))
    project.write("afterrun.yaml", {})
    project.run("import", "runs.jsonl")
    [promoted] = project.json("promote", "run")
    return afterrun.load_task(project.root / promoted["path"]).environment(may_run=False)


def test_a_task_keeps_no_secret_of_the_files(project, tmp_path_factory):
    need_gnu_tools()
    files = {
        ".env": "DB_PASSWORD=hunter2Xk9\nMAIL_PASS=marigold\nCACHE_KEY=users\nPORT=80\n",
        "db.yml": "url: redis://:tulipfield@localhost\npassword: dandelion\n",
        "app.py": 'SECRET_KEY = "q8!vz#k2-ww0^rr7+xa"\nFIELD_PASSWORD = "password"\nmarigold = 1\n',
    }
    commands = [f"cat {path}" for path in files] + ["grep -rn hunter2Xk9 ."]
    environment = promoted_environment(
        project, Folder(tmp_path_factory.mktemp("a"), files), commands
    )
    written = "".join(path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    assert not [s for s in ("hunter2", "=marigold", "tulip", "dandelion", "q8!vz") if s in written]
    shown = environment.call("terminal", {"cmd": "cat .env app.py"}).result
    assert "CACHE_KEY=users\nPORT=80\n" in shown
    assert 'FIELD_PASSWORD = "password"\nmarigold = 1\n' in shown


def test_a_recording_is_not_served_after_a_change_beside_the_outcome(project, tmp_path_factory):
    need_gnu_tools()
    commands = ["ls -la", "python3 -c 'print(1)'", "cat owners.txt"]
    environment = promoted_environment(
        project, Folder(tmp_path_factory.mktemp("a"), FILES), commands
    )
    assert environment.call("terminal", {"cmd": "ls -la"}).source == "recorded"
    environment.call("terminal", {"cmd": "mkdir build"})
    assert " build\n" in environment.call("terminal", {"cmd": "ls -la"}).result
    # The file was read after a script, which showed no sign of writing.
    assert "support help" in environment.call("terminal", {"cmd": "tail -n 1 owners.txt"}).result
