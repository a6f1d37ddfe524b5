"""Takes one call of a file tool through a tree: to answer it, or to believe its real result."""

import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from afterrun.model.result_texts import NOT_FOUND
from afterrun.model.tool_status import assess_call, may_have_acted
from afterrun.model.transcript import ToolCall, reply_of
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.files import finding, reading, writing
from afterrun.replay.simulators.files.listings import listing_in
from afterrun.replay.simulators.files.results import Result, values_of
from afterrun.replay.simulators.files.settings import ACCEPTED, READING, Case, Operation, Request
from afterrun.replay.simulators.files.tree import NotKnown, Tree
from afterrun.replay.simulators.files.wording import UNKNOWN, fill, fits, has
from afterrun.replay.simulators.records.gaps import Gap

_READERS = {"read": reading.read, "read_many": reading.read_many, "stat": reading.stat}
_ERROR = re.compile(
    r"\W*(?:tool_use_error\W*)?(?:\w*(?:error|exception)\b|failed|cannot|can't|could not|unable"
    r"|invalid|access denied|permission denied|E[A-Z]{4,8}:)",
    re.IGNORECASE,
)
_CASE_WORDS: dict[Case, str] = {
    "unread": r"not been read|read (?:it|the file) first|must read",
    "several": r"multiple|not unique|more than on|ambiguous"
    r"|\b(?:[2-9]|\d\d+) (?:times|matches|occ)|\b(?:one|once)\b.{0,30}\bfound (?:[2-9]|\d\d)",
    "no_match": r"\bfound (?:0|none)\b|\b0 (?:times|matches|occ)|did not appear"
    r"|no (?:exact )?match|find (?:an )?exact"
    r"|(?:string|text|old_?\w*|snippet|pattern|content)\b[^/]*not (?:be )?found",
    "exists": r"already exists|file exists|eexist",
    "is_folder": r"is a (?:directory|folder)|eisdir|not a file",
    "not_folder": r"not a (?:directory|folder)|enotdir",
}
_DONE_WORDS = (
    r"ok\b|done|success|(?:replac|edit|updat|creat|appli|sav|mov|delet|remov)ed|wrote|made"
)
_DONE = re.compile(rf"\W*(?:{_DONE_WORDS})", re.IGNORECASE)
_MAY_BE_DONE = re.compile(rf"{_DONE_WORDS}|chang|patch|modif|writ|true|@@|^\W*(?:null)?$", re.I)
_NONE_REPLACED = re.compile(r"\b0 (?:occurrence|replacement|match|instance)")
_MAX_REFUSAL = 600

Status = Literal["ok", "refused", "unclear"]


def perform(
    tree: Tree, operation: Operation, request: Request, read: Container[str] | None = None
) -> list[tuple[Tree, Result]]:
    """Return each tree that a request may lead to, the likeliest first, with its result."""
    if operation.does in READING:
        try:
            found = [
                (tree, _READERS.get(operation.does or "", finding.find)(tree, operation, request))
            ]
        except OSError as error:
            if error.errno not in writing.CASES:
                raise Gap(f"the tool was never seen to meet this error: {error.strerror}") from None
            found = [(tree, Result(writing.CASES[error.errno]))]
    else:
        found = [
            (after, result) for after, result, _ in writing.write(tree, operation, request, read)
        ]
    for _, result in found:
        result.values = values_of(tree, request) | result.values
    return found


def for_path(tree: Tree, operation: Operation, request: Request) -> Operation:
    """Return the operation for what is at a request's path, for a tool that also lists folders."""
    if operation.on_folder is not None:
        with suppress(NotKnown, OSError):
            if tree.node(tree.key(request["path"], "")).kind == "folder":
                return operation.on_folder
    return operation


def give_up(tree: Tree, request: Request | None, reason: str) -> None:
    """Note that a write may or may not have happened. Without a request, it may be anywhere."""
    if request is None:
        tree.lose_track(reason)
        return
    try:
        for path in filter(None, (request.get("path"), request.get("target"))):
            if not (key := tree.key(path, "")):
                raise NotKnown(key, "path")
            tree.forget(key)
    except (NotKnown, OSError):
        tree.lose_track(reason)


@dataclass
class Seen:
    """What a real call came to, and how that compares with what the tree led to expect."""

    case: Case | None
    values: dict[str, Json] = field(default_factory=dict)
    agrees: bool | None = None
    undecided: list[str] = field(default_factory=list)
    """The settings that would have made a difference."""


