"""Tells the tools that write from those that only read, where their calls show it."""

from collections import Counter, defaultdict
from itertools import pairwise

from afterrun.model import naming
from afterrun.model.naming import chooses_the_operation, holds_a_program, is_handoff
from afterrun.model.outcome import Record
from afterrun.model.tool_status import found_nothing, says_not_found
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.simulators.records.learning.cases import Case
from afterrun.replay.simulators.records.learning.evidence import (
    Evidence,
    Use,
    commonest,
    distinct,
    mostly,
    required,
)
from afterrun.replay.simulators.records.learning.formulas import is_computed
from afterrun.replay.simulators.records.learning.repeats import Repeats
from afterrun.replay.simulators.records.learning.shapes import (
    Shape,
    is_acknowledgement,
    is_bare_acknowledgement,
)

Step = tuple[Use, Record | None]
_GONE: Record = {}
_SHORT_REPLY = 200


class Roles:
    def __init__(self, evidence: Evidence, shapes: dict[str, Shape]) -> None:
        self._evidence = evidence
        self._shapes = shapes
        self._repeats = Repeats(evidence)
        self._changed: Counter[str] = Counter()
        self._unchanged: Counter[str] = Counter()
        self._moved: Counter[str] = Counter()
        """The changes that a read cannot owe to another view, a poll or another call's write."""
        self._opens: Counter[str] = Counter()
        self._mark_seen: dict[str, bool] = defaultdict(bool)
        """For a tool whose records have a flag named after it, whether one was ever seen again."""
        for conversation in evidence.conversations:
            for thread in self._threads(conversation.uses).values():
                self._tally(thread)

    def writes(self, tool: str) -> bool | None:
        """Return None where the calls leave it open. True only says to look for a write."""
        accepted = self._evidence.accepted(tool)
        uses = accepted or [use for use in self._evidence.uses[tool] if not use.refused]
        if any(holds_a_program(use.args) for use in self._evidence.uses[tool]):
            return None
        if all(map(is_only_talk, uses)):
            return False
        if accepted:
            verdict = self._by_name_and_calls(tool, uses)
        else:
            verdict = False if self._answers_like_a_read(tool, uses) else None
        is_switch = any(chooses_the_operation(*one) for use in uses for one in use.args.items())
        may_mark = self._mark_seen.get(tool) is False
        if verdict is False and (is_switch or may_mark or self._repeats.suspects(tool)):
            return None
        return verdict

    def _by_name_and_calls(self, tool: str, uses: list[Use]) -> bool | None:
        keys = [
            n
            for n in required(uses)
            if naming.is_id_name(n) or naming.looks_like_id(uses[0].args[n])
        ]
        changed, unchanged, moved = self._changed[tool], self._unchanged[tool], self._moved[tool]
        if self._answers_like_a_read(tool, uses):
            if moved > 1 and moved >= 4 * unchanged:
                return True
            return None if moved > unchanged or 10 * (moved - 1) > unchanged else False
        if 2 * changed > unchanged or naming.suggests_action(tool, keys[0] if keys else ""):
            return True
        shape = self._shapes[tool]
        is_list = shape.many or any(use.result == [] for use in uses)
        if not is_list and is_computed([Case(use, use.scope, use.result) for use in uses]):
            return False
        if not is_list and (self._only_acknowledges(uses) or self._stores_its_arguments(shape)):
            return not self._looks_up(tool)
        is_rich = len(shape.fields) > 3 + len(required(uses)) and not changed
        is_view = bool(keys and shape.fields) and (
            naming.is_bare_noun(tool, keys[0]) or (is_rich and len(uses) > 2)
        )
        # Agents look before they act, so what comes first on a record is likely a read.
        is_first = bool(shape.fields) and 2 * self._opens[tool] >= len(uses)
        is_mine = bool(shape.fields) and naming.is_first_person(tool) and not required(uses)
        is_likely = is_view or is_first or is_mine or self._repeats.is_steady(tool)
        # A name that starts like a read's gets here only if it, or its replies, tell of more.
        return False if unchanged or (is_likely and not naming.suggests_read(tool)) else None

    def _answers_like_a_read(self, tool: str, uses: list[Use]) -> bool:
        """Return whether its name says that it reads, and its replies tell something."""
        replies = (as_text(use.result) for use in uses)
        return (
            naming.suggests_read_only(tool)
            and not all(use.result and is_bare_acknowledgement(use) for use in uses)
            and not any(
                len(reply) < _SHORT_REPLY and naming.reply_reports_done(tool, reply)
                for reply in replies
            )
        )

    def _threads(self, uses: list[Use]) -> dict[str, list[Step]]:
        """For each id, the calls that took it or listed it, each with the record that it showed."""
        threads: dict[str, list[Step]] = defaultdict(list)
        for use in uses:
            shape = self._shapes[use.call.name]
            records = [] if use.refused else shape.records(use)
            ids = {
                as_text(v)
                for n, v in use.args.items()
                if naming.is_id_name(n) or naming.looks_like_id(v)
            }
            if says_not_found(use.call) or (found_nothing(use.call) and shape.shown):
                records = [_GONE]
            elif use.refused:
                continue
            for record in records:
                own = next(
                    (
                        v
                        for n, v in record.items()
                        if naming.is_id_name(n) or naming.looks_like_id(v)
                    ),
                    None,
                )
                if own is not None and (shape.many or as_text(own) not in ids):
                    threads[as_text(own)].append((use, record))
            for value in () if shape.many else ids or [""]:
                threads[value].append((use, records[0] if records else None))
        return threads

    def _tally(self, thread: list[Step]) -> None:
        if len({use.call.name for use, _ in thread}) > 1:
            self._opens[thread[0][0].call.name] += 1
        for at, ((first, before), (use, shown)) in enumerate(pairwise(thread), 1):
            following, later = thread[at + 1] if at + 1 < len(thread) else (use, None)
            if not before or shown is _GONE:
                continue
            for flag in naming.view_counters(use.call.name, before):
                self._mark_seen[use.call.name] |= any(one and flag in one for one in (shown, later))
            verdict, last, after = _differs(before, shown), use, shown
            if not verdict and later is not None and not (shown and shown.keys() >= before.keys()):
                verdict, last, after = later is _GONE or _differs(before, later), following, later
            if verdict is not None:
                (self._changed if verdict else self._unchanged)[use.call.name] += 1
            if verdict and use.call.name != first.call.name:
                between = use.conversation.uses[first.at + 1 : last.at]
                is_alone = all(o is use or naming.suggests_read_only(o.call.name) for o in between)
                is_same_view = last.call.name == first.call.name
                self._moved[use.call.name] += is_alone and (is_same_view or _moves(before, after))

    def _only_acknowledges(self, uses: list[Use]) -> bool:
        """Whether its replies tell nothing that the caller did not know, but for times and ids."""
        if not any(use.args for use in uses):
            return all(
                map(
                    is_acknowledgement,
                    (leaf for leaf in leaves(uses[0].result) if leaf is not True),
                )
            )

        def news(use: Use) -> list[Json]:
            return [_without(leaf, use) for leaf in leaves(use.result) if _is_news(leaf, use)]

        told = list(map(news, uses))
        usual = commonest(told)
        is_short = len(usual) <= 3 and not any(type(leaf) in (int, float) for leaf in usual)
        is_fixed = (
            mostly((one == usual for one in told), 0.8) and distinct(u.args for u in uses) > 1
        )
        return not any(told) or (is_fixed and is_short)

    def _stores_its_arguments(self, shape: Shape) -> bool:
        fresh = [
            name
            for name in shape.fields
            if naming.is_id_name(name)
            and all(use.brings(record.get(name)) for use, record in shape.shown)
        ]
        repeats = mostly(
            2 * sum(as_text(value) in use.values for value in record.values())
            >= max(len(record) - 2, 4)
            for use, record in shape.shown
        )
        return bool(fresh) and repeats

    def _looks_up(self, tool: str) -> bool:
        """A lookup and a create both take fields and give an id."""
        uses = self._evidence.accepted(tool)
        if not all(
            any(naming.looks_like_id(v) and use.brings(v) for v in leaves(use.result))
            for use in uses
        ):
            return False
        pairs = {(dump_json(use.args), dump_json(use.result)) for use in uses}
        is_steady = len(pairs) < len(uses) and distinct(use.result for use in uses) > len(pairs) / 2
        by_one_value = all(len(use.args) == 1 and not isinstance(use.result, dict) for use in uses)
        return is_steady or (by_one_value and not naming.is_prose(uses[0].result))


