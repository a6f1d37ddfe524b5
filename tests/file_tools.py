"""File tools in the styles that agents use, on a real folder, and scripted agents that use them.

Each toolkit's `plan_*` methods turn an intention into a call of its own tools.
"""

import difflib
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path
from random import Random

from afterrun import Call, CallContext
from afterrun.collector.messages import read_result
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.registry import make_simulators

WORDS = (
    "amber birch cedar delta ember fjord grove heron inlet jasper kelp lotus maple north".split()
)


class ToolFailed(Exception):
    pass


class Toolkit:
    shown_root = None
    """The absolute path by which the agent knows the folder, if it uses absolute paths."""
    declared = ()

    def __init__(self, root):
        self.root = Path(root).resolve()

    def reset(self, files):
        for old in self.root.iterdir():
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(text, encoding="utf-8")
        self.were_read = set()

    def state(self):
        files = (one for one in sorted(self.root.rglob("*")) if one.is_file())
        return {str(one.relative_to(self.root)): one.read_text(encoding="utf-8") for one in files}

    def at(self, path):
        return os.path.normpath(f"{self.shown_root}/{path}") if self.shown_root else path

    def real(self, path):
        return (
            self.root / os.path.relpath(path, self.shown_root)
            if path[0] == "/"
            else self.root / path
        )

    def shown(self, real):
        return self.at(str(real.relative_to(self.root)))

    def run(self, name, arguments):
        return getattr(self, name)(**arguments)

    def call(self, name, arguments):
        """Return the call as a trace would have it."""
        try:
            result = self.run(name, arguments)
        except (ToolFailed, OSError) as error:
            said = str(error).replace(str(self.root), self.shown_root or "/srv/agent")
            return ToolCall(name, arguments, error=said, answered=True)
        text = result if isinstance(result, str) else json.dumps(result)
        text = text.replace(str(self.root), self.shown_root or "/srv/agent")
        return ToolCall(name, arguments, read_result(text).value, answered=True)


class LangChain(Toolkit):
    """The stock toolkit. It has no edit tool."""

    def __init__(self, root):
        from langchain_community.agent_toolkits import FileManagementToolkit

        super().__init__(root)
        self._tools = {
            t.name: t for t in FileManagementToolkit(root_dir=str(self.root)).get_tools()
        }
        self.declared = [
            (t.name, t.description, {"properties": t.args}) for t in self._tools.values()
        ]

    def run(self, name, arguments):
        return self._tools[name]._run(**arguments)

    def plan_read(self, path):
        return "read_file", {"file_path": path}

    def plan_list(self, path):
        return "list_directory", {"dir_path": path}

    def plan_write(self, path, text):
        return "write_file", {"file_path": path, "text": text}

    def plan_append(self, path, text):
        return "write_file", {"file_path": path, "text": text, "append": True}

    def plan_move(self, path, target):
        return "move_file", {"source_path": path, "destination_path": target}

    def plan_copy(self, path, target):
        return "copy_file", {"source_path": path, "destination_path": target}

    def plan_delete(self, path):
        return "file_delete", {"file_path": path}

    def plan_glob(self, suffix):
        return "file_search", {"pattern": f"*{suffix}"}