def observe(tree: Tree, operation: Operation, request: Request, call: ToolCall) -> Seen:
    """Learn from a real call, and apply its effect."""
    status = status_of(operation, request, call)
    try:
        if operation.does in READING:
            seen = _observe_read(tree, operation, request, call, status)
        else:
            seen = _observe_write(tree, operation, request, call, status)
    except (Gap, NotKnown, OSError):
        seen = Seen(None)
        if operation.does not in READING and status != "refused":
            give_up(tree, request, f"it is not known what {call.name} did")
    seen.values = values_of(tree, request) | seen.values
    return seen


def status_of(operation: Operation, request: Request, call: ToolCall) -> Status:
    """Return whether a real call worked. A file's text may well sound like an error."""
    if not call.answered:
        return "unclear"
    is_read = operation.does in READING
    if call.error is not None:
        return "unclear" if not is_read and _was_cut_short(call) else "refused"
    if operation.does == "edit" and _NONE_REPLACED.search(as_text(call.result)[:80]):
        return "refused"
    if case := _case_by_wording(operation, request, call):
        return "ok" if case in ACCEPTED else "refused"
    reply = call.result
    if isinstance(reply, dict) and len(reply) == 1 and "error" not in reply:
        [reply] = reply.values()
    if operation.does == "stat" and _says_no(reply):
        return "refused"
    if operation.does in ("list", "glob", "grep") and not _ERROR.match(as_text(reply)[:80]):
        listing = listing_in(call.result, operation.does == "grep")
        if listing and (listing.entries or not re.search("exist|such", as_text(reply))):
            is_sentence = len(listing.entries) == 1 and NOT_FOUND.search(as_text(reply).lower())
            return "refused" if is_sentence else "ok"
    if isinstance(reply, str):
        first = reply.partition("\n")[0][:_MAX_REFUSAL]
        if is_read and ("\n" in reply or len(reply) > _MAX_REFUSAL):
            return "refused" if _ERROR.match(first) and request.get("path", "\0") in first else "ok"
        own = first.replace(request.get("path") or "\0", "").lower()
        if not is_read and _DONE.match(first):
            return "ok"
        if _ERROR.match(first) or _case_by_words(own):
            return "unclear" if not is_read and _was_cut_short(call) else "refused"
        if is_read and len(own) == len(first):
            return "ok"
    elif is_read and not (isinstance(reply, dict) and len(reply) < 6):
        return "ok"
    if assess_call(call).status == "refused" and "@@ -" not in as_text(reply):
        return "unclear" if not is_read and _was_cut_short(call) else "refused"
    # Until its wording is learned, a reply is taken for a success unless it sounds otherwise.
    is_new = ACCEPTED & operation.replies.keys() and assess_call(call).status != "ok"
    return "unclear" if is_new and not is_read else "ok"


def _says_no(reply: Json) -> bool:
    if isinstance(reply, dict):
        return any(value is False and "exist" in key.lower() for key, value in reply.items())
    return reply is False or reply in ("False", "no", "No")


def _was_cut_short(call: ToolCall) -> bool:
    said = as_text(reply_of(call))[:_MAX_REFUSAL].lower()
    return may_have_acted(ToolCall(call.name, error=said)) and not _case_by_words(said)


def _case_by_wording(operation: Operation, request: Request, call: ToolCall) -> Case | None:
    """Return the case whose learned wording a reply has. The longest wording counts."""
    own = {name: f"{{{name}}}" for name in ("text", "entries")}
    own |= {role: request[role] for role in ("path", "target") if role in request}
    fitting = [
        (len(re.sub(r"\{[\w?]+\}", "", as_text(template))), case)
        for case, template in (operation.errors if call.error else operation.replies).items()
        if template not in (UNKNOWN, "{text}", "{text}\n", "{entries}", "{entries}\n")
        and not (has(template, "text") and operation.does in READING)
        and not any(has(template, name) for name in ("entries", "files", "json"))
        and fits(template, reply_of(call))
        and (
            has(template, "?") or fill(template, own)[1] or fill(template, own)[0] == reply_of(call)
        )
    ]
    return max(fitting)[1] if fitting else None


def _case_by_words(said: str) -> Case | None:
    found = (case for case, words in _CASE_WORDS.items() if re.search(words, said))
    return next(found, "missing" if NOT_FOUND.search(said) else None)


