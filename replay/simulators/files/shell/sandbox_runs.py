"""Runs an agent's tests and scripts for real, in the sandbox, on a copy of the known files.

A file that was listed but not read is there as an empty stand-in, whose time of last access shows
whether the run opened it. A run that may have needed anything unknown gives no answer.
"""

import os
import posixpath
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.outcome import Record
from afterrun.model.values import decoded
from afterrun.replay.simulators.files.shell.interpreter import EffectUnknown, not_interpreted
from afterrun.replay.simulators.files.shell.process import Process, has_suffix
from afterrun.replay.simulators.files.shell.programs.runners import is_script, runner_of
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.tree import Listed, Node, NotKnown, Tree, join

_MAX_SECONDS = 60
_MAX_RUNS = 3
_LONG_AGO = 10**9
_LACKS_SOMETHING = re.compile(
    r"No module named|ModuleNotFoundError|FileNotFoundError|No such file or directory|ENOENT"
    r"|Cannot find (?:module|package)|MODULE_NOT_FOUND|Could not find '|fixture '.*' not found"
    r"|not found: |directory not found|no tests ran|Ran 0 tests|(?:#|ℹ) tests 0|not importable"  # noqa: RUF001
    r"|unrecognized arguments|bad option|command not found|PermissionError|EACCES|EPERM|EROFS"
    r"|Read-only file system|Connection\w*Error|ECONN|ENOTFOUND|EAI_AGAIN|gaierror|URLError"
    r"|Network is unreachable|os\.environ|<frozen os>|getenv|process\.env|unknown location"
    r"|async def functions are not|PackageNotFoundError|attempted relative import"
    r"|cannot import name .*(?:site-packages|lib/python|__init__)|does not provide an export"
)
_LOOKS_AROUND = re.compile(
    r"listdir|scandir|iterdir|readdir|walk\b|glob|exists|is_?(?:file|dir)|\bstat|shutil|\baccess"
    r"""|except\b|catch\b|suppress|['"]a[bt+]?['"]|appendFile"""
)
_REACHES_OUT = re.compile(
    r"""subprocess|os\.(?:system|popen|exec|spawn)|child_process|['"]~?/(?:\w+/|tmp)|\.home\("""
    r"|environ|getenv|process\.env|\b(?:socket|urllib|requests|httpx)\b|fetch\("
)
_CODE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts")
_SETTINGS_FILES = {"pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini", "package.json"}
_NPM_HOOKS = {"pretest", "posttest"}
_TEST_NAME = re.compile(r"(?:^|[._-])(?:tests?|specs?)(?:$|[._-])")
_DURATION = re.compile(r"(?<= in )\d+\.\d+(?=s)|(?<=duration_ms)(:? )[\d.]+|(?<=\()[\d.]+(?=ms\))")


