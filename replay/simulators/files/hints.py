"""The operations that a tool's arguments allow, and what names and descriptions suggest.

These are only candidates. Learning tries each one against the recorded calls.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

from afterrun.model.naming import has_verb, is_comment, suggests_read, word_set, words
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.files.listings import is_like_a_path
from afterrun.replay.simulators.files.settings import (
    MAY_HAVE,
    NEEDS,
    READING,
    TYPES,
    Does,
    Operation,
    Role,
)
from afterrun.replay.simulators.records.gaps import Gap

_VERBS: dict[Does, frozenset[str]] = {
    "read": word_set("read reads cat view views open"),
    "read_many": word_set("read reads cat view"),
    "list": word_set("list lists listing ls tree dir listdir readdir browse"),
    "glob": word_set("glob find finds search searches locate"),
    "grep": word_set("grep rg ripgrep search searches find finds"),
    "stat": word_set("exists exist stat info metadata"),
    "write": word_set("write writes wrote written save saves saved create creates put overwrite w"),
    "append": word_set("append appends appended a"),
    "edit": word_set("edit edits edited replace replaces replaced patch patched substitute modify"),
    "insert": word_set("insert inserts inserted"),
    "replace_lines": word_set("replace replaces edit edits"),
    "move": word_set("move moves moved rename renames renamed mv"),
    "copy": word_set("copy copies copied duplicate cp"),
    "delete": word_set("delete deletes deleted remove removes removed rm unlink erase"),
    "mkdir": word_set("mkdir mkdirs makedirs"),
}
_ROLE_WORDS: dict[Role, frozenset[str]] = {
    "path": word_set(
        "path file filename filepath dir directory dirpath folder source src from old"
    ),
    "paths": word_set("paths files filenames filepaths"),
    "target": word_set("destination dest dst target to new"),
    "text": word_set("content contents text data body code str string"),
    "old": word_set("old search find original before from target pattern needle existing"),
    "new": word_set("new replace replacement after to with updated"),
    "edits": word_set("edits changes replacements"),
    "pattern": word_set("pattern query glob regex search term text keyword"),
    "include": word_set("include glob file files filter"),
    "start": word_set("start offset from first begin line after"),
    "end": word_set("end to last stop"),
    "range": word_set("range lines"),
    "limit": word_set("limit head count max num n lines"),
    "tail": word_set("tail"),
    "depth": word_set("depth levels"),
    "all": word_set("all global"),
    "append": word_set("append"),
    "dry_run": word_set("dry preview dryrun"),
    "recursive": word_set("recursive recurse recursively"),
    "overwrite": word_set("overwrite force"),
    "ignore_case": word_set("insensitive ignore i"),
}
_FILE_WORDS = word_set(
    "file files filename filepath path paths dir directory directories folder fs filesystem editor"
)
_FOLDER_WORDS = word_set("dir dirs directory directories folder folders")
_FETCHING = word_set("get fetch load show display print return returns")
_CONTENT_WORDS = word_set("file files content contents text source code lines")
_COMMANDS = word_set("cat ls rm mv cp mkdir grep glob read write edit multi tree")
# These tools show something other than a file's text, or act on files that are elsewhere.
_OTHER_WORDS = word_set(
    "pdf csv excel image media audio summary outline symbols url upload download share run allowed "
    "git changed modified staged recent diff tests python markdown lint format"
)
_NOT_LINES = word_set("bytes byte chars characters size results")
_SELECTORS = word_set("command cmd action operation op mode")
_SUFFIX = re.compile(r"(?:^|/)[^/@]*\.[a-zA-Z]\w{0,9}$")
_JSON_TYPES = {"string": str, "integer": int, "number": int, "boolean": bool, "array": list}
_MAX_ARGUMENTS = 14


@dataclass
class Usage:
    """All that is known of a tool, or of one command of a tool."""

    tool: str
    calls: list[ToolCall]
    description: str = ""
    schema: dict[str, Json] = field(default_factory=dict)
    """The declared arguments by name."""
    required: list[str] = field(default_factory=list)
    chosen_by: str | None = None
    command: str = ""

    def arguments_of(self, call: ToolCall) -> dict[str, Json]:
        given = call.named_arguments.items()
        return {name: v for name, v in given if v is not None and name != self.chosen_by}

    @cached_property
    def values(self) -> dict[str, list[Json]]:
        """The values of each argument that was declared or passed."""
        found: dict[str, list[Json]] = {name: [] for name in self.schema if name != self.chosen_by}
        for call in self.calls:
            for name, value in self.arguments_of(call).items():
                found.setdefault(name, []).append(value)
        return found

    def type_of(self, name: str) -> type | None:
        if values := self.values[name]:
            return int if type(values[0]) is float else type(values[0])
        declared = as_text([self.schema[name].get(key) for key in ("type", "anyOf")])
        first = re.search("|".join(_JSON_TYPES), declared.replace('"items": {"type": "', "_")[:400])
        return list if '"array"' in declared else _JSON_TYPES[first[0]] if first else None

    def says(self, pattern: str) -> bool:
        about = [as_text(one.get("description", "")) for one in self.schema.values()]
        return bool(re.search(pattern, " ".join([self.description, *about])[:8000], re.IGNORECASE))


@dataclass
class Candidate:
    operation: Operation
    support: int
    """How strongly words suggest it: 3 for the tool's name, 2 its replies, 1 its description."""
    agreement: int = 0
    """How well the arguments' names fit their roles."""