def is_only_talk(use: Use) -> bool:
    """Return whether a call only hands over, asks a sub-agent or notes down a thought."""
    if is_handoff(use.call):
        return True
    if not use.args or naming.suggests_action(use.call.name):
        return False
    if use.call in use.conversation.delegating:  # the sub-agent's own calls are in the trace
        return all(map(naming.is_prose, use.args.values()))
    return naming.suggests_thinking(use.call.name) and not any(map(naming.is_id_name, use.args))


def _moves(before: Record, after: Record | None) -> bool:
    """Return whether a status or a flag differs. Two tools may just spell other fields apart."""
    return after is _GONE or any(
        type(old := before.get(name)) is type(new) and str(old).lower() != str(new).lower()
        for name, new in (after or {}).items()
        if isinstance(new, bool) or (naming.is_status(name) and not is_acknowledgement(new))
    )


def _differs(before: Record, after: Record | None) -> bool | None:
    """None if they are not views of the same kind of record."""
    before, told = (
        {n: v for n, v in (one or {}).items() if type(v) is int or not is_acknowledgement(v)}
        for one in (before, after)
    )
    told = {name: value for name, value in told.items() if value is not True or name in before}
    shared = [name for name in told if name in before]
    if not shared or len(shared) < 0.7 * min(len(told), len(before)):
        return None
    if any(not same(before[n], told[n]) and not naming.is_time(told[n]) for n in shared):
        return True
    return False if len(shared) > 1 else None


def _is_news(leaf: Json, use: Use) -> bool:
    if leaf in (True, None, "") or is_acknowledgement(leaf) or naming.is_time(leaf):
        return type(leaf) is int and leaf == 1
    is_fresh_id = isinstance(leaf, str) and naming.looks_like_id(leaf) and use.brings(leaf)
    return not is_fresh_id and as_text(leaf) not in use.values


def _without(leaf: Json, use: Use) -> Json:
    if not isinstance(leaf, str):
        return leaf
    for value in sorted(use.values, key=len, reverse=True):
        leaf = leaf.replace(value, "") if len(value) > 1 else leaf
    return " ".join(
        word for word in leaf.split() if not naming.looks_like_id(word) or word.isdecimal()
    )
