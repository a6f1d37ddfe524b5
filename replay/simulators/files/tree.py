"""A file tree in memory, of which only a part is known.

It has two layers: the seed, which is what is known of the start, and what was written since. An
operation raises NotKnown if it needs a fact that neither holds, and OSError where a real one would.
Methods take keys, which `Tree.key` makes from the paths that an agent writes.
"""

import errno
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag
from functools import lru_cache
from typing import Literal

from afterrun.collector.messages import decode_nested
from afterrun.model.values import Json, same
from afterrun.replay.simulators.files.json_files import laid_out

MAX_TEXT = 20_000_000
MAX_PATH = 1024
MAX_DEPTH = 100
MAX_WRITTEN = 20_000
UNKNOWN_FOLDER = "\0"
"""The working folder after a `cd` that could not be followed."""

Kind = Literal["file", "folder", "present", "absent", "unseen"]
"""What is at a path. Something `present` was listed without saying if it is a file or a folder."""

Edit = tuple[str, ...]
"""A change to text that is not known, such as ("append", text) or ("replace", old, new)."""


class NotKnown(Exception):
    """An operation needs something that no trace showed."""

    def __init__(self, key: str, need: Literal["path", "text", "listing", "root"]) -> None:
        self.key, self.need = key, need
        problems = {
            "path": "it is not known what is at {}",
            "text": "the text of {} is not known",
            "listing": "it is not known what the folder {} holds",
            "root": "it is not known where {} is, seen from the working folder",
        }
        super().__init__(problems[need].format(key or "."))


class Listed(Flag):
    """The kinds of a folder's entries of which all are known."""

    NOTHING = 0
    FILES = 1
    """Files, and folders that have a file in them, except for names that start with a dot."""
    EMPTY_FOLDERS = 2
    HIDDEN = 4
    VISIBLE = FILES | EMPTY_FOLDERS
    ALL = VISIBLE | HIDDEN


@dataclass(frozen=True, slots=True)
class Node:
    """What is known of one path."""

    kind: Kind
    text: str | None = None
    listed: Listed = Listed.NOTHING
    origin: str | None = None
    """The key in the seed whose text or entries this has. Facts about it are facts of the seed."""
    edits: tuple[Edit, ...] = ()
    """What was done to the text of `origin`, while that is not known."""
    lines: Mapping[int, str] = field(default_factory=dict)
    """Those lines of an unread file that were shown, by number from 1, without their ends."""
    guess: str | None = None
    """The likely text of a JSON file, of which a trace keeps the value but not the layout."""

    @property
    def exists(self) -> bool:
        return self.kind not in ("absent", "unseen")

    def coming_from(self, origin: str) -> "Node":
        return Node(self.kind, self.text, self.listed, origin, (), self.lines, self.guess)


ABSENT, UNSEEN = Node("absent"), Node("unseen")
_NEW_FOLDER = Node("folder", listed=Listed.ALL)


def failure(code: int, key: str) -> OSError:
    """Return the OSError for a code. Its class follows from the code, as in FileNotFoundError."""
    return OSError(code, os.strerror(code), key)


def join(folder: str, name: str) -> str:
    return posixpath.join(folder, name) if name else folder


@lru_cache(maxsize=4096)
def parents_of(key: str) -> tuple[str, ...]:
    """Return the folders above a key, nearest first. The last is "", or "/" outside the root."""
    found = []
    while key.strip("/"):
        found.append(key := posixpath.dirname(key))
    return tuple(found)


def is_within(key: str, folder: str) -> bool:
    """Return whether a key is the folder or lies below it."""
    if not folder:
        return not key.startswith("/")
    return key == folder or key.startswith(folder.rstrip("/") + "/")


def relative(key: str, folder: str) -> str:
    return key[len(folder) :].lstrip("/")


