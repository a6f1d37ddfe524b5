"""The settings of a file tool in evals/tools.yaml, and how they turn a call into a request."""

from typing import Literal, Self

from pydantic import Field, model_validator

from afterrun.model.values import Json, decoded, quoted, same
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.records.gaps import Gap

Does = Literal[
    "read", "read_many", "list", "glob", "grep", "stat",
    "write", "append", "edit", "insert", "replace_lines", "move", "copy", "delete", "mkdir",
]  # fmt: skip
Role = Literal[
    "path", "paths", "target", "text", "old", "new", "edits", "pattern", "include",
    "start", "end", "range", "limit", "tail", "depth",
    "all", "append", "dry_run", "recursive", "overwrite", "ignore_case",
]  # fmt: skip
Case = Literal[
    "ok", "created", "appended", "all", "dry_run", "part", "empty", "folder",
    "missing", "no_folder", "is_folder", "not_folder", "exists", "not_empty",
    "no_match", "several", "unread", "out_of_range",
]  # fmt: skip
Order = Literal["name", "line", "any_case", "folders_first", "folders_first_any_case"]
PathStyle = Literal["from_folder", "from_root", "as_given", "absolute"]
Matching = Literal["path", "name", "part", "regex", "text"]

READING: frozenset[Does] = frozenset({"read", "read_many", "list", "glob", "grep", "stat"})
ACCEPTED: frozenset[Case] = frozenset(
    {"ok", "created", "appended", "all", "dry_run", "part", "empty", "folder"}
)
NEEDS: dict[Does, tuple[Role, ...]] = {
    "read": ("path",),
    "read_many": ("paths",),
    "list": (),
    "glob": ("pattern",),
    "grep": ("pattern",),
    "stat": ("path",),
    "write": ("path", "text"),
    "append": ("path", "text"),
    "edit": ("path", "old", "new"),
    "insert": ("path", "start", "text"),
    "replace_lines": ("path", "start", "end", "text"),
    "move": ("path", "target"),
    "copy": ("path", "target"),
    "delete": ("path",),
    "mkdir": ("path",),
}
MAY_HAVE: dict[Does, tuple[Role, ...]] = {
    "read": ("start", "end", "range", "limit", "tail"),
    "list": ("path", "recursive", "depth"),
    "glob": ("path",),
    "grep": ("path", "include", "ignore_case"),
    "write": ("append", "overwrite"),
    "edit": ("edits", "all", "dry_run"),
    "move": ("overwrite",),
    "copy": ("overwrite",),
    "delete": ("recursive",),
}
TYPES: dict[Role, type] = {
    **dict.fromkeys(("path", "target", "text", "old", "new", "pattern", "include"), str),
    **dict.fromkeys(("paths", "edits", "range"), list),
    **dict.fromkeys(("start", "end", "limit", "tail", "depth"), int),
    **dict.fromkeys(("all", "append", "dry_run", "recursive", "overwrite", "ignore_case"), bool),
}

Request = dict[Role, Json]
"""A call's arguments by role."""