class Numbering(Toolkit):
    """A terminal coding agent's tools: numbered lines, errors that are raised, and read first."""

    shown_root = "/home/dev/shop"

    def Read(self, file_path, offset=1, limit=2000):
        if not (real := self.real(file_path)).exists():
            raise ToolFailed("File does not exist.")
        self.were_read.add(real)
        lines = list(enumerate(real.read_text(encoding="utf-8").split("\n"), 1))
        return "\n".join(f"{n:6}→{line}" for n, line in lines[offset - 1 :][:limit])

    def Write(self, file_path, content):
        existed = self._was_read(real := self.real(file_path))
        real.parent.mkdir(parents=True, exist_ok=True)
        real.write_text(content, encoding="utf-8")
        self.were_read.add(real)
        if existed:
            return f"The file {file_path} has been updated."
        return f"File created successfully at: {file_path}"

    def Edit(self, file_path, old_string, new_string, replace_all=False):
        self._was_read(real := self.real(file_path))
        count = (text := real.read_text(encoding="utf-8")).count(old_string)
        if not count:
            raise ToolFailed(f"String to replace not found in file.\nString: {old_string}")
        if count > 1 and not replace_all:
            raise ToolFailed(
                f"Found {count} matches of the string to replace, but replace_all is false."
            )
        real.write_text(text.replace(old_string, new_string), encoding="utf-8")
        return f"The file {file_path} has been updated."

    def _was_read(self, real):
        if real.exists() and real not in self.were_read:
            raise ToolFailed("File has not been read yet. Read it first before writing to it.")
        return real.exists()

    def Glob(self, pattern, path=None):
        found = [one for one in self.real(path or ".").glob(pattern) if one.is_file()]
        return "\n".join(sorted(map(self.shown, found))) or "No files found"

    def Grep(self, pattern, output_mode="files_with_matches"):
        hits = [
            (self.at(path), n, line)
            for path, text in self.state().items()
            for n, line in enumerate(text.splitlines(), 1)
            if re.search(pattern, line)
        ]
        if output_mode == "content":
            return "\n".join(f"{path}:{n}:{line}" for path, n, line in hits) or "No matches found"
        paths = list(dict.fromkeys(path for path, *_ in hits))
        return "\n".join([f"Found {len(paths)} files", *paths]) if paths else "No files found"

    def plan_read(self, path):
        return "Read", {"file_path": self.at(path)}

    def plan_part(self, path, first, count):
        return "Read", {"file_path": self.at(path), "offset": first, "limit": count}

    def plan_list(self, path):
        return "Glob", {"pattern": "**/*", "path": self.at(path)}

    def plan_write(self, path, text):
        return "Write", {"file_path": self.at(path), "content": text}

    def plan_edit(self, path, old, new):
        return "Edit", {"file_path": self.at(path), "old_string": old, "new_string": new}

    def plan_edit_all(self, path, old, new):
        return "Edit", self.plan_edit(path, old, new)[1] | {"replace_all": True}

    def plan_glob(self, suffix):
        return "Glob", {"pattern": f"**/*{suffix}"}

    def plan_grep(self, word):
        return "Grep", {"pattern": word} | ({"output_mode": "content"} if word < "h" else {})


class Editor(Toolkit):
    """One tool with a `command`, in the manner of Anthropic's text editor tool."""

    shown_root = "/repo"

    def str_replace_based_edit_tool(self, command, path, **rest):
        real = self.real(path)
        if command != "create" and not real.exists():
            raise ToolFailed(f"The path {path} does not exist. Please provide a valid path.")
        return getattr(self, f"_{command}")(real, path, **rest)

    def _numbered(self, title, text, first=1):
        lines = "\n".join(f"{n:6}\t{line}" for n, line in enumerate(text.split("\n"), first))
        return f"Here's the result of running `cat -n` on {title}:\n{lines}\n"

    def _view(self, real, path, view_range=None):
        if real.is_dir():
            found = sorted([real, *real.glob("*"), *real.glob("*/*")])
            return (
                f"Here's the files and directories up to 2 levels deep in {path}, excluding hidden "
                "items:\n" + "".join(f"{self.shown(one)}\n" for one in found) + "\n"
            )
        first, last = view_range or (1, None)
        lines = real.read_text(encoding="utf-8").split("\n")[first - 1 : last]
        return self._numbered(path, "\n".join(lines), first)

    def _create(self, real, path, file_text):
        if real.exists():
            raise ToolFailed(
                f"File already exists at: {path}. Cannot overwrite files using `create`."
            )
        real.write_text(file_text, encoding="utf-8")
        return f"File created successfully at: {path}"

    def _str_replace(self, real, path, old_str, new_str):
        if (count := (text := real.read_text(encoding="utf-8")).count(old_str)) != 1:
            problem = "Multiple occurrences of" if count else "Nothing did appear verbatim for"
            raise ToolFailed(f"No replacement was performed. {problem} old_str `{old_str}`.")
        real.write_text(text := text.replace(old_str, new_str), encoding="utf-8")
        snippet = self._numbered(f"a snippet of {path}", "\n".join(text.split("\n")[:4]))
        return f"The file {path} has been edited. {snippet}Review the changes."

    def _insert(self, real, path, insert_line, new_str):
        lines = real.read_text(encoding="utf-8").split("\n")
        lines[insert_line:insert_line] = new_str.split("\n")
        real.write_text("\n".join(lines), encoding="utf-8")
        return f"The file {path} has been edited."

    def _plan(self, command, path, **rest):
        return "str_replace_based_edit_tool", {"command": command, "path": self.at(path), **rest}

    def plan_read(self, path):
        return self._plan("view", path)

    plan_list = plan_read

    def plan_part(self, path, first, count):
        return self._plan("view", path, view_range=[first, first + count - 1])

    def plan_write(self, path, text):
        return self._plan("create", path, file_text=text)

    def plan_edit(self, path, old, new):
        return self._plan("str_replace", path, old_str=old, new_str=new)

    def plan_insert(self, path, after, text):
        return self._plan("insert", path, insert_line=after, new_str=text)