@dataclass
class Tree:
    """The files that an agent's tools act on."""

    root: str | None = None
    """The absolute path of the folder that the agent starts in, if it is known."""
    seed: dict[str, Node] = field(default_factory=dict)
    written: dict[str, Node] = field(default_factory=dict)
    cwd: str = ""
    """The key of a shell's working folder."""
    lost: str | None = None
    """Why the outcome is not known, once something with an unknown effect has run."""
    facts: list[tuple[str, Node, Node]] | None = None
    """If a list, it gets the key, the node before and the fact for all that is learned."""

    # Paths

    def key(self, path: str, start: str | None = None) -> str:
        """Return a path's key: relative to the root ("" is the root), or absolute outside of it.

        A relative path starts at the key `start`, or else at the working folder.
        """
        if "\0" in path or len(path) > MAX_PATH or path.count("/") > MAX_DEPTH:
            raise failure(errno.ENAMETOOLONG, path[:80])
        full = posixpath.join(self.root or "", self.cwd if start is None else start, path)
        full = posixpath.normpath("/" + full.lstrip("/") if full.startswith("/") else full)
        if path.startswith("~") or f"{full}/".startswith("../"):
            raise NotKnown(path, "root")
        if self.root is not None:
            return relative(full, self.root) if is_within(full, self.root) else full
        # Any other absolute path could be a second name for a relative one.
        if full.startswith("/") and posixpath.dirname(full) != "/tmp" and full != "/tmp":
            raise NotKnown(path, "root")
        return "" if full == "." else full

    def absolute(self, key: str) -> str:
        if self.root is None and not key.startswith("/"):
            raise NotKnown(key, "root")
        return join(self.root or "", key)

    # Reading

    def node(self, key: str) -> Node:
        """Return what is known of a path now. This never raises."""
        above = next((one for one in (key, *parents_of(key)) if one in self.written), None)
        if above is None:
            return self.at_start(key).coming_from(key)
        top = self.written[above]
        if top.origin is None:
            return top if above == key else _below(top, relative(key, above))
        origin = join(top.origin, relative(key, above))
        first = self.at_start(origin)
        if above != key:
            return first.coming_from(origin)
        if top.kind == "folder":
            listed = Listed.ALL if first.kind == "absent" else first.listed | top.listed
            return replace(top, listed=listed)
        return top if top.edits else first.coming_from(origin)

    def at_start(self, key: str) -> Node:
        """Return what the seed says of a path."""
        if key in self.seed:
            return self.seed[key]
        if key in ("", "/", "/tmp"):
            return Node("folder")
        above = next((one for one in parents_of(key) if one in self.seed), None)
        if above is None or (self.root and is_within(self.root, key)):
            return UNSEEN
        return _below(self.seed[above], relative(key, above))

    def exists(self, key: str) -> bool:
        if (node := self.node(key)).kind == "unseen":
            raise NotKnown(key, "path")
        return node.exists

    def kind(self, key: str) -> Kind:
        """Return "file", "folder" or "absent"."""
        if (kind := self.node(key).kind) in ("unseen", "present"):
            raise NotKnown(key, "path")
        return kind

    def read(self, key: str) -> str:
        node = self._existing(key)
        if node.kind == "folder":
            raise failure(errno.EISDIR, key)
        if node.text is None:
            raise NotKnown(key, "text")
        return node.text

    def names(self, key: str, need: Listed = Listed.ALL) -> list[str]:
        """Return the sorted names in a folder. Hidden ones are left out unless they are needed."""
        node = self._existing(key)
        if node.kind == "file":
            raise failure(errno.ENOTDIR, key)
        entries = self.entries(key)
        shown = {n: e for n, e in entries.items() if Listed.HIDDEN in need or n[0] != "."}
        if need not in node.listed or any(entry.kind == "unseen" for entry in shown.values()):
            raise NotKnown(key, "listing")
        return [name for name, entry in shown.items() if entry.exists]

    def entries(self, key: str) -> dict[str, Node]:
        """Return the entries of a folder that anything is noted about, sorted by name."""
        origin = self.node(key).origin
        names = _names_in(self.written, key) | _names_in(self.seed, origin)
        return {name: self.node(join(key, name)) for name in sorted(names)}

    def walk(self, key: str, need: Listed = Listed.ALL) -> Iterator[str]:
        """Yield the keys below a folder, sorted, with each folder before what it holds."""
        for name in self.names(key, need):
            yield (child := join(key, name))
            if self.kind(child) == "folder":
                yield from self.walk(child, need)

    def known_keys(self) -> list[str]:
        """Return the sorted keys that anything is noted about, at the start or now."""
        keys = {*self.seed, *self.written}
        for key, node in self.written.items():
            if node.origin not in (None, key) and node.kind != "file":
                origin = node.origin or ""
                keys |= {join(key, relative(k, origin)) for k in self.seed if is_within(k, origin)}
        return sorted(keys)

    # Writing

    def write(self, key: str, text: str, *, parents: bool = False) -> None:
        """Create or replace a file. A path that was never seen is taken not to be a folder."""
        if self.node(key).kind == "folder":
            raise failure(errno.EISDIR, key)
        if len(text) > MAX_TEXT:
            raise failure(errno.EFBIG, key)
        self._need_parent(key, parents)
        self._put(key, Node("file", text))

    def append(self, key: str, text: str, *, parents: bool = False) -> None:
        """Add to a file, which is created if it is absent. Its text need not be known."""
        node = self.node(key)
        if node.text is not None or node.kind in ("absent", "folder"):
            self.write(key, (node.text or "") + text, parents=parents)
            return
        self._need_parent(key, parents)
        edits = node.edits
        if edits and edits[-1][0] == "append":
            edits, text = edits[:-1], edits[-1][1] + text
        self._put(key, Node("file", origin=node.origin, edits=(*edits, ("append", text))))

    def edit_unread(self, key: str, edit: Edit, guess: str | None = None) -> None:
        """Note a change to a file whose text is not known. The same edits give the same text."""
        node = self._existing(key)
        if node.kind == "folder":
            raise failure(errno.EISDIR, key)
        origin = node.origin if node.text is None else None
        self._put(key, Node("file", origin=origin, edits=(*node.edits, edit), guess=guess))

    def mkdir(self, key: str, *, parents: bool = False, exist_ok: bool = False) -> None:
        node = self.node(key)
        if node.kind == "file" or (node.exists and not exist_ok):
            raise failure(errno.EEXIST, key)
        if node.kind == "unseen" and not exist_ok:
            raise NotKnown(key, "path")
        if node.kind != "folder":
            self._need_parent(key, parents)
            made = _NEW_FOLDER if node.kind == "absent" else Node("folder", origin=node.origin)
            self._put(key, made)

    def delete(self, key: str, *, recursive: bool = False, missing_ok: bool = False) -> None:
        """Remove a file, or with `recursive` also a folder and all that it holds."""
        node = self.node(key) if missing_ok else self._existing(key)
        if node.kind == "folder" and not recursive:
            raise failure(errno.EISDIR, key)
        if node.kind != "absent":
            self._put(key, ABSENT)

    def rmdir(self, key: str) -> None:
        if any(entry.exists for entry in self.entries(key).values()) or self.names(key):
            raise failure(errno.ENOTEMPTY, key)
        self._put(key, ABSENT)

    def copy(self, source: str, target: str, *, parents: bool = False) -> None:
        """Copy a file or a whole folder to exactly `target`. A file replaces a file."""
        node, there = self._existing(source), self.node(target)
        if is_within(target, source):
            raise failure(errno.EINVAL, target)
        if there.kind == "folder" and node.kind == "file":
            raise failure(errno.EISDIR, target)
        if there.kind == "file" and node.kind == "folder":
            raise failure(errno.ENOTDIR, target)
        if there.kind == "folder" and self.names(target):
            raise failure(errno.ENOTEMPTY, target)
        self._need_parent(target, parents)
        inside = {k: n for k, n in self.written.items() if k != source and is_within(k, source)}
        self._put(target, node)
        for key, entry in inside.items():
            self._set(join(target, relative(key, source)), entry)

    def move(self, source: str, target: str, *, parents: bool = False) -> None:
        """Rename a file or a folder to exactly `target`, as rename(2) does."""
        self._existing(source)
        if source != target:
            self.copy(source, target, parents=parents)
            self._put(source, ABSENT)

    def forget(self, key: str) -> None:
        """Note that anything may have happened at a path."""
        self._put(key, UNSEEN)

    def lose_track(self, reason: str) -> None:
        """Note that anything may have happened anywhere. Later facts say nothing of the seed."""
        self.lost = self.lost or reason
        self.written = {"": Node("folder"), "/": Node("folder"), "/tmp": Node("folder")}

    def snapshot(self) -> "Tree":
        """Return a copy, to try something on or to `restore` later. It shares the texts."""
        return replace(self, seed=dict(self.seed), written=dict(self.written))

    def restore(self, snapshot: "Tree") -> None:
        vars(self).update(vars(snapshot.snapshot()))

    # Learning from real results. A fact goes into the seed unless a write stands in between.

    def learn_text(self, key: str, text: str) -> None:
        if (node := self.node(key)).edits and node.text is None:
            first = _before_edits(text, node.edits)
            if node.origin is not None and first is not None:
                self.seed[node.origin] = Node("file", first)
                self.written[key] = Node("file", text)
            else:  # The edits still say how it compares with a run that did not read it.
                self.written[key] = replace(node, text=text)
        else:
            self._learn(key, Node("file", text))

    def learn_json(self, key: str, value: Json) -> None:
        """Note a file's text from a result that was parsed as JSON, which lost its layout."""
        if (known := self.node(key).text) is not None and same(decode_nested(known), value):
            self.learn_text(key, known)
        elif known is not None:
            self._learn(key, Node("file", guess=laid_out(value)))
        else:
            self.learn_kind(key, "file")
            if (node := self.node(key)).origin is None or node.edits:
                self.written[key] = replace(node, guess=laid_out(value))
            else:
                self.seed[node.origin] = replace(node, origin=None, guess=laid_out(value))

    def learn_lines(self, key: str, lines: Mapping[int, str]) -> None:
        self.learn_kind(key, "file")
        if self.facts is not None and (text := self.node(key).text) is not None:
            known = dict(enumerate(text.split("\n"), 1))
            fact = Node("file", text if lines.items() <= known.items() else repr(lines))
            self.facts.append((key, self.node(key), fact))
        if (node := self.node(key)).text is None and node.origin is not None and not node.edits:
            self.seed[node.origin] = replace(node, origin=None, lines={**node.lines, **lines})

    def learn_kind(self, key: str, kind: Kind) -> None:
        """Note that a path is a "file", a "folder", "present" as either, or "absent"."""
        node = self.node(key)
        if node.kind != kind and not (kind == "present" and node.exists):
            self._learn(key, Node(kind))
        elif self.facts is not None:
            self.facts.append((key, node, Node(kind)))

    def learn_names(self, key: str, names: Mapping[str, Kind], listed: Listed = Listed.ALL) -> None:
        """Note what a folder holds. `listed` says which kinds of entries were all shown."""
        self.learn_kind(key, "folder")
        for name, kind in names.items():
            self.learn_kind(join(key, name), kind)
        for name, entry in self.entries(key).items():
            would_show = _needed_for(name) in listed and (
                entry.kind == "file" or Listed.EMPTY_FOLDERS in listed
            )
            if name not in names and would_show:
                self.learn_kind(join(key, name), "absent")
        node = self.node(key)
        if node.origin is None or (first := self.at_start(node.origin)).kind != "folder":
            self.written[key] = replace(node, listed=node.listed | listed)
            return
        for name in _names_in(self.written, key):
            # The listing cannot show what was there before the write.
            if self.at_start(join(node.origin, name)).kind == "unseen":
                self.seed[join(node.origin, name)] = UNSEEN
        self.seed[node.origin] = replace(first, listed=first.listed | listed)

    def _learn(self, key: str, fact: Node) -> None:
        node = self.node(key)
        if self.facts is not None:
            self.facts.append((key, node, fact))
        if (fact.kind == node.kind and fact.text == node.text) or key in ("", "/"):
            return
        if fact.exists:
            parent = posixpath.dirname(key)
            if self.node(parent).kind != "folder":
                self.learn_kind(parent, "folder")
            if node.origin == key and self.at_start(parent).kind in ("unseen", "present"):
                self.seed[parent] = Node("folder")
        is_open = node.kind in ("unseen", fact.kind) or (node.kind == "present" and fact.exists)
        if node.origin is not None and is_open and node.text is None and not node.edits:
            self.seed[node.origin] = fact
        else:
            self._put(key, fact)

    def _existing(self, key: str) -> Node:
        if not self.exists(key):
            is_in_file = any(self.node(parent).kind == "file" for parent in parents_of(key))
            raise failure(errno.ENOTDIR if is_in_file else errno.ENOENT, key)
        return self.node(key)

    def _need_parent(self, key: str, create: bool) -> None:
        if (parent := posixpath.dirname(key)) == key:
            return
        if self.node(parent).kind == "file":
            raise failure(errno.ENOTDIR, key)
        if create:
            self.mkdir(parent, parents=True, exist_ok=True)
        elif not self.exists(parent):
            raise failure(errno.ENOENT, key)

    def _put(self, key: str, node: Node) -> None:
        for inside in [one for one in self.written if is_within(one, key)]:
            del self.written[inside]
        self._set(key, node)

    def _set(self, key: str, node: Node) -> None:
        if len(self.written) >= MAX_WRITTEN or len(key) > MAX_PATH or key.count("/") > MAX_DEPTH:
            raise failure(errno.ENOSPC, key)
        self.written[key] = node


