"""What an operation came to, and the values that a tool's reply may mention."""

import difflib
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from afterrun.model.values import Json
from afterrun.replay.simulators.files.settings import ACCEPTED, Case, Operation, Request
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import NotKnown, Tree
from afterrun.replay.simulators.files.wording import Guess, fill
from afterrun.replay.simulators.protocol import Answer

_MAX_DIFFED_LINES = 2000
_USUAL_WORDS: dict[Case, str] = {
    "missing": "Error: no such file or directory: {path}",
    "no_folder": "Error: the parent directory does not exist",
    "is_folder": "Error: {path} is a directory",
    "not_folder": "Error: {path} is not a directory",
    "exists": "Error: the destination already exists",
    "not_empty": "Error: the directory is not empty",
    "no_match": "Error: the text to replace was not found in {path}",
    "several": "Error: the text to replace occurs {count} times in {path}, and must be unique",
    "unread": "Error: read {path} before changing it",
    "out_of_range": "Error: {path} has no such line",
    "dry_run": "Nothing was changed. This is what would be:\n{diff}",
}
_USUAL_REPLIES = {
    **dict.fromkeys(("list", "glob", "grep", "read_many"), "{entries}"),
    "read": "{text}",
    "stat": "{path} exists",
    "move": "Moved {path} to {target}",
    "copy": "Copied {path} to {target}",
    "delete": "Deleted {path}",
    "mkdir": "Created {path}",
}
_TELLS_IF_NEW = re.compile(r"creat|\bnew\b|updat|overwr|replac", re.IGNORECASE)


@dataclass
class Result:
    case: Case
    values: dict[str, Json] = field(default_factory=dict)
    is_estimate: bool = False
    """Whether it presumes something that no trace showed."""


def answer_for(operation: Operation, result: Result, others: Iterable[Operation] = ()) -> Answer:
    """Return a result in the tool's words.

    Words that were never recorded are an estimate. A refusal is then worded as one of the `others`
    words it, if any does.
    """
    case, replies, is_sure = result.case, operation.replies, not result.is_estimate
    refused = case not in ACCEPTED and operation.does != "stat"
    if refused and case not in {*replies, *operation.errors}:
        alike = [o for o in others if case in {*o.replies, *o.errors} and o.does != "stat"]
        if alike:
            return answer_for(alike[0], replace(result, is_estimate=True))
    if case in operation.errors:
        text, unsure = fill(operation.errors[case], result.values)
        estimated = [""] if unsure or not is_sure else []
        return Answer(error=str(text), estimated=estimated, refused=True)
    if case in replies:
        template = replies[case]
    elif case in ACCEPTED and (like := [c for c in ("ok", "created", "all") if c in replies]):
        template = replies[like[0]]
        is_sure &= _is_worded_alike(operation, case, template)
    else:
        usual = _USUAL_REPLIES.get(operation.does or "", "Updated {path}")
        template, is_sure = _USUAL_WORDS.get(case, usual), False
        if operation.does == "stat" and isinstance(known := [*replies.values(), ""][0], bool):
            template, is_sure = (case in ACCEPTED) == (known or "missing" in replies), True
        elif refused and operation.errors:
            return Answer(None, fill(template, result.values)[0], estimated=[""], refused=True)
    reply, unsure = fill(template, result.values)
    return Answer(reply, estimated=unsure if is_sure else [""], refused=refused)


def _is_worded_alike(operation: Operation, case: Case, template: Json) -> bool:
    if case == "part":
        return operation.line is not None and template == "{text}"
    if case == "empty":
        return operation.does == "read" and operation.line is None
    return case in ("ok", "created") and not _TELLS_IF_NEW.search(str(template))


def values_of(tree: Tree, request: Request) -> dict[str, Json]:
    """Return what any reply may repeat of a request."""
    passed: dict[str, Json] = {str(role): value for role, value in request.items()}
    values = {str(role): passed[role] for role in ("path", "target", "pattern") if role in passed}
    for role, name in (("path", "absolute"), ("target", "absolute_target")):
        if role == "path" or role in passed:
            given = passed.get(role, ".")
            try:
                key = tree.key(given, "")
                values |= {"relative": key or "."} if role == "path" else {}
                values[name] = tree.absolute(key)
            except (NotKnown, OSError):
                values[name] = Guess(given)
    values.setdefault("path", ".")
    values["base"] = posixpath.basename(values["path"].rstrip("/"))
    return values | {role: passed[role] for role in ("old", "new") if role in passed}


def sizes_of(text: str | None) -> dict[str, Json]:
    """Return a text's sizes. `size` is for a count that may be of bytes or of characters."""
    if text is None:
        return {}
    count = len(text.encode(errors="replace"))
    size = count if text.isascii() else Guess(count)
    return {"size": size, "bytes": count, "characters": len(text), "lines": len(lines_of(text))}


def diffs_of(before: str, after: str, is_known: bool = True) -> dict[str, Json]:
    """Return the hunks of a change: `diff` as GNU and Python write them, `patch` as jsdiff does."""
    return {
        "diff": partial(_hunks, before, after, 3, is_known),
        "patch": partial(_hunks, before, after, 4, is_known),
        "snippet": partial(_snippet, before, after),
    }


def _snippet(before: str, after: str) -> Guess:
    """Return the numbered lines around the start of a change."""
    at = posixpath.commonprefix([before, after]).count("\n")
    lines = list(enumerate(lines_of(after), 1))[max(at - 4, 0) : at + 8]
    return Guess("".join(f"{number:6}\t{line}\n" for number, line in lines))


def _hunks(before: str, after: str, context: int, is_known: bool) -> Json:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after))
    if max(len(old), len(new)) > _MAX_DIFFED_LINES:
        return Guess("")
    lines = list(difflib.unified_diff(old, new, n=context))[2:]
    if context == 4:
        lines = [re.sub(r"(?<=[-+])(\d+) ", r"\1,1 ", x) if x[0] == "@" else x for x in lines]
    ended = "".join(x if x[-1] == "\n" else f"{x}\n\\ No newline at end of file\n" for x in lines)
    # Two algorithms may align the same change differently if a changed line also occurs elsewhere.
    is_plain = not any(x[1:] in (new if x[0] == "-" else old) for x in lines if x[0] in "+-")
    is_ended = context == 4 or all(line[-1] == "\n" for line in lines)
    return ended if is_known and is_plain and is_ended else Guess(ended)
