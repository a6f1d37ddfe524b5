"""Works out the agent's folder from the absolute paths in a conversation."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.files.listings import is_like_a_path, listing_in
from afterrun.replay.simulators.files.settings import FileTool
from afterrun.replay.simulators.files.shell import root_shown
from afterrun.replay.simulators.files.tree import is_within
from afterrun.replay.simulators.records.gaps import Gap

_INNER_FOLDERS = {"src", "lib", "tests", "test", "docs", "scripts", "config", "logs", "packages"}
_ELSEWHERE = ("/tmp", "/etc", "/usr", "/var/log", "/proc", "/dev")


def root_of(tools: Mapping[str, FileTool], calls: list[ToolCall]) -> str | None:
    """Return the folder that the settings name, or else the one that holds all paths."""
    folders = {posixpath.normpath("/" + f.lstrip("/")) for f in _absolute_folders(tools, calls)}
    named = [tool.root for tool in tools.values() if tool.root]
    if named and (not folders or any(is_within(folder, named[0]) for folder in folders)):
        return named[0]
    for name, tool in tools.items():
        shown = tool.shell and root_shown(tool.shell, [call for call in calls if call.name == name])
        if shown:
            return shown
    passed = (value for call in calls for value in call.named_arguments.values())
    # Beside relative paths, a path in one of the system's folders is not in the agent's.
    if any(is_like_a_path(one) and "." in one and one[0] != "/" for one in passed):
        folders = {f for f in folders if f != "/tmp" and not f.startswith(_ELSEWHERE[1:])}
    for outside in (_ELSEWHERE, ()):
        if own := [f for f in folders if not any(is_within(f, other) for other in outside)]:
            return _above_inner_folders(posixpath.commonpath(own))
    return None


def _above_inner_folders(folder: str) -> str:
    parts = folder.split("/")
    inner = [
        at for at, part in enumerate(parts) if part in _INNER_FOLDERS and parts[at - 1] != "usr"
    ]
    return "/".join(parts[: inner[-1]]) or "/" if inner else folder


def _absolute_folders(tools: Mapping[str, FileTool], calls: Iterable[ToolCall]) -> Iterator[str]:
    for call in calls:
        with suppress(Gap):
            operation, request = tools[call.name].operation(call.named_arguments)
            paths = [request.get("path", ""), request.get("target", ""), *request.get("paths", ())]
            is_folder = operation.does in ("list", "glob")
            if operation.does in ("list", "glob", "grep") and not paths[0].startswith("/"):
                listing = listing_in(call.result, operation.does == "grep")
                paths, is_folder = (
                    [entry.name for entry in listing.entries] if listing else [],
                    False,
                )
            for path in (path for path in paths if path.startswith("/") and "\0" not in path):
                has_suffix = "." in posixpath.basename(path)
                may_be_folder = operation.on_folder or operation.does == "grep"
                is_whole = is_folder or (may_be_folder and not has_suffix)
                yield path if is_whole else posixpath.dirname(path.rstrip("/"))