def has_suffix(path: Json) -> bool:
    return is_like_a_path(path) and bool(_SUFFIX.search(path))


def names_something_else(usage: Usage) -> bool:
    """Return whether a tool's name says that it does more than to show files."""
    acts = has_verb(usage.tool) and not suggests_read(usage.tool)
    return acts or not _OTHER_WORDS.isdisjoint(words(usage.tool))


def commands_of(usage: Usage) -> list[Usage]:
    """Split a tool by the argument that picks its operation, if it has one."""
    for name, values in usage.values.items():
        declared = usage.schema.get(name, {}).get("enum")
        choices = [*values, *(declared if isinstance(declared, list) else ())]
        are_words = all(isinstance(v, str) and re.fullmatch(r"\w{1,30}", v) for v in choices)
        has_verbs = are_words and any(
            verbs & {*words(choice)} for choice in {*choices} for verbs in _VERBS.values()
        )
        if not (
            choices and are_words and (_SELECTORS & {*words(name)} or (has_verbs and declared))
        ):
            continue
        omitted = [""] * any(call.named_arguments.get(name) is None for call in usage.calls)
        return [
            Usage(
                usage.tool,
                [call for call in usage.calls if (call.named_arguments.get(name) or "") == command],
                usage.description,
                usage.schema,
                usage.required,
                name,
                command,
            )
            for command in dict.fromkeys([*omitted, *choices])
        ]
    return [usage]


def candidates_for(usage: Usage) -> list[Candidate]:
    """Return the operations that a tool's arguments allow, the best supported first."""
    found = []
    for does in NEEDS if len(usage.values) <= _MAX_ARGUMENTS else ():
        support = _support(usage, does)
        if support < 3 and not usage.calls:
            continue
        fitting = [
            Candidate(operation, support, agreement)
            for agreement, roles in sorted(_role_choices(usage, does), key=lambda one: -one[0])[:6]
            if (operation := _operation(usage, does, roles))
            and (usage.calls or agreement >= len(NEEDS[does]))
        ]
        found += fitting[:2]
    return sorted(found, key=lambda one: (-one.support, -one.agreement))