class Objects(Toolkit):
    """Hand-written tools that answer in JSON. An edit replaces the first occurrence."""

    def run(self, name, arguments):
        try:
            return {"success": True} | super().run(name, arguments)
        except OSError as error:
            return {"success": False, "error": error.strerror}

    def fetch_source(self, filename):
        text = self.real(filename).read_text(encoding="utf-8")
        return {"filename": filename, "content": text, "line_count": len(text.splitlines())}

    def save_source(self, filename, body):
        self.real(filename).write_text(body, encoding="utf-8")
        return {"filename": filename, "bytes_written": len(body.encode())}

    def patch_source(self, filename, search, replacement):
        if search not in (text := self.real(filename).read_text(encoding="utf-8")):
            return {"success": False, "error": "search text not found"}
        self.real(filename).write_text(
            new := text.replace(search, replacement, 1), encoding="utf-8"
        )
        sides = text.splitlines(True), new.splitlines(True), f"a/{filename}", f"b/{filename}"
        return {"diff": "".join(difflib.unified_diff(*sides))}

    def browse(self, folder="."):
        found = sorted(self.real(folder).iterdir(), key=lambda one: (one.is_file(), one.name))
        return {"entries": [{"name": one.name, "is_dir": one.is_dir()} for one in found]}

    def remove_source(self, filename):
        self.real(filename).unlink()
        return {"deleted": filename}

    def find_in_sources(self, query):
        lines = ((p, *one) for p, t in self.state().items() for one in enumerate(t.splitlines(), 1))
        hits = [
            {"file": p, "line": n, "text": line.strip()} for p, n, line in lines if query in line
        ]
        return {"matches": hits}

    def path_exists(self, path):
        return {"exists": self.real(path).exists()}

    def plan_read(self, path):
        return "fetch_source", {"filename": path}

    def plan_list(self, path):
        return "browse", {} if path == "." else {"folder": path}

    def plan_write(self, path, text):
        return "save_source", {"filename": path, "body": text}

    def plan_edit(self, path, old, new):
        return "patch_source", {"filename": path, "search": old, "replacement": new}

    def plan_delete(self, path):
        return "remove_source", {"filename": path}

    def plan_grep(self, word):
        return "find_in_sources", {"query": word}

    def plan_exists(self, path):
        return "path_exists", {"path": path}


class Unnamed(Toolkit):
    """Tools whose names, arguments and replies say nothing. An edit replaces every occurrence."""

    def t1(self, a):
        return self.real(a).read_text(encoding="utf-8")

    def t2(self, a):
        return sorted(one.name + "/" * one.is_dir() for one in self.real(a).iterdir())

    def t3(self, b, a):
        self.real(a).write_text(b, encoding="utf-8")
        return "OK"

    def t4(self, a, c, b):
        if b not in (text := self.t1(a)):
            raise ToolFailed("no")
        return self.t3(text.replace(b, c), a)

    def t5(self, b, a):
        self.real(a).rename(self.real(b))
        return "OK"

    def t6(self, a):
        self.real(a).unlink()
        return "OK"

    def plan_read(self, path):
        return "t1", {"a": path}

    def plan_list(self, path):
        return "t2", {"a": path}

    def plan_write(self, path, text):
        return "t3", {"b": text, "a": path}

    def plan_edit(self, path, old, new):
        return "t4", {"a": path, "c": new, "b": old}

    def plan_move(self, path, target):
        return "t5", {"b": target, "a": path}

    def plan_delete(self, path):
        return "t6", {"a": path}


