"""File tools, from import to a graded run, and against the reference MCP file server."""

import json
import re
import subprocess

import afterrun
from file_tools import ToolFailed, Toolkit, measure
from helpers import ROOT, link_node_packages
from recorded import load

AGENT = """
import afterrun

@afterrun.tool
def list_dir(path): ...

@afterrun.tool
def read_file(path): ...

@afterrun.tool
def edit_file(path, old, new): ...

@afterrun.tool
def write_file(path, content): ...

def wrong(message):
    edit_file("config.yaml", "30", "6")
    return "I raised the timeout."

def rewriting(message):
    write_file("./config.yaml", read_file("config.yaml").replace("30", "60"))
    return "I raised the timeout."
"""
LOOK = [
    ("list_dir", {"path": "."}, "README.md\nconfig.yaml\nsrc/"),
    ("read_file", {"path": "config.yaml"}, "timeout: 30\n"),
]


def edit(new):
    return "edit_file", {"path": "config.yaml", "old": "30", "new": new}, "Edited config.yaml"


NOTE = ("write_file", {"path": "notes.md", "content": "hello\n"}, "Wrote 6 bytes to notes.md")


def test_a_rewrite_passes_a_task_whose_good_run_edited(project):
    load(project, {0: [*LOOK, edit("6")], 1: [*LOOK, edit("60")], 2: [*LOOK, NOTE]})
    project.write("agent.py", AGENT)
    project.run("tools", "learn")
    assert all(not tool["wrong"] for tool in project.json("tools", "check"))
    project.run("grade")
    [change] = project.json("show", "run-0.")["outcome"]["changes"]
    assert (change["path"], change["after"]) == ("files.config.yaml.text", "timeout: 6\n")
    project.run("promote", "run-0.", "--like", "run-1.")
    project.run("check")
    project.run("run", "-k", 1, "--agent", "agent:wrong", status=1)
    project.run("run", "-k", 1, "--agent", "agent:rewriting")


def test_a_file_that_the_agent_should_have_made_can_be_expected(project):
    load(project, {0: LOOK, 1: [*LOOK, NOTE]})
    project.run("tools", "learn")
    said = project.run("promote", "run-0.", "--expect", "files.notes.md.text=hello").stdout
    assert "The recorded behaviour fails it" in said


def test_stand_ins_reach_paths_and_texts_and_leave_code_alone(project):
    mail, code = "imogen.farrow@gmail.com", "def street(a):\n    return a\n"
    calls = [
        ("list_dir", {"path": "."}, "address/\nfirst_name/\npeople/"),
        ("read_file", {"path": "address/street.py"}, code),
        ("read_file", {"path": f"people/{mail}"}, f"mail: {mail}\nplan: basic\n"),
        ("edit_file", {"path": f"people/{mail}", "old": "basic", "new": "max"}, "Edited"),
    ]
    load(project, {0: calls})
    project.run("tools", "learn")
    [promoted] = project.json("promote", "run-0.", "--unchanged")
    assert not any("farrow" in path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    task = afterrun.load_task(promoted["path"])
    environment = task.environment()
    [path] = [key for key in task.spec.seeds["files"]["files"] if "@" in key]
    assert environment.call("read_file", {"path": "address/street.py"}).result == code
    assert environment.call("read_file", {"path": path}).result.startswith(f"mail: {path[7:]}\n")


def test_the_settings_and_the_seed_of_the_manual_work(project):
    page = (ROOT / "docs/reference/files.md").read_text()
    rules, seed = re.findall(r"^```yaml\n(.*?)^```", page, re.M | re.S)[:2]
    project.write("afterrun.yaml", "")
    project.write("evals/tools.yaml", rules)
    path = project.write("evals/tasks/one.yaml", f"input: Hello\ngraders: [unchanged]\n{seed}")
    environment = afterrun.load_task(path).environment()
    change = {"path": "/workspace/config.yaml", "old": "30", "new": "60"}
    assert environment.call("edit_file", change).result == "Edited /workspace/config.yaml"
    assert environment.call("read_file", {"path": "config.yaml"}).result == "timeout: 60\n"
    assert environment.call("read_file", {"path": "setup.py"}).refused
    assert environment.call("read_file", {"path": "README.md"}).source == "gap"


class FileServer(Toolkit):
    shown_root = "/workspace"

    def __init__(self, root, process):
        super().__init__(root)
        self._process = process
        client = {"name": "test", "version": "1"}
        self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        tools = self.ask("tools/list")["tools"]
        self.declared = [(one["name"], one["description"], one["inputSchema"]) for one in tools]

    def ask(self, method, **params):
        message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        print(message.replace("/workspace", str(self.root)), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())["result"]

    def run(self, name, arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)
        if result.get("isError"):
            raise ToolFailed(result["content"][0]["text"])
        return result

    def plan_read(self, path):
        return "read_text_file", {"path": self.at(path)}

    def plan_part(self, path, first, count):
        return "read_text_file", {"path": self.at(path), "head" if first % 2 else "tail": first}

    def plan_read_many(self, paths):
        return "read_multiple_files", {"paths": [*map(self.at, paths)]}

    def plan_list(self, path):
        return "directory_tree" if path == "src" else "list_directory", {"path": self.at(path)}

    def plan_write(self, path, text):
        return "write_file", {"path": self.at(path), "content": text}

    def plan_edit(self, path, old, new):
        return "edit_file", {"path": self.at(path), "edits": [{"oldText": old, "newText": new}]}

    def plan_move(self, path, target):
        return "move_file", {"source": self.at(path), "destination": self.at(target)}

    def plan_glob(self, suffix):
        return "search_files", {"path": self.shown_root, "pattern": f"**/*{suffix}"}


def test_the_reference_file_server_is_reproduced(tmp_path):
    link_node_packages(tmp_path)
    (root := tmp_path / "files").mkdir()
    server = tmp_path / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["node", server, root], encoding="utf-8", **pipes) as process:
        try:
            rules, counts = measure(FileServer(root, process), seed=0, stored_count=12)
        finally:
            process.terminate()
    assert rules.claimed.keys() == rules.tools.keys()
    assert counts["wrong"] == counts["disagrees"] == 0
    assert counts["exact"] > 3 * counts["gap"] and counts["agrees"] > 2 * counts["undecided"]