def _refusal_case(operation: Operation, request: Request, call: ToolCall) -> Case | None:
    said = as_text(reply_of(call))[:_MAX_REFUSAL]
    for role in ("path", "target", "old"):
        said = said.replace(request.get(role) or "\0", "_") if request.get(role) != "." else said
    by_wording = _case_by_wording(operation, request, call)
    is_false = operation.does == "stat" and _says_no(call.result)
    return _case_by_words(said.lower()) or by_wording or ("missing" if is_false else None)


def _observe_read(
    tree: Tree, operation: Operation, request: Request, call: ToolCall, status: Status
) -> Seen:
    key = tree.key(request.get("path") or ".", "")
    if status == "unclear":
        return Seen(None)
    if status == "refused":
        case = _refusal_case(operation, request, call)
        if key and operation.does != "read_many":
            # Some tools say the same of a path that is missing and of one of the wrong kind.
            is_file_tool, node = operation.does in ("read", "stat"), tree.node(key)
            if case == "missing" and node.kind == ("folder" if operation.does == "read" else None):
                case = "is_folder"
            elif case == "missing" and node.kind == "file" and not is_file_tool:
                case = "not_folder"
            elif case == "missing":
                tree.learn_kind(key, "absent")
            elif case == "is_folder" and "not a file" not in as_text(reply_of(call)):
                tree.learn_kind(key, "folder")
        return Seen(case)
    if operation.on_folder is not None and shows_a_folder(call.result):
        finding.absorb_listing(tree, operation.on_folder, request, call.result)
    elif operation.does == "read":
        reading.absorb_read(tree, operation, request, call.result)
        is_open = operation.first_line is None and request.keys() & {"start", "end", "range"}
        return Seen("ok", undecided=["first_line"] if is_open else [])
    elif operation.does == "read_many":
        reading.absorb_read_many(tree, operation, request, call.result)
    elif operation.does == "stat":
        tree.learn_kind(key, "present")
    else:
        finding.absorb_listing(tree, operation, request, call.result)
    return Seen("ok")


def shows_a_folder(reply: Json) -> bool:
    """Return whether a tool that numbers the lines of files has listed a folder instead."""
    is_numbered = isinstance(reply, str) and reading.numbered_block(reply) is not None
    return not is_numbered and bool((listing := listing_in(reply)) and listing.entries)


def _observe_write(
    tree: Tree, operation: Operation, request: Request, call: ToolCall, status: Status
) -> Seen:
    if status == "unclear":
        raise Gap("its reply does not say whether it worked")
    possible = list(writing.write(tree, operation, request))
    undecided = list(dict.fromkeys(name for *_, assumed in possible for name in assumed))
    fitting = [(t, r) for t, r, _ in possible if (r.case in ACCEPTED) == (status == "ok")]
    if status == "refused":
        case = _refusal_case(operation, request, call)
        if fitting and case != "unread":
            return Seen(fitting[0][1].case, fitting[0][1].values, True, undecided)
        is_open = case == "unread" or possible[0][1].is_estimate
        if is_open and case == "missing" and operation.does == "delete":
            tree.learn_kind(tree.key(request["path"], ""), "absent")
        # Only the state can tell which of its paths or texts a write did not find.
        named = None if case == "missing" and operation.does != "delete" else case
        return Seen(named, agrees=None if is_open else False, undecided=undecided)
    if not fitting and operation.does == "edit" and not _MAY_BE_DONE.search(as_text(call.result)):
        # The edit cannot have worked, and nothing in the reply says that it did.
        return Seen(possible[0][1].case, possible[0][1].values, None, undecided)
    if not fitting:
        _force(tree, operation, request, call.name)
        return Seen("ok", agrees=False, undecided=undecided)
    after, result = fitting[0]
    is_checked = operation.does == "edit" and tree.node(tree.key(request["path"], "")).text
    if any(other.written != after.written for other, _ in fitting):
        tree.edit_unread(tree.key(request["path"], ""), ("unknown", as_text(call.arguments)))
        return Seen(result.case, undecided=undecided)
    tree.restore(after)
    return Seen(result.case, result.values, True if is_checked else None, undecided)


def _force(tree: Tree, operation: Operation, request: Request, tool: str) -> None:
    """Apply a write that was accepted, although the tree or the settings say that it is not."""
    lenient = operation.model_copy(update=dict.fromkeys(("makes_folders", "overwrites"), True))
    after, result, _ = next(writing.write(tree, lenient, request))
    if result.case in ACCEPTED:
        tree.restore(after)
    else:
        give_up(tree, request, f"it is not known what {tool} did")