class SandboxRuns:
    """Runs those programs of one shell command that cannot be interpreted."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, process: Process) -> None:
        words = [process.name, *process.args]
        if not runner_of(words) and not is_script(words):
            raise not_interpreted(process.name)
        self._count += 1
        if self._count > _MAX_RUNS:
            raise Unsupported("it runs too many programs")
        if process.tree.lost or process.host.session.cwd.startswith("/"):
            raise Unsupported("the files that its program runs on are not known")
        try:
            _run(process, _npm_test(process) if process.name == "npm" else words)
        except (Unknown, AfterrunError) as problem:
            raise Unsupported(f"its program cannot be run: {problem}") from None


def _npm_test(process: Process) -> list[str]:
    """Return the command that package.json names for tests, if it is one that can be run."""
    node = process.tree.node(key := process.key("package.json"))
    match decoded(node.text or node.guess or process.tree.read(key)):
        case {"scripts": {"test": str(command), **others}} if not others.keys() & _NPM_HOOKS:
            words = command.split()
            if re.fullmatch(r"[\w ./=-]+", command) and (runner_of(words) or is_script(words)):
                process.write(f"\n> test\n> {command}\n\n")
                return words
    raise Unsupported("its program needs npm's packages, which the task does not have")


def _run(process: Process, words: list[str]) -> None:
    from afterrun.replay.sandbox.folders import lent_folder, read_files, run_sealed, write_files

    tree, session = process.tree, process.host.session
    nodes = dict(_known(process, ""))
    files = {key: node for key, node in nodes.items() if _is_file(key, node)}
    unread = [key for key, node in files.items() if node.text is None]
    stdin = process.read_stdin() if process.stdin else ""
    if process.doubt:
        raise process.doubt
    if not is_script(words):
        _check_discovery(process, nodes, words)
    with lent_folder() as folder:
        texts = {key: node.text or node.guess or "" for key, node in files.items()}
        write_files(
            folder, texts | {k: "{}" for k in unread if k.endswith("json") and not texts[k]}
        )
        for key in nodes.keys() - files.keys():
            (folder / key).mkdir(parents=True, exist_ok=True)
        before = read_files(folder)
        shows_access = _reset_access(folder, [*files])

        def inside(text: str) -> str:
            return text.replace(tree.root, str(folder)) if tree.root not in (None, "/") else text

        variables = {n: v for n, v in session.variables.items() if n in session.exported}
        variables = {name: inside(text) for name, text in (variables | process.variables).items()}
        variables |= {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "NO_COLOR": "1"}
        command = _program(words[0]) + [inside(word) for word in words[1:]]
        done = run_sealed(
            command,
            folder,
            _MAX_SECONDS,
            start_in=folder / session.cwd,
            stdin=inside(stdin),
            variables=variables,
        )
        opened = [key for key in files if not shows_access or _was_opened(folder / key)]
        after = read_files(folder)
    if done.status is None:
        raise Unsupported(f"its program did not end within {_MAX_SECONDS} seconds")
    for key in (key for key in opened if key in unread and files[key].guess is None):
        name = posixpath.basename(key)
        is_harmless = name == "__init__.py" or (name in _SETTINGS_FILES and not is_script(words))
        if done.status or not is_harmless:
            raise NotKnown(key, "text")
    lack = _LACKS_SOMETHING.search(done.stdout + done.stderr)
    if done.refusals or done.status not in (0, 1, 2) or (lack and (done.status or "0" in lack[0])):
        cause = f" ({lack[0]})" if lack else ""
        raise Unsupported(f"its program may need something that the task lacks{cause}")
    if is_script(words):
        given = inside(" ".join([*words, stdin])).replace(str(folder), ".")
        code = [texts[key] for key in opened if key.endswith(_CODE_SUFFIXES)]
        _check_script(tree, nodes, "\n".join([given, *code]))
    if done.status:
        _check_failure(tree, nodes, done.stdout + done.stderr)
    _apply(tree, before, after, [key for key in unread if files[key].guess is None])
    for stream, text in ((process.stdout, done.stdout), (process.stderr, done.stderr)):
        text = text.replace(str(folder), tree.root or ".")
        process.host.budget.produce(len(text), stream.size)
        stream.write(_DURATION.sub(lambda found: f"{found[1] or ''}0.01", text))
    process.status = done.status
    process.estimate()  # versions, paths and times differ from the real ones


def _known(process: Process, folder: str) -> Iterator[tuple[str, Node]]:
    for name, node in process.tree.entries(folder).items():
        process.host.budget.step(40)
        key = join(folder, name)
        if node.kind == "unseen" and key in process.tree.written:
            yield key, Node("file")
        elif node.exists and name not in (".git", ".venv", "node_modules", "__pycache__"):
            yield key, node
            yield from _known(process, key) if node.kind == "folder" else ()


def _is_file(key: str, node: Node) -> bool:
    is_folder = node.kind == "present" and not has_suffix(key) and _TEST_NAME.search(key)
    return node.kind != "folder" and not is_folder


def _check_discovery(process: Process, nodes: dict[str, Node], words: list[str]) -> None:
    """Raise if the runner would look for tests in a folder that is known only in part."""
    targets = [word.partition("::")[0] for word in words[1:] if not word.startswith("-")]
    if any(_TEST_NAME.search(posixpath.basename(word)) and "." in word[1:] for word in targets):
        return
    named = [key for word in targets if word and (key := process.key(word)) in nodes]
    folders = {key for key, node in nodes.items() if not _is_file(key, node)}
    tests = [key for key in nodes if _TEST_NAME.search(posixpath.basename(key))]
    searched = {key if key in folders else posixpath.dirname(key) for key in tests}
    for start in named or [process.host.session.cwd]:
        for key in sorted({start} | {key for key in searched if key.startswith(start)}):
            if Listed.FILES not in process.tree.node(key).listed and key in folders | {""}:
                raise NotKnown(key, "listing")


def _check_script(tree: Tree, nodes: dict[str, Node], code: str) -> None:
    """Raise if a script may have met something other than the real one did, without failing."""
    if found := _REACHES_OUT.search(code):
        raise Unsupported(f"its program may reach beyond the task's files ({found[0]})")
    if _LOOKS_AROUND.search(code):
        for key, node in ({"": tree.node("")} | nodes).items():
            if node.kind != "file" and not has_suffix(key) and Listed.FILES not in node.listed:
                raise NotKnown(key, "listing")


def _check_failure(tree: Tree, nodes: dict[str, Node], output: str) -> None:
    """Raise if a failure may come from a folder that looks emptier, or from an older runtime."""
    code = "".join(node.text or "" for key, node in nodes.items() if key.endswith(_CODE_SUFFIXES))
    for key, node in nodes.items():
        is_open = node.kind != "file" and not has_suffix(key) and Listed.FILES not in node.listed
        name = re.escape(posixpath.basename(key))
        if is_open and re.search(rf"""['"/]{name}['"/]""", code):
            raise NotKnown(key, "listing")
    own = [*tree.written, "<string>", "<stdin>", "[eval]"]
    if "SyntaxError" in output and not any(key in output for key in own):
        raise Unsupported("its program may need a newer Python or Node.js than the one here")


def _program(name: str) -> list[str]:
    if name != "node":
        # The program `pytest` does not put the working folder on the import path.
        return [sys.executable, "-P", "-m", "pytest"] if name == "pytest" else [sys.executable]
    if not (found := shutil.which("node")):
        raise Unsupported("node is not installed here")
    return [found]


def _reset_access(folder: Path, keys: list[str]) -> bool:
    """Mark the files as never opened, and return whether this file system shows an opening."""
    for key in keys[:1]:
        os.utime(folder / key, (0, _LONG_AGO))
        (folder / key).read_bytes()
    shows_access = all(_was_opened(folder / key) for key in keys[:1])
    for key in keys:
        os.utime(folder / key, (0, _LONG_AGO))
    return shows_access


def _was_opened(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    times = os.lstat(path)
    return (times.st_atime, times.st_mtime) != (0, _LONG_AGO)


def _apply(
    tree: Tree, before: dict[str, Record], after: dict[str, Record], unread: list[str]
) -> None:
    try:
        for key in sorted(before.keys() - after.keys()):
            tree.delete(key)
        for key, record in after.items():
            if record != before.get(key):
                tree.write(key, record.get("text", ""), parents=True)
                if "text" not in record or key in unread:
                    tree.forget(key)
    except (OSError, NotKnown):
        raise EffectUnknown(Unsupported("its program changed the files too much")) from None
