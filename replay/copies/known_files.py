"""Runs a grader's command on a simulator's files, of which a trace showed only a part.

Each file that was never read gets a placeholder, and each folder that was never listed gets a few
with typical names. If the command reads one, as its access time shows, the result is unknown.
"""

import os
import posixpath
import re
from pathlib import Path

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.grading import CommandResult
from afterrun.model.outcome import Outcome
from afterrun.replay.copies.commands import run_command
from afterrun.replay.copies.workspace import FILES
from afterrun.replay.sandbox.folders import lent_folder, write_files
from afterrun.replay.sandbox.process import Launcher, Overrides
from afterrun.replay.simulators.files.tree import Listed, Tree, parents_of

_TYPICAL_NAMES = ("test_unseen{}", "unseen_test{}", "unseen.test{}", "unseen_spec{}")
_LACKS_A_FILE = re.compile(
    r"no such file|no module named|not found|can(no|')t (find|open)|ENOENT|ImportError", re.I
)
_LACKS_A_MODULE = re.compile(r"(?:No module named|Cannot find (?:module|package)) '([\w@-]+)")
_WORD = re.compile(r"[\w./-]*\w\.[A-Za-z]\w*|[\w.-]+/[\w./-]+")
_ADD_THEM = "Add it to the task's seed, or give the task an `environment` with a `workspace`"


def run_on_known_files(
    command: list[str], launcher: Launcher, outcome: Outcome, start: Tree
) -> CommandResult:
    """Run a command on an outcome's table `files`. `start` says which folders were listed."""
    if not launcher.policy.settings:
        raise Unknown("simulated files are run only in the sandbox, which is off")
    texts, unread = _final_files(outcome, start)
    if not texts and not unread:
        raise Unknown("the task has no files to run it on: give it an `environment`")
    unlisted = _unlisted_folders(start, [*texts, *unread], outcome)
    suffixes = {posixpath.splitext(name)[1] for name in texts} | {".json", ".txt"}
    placeholders = {name: f"the text of {name}" for name in unread} | {
        posixpath.join(folder, name.format(suffix)): f"what the folder {folder or '.'} holds"
        for folder in unlisted
        for name in _TYPICAL_NAMES
        for suffix in suffixes
    }
    placeholders = {name: what for name, what in placeholders.items() if name not in texts}
    with lent_folder() as lent:
        folder = lent / (posixpath.basename(start.root or "") or "workspace")
        _lay_out(folder, texts, list(placeholders))
        words = [word.replace("{workspace}", str(folder)) for word in command]
        if start.root and start.root != "/":
            at_root = rf"(?<![\w./-]){re.escape(start.root)}(?![\w.-])"
            words = [re.sub(at_root, lambda _: str(folder), word) for word in words]
        given = Overrides({"PWD": str(folder)}, folder=lent, start_in=folder)
        result = run_command(words, launcher, given, outcome._seed.get(FILES, {}))
        needed = next((what for name, what in placeholders.items() if _was_read(folder / name)), "")
    if name := _unseen_file_in(command, texts, start):
        needed = needed or f"whether there is a {name}"
    if result.status != 0 and unlisted and _LACKS_A_FILE.search(result.output):
        needed = needed or f"what the folder {unlisted[0] or '.'} holds"
    if needed:
        raise Unknown(f"the command depends on {needed}, which no trace showed. {_ADD_THEM}")
    if result.status and not result.problem and (module := _foreign_module(result, outcome)):
        raise Unknown(f"the files need {module}, which may only be missing on this machine")
    return result


def _final_files(outcome: Outcome, start: Tree) -> tuple[dict[str, str], list[str]]:
    """Return the text of each file that is known, and the names of the others."""
    rows = outcome._final().get(FILES, {})
    for (table, name), effect in outcome._effects.items():
        if table == FILES and (effect.in_doubt or (name.endswith("/") and effect.after)):
            raise Unknown(f"it is not known what became of {name}")
    inside = {n: row for n, row in rows.items() if not (n.startswith("/") or n.endswith("/"))}
    texts = {n: row["text"] for n, row in inside.items() if row and type(row.get("text")) is str}
    unread = [name for name, row in inside.items() if row is not None and name not in texts]
    return texts, unread


def _unlisted_folders(start: Tree, files: list[str], outcome: Outcome) -> list[str]:
    """Return the folders that may hold more files. Something listed with no kind may be one."""
    rows = outcome._final().get(FILES, {})
    seeded = (key for key, node in start.seed.items() if node.kind in ("folder", "present"))
    folders = {"", *seeded, *(above for name in files for above in parents_of(name))}
    return sorted(
        folder
        for folder in folders - {*files}
        if not folder.startswith("/")
        and (node := start.at_start(folder)).kind != "absent"
        and Listed.FILES not in node.listed
        and not any(rows.get(f"{one}/", {}) is None for one in (folder, *parents_of(folder)))
    )


def _unseen_file_in(command: list[str], texts: dict[str, str], start: Tree) -> str | None:
    """Return a path that the command names, and of which it is not known whether it exists."""
    modules = tuple(name.removesuffix(".py").replace("/", ".") + "." for name in texts)
    for name in map(posixpath.normpath, _WORD.findall(" ".join(command))):
        is_other = name.startswith(("/", "..")) or f"{name}.".startswith(modules)
        if not is_other and name not in texts and start.at_start(name).kind == "unseen":
            return str(name)
    return None


def _lay_out(folder: Path, texts: dict[str, str], placeholders: list[str]) -> None:
    folder.mkdir()
    try:
        write_files(folder, dict.fromkeys(placeholders, "\n") | texts)
    except AfterrunError as problem:
        raise Unknown(f"the files cannot be put in a folder: {problem}") from None
    # A trace does not show a file's mode.
    for name in [*placeholders, *(name for name, text in texts.items() if text.startswith("#!"))]:
        (folder / name).chmod(0o755)
    for name in placeholders:
        os.utime(folder / name, (0, 1))
    if placeholders:
        (probe := folder / placeholders[0]).read_bytes()
        if not _was_read(probe):
            raise Unknown(f"{placeholders[0]} is not known, and this disk does not show its use")
        os.utime(probe, (0, 1))


def _was_read(path: Path) -> bool:
    return not os.path.lexists(path) or path.lstat().st_atime != 0


def _foreign_module(result: CommandResult, outcome: Outcome) -> str | None:
    """Return a missing module that the files used from the start, and that was none of them."""
    if not (found := _LACKS_A_MODULE.search(result.output)):
        return None
    files = outcome._seed.get(FILES, {})
    is_own = any(found[1] in re.split(r"[/.]", name) for name in files)
    use = re.compile(rf"\b(import|from|require)\W+{re.escape(found[1])}\b")
    is_used = any(use.search(str(row.get("text"))) for row in files.values())
    return found[1] if is_used and not is_own else None