class Chatty(Toolkit):
    """Hand-written tools that answer in sentences, with a drawn tree and fenced texts."""

    def run(self, name, arguments):
        try:
            return super().run(name, arguments)
        except OSError:
            return f"❌ Could not find '{next(iter(arguments.values()))}'"

    def show_file(self, path):
        return f"Contents of {path}:\n```\n{self.real(path).read_text(encoding='utf-8')}```"

    def project_tree(self, directory):
        def draw(folder, indent):
            entries = sorted(folder.iterdir())
            for one in entries:
                is_last = one == entries[-1]
                yield f"{indent}{'└── ' if is_last else '├── '}{one.name}{'/' * one.is_dir()}"
                if one.is_dir():
                    yield from draw(one, indent + ("    " if is_last else "│   "))

        return "\n".join(draw(self.real(directory), ""))

    def put_file(self, path, contents, mode="w"):
        self.real(path).parent.mkdir(parents=True, exist_ok=True)
        with self.real(path).open(mode, encoding="utf-8") as file:
            return f"✅ Saved {file.write(contents)} characters in '{path}'"

    def apply_edits(self, path, changes):
        text = self.real(path).read_text(encoding="utf-8")
        for change in changes:
            if (count := text.count(change["find"])) != 1:
                return f"❌ Edit failed: expected one match, got {count}"
            text = text.replace(change["find"], change["with"])
        self.real(path).write_text(text, encoding="utf-8")
        return f"✅ Applied the edits to {path}"

    def read_files(self, paths):
        return "\n".join(f"=== {p} ===\n{self.real(p).read_text(encoding='utf-8')}" for p in paths)

    def rename(self, old_path, new_path):
        self.real(new_path).parent.mkdir(parents=True, exist_ok=True)
        self.real(old_path).rename(self.real(new_path))
        return f"✅ {old_path} -> {new_path}"

    def plan_read(self, path):
        return "show_file", {"path": path}

    def plan_read_many(self, paths):
        return "read_files", {"paths": paths}

    def plan_list(self, path):
        return "project_tree", {"directory": path}

    def plan_write(self, path, text):
        return "put_file", {"path": path, "contents": text}

    def plan_append(self, path, text):
        return "put_file", {"path": path, "contents": text, "mode": "a"}

    def plan_edit(self, path, old, new):
        return "apply_edits", {"path": path, "changes": [{"find": old, "with": new}]}

    def plan_move(self, path, target):
        return "rename", {"old_path": path, "new_path": target}


TOOLKITS = [LangChain, Numbering, Editor, Objects, Unnamed, Chatty]


def project(draw):
    def text():
        lines = [
            f"{'    ' * draw.randrange(2)}{draw.choice(WORDS)} = {draw.randrange(999)}"
            for _ in range(draw.randint(2, 12))
        ]
        return "\n".join([f"# {draw.choice(['café', *WORDS])}", *lines, ""])

    a, b, c, d, e = draw.sample(WORDS, 5)
    paths = ["README.md", f"{a}.toml", f"{b}.py", f"src/{c}.py", f"src/{d}.py", f"docs/{e}.md"]
    return {path: text() for path in paths}


def explore(kit, files, draw, share=0.8):
    """Return calls that list the folders and read most files."""
    reads = [kit.plan_read(path) for path in files if draw.random() < share]
    return [kit.call(*plan) for plan in [*map(kit.plan_list, (".", "src", "docs")), *reads]]


