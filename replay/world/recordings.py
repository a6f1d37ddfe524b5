"""What the real tools answered, each with the writes that had come before it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from afterrun.model import naming
from afterrun.model.effects import Record, Write
from afterrun.model.refusals import found_nothing, is_refusal, says_not_found
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.expressions import NotThere
from afterrun.replay.rules import Rule, Rules
from afterrun.replay.world.scope import Setting, given, keys_of, scope_of
from afterrun.replay.world.sightings import fields_shown, sightings


@dataclass
class Recording:
    """One that is not `answered` was accepted, and its rule gives the same result."""

    call: ToolCall
    found: list[str] | None = None
    """The keys of the records that it found or listed."""
    after: list[Write] = field(default_factory=list)


class Recordings:
    def __init__(self, runs: list[list[Recording]], rules: Rules, setting: Setting) -> None:
        """Each run starts from the seed."""
        self._rules = rules
        self._by_tool: dict[str, list[Recording]] = {}
        self._served: Counter[int] = Counter()
        self._accepted: set[tuple[str, str]] = set()
        self.absent: set[tuple[str | None, str]] = set()
        for run in runs:
            writes: list[Write] = []
            for recording in run:
                call = recording.call
                self._add(Recording(call, recording.found, list(writes)), setting)
                rule = rules[call.name]
                if (rule.written_table or rule.is_empty) and not is_refusal(call):
                    writes.append(Write(call.name, call.arguments))

    def _add(self, recording: Recording, setting: Setting) -> None:
        call, rule = recording.call, self._rules[recording.call.name]
        scope = scope_of(given(call.arguments), setting)
        self._by_tool.setdefault(call.name, []).append(recording)
        if (rule.lists or rule.finds) and call.answered and not is_refusal(call):
            recording.found = [seen.key for seen in sightings(call, self._rules, scope)]
        elif rule.lists and says_not_found(call):
            recording.found = []
        with suppress(NotThere):
            for key in keys_of(rule, scope) if rule.key else ():
                if not is_refusal(call):
                    self._accepted.add((call.name, key))
                if rule.reads and found_nothing(call):
                    self.absent.add((rule.table, key))

    def of(self, tool: str) -> list[Recording]:
        return self._by_tool.get(tool, [])

    def take(self, call: ToolCall, writes: list[Write]) -> Recording | None:
        """Repeats of a call get its recordings in order, and then the last one again."""
        before = self._that_matter(call, writes)
        valid = [
            recording
            for recording in self.of(call.name)
            if same(given(recording.call.arguments), given(call.arguments))
            and same(self._that_matter(call, recording.after), before)
        ]
        if not valid:
            return None
        self._served[id(valid[0])] += 1
        return valid[min(self._served[id(valid[0])], len(valid)) - 1]

    def may_refuse(self, call: ToolCall, key: str) -> bool:
        """Whether the tool refused this record for a reason that may hold for this call too."""
        rule, never_accepted = self._rules[call.name], (call.name, key) not in self._accepted
        refusals = [r.call for r in self.of(call.name) if is_refusal(r.call)]
        verdicts = [
            _has_same_fault(call, refusal, rule)
            for refusal in refusals
            if {*key.split("/")} <= _values(refusal.arguments)
        ]
        return True in verdicts or (never_accepted and None in verdicts)

    def created(self, call: ToolCall, writes: list[Write]) -> Record:
        """What the tool's create of the same rank showed. Later turns may name its id."""
        rank, rule = sum(write.tool == call.name for write in writes), self._rules[call.name]
        made = [r.call for r in self.of(call.name) if r.call.answered and not is_refusal(r.call)]
        return fields_shown(rule.reply, made[rank].result)[0] if rank < len(made) else {}

    def _that_matter(self, call: ToolCall, writes: Sequence[Write]) -> list[Json]:
        rule = self._rules[call.name]
        return [[w.tool, given(w.arguments)] for w in writes if self._may_change(w, call, rule)]

    def _may_change(self, write: Write, call: ToolCall, rule: Rule) -> bool:
        arguments = given(call.arguments)
        if rule.searches and self._rules[write.tool].table != rule.table:
            return False
        if rule.per_user or not arguments or (rule.table and not rule.written_table):
            return True
        if rule.key and not rule.creates:
            arguments = given({name: arguments.get(name) for name in rule.key}) or arguments
        table = self._rules[write.tool].table or ""
        about_its_table = not rule.table and naming.mentions(call.name, table)
        return about_its_table or not _values(arguments).isdisjoint(_values(write.arguments))


def _values(arguments: Json) -> set[str]:
    return {as_text(leaf) for leaf in leaves(arguments) if not isinstance(leaf, bool | None)}


def _has_same_fault(call: ToolCall, refusal: ToolCall, rule: Rule) -> bool | None:
    """None if the refusal's words point to no argument."""
    words, now = refusal.error or as_text(refusal.result), given(call.arguments)
    others = {name: v for name, v in given(refusal.arguments).items() if name not in rule.key}
    if quoted := {value for value in _values(others) if len(value) > 2 and value in words}:
        return quoted <= _values(now)
    is_mended = any(
        naming.mentions(words, n) and not same(v, now.get(n)) for n, v in others.items()
    )
    return False if is_mended else None
