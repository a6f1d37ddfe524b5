"""The operations that change files.

Where tools differ and the settings do not say what this one does, every possibility is followed.
"""

import errno
import posixpath
import re
from collections.abc import Container, Iterator

from afterrun.model.values import Json
from afterrun.replay.simulators.files import json_files
from afterrun.replay.simulators.files.results import Result, diffs_of, sizes_of
from afterrun.replay.simulators.files.settings import Case, Operation, Request
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import MAX_TEXT, Kind, NotKnown, Tree, failure, join
from afterrun.replay.simulators.files.wording import Guess
from afterrun.replay.simulators.records.gaps import Gap

CASES: dict[int | None, Case] = {
    errno.ENOENT: "missing",
    errno.EISDIR: "is_folder",
    errno.ENOTDIR: "not_folder",
    errno.EEXIST: "exists",
    errno.ENOTEMPTY: "not_empty",
}


class _Undecided(Exception):
    def __init__(self, setting: str) -> None:
        self.setting = setting


class _Refused(Exception):
    def __init__(self, case: Case, **values: Json) -> None:
        self.result = Result(case, values)


def possibilities(operation: Operation, setting: str) -> list[Json]:
    """Return the values that a setting may have, the most common first."""
    if setting == "several":
        return ["first", "all"] if operation.several else ["refuse", "first", "all"]
    if setting == "first_line":
        return [0, 1] if operation.does == "insert" else [1, 0]
    is_usual = setting == "makes_folders" and operation.does not in ("move", "copy")
    return [is_usual, not is_usual]


def write(
    tree: Tree, operation: Operation, request: Request, read: Container[str] | None = None
) -> Iterator[tuple[Tree, Result, dict[str, Json]]]:
    """Yield each tree that a request may lead to, with the result and the settings it assumes.

    `read` holds the keys that the agent has read. The given tree is not changed.
    """
    writer = _Writer(tree.snapshot(), operation, request)
    try:
        if operation.must_read and read is not None and writer.is_unread(read):
            # It may have been read before the task began.
            yield tree, Result("unread", is_estimate=True), {}
        result = getattr(writer, operation.does or "")()
        result.is_estimate |= writer.presumes
        yield writer.tree, result, {}
    except _Undecided as undecided:
        for value in possibilities(operation, undecided.setting):
            assumed = {undecided.setting: value}
            for after, result, more in write(tree, operation.model_copy(update=assumed), request):
                yield after, result, assumed | more
    except _Refused as refusal:
        yield tree, refusal.result, {}
    except OSError as error:
        if error.errno not in CASES:
            raise Gap(f"the tool was never seen to meet this error: {error.strerror}") from None
        yield tree, Result(CASES[error.errno]), {}


