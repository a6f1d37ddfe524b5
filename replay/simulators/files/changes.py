"""Expresses what happened to a tree as an outcome: the table `files`, with the field `text`.

A file whose text is not known is compared by where its text came from and by the edits to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from afterrun.model.outcome import Effect, Estimated, Outcome, Record, RecordWrite, Write
from afterrun.model.values import Json
from afterrun.replay.simulators.files.json_files import standard
from afterrun.replay.simulators.files.tree import Listed, Node, Tree, is_within, parents_of
from afterrun.replay.simulators.protocol import Call
from afterrun.replay.simulators.records.recordings import call_key

TABLE = "files"
_TEXT = frozenset({"text"})
# Unlike `sed`, a tool that accepts one of these edits has changed the file.
_SURE_TO_CHANGE = {"append", "insert", "replace", "replace_every"}


@dataclass
class Journal:
    """The calls that may have written, and the paths that each of them wrote."""

    calls: list[str] = field(default_factory=list)
    writes: dict[str, list[Write]] = field(default_factory=dict)
    made_blindly: set[str] = field(default_factory=set)
    """The files that were written without knowing whether they existed."""
    gap: str | None = None
    """The first gap of a call that may have written."""

    def note(self, call: Call, steps: list[tuple[Tree, Tree]]) -> None:
        """Note a call, with each tree before and after it."""
        self.calls.append(call_key(call.name, call.arguments))
        write = Write(call.name, call.named_arguments, call.step)
        for before, after in steps:
            for key, node in after.written.items():
                if before.written.get(key) is node:
                    continue
                if write not in (writes := self.writes.setdefault(key, []))[-1:]:
                    writes.append(write)
                if node.kind == "file" and after.at_start(key).kind == "unseen":
                    self.made_blindly.add(key)

    def writes_to(self, key: str, tree: Tree) -> list[Write]:
        """Return the writes to a path, and those that moved or removed a folder above it."""
        above = [one for one in parents_of(key) if _is_replaced(tree, one)]
        found = {id(w): w for one in (key, *above) for w in self.writes.get(one, ())}
        return sorted(found.values(), key=lambda write: write.step or 0)


def outcome_of(trees: list[Tree], journal: Journal) -> Outcome:
    """Return the outcome. A file is in doubt unless it ends the same in all possible trees."""
    first, calls = trees[0], tuple(journal.calls)
    seed = {key: _record(node) for key, node in first.seed.items() if node.kind == "file"}
    if lost := next((tree.lost for tree in trees if tree.lost), None):
        return Outcome({TABLE: seed}, _hidden_by=lost, _comparable=False, _calls=calls)
    each = [_effects(tree, journal) for tree in trees]
    effects, unsure = {}, []
    for key in dict.fromkeys(key for found in each for key in found):
        versions = [found.get(key) for found in each]
        effect = next(filter(None, versions))
        if len({_ending(one) for one in versions}) > 1 or first.node(key).kind == "unseen":
            effect = _in_doubt(effect, calls)
            unsure.append(key)
        effects[TABLE, key] = effect
    unread = [key for key, record in seed.items() if not record]
    return Outcome(
        {TABLE: seed},
        effects,
        _partial=frozenset((TABLE, key) for key in unread)
        | {found for found, effect in effects.items() if effect.before == {}},
        _hidden_by=(journal.gap or f"it is not known what became of {unsure[0]}")
        if unsure
        else None,
        _calls=calls,
        _lacks=(partial(_lacks, trees),),
    )


def _lacks(trees: list[Tree], path: Sequence[str]) -> bool:
    key = ".".join(path[1:]).removesuffix(".text")
    return path[0] == TABLE and all(tree.node(key).kind == "absent" for tree in trees)


def _effects(tree: Tree, journal: Journal) -> dict[str, Effect]:
    effects: dict[str, Effect] = {}
    for key in tree.known_keys() if journal.writes else ():
        is_scratch = is_within(key, "/tmp") and not is_within(tree.root or "/", "/tmp")
        if is_scratch or not (writes := journal.writes_to(key, tree)):
            continue
        start, now = tree.at_start(key), tree.node(key)
        touches = tuple(RecordWrite(write, _TEXT) for write in writes)
        if "folder" in (start.kind, now.kind):
            effects[f"{key}/"] = _folder_effect(tree, key, touches)
            if "file" not in (start.kind, now.kind):
                continue
        before = None if start.kind in ("absent", "folder") else _record(start)
        if now.kind in ("absent", "folder"):
            if start.kind != "unseen":
                effects[key] = Effect(before, None, touches)
            elif key in journal.made_blindly:  # a scratch file
                effects[key] = Effect(None, None, touches)
            else:
                effects[key] = Effect({}, None, _signed(touches, "removed"), in_doubt=True)
        elif now.origin == key and not now.edits:
            effects[key] = Effect(before, before, touches)
        elif start.guess is not None and (text := now.text or now.guess) is not None:
            # A text whose value is as it was may have been meant as a new layout.
            text = text if standard(text) == standard(start.guess) else standard(text)
            effects[key] = Effect(before, {"text": text}, touches)
        elif now.text is not None and not now.edits:
            effects[key] = Effect(before, _record(now), touches)
        else:
            effects[key] = _unread_effect(key, before, now, touches, journal)
    return effects


def _unread_effect(
    key: str, before: Record | None, now: Node, touches: tuple[RecordWrite, ...], journal: Journal
) -> Effect:
    # A replacement that the tool makes everywhere, or accepts only once, is what `sed` does too.
    edits = [["replace_all" if e[0] == "replace_every" else e[0], *e[1:]] for e in now.edits]
    history = journal.calls if now.origin is None else [now.origin, edits]
    may_be_idle = now.origin in (key, None) and not any(e[0] in _SURE_TO_CHANGE for e in now.edits)
    *earlier, last = _signed(touches, list(history))
    return Effect(
        before,
        {"text": Estimated(now.guess) if now.text is None else now.text},
        (*earlier, replace(last, is_side_effect=may_be_idle)),
        is_partial=may_be_idle and now.text is not None,
    )


def _folder_effect(tree: Tree, key: str, touches: tuple[RecordWrite, ...]) -> Effect:
    """Return the effect that stands for a folder's unlisted files. Empty folders change nothing."""
    now = tree.node(key)
    is_gone = now.kind != "folder" or (now.origin is None and tree.at_start(key).kind == "folder")
    source = key if is_gone else now.origin
    if source is None or (source == key and not is_gone):
        return Effect({}, {}, touches)
    if Listed.FILES in tree.at_start(source).listed:
        return Effect({}, {}, touches)
    # Another run may have taken the known files one by one, and there may be no others.
    has_known = any(is_within(k, source) and n.kind == "file" for k, n in tree.seed.items())
    before: Record | None = {} if is_gone else None
    after = None if is_gone else {"text": Estimated()}
    return Effect(before, after, _signed(touches, source), in_doubt=has_known)


def _signed(touches: tuple[RecordWrite, ...], history: Json) -> tuple[RecordWrite, ...]:
    """Return the touches, with what decides the result on the last one alone."""
    earlier = (RecordWrite(touch.write) for touch in touches[:-1])
    return (*earlier, RecordWrite(touches[-1].write, _TEXT, history, partly_known=True))


def _in_doubt(effect: Effect, calls: tuple[str, ...]) -> Effect:
    touches = _signed(effect.touches, list(calls))
    return Effect(effect.before, {"text": Estimated()}, touches, in_doubt=True)


def _ending(effect: Effect | None) -> str:
    """Return a text that is equal for effects which end alike."""
    if effect is None or (effect.before == effect.after and not effect.in_doubt):
        return ""
    return repr([effect.after, effect.touches[-1].significant_arguments])


def _is_replaced(tree: Tree, key: str) -> bool:
    node = tree.written.get(key)
    is_new = tree.at_start(key).kind == "absent"
    return node is not None and node.origin != key and not (is_new and node.origin is None)


def _record(node: Node) -> Record:
    text = node.guess if node.text is None else node.text
    return {} if text is None else {"text": text}