def act(kit, draw, steps):
    """Return random calls, some of which fail. An agent reads a file before it changes it."""
    intentions = sorted(name[5:] for name in dir(kit) if name.startswith("plan_"))
    calls = []
    for _ in range(steps):
        files = kit.state()
        path, word = draw.choice(sorted(files)), draw.choice(WORDS)
        new = f"{draw.choice(['', 'src/', 'docs/', 'src/', 'extra/'])}{word}{draw.randrange(9)}.txt"
        line = draw.choice(files[path].splitlines()).strip()
        intention = draw.choice(intentions)
        arguments = {
            "read": [draw.choice([path, path, new])],
            "read_many": [draw.sample(sorted(files), 2)],
            "part": [path, draw.randint(1, len(files[path].splitlines())), 1],
            "list": [draw.choice([".", "src", "docs", "extra"])],
            "write": [draw.choice([path, new]), f"{word} é = 1\n{line}\n"[draw.randrange(9) :]],
            "append": [path, f"{word}\n"],
            "edit": [path, draw.choice([line, line, line, " = ", "absent words"]), f"{word} = 0"],
            "edit_all": [path, " = ", ": "],
            "insert": [path, 1, f"{word} = 5"],
            "move": [path, new],
            "copy": [path, new],
            "delete": [draw.choice([path, path, new])],
            "glob": [draw.choice([".py", ".md", ".txt"])],
            "grep": [word],
            "exists": [draw.choice([path, new])],
        }[intention]
        plans = [getattr(kit, f"plan_{intention}")(*arguments)]
        if intention in ("write", "append", "edit", "edit_all", "insert"):
            plans.insert(0, kit.plan_read(path))
        if intention in ("write", "append", "edit", "insert", "move", "copy", "delete"):
            folder = os.path.dirname(path) or "."
            checks = [kit.plan_read(path), kit.plan_list(folder), kit.plan_read(new), None]
            plans += filter(None, [draw.choice(checks)])
        calls += [kit.call(*plan) for plan in plans]
    return calls


def conversation(kit, calls):
    return Conversation(calls, tools=[ToolDefinition(*tool) for tool in kit.declared])


def started(rules, stored):
    """Return the simulator of a task that was promoted from these calls."""
    simulator = make_simulators(rules, runs=[[Recording(call) for call in stored]])["files"]
    own = [call for call in stored if call.name in simulator.tools]
    seed = json.loads(json.dumps(simulator.recover_seed([], own, CallContext())))
    simulator.start(seed, CallContext())
    return simulator


def measure(kit, seed, stored_count, others=3, report=lambda *details: None):
    """Learn from some runs, and count how other runs of the same tasks are answered and judged."""
    draw, tasks, counts = Random(seed), [], Counter()
    for _ in range(stored_count):
        kit.reset(files := project(draw))
        tasks.append((files, explore(kit, files, draw) + act(kit, draw, 6), kit.state()))
    rules = learn_rules([conversation(kit, calls) for _, calls, _ in tasks], Rules())

    def replayed(stored, calls):
        simulator, is_answered = started(rules, stored), True
        for step, real in enumerate(calls):
            if real.name not in simulator.tools:
                counts["gap"] += 1
                return None
            answer = simulator.call(Call(real.name, real.arguments, step=step))
            counts[kind := fidelity(answer, real)] += 1
            is_answered &= answer.source != "gap"
            if kind != "exact":
                report(kind, real, answer)
        # A trial with a gap is inconclusive, whatever its outcome is.
        return simulator.outcome() if is_answered else None

    if "files" not in rules.claimed.values():
        return rules, counts
    for files, stored, state in tasks:
        runs = [(replayed(stored, stored), state)]
        for _ in range(others):
            kit.reset(files)
            runs.append((replayed(stored, act(kit, draw, draw.randint(1, 3))), kit.state()))
        kit.reset(files)
        runs.append((replayed(stored, []), files))
        for at, (one, one_state) in enumerate(runs):
            for other, other_state in runs[:at]:
                verdict = one.same_as(other) if one and other else None
                is_right = verdict == (one_state == other_state)
                counts[
                    "undecided" if verdict is None else "agrees" if is_right else "disagrees"
                ] += 1
    return rules, counts