def _support(usage: Usage, does: Does) -> int:
    name, command = words(usage.tool), words(usage.command)
    sentence = words(re.split(r"[.\n]", usage.description.strip())[0][:200])
    is_about_files = {*name[-2:]} <= _COMMANDS or not _FILE_WORDS.isdisjoint(
        [*name, *sentence, *(word for argument in usage.values for word in words(argument))]
    )
    if not is_about_files or not _OTHER_WORDS.isdisjoint(name):
        return 0
    if command and any(_is_named(other, command) for other in _VERBS):
        is_for_text = does in ("write", "append") or {"w", "a"}.isdisjoint(command)
        return 3 * (_is_named(does, command) and is_for_text)
    if any(_is_named(other, name) for other in _VERBS):
        return 3 * _is_named(does, name)
    replies = [words(as_text(call.result)[:60])[:4] for call in usage.calls[:10]]
    if does not in READING and any(_is_named(does, reply) for reply in replies):
        return 2
    return int(_is_named(does, sentence[:1] + sentence[1:6] * (does in READING or does == "mkdir")))


def _is_named(does: Does, name: tuple[str, ...]) -> bool:
    own = set(name) - ({"a", "w"} if len(name) > 1 else set())
    if own & {"create", "creates", "created", "make", "new"} and own & _FOLDER_WORDS:
        return does == "mkdir"
    if (
        does == "list"
        and own & {"dir"}
        and any(own & _VERBS[d] for d in ("delete", "move", "copy"))
    ):
        return False
    if own & _FOLDER_WORDS and own & (_VERBS["read"] | _FETCHING) and not own & {"file", "files"}:
        return does == "list"
    if does in ("read", "read_many") and own & _FETCHING and name[-1] in _CONTENT_WORDS:
        return True
    if does == "write" and own & {"update", "set"} and name[-1] in _CONTENT_WORDS:
        return True
    return bool(own & _VERBS[does]) and not (does == "write" and own & _VERBS["append"])


def _role_choices(usage: Usage, does: Does) -> Iterator[tuple[int, dict[Role, str]]]:
    """Yield each way to fill an operation's roles, with how well the names agree."""
    needs: tuple[Role, ...] = NEEDS[does]
    if does == "edit":
        for name, keys in _lists_of_objects(usage):
            texts = [key for key in keys if not _agreement("all", key) > 0]
            flags: dict[Role, str] = {}
            for key in (key for key in keys if key not in texts):
                flags["all"] = key
            for path in (one for one in usage.values if _fits(usage, one, "path")):
                for old, new in permutations(texts, 2) if len(texts) == 2 else ():
                    roles: dict[Role, str] = {"path": path, "edits": name, "old": old, "new": new}
                    yield sum(map(_agreement, roles, roles.values())), roles | flags
    variants = [needs]
    if "path" in MAY_HAVE.get(does, ()):
        variants.insert(0, ("path", *needs))
    for wanted in variants:
        usable = [name for name in usage.values if any(_fits(usage, name, r) for r in wanted)]
        for names in permutations(usable[:7], len(wanted)):
            if all(map(_fits, [usage] * len(names), names, wanted)):
                yield sum(map(_agreement, wanted, names)), dict(zip(wanted, names, strict=True))


def _lists_of_objects(usage: Usage) -> Iterator[tuple[str, list[str]]]:
    for name, values in usage.values.items():
        items = [item for value in values if isinstance(value, list) for item in value]
        declared = usage.schema.get(name, {}).get("items")
        if isinstance(declared, dict) and isinstance(declared.get("properties"), dict):
            items.insert(0, declared["properties"])
        if items and all(isinstance(item, dict) for item in items):
            yield name, list(dict.fromkeys(key for item in items for key in item))


def _fits(usage: Usage, name: str, role: Role) -> bool:
    if usage.type_of(name) is not TYPES[role] or {"id", "ids"} & {*words(name)}:
        return False
    values = usage.values[name]
    if role == "paths":
        values = [path for value in values if isinstance(value, list) for path in value]
    elif role not in ("path", "target"):
        return not (is_comment(name) and _agreement(role, name) <= 0)
    paths = [value for value in values if value != ""]
    is_named = _agreement(role, name) > 0
    is_shown = any(has_suffix(path) or path == "." or "/" in str(path) for path in paths)
    return (is_named or is_shown) and sum(map(is_like_a_path, paths)) >= 0.9 * len(paths)