class _Writer:
    """Carries out one request. There is a method for each value of `does`."""

    def __init__(self, tree: Tree, operation: Operation, request: Request) -> None:
        self.tree, self._operation, self._request = tree, operation, request
        self.presumes = False

    @property
    def _key(self) -> str:
        return self.tree.key(self._request["path"], "")

    def is_unread(self, read: Container[str]) -> bool:
        return self.tree.node(self._key).exists and self._key not in read

    def write(self) -> Result:
        if self._request.get("append"):
            return self.append()
        node, text = self.tree.node(self._key), self._request["text"]
        if node.kind in ("file", "present") and not self._overwrites():
            raise _Refused("exists")
        self._need_folder(self._key)
        self.tree.write(self._key, text, parents=True)
        if node.kind == "unseen":
            is_worded = "created" in self._operation.replies
            self.presumes |= is_worded or not self._operation.overwrites
        before = "" if node.kind == "absent" else node.text
        values = sizes_of(text) | diffs_of(before or "", text, before is not None) | {"text": text}
        return Result("ok" if node.exists else "created", values)

    def append(self) -> Result:
        self._need_folder(self._key)
        self.presumes |= self._operation.does == "append" and not self.tree.node(self._key).exists
        self.tree.append(self._key, self._request["text"], parents=True)
        case: Case = "appended" if self._request.get("append") else "ok"
        return Result(case, sizes_of(self._request["text"]))

    def edit(self) -> Result:
        edits, before = self._request["edits"], self._text()
        if any(not edit["old"] for edit in edits):
            raise Gap("tools differ in what they do when the text to replace is empty")
        is_plain = not any(
            re.search(r"[][\\.^$*+?{}()|]", e["old"]) or "\\" in e["new"] for e in edits
        )
        if "regex" in self._operation.matches and not is_plain:
            raise Gap("edits by a regular expression are not simulated")
        if before is None:
            result = self._edit_unread(edits)
        else:
            after, count = before, 0
            for edit in edits:
                after, made = self._replaced(after, edit)
                count += made
            if not self._request.get("dry_run"):
                self.tree.write(self._key, after)
            values = {"count": count} | sizes_of(after) | diffs_of(before, after)
            result = Result("ok", values, is_estimate=after == before)
        if self._request.get("dry_run"):
            result.case = "dry_run"
        elif self._request.get("all"):
            result.case = "all"
        return result

    def _replaced(self, text: str, edit: Request) -> tuple[str, int]:
        old, new = edit["old"], edit["new"]
        if not (count := text.count(old)):
            if f"\n{_unindented(old)}\n" in f"\n{_unindented(text)}\n":
                raise Gap("the text differs only in white space, which some tools overlook")
            raise _Refused("no_match", old=old, new=new, count=0)
        how = "all" if edit.get("all") or count == 1 else self._setting("several")
        if how == "refuse":
            raise _Refused("several", old=old, new=new, count=count)
        count = count if how == "all" else 1
        if len(text) + count * (len(new) - len(old)) > MAX_TEXT:
            raise failure(errno.EFBIG, self._key)
        return text.replace(old, new, count), count

    def _edit_unread(self, edits: list[Request]) -> Result:
        self.presumes = True
        for edit in [] if self._request.get("dry_run") else edits:
            old, new, guess = edit["old"], edit["new"], self.tree.node(self._key).guess
            is_every = edit.get("all") or self._operation.several in ("refuse", "all")
            if guess is not None:
                if json_files.lacks(guess, old):
                    raise _Refused("no_match", old=old, new=new, count=0)
                count = guess.count(old)
                if count > 1 and self._operation.several == "refuse" and not edit.get("all"):
                    raise _Refused("several", old=old, new=new, count=count)
                if count * len(new) > MAX_TEXT:
                    raise failure(errno.EFBIG, self._key)
                guess = json_files.replaced(guess, old, new, bool(edit.get("all")))
            if old != new:
                kind = "replace_every" if is_every else "replace"
                self.tree.edit_unread(self._key, (kind, old, new), guess)
        old, new = ("".join(f"{edit[role]}\n" for edit in edits) for role in ("old", "new"))
        made = Guess(1) if any(edit.get("all") for edit in edits) else len(edits)
        return Result("ok", {"count": made} | diffs_of(old, new, is_known=False))

    def insert(self) -> Result:
        at = self._request["start"] - self._setting("first_line")
        return self._splice("insert", at, at)

    def replace_lines(self) -> Result:
        first = self._setting("first_line")
        end = self._request["end"] - first + 1
        return self._splice("lines", self._request["start"] - first, end)

    def _splice(self, kind: str, start: int, end: int) -> Result:
        before, text = self._text(), self._request["text"]
        if before is None:
            self.tree.edit_unread(self._key, (kind, str(start), str(end), text))
            return Result("ok", is_estimate=True)
        lines = lines_of(before)
        if not 0 <= start <= end <= len(lines):
            raise Gap("tools differ in what they do with a line that the file does not have")
        lines[start:end] = lines_of(text) or ([""] if kind == "insert" else [])
        after = "\n".join(lines) + ("\n" if before.endswith("\n") or not before else "")
        self.tree.write(self._key, after)
        values = {"first": self._request["start"], "last": self._request.get("end", "")}
        return Result("ok", values | sizes_of(text) | diffs_of(before, after))

    def move(self) -> Result:
        self.tree.move(self._key, self._target(), parents=True)
        return Result("ok")

    def copy(self) -> Result:
        if self.tree.node(self._key).kind == "folder":
            raise Gap("tools differ in whether they copy a folder")
        self.tree.copy(self._key, self._target(), parents=True)
        return Result("ok")

    def _target(self) -> str:
        has_suffix = "." in posixpath.basename(self._key)[1:]
        self._presume("file" if has_suffix else "present")
        target = self.tree.key(self._request["target"], "")
        there = self.tree.node(target)
        if there.exists and not self._overwrites():
            raise _Refused("exists")
        is_meant_as_folder = has_suffix and "." not in posixpath.basename(target)
        if there.kind == "folder" or (there.kind == "present" and is_meant_as_folder):
            target = join(target, posixpath.basename(self._key))
        elif self._request["target"].endswith("/") or (
            is_meant_as_folder and there.kind == "unseen"
        ):
            raise Gap("it is not known whether the destination is a folder")
        self.presumes |= there.kind == "unseen" and not self._operation.overwrites
        self._need_folder(target)
        return target

    def delete(self) -> Result:
        self._presume("present")
        kind, has_suffix = self.tree.node(self._key).kind, "." in posixpath.basename(self._key)[1:]
        if kind == "present" and not (has_suffix or self._operation.deletes_folders):
            raise NotKnown(self._key, "path")
        if kind == "folder":
            if "recursive" in self._operation.arguments and not self._request.get("recursive"):
                raise _Refused("is_folder")
            if not self._request.get("recursive") and not self._setting("deletes_folders"):
                raise _Refused("is_folder")
        self.tree.delete(self._key, recursive=True)
        return Result("ok")

    def mkdir(self) -> Result:
        if self.tree.node(self._key).kind == "folder" and not self._overwrites():
            raise _Refused("exists")
        self._need_folder(self._key)
        self.tree.mkdir(self._key, parents=True, exist_ok=True)
        return Result("ok")

    def _text(self) -> str | None:
        self._presume("file")
        node = self.tree.node(self._key)
        if node.kind == "folder":
            raise _Refused("is_folder")
        return node.text

    def _presume(self, kind: Kind) -> None:
        """Presume that a path which was never seen exists, since the agent acts on it."""
        node = self.tree.node(self._key)
        if node.kind == "absent":
            raise _Refused("missing")
        self.presumes |= node.kind == "unseen"
        if node.kind in ("unseen", "present"):
            self.tree.learn_kind(self._key, kind)

    def _need_folder(self, key: str) -> None:
        parent = self.tree.node(posixpath.dirname(key))
        is_far = key.startswith("/") and key.split("/")[1] != f"{self.tree.root}/".split("/")[1]
        if is_far and parent.kind == "unseen":  # many tools keep to the agent's folder
            raise NotKnown(posixpath.dirname(key), "path")
        if parent.kind == "absent" and not self._setting("makes_folders"):
            raise _Refused("no_folder")
        self.presumes |= parent.kind == "unseen" and not self._operation.makes_folders

    def _overwrites(self) -> bool:
        asked = self._request.get("overwrite")
        return bool(self._setting("overwrites") if asked is None else asked)

    def _setting(self, name: str) -> Json:
        if (value := getattr(self._operation, name)) in (None, "first_or_all"):
            raise _Undecided(name)
        return value


def _unindented(text: str) -> str:
    return "\n".join(line.strip() for line in text.strip("\n").split("\n"))