class Operation(Section):
    """What a tool, or one of its commands, does and how it words its replies."""

    does: Does | None = None
    arguments: dict[Role, str] = {}
    """The name of the argument in each role. With `edits`, `old` and `new` are its items' keys."""
    defaults: dict[str, Json] = {}
    """The values of omitted arguments. One that has no role is covered only at this value."""
    ignores: list[str] = []
    replies: dict[Case, Json] = {}
    errors: dict[Case, str] = {}
    """The replies that the tool raises as errors."""

    # What tools do differently. None is not known, and then each possibility is followed.
    several: Literal["refuse", "first", "all", "first_or_all"] | None = None
    makes_folders: bool | None = None
    overwrites: bool | None = None
    deletes_folders: bool | None = None
    first_line: Literal[0, 1] | None = None
    """The number by which `start` means the first line. An insertion goes before that line."""
    must_read: bool = False

    # The layout of what is read. Where a list holds several possibilities, all fit the traces.
    line: Json = None
    last_newline: Literal["kept", "dropped", "numbered"] = "kept"
    file: Json = None
    folder: Json = None
    separator: str = "\n"
    indent: str | None = None
    depth: int = Field(default=1, ge=0)
    """How many levels a listing has. 0 is all of them."""
    shows_folders: bool = True
    shows_itself: bool = False
    shows_hidden: bool | None = None
    order: list[Order] = []
    paths: list[PathStyle] = ["from_folder"]
    matches: list[Matching] = []
    on_folder: "Operation | None" = None
    """What a tool that reads files does when it is given a folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.does is None:
            return self
        needs = NEEDS[self.does]
        if lacking := [role for role in needs if role not in self.arguments]:
            raise ValueError(f"name the argument for `{lacking[0]}` under `arguments`")
        if extra := self.arguments.keys() - {*needs, *MAY_HAVE.get(self.does, ())}:
            raise ValueError(f"`{min(extra)}` is no argument of a tool that does {self.does}")
        if not self.paths:
            raise ValueError("`paths` needs a style, such as from_folder")
        return self

    def request(self, given: dict[str, Json]) -> Request:
        """Return a call's arguments by role. Raise Gap if they are not all covered."""
        passed = {name: value for name, value in given.items() if value is not None}
        inner = ("old", "new", "all") if "edits" in self.arguments else ()
        outer = {role: name for role, name in self.arguments.items() if role not in inner}
        for name, value in passed.items():
            is_covered = name in outer.values() or name in self.ignores
            if not is_covered and not same(value, self.defaults.get(name)):
                raise Gap(
                    f"its settings do not cover the argument {name}",
                    "its `settings` in evals/tools.yaml, if it makes no difference",
                    f"ignores: [{quoted(name)}]",
                )
        request = _by_role(outer, self.defaults | passed)
        if self.does == "edit":
            names = {role: name for role, name in self.arguments.items() if role in inner}
            items = request.get("edits", []) if inner else []
            if not all(
                isinstance(item, dict) and item.keys() <= {*names.values()} for item in items
            ):
                raise Gap("its settings do not cover these edits")
            edits = [_by_role(names, item) for item in items] if inner else [dict(request)]
            request = request | (edits[0] if edits else {}) | {"edits": edits}
        assert self.does
        for part in request.get("edits") or [request]:
            if lacking := [role for role in NEEDS[self.does] if role not in {*part, "path"}]:
                raise Gap(f"it lacks the argument {self.arguments[lacking[0]]}")
        if "path" in NEEDS[self.does] and not request.get("path"):
            raise Gap(f"it lacks the argument {self.arguments['path']}")
        return request


def _by_role(names: dict[Role, str], given: dict[str, Json]) -> Request:
    request = {}
    for role, name in names.items():
        if (value := given.get(name)) is None:
            continue
        # Models send numbers and lists as text too, and tools convert them.
        value = value if TYPES[role] is str else decoded(value)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        items = {"paths": str, "range": int}.get(role)
        inner = value if items and isinstance(value, list) else []
        if type(value) is not TYPES[role] or any(type(one) is not items for one in inner):
            raise Gap(f"the argument {name} is of a kind that the tool was never seen to take")
        request[role] = value
    return request


class FileTool(Operation):
    """One tool: an operation, a choice among operations, or a shell."""

    chosen_by: str | None = None
    """The argument whose value picks one of `commands`."""
    commands: dict[str, Operation] = {}
    """The operations by that value. The key "" is for a call that omits it."""
    shell: ShellSettings | None = None
    root: str | None = Field(default=None, pattern="^/")

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if [self.does, self.chosen_by, self.shell].count(None) != 2:
            raise ValueError("give exactly one of `does`, `chosen_by` and `shell`")
        if any(operation.does is None for operation in self.commands.values()):
            raise ValueError("each of `commands` needs `does`")
        return self

    def operation(self, arguments: dict[str, Json]) -> tuple[Operation, Request]:
        """Return the operation that a call asks for, with its request. Raise Gap if none."""
        if self.shell is not None:
            raise Gap("it is a shell")
        if self.chosen_by is None:
            return self, self.request(arguments)
        rest = dict(arguments)
        command = rest.pop(self.chosen_by, None) or ""
        if not isinstance(command, str) or command not in self.commands:
            raise Gap(f"its settings do not cover {self.chosen_by}={quoted(command)}")
        return self.commands[command], self.commands[command].request(rest)