def _agreement(role: Role, name: str) -> int:
    own = set(words(name))
    if role == "start" and own & _ROLE_WORDS["end"]:
        return -1
    if role == "path" and own & {"pattern", "glob", "text", "content", "str", "string", "new"}:
        return -1
    if role == "text" and own & {"old", "path"}:
        return -1
    return int(bool(own & _ROLE_WORDS[role]))


def _operation(usage: Usage, does: Does, roles: dict[Role, str]) -> Operation | None:
    """Return the operation with its optional roles filled, if it covers most calls."""
    roles, defaults, ignores = dict(roles), {}, []
    for name in usage.values:
        default = usage.schema.get(name, {}).get("default")
        if name not in roles.values():
            free = [
                role for role in MAY_HAVE.get(does, ()) if role not in {*roles, "path", "edits"}
            ]
            named = [r for r in free if _agreement(r, name) > 0 and usage.type_of(name) is TYPES[r]]
            if named and _NOT_LINES.isdisjoint(words(name)):
                roles[named[0]] = name
            elif is_comment(name) or {"explanation", "description", "encoding"} & {*words(name)}:
                ignores.append(name)
            elif name in usage.required and not usage.calls:
                return None
            elif default is None and usage.type_of(name) in (bool, list):
                default = False if usage.type_of(name) is bool else []
        is_plain = not isinstance(default, str) or re.fullmatch(r"[\w.*-]{0,20}", default)
        is_idle = name in roles.values() and default in (False, [], ".") and default is not None
        if default is not None and name not in ignores and is_plain and not is_idle:
            defaults[name] = default
    operation = Operation(does=does, arguments=roles, defaults=defaults, ignores=ignores)
    covered = 0
    for call in usage.calls[:50]:
        try:
            operation.request(usage.arguments_of(call))
            covered += 1
        except Gap:
            pass
    return operation if covered * 2 >= len(usage.calls[:50]) else None


def described_behaviour(usage: Usage, operation: Operation) -> dict[str, Json]:
    """Return the settings that a tool's description, or the usual meaning of its name, gives."""
    does, name = operation.does, {*words(usage.tool), *words(usage.command)}
    found: dict[str, Json] = {}
    if does == "edit":
        if "regex" in name or usage.says(r"(?<!not )(?<!not a )(?:regex|regular expression)"):
            found["matches"] = ["regex"]
        if "all" in operation.arguments or usage.says(r"unique|exactly (?:once|one)|only once"):
            found["several"] = "refuse"
        elif usage.says(r"first (?:occurrence|match|instance)"):
            found["several"] = "first"
        elif usage.says(r"(?:all|every) (?:occurrence|match|instance)"):
            found["several"] = "all"
    if does in ("write", "append", "mkdir", "move", "copy") and usage.says(
        r"creat\w+ (?:\w+ ){0,3}(?:parent|nested|missing|intermediate) (?:dir|folder)"
        r"|(?:dir\w+|folders?) (?:\w+ ){0,2}(?:created|as needed|if needed)"
    ):
        found["makes_folders"] = True
    if does in ("write", "move", "copy", "mkdir") and "overwrite" not in operation.arguments:
        if usage.says(r"exists[^.]{0,40}(?:fail|error)|(?:fail|cannot be used)[^.]{0,60}exists"):
            found["overwrites"] = False
        elif usage.says("overwrit|succeed silently") or (
            does == "write" and "create" not in name and not usage.says(r"\bnew file")
        ):
            found["overwrites"] = True
    start = {*words(operation.arguments.get("start", ""))}
    if does == "insert":
        is_after = "after" in start or usage.says(r"\bafter\b") or start == {"insert", "line"}
        found |= {"first_line": 0} if is_after else {}
    elif usage.says(r"\b(?:0|zero)[- ](?:based|indexed)"):
        found["first_line"] = 0
    elif (
        "range" in operation.arguments
        or usage.says(r"\b(?:1|one)[- ](?:based|indexed)")
        or does == "replace_lines"
    ):
        found["first_line"] = 1
    return (
        found
        if "start" in operation.arguments or "range" in operation.arguments
        else {key: value for key, value in found.items() if key != "first_line"}
    )