def _before_edits(text: str, edits: tuple[Edit, ...]) -> str | None:
    """Return the only text that these accepted edits turn into `text`, or None."""
    for kind, *parts in reversed(edits):
        if kind not in ("replace", "replace_every") or not parts[1] or text.count(parts[1]) != 1:
            return None
        text = text.replace(parts[1], parts[0])
    return text


def _needed_for(name: str) -> Listed:
    return Listed.FILES | Listed.HIDDEN if name.startswith(".") else Listed.FILES


def _below(node: Node, path: str) -> Node:
    """Return what a node implies for a path below it that has no node of its own."""
    if node.kind in ("absent", "file"):
        return ABSENT
    name, _, rest = path.partition("/")
    # A listing of files alone leaves out empty folders, which seldom have a suffix.
    may_be_folder = not rest and "." not in name[1:] and Listed.EMPTY_FOLDERS not in node.listed
    return ABSENT if _needed_for(name) in node.listed and not may_be_folder else UNSEEN


def _names_in(nodes: Mapping[str, Node], folder: str | None) -> set[str]:
    if folder is None:
        return set()
    prefix = folder.rstrip("/") + "/" if folder else ""
    rests = (key[len(prefix) :] for key in nodes if key.startswith(prefix))
    return {rest for rest in rests if rest and "/" not in rest}
