"""Tells the tools that write from those that only read, by their names and their calls."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from afterrun.model import naming
from afterrun.model.naming import chooses_the_operation, holds_a_program, is_handoff
from afterrun.model.outcome import Record
from afterrun.model.tool_status import found_nothing, says_not_found
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.simulators.records.learning.evidence import (
    Case,
    Evidence,
    ToolUse,
    commonest,
    count_distinct,
    mostly,
    possible_key_arguments,
)
from afterrun.replay.simulators.records.learning.tables import (
    ResultShape,
    is_acknowledgement,
    is_bare_acknowledgement,
)
from afterrun.replay.simulators.records.learning.templates import is_computed

_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d.:+Z-]+")
_MAX_CALLS_APART = 20

_Step = tuple[ToolUse, Record | None]
"""A call, and the record that it showed."""
_GONE: Record = {}  # stands for a record that was not found, and is compared by identity
_SHORT_REPLY = 200
_SEEN, _UNSEEN = naming.word_set("read seen"), naming.word_set("unread unseen new")


class ToolRoles:
    """Decides whether each tool writes, from how records looked before and after its calls."""

    def __init__(self, evidence: Evidence, shapes: dict[str, ResultShape]) -> None:
        self._evidence = evidence
        self._shapes = shapes
        self._repeated = _RepeatedCalls(evidence)
        self._changed: Counter[str] = Counter()
        self._unchanged: Counter[str] = Counter()
        self._caused_changes: Counter[str] = Counter()
        """The changes that a different view, polling or another call's write cannot explain."""
        self._came_first: Counter[str] = Counter()
        self._flag_seen_again: dict[str, bool] = defaultdict(bool)
        """For a tool whose records have a flag named after it, whether that was seen again."""
        for conversation in evidence.conversations:
            for steps in self._steps_by_record(conversation.uses).values():
                self._count_changes(steps)

    def writes(self, tool: str) -> bool | None:
        """Return whether a tool writes, or None if its calls leave that open.

        True only means that the learner should look for a write.
        """
        accepted = self._evidence.accepted(tool)
        uses = accepted or [use for use in self._evidence.uses[tool] if not use.refused]
        if any(holds_a_program(use.args) for use in self._evidence.uses[tool]):
            return None
        if all(map(is_conversational, uses)) or learn_marks(tool, self._shapes[tool]):
            return False
        if accepted:
            verdict = self._by_name_and_calls(tool, uses)
        else:
            verdict = False if self._answers_like_a_read(tool, uses) else None
        is_switch = any(chooses_the_operation(*one) for use in uses for one in use.args.items())
        may_set_flag = self._flag_seen_again.get(tool) is False
        if verdict is False and (is_switch or may_set_flag or self._repeated.suspects(tool)):
            return None
        return verdict

    def _by_name_and_calls(self, tool: str, uses: list[ToolUse]) -> bool | None:
        keys = [
            n
            for n in possible_key_arguments(uses)
            if naming.is_id_name(n) or naming.looks_like_id(uses[0].args[n])
        ]
        changed, unchanged, caused = (
            self._changed[tool],
            self._unchanged[tool],
            self._caused_changes[tool],
        )
        if self._answers_like_a_read(tool, uses):
            if caused > 1 and caused >= 4 * unchanged:
                return True
            return None if caused > unchanged or 10 * (caused - 1) > unchanged else False
        if 2 * changed > unchanged or naming.suggests_action(tool, keys[0] if keys else ""):
            return True
        shape = self._shapes[tool]
        is_list = shape.many or any(use.result == [] for use in uses)
        if not is_list and is_computed([Case(use, use.scope, use.result) for use in uses]):
            return False
        only_names_it = all([*use.args] == keys[:1] for use in uses) and len(shape.fields) > 1
        if only_names_it and keys and naming.is_bare_noun(tool, keys[0]):
            return False  # such as `flight_status(number)`, even if all flights were on time
        if not is_list and (self._only_acknowledges(uses) or self._stores_its_arguments(shape)):
            return not self._looks_up(tool)
        is_rich = len(shape.fields) > 3 + len(possible_key_arguments(uses)) and not changed
        is_view = bool(keys and shape.fields) and (
            naming.is_bare_noun(tool, keys[0]) or (is_rich and len(uses) > 2)
        )
        # Agents look before they act, so what comes first on a record is likely a read.
        is_first = bool(shape.fields) and 2 * self._came_first[tool] >= len(uses)
        is_mine = (
            bool(shape.fields) and naming.is_first_person(tool) and not possible_key_arguments(uses)
        )
        is_likely = is_view or is_first or is_mine or self._repeated.is_steady(tool)
        # A tool named like a read gets here only if its name or replies also suggest a write.
        return False if unchanged or (is_likely and not naming.suggests_read(tool)) else None

    def _answers_like_a_read(self, tool: str, uses: list[ToolUse]) -> bool:
        """Return whether the tool's name says that it reads, and its replies carry information."""
        replies = (as_text(use.result) for use in uses)
        return (
            naming.suggests_read_only(tool)
            and not all(use.result and is_bare_acknowledgement(use) for use in uses)
            and not any(
                len(reply) < _SHORT_REPLY and naming.reply_reports_done(tool, reply)
                for reply in replies
            )
        )

    def _steps_by_record(self, uses: list[ToolUse]) -> dict[str, list[_Step]]:
        """Map each id to the calls that took or listed it, each with the record that it showed."""
        by_record: dict[str, list[_Step]] = defaultdict(list)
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
                if own is None:
                    continue
                if shape.many:
                    by_record[as_text(own)].append((use, record))
                elif len(ids) > 1 and ids <= {*map(as_text, record.values())}:
                    ids = {as_text(own)}  # the others name what it belongs to, with many others
                elif as_text(own) not in ids and not _only_mentions(use, own):
                    by_record[as_text(own)].append((use, record))
            for value in () if shape.many else ids or [""]:
                by_record[value].append((use, records[0] if records else None))
        return by_record

    def _count_changes(self, steps: list[_Step]) -> None:
        """Count for each tool whether one record looked different after its calls."""
        if len({use.call.name for use, _ in steps}) > 1:
            self._came_first[steps[0][0].call.name] += 1
        for at, ((first, before), (use, shown)) in enumerate(pairwise(steps), 1):
            following, later = steps[at + 1] if at + 1 < len(steps) else (use, None)
            if not before or shown is _GONE:
                continue
            for flag in naming.view_counters(use.call.name, before):
                self._flag_seen_again[use.call.name] |= any(
                    one and flag in one for one in (shown, later)
                )
            verdict, last, after = _differs(before, shown), use, shown
            if not verdict and later is not None and not (shown and shown.keys() >= before.keys()):
                verdict, last, after = later is _GONE or _differs(before, later), following, later
            if verdict is not None:
                (self._changed if verdict else self._unchanged)[use.call.name] += 1
            if verdict and use.call.name != first.call.name:
                between = use.conversation.uses[first.at + 1 : last.at]
                is_alone = all(o is use or naming.suggests_read_only(o.call.name) for o in between)
                is_same_view = last.call.name == first.call.name
                self._caused_changes[use.call.name] += is_alone and (
                    is_same_view or _status_changed(before, after)
                )

    def _only_acknowledges(self, uses: list[ToolUse]) -> bool:
        """Return whether the replies tell the caller nothing new, apart from times and ids."""
        if not any(use.args for use in uses):
            return all(
                map(
                    is_acknowledgement,
                    (leaf for leaf in leaves(uses[0].result) if leaf is not True),
                )
            )

        def news(use: ToolUse) -> list[Json]:
            return [
                _strip_arguments_and_ids(leaf, use)
                for leaf in leaves(use.result)
                if _is_new_information(leaf, use)
            ]

        told = list(map(news, uses))
        usual = commonest(told)
        is_short = len(usual) <= 3 and not any(type(leaf) in (int, float) for leaf in usual)
        is_fixed = (
            mostly((one == usual for one in told), 0.8) and count_distinct(u.args for u in uses) > 1
        )
        return not any(told) or (is_fixed and is_short)

    def _stores_its_arguments(self, shape: ResultShape) -> bool:
        """Return whether the replies are records that have a new id and repeat the arguments."""
        fresh = [
            name
            for name in shape.fields
            if naming.is_id_name(name)
            and all(use.introduces(record.get(name)) for use, record in shape.shown)
        ]
        repeats = mostly(
            2 * sum(as_text(value) in use.values for value in record.values())
            >= max(len(record) - 2, 4)
            for use, record in shape.shown
        )
        return bool(fresh) and repeats

    def _looks_up(self, tool: str) -> bool:
        """Return whether a tool that takes fields and returns an id is a lookup, not a create."""
        uses = self._evidence.accepted(tool)
        if not all(
            any(naming.looks_like_id(v) and use.introduces(v) for v in leaves(use.result))
            for use in uses
        ):
            return False
        pairs = {(dump_json(use.args), dump_json(use.result)) for use in uses}
        is_steady = (
            len(pairs) < len(uses) and count_distinct(use.result for use in uses) > len(pairs) / 2
        )
        by_one_value = all(len(use.args) == 1 and not isinstance(use.result, dict) for use in uses)
        return is_steady or (by_one_value and not naming.is_prose(uses[0].result))


def _only_mentions(use: ToolUse, own: Json) -> bool:
    """Return whether an action on one record names another, as a booking's names its flight."""
    is_on_a_record = any(map(naming.is_id_name, use.args))
    return is_on_a_record and naming.suggests_action(use.call.name) and not use.introduces(own)


def learn_marks(tool: str, shape: ResultShape) -> dict[str, bool]:
    """Return the flag that a list of what is unread sets, if its records are read already."""
    if not (shape.many and naming.suggests_read(tool) and _UNSEEN & {*naming.words(tool)}):
        return {}
    flags = {
        name: word in _SEEN
        for name in shape.fields
        if (word := "".join(naming.words(name)).removeprefix("is")) in _SEEN | _UNSEEN
    }
    return {n: flag for n, flag in flags.items() if all(r.get(n) is flag for _, r in shape.shown)}


def is_conversational(use: ToolUse) -> bool:
    """Return whether a call only hands off, asks a sub-agent or records a thought."""
    if is_handoff(use.call):
        return True
    if not use.args or naming.suggests_action(use.call.name):
        return False
    if use.call in use.conversation.delegating:  # the sub-agent's own calls are in the trace
        return all(map(naming.is_prose, use.args.values()))
    return naming.suggests_thinking(use.call.name) and not any(map(naming.is_id_name, use.args))


def _status_changed(before: Record, after: Record | None) -> bool:
    """Return whether a record is gone, or a status or a flag in it differs.

    Other fields are ignored, because two tools may simply format them differently.
    """
    return after is _GONE or any(
        type(old := before.get(name)) is type(new) and str(old).lower() != str(new).lower()
        for name, new in (after or {}).items()
        if isinstance(new, bool) or (naming.is_status(name) and not is_acknowledgement(new))
    )


def _differs(before: Record, after: Record | None) -> bool | None:
    """Return whether two views of a record differ, or None if they cannot be compared."""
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


def _is_new_information(leaf: Json, use: ToolUse) -> bool:
    if leaf in (True, None, "") or is_acknowledgement(leaf) or naming.is_time(leaf):
        return type(leaf) is int and leaf == 1
    is_fresh_id = isinstance(leaf, str) and naming.looks_like_id(leaf) and use.introduces(leaf)
    return not is_fresh_id and as_text(leaf) not in use.values


def _strip_arguments_and_ids(leaf: Json, use: ToolUse) -> Json:
    if not isinstance(leaf, str):
        return leaf
    for value in sorted(use.values, key=len, reverse=True):
        leaf = leaf.replace(value, "") if len(value) > 1 else leaf
    return " ".join(
        word for word in leaf.split() if not naming.looks_like_id(word) or word.isdecimal()
    )


class _RepeatedCalls:
    """Compares the answers to calls that were made twice, whatever the form of the results."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._same_answers: Counter[str] = Counter()
        """For each tool, how often a call repeated around it got the same answer."""
        self._changed_answers: Counter[str] = Counter()
        """How often the answer changed, and no other tool in between can have caused that."""
        self._changes_itself: set[str] = set()
        """The tools whose answer changed with nothing but other calls of their own in between."""
        for conversation in evidence.conversations:
            latest: dict[str, ToolUse] = {}
            for use in (use for use in conversation.uses if use.accepted):
                asked = dump_json([use.call.name, use.args])
                if (first := latest.get(asked)) and use.at - first.at <= _MAX_CALLS_APART:
                    self._compare(first, use)
                latest[asked] = use

    def _compare(self, first: ToolUse, again: ToolUse) -> None:
        between = first.conversation.uses[first.at + 1 : again.at]
        tools = {use.call.name for use in between if not use.refused} - {first.call.name}
        if _result_without_times(first) == _result_without_times(again):
            self._same_answers.update(tools or [first.call.name])
        elif not tools and _was_consumed(first, again):
            self._changed_answers[first.call.name] += 1
        elif not tools and any(use.args != first.args for use in between):
            self._changes_itself.add(first.call.name)
        elif len(tools) == 1:
            self._changed_answers.update(tools)
        elif len(unnamed := [t for t in tools if not naming.suggests_read_only(t)]) == 1:
            self._changed_answers.update(unnamed)

    def suspects(self, tool: str) -> bool:
        """Return whether answers changed across this tool's calls more often than by chance."""
        blamed = self._changed_answers[tool]
        return blamed > self._same_answers[tool] and 10 * blamed > len(self._evidence.uses[tool])

    def is_steady(self, tool: str) -> bool:
        """Return whether the tool gives new information that it repeats, or that the agent acts on.

        A write that is made twice also gives the same answer, but it uses the same words for all
        calls.
        """
        uses = self._evidence.accepted(tool)
        answers: dict[str, list[str]] = defaultdict(list)
        for use in uses:
            answers[dump_json(use.args)].append(_result_without_times(use))
        is_repeated = mostly((len({*r}) < len(r) for r in answers.values() if len(r) > 1), 0.5)
        wordings = set(map(_result_only_words, uses))
        is_significant = len(wordings) > 1 if len(answers) > 1 else not uses[0].args
        if tool in self._changes_itself or mostly(map(_echoes_arguments, uses), 0.5):
            return False
        return (is_significant and is_repeated) or 2 * sum(map(_is_acted_on, uses)) > len(uses)


def _result_without_times(use: ToolUse) -> str:
    return _TIME.sub("", as_text(use.result))


def _was_consumed(first: ToolUse, again: ToolUse) -> bool:
    """Return whether the second call got nothing or a different record, as from a queue."""
    one, other = first.result, again.result
    if isinstance(one, dict) and isinstance(other, dict) and other:
        own = next((name for name in one if naming.is_id_name(name)), "")
        return one.get(own) != other.get(own) and "request" not in naming.words(own)
    return bool(one) and not other


def _echoes_arguments(use: ToolUse) -> bool:
    """Return whether the reply holds several of the call's texts, as a stored record would."""
    reply = " ".join(re.findall(r"\w+", as_text(use.result)))
    given = (" ".join(re.findall(r"\w+", value)) for value in use.values)
    return sum(bool(text) and text in reply for text in given) > 1


def _result_only_words(use: ToolUse) -> frozenset[str]:
    """Return the words of the result that are not in the arguments."""
    said = set(re.findall(r"[^\W\d]+", " ".join(use.values)))
    return frozenset(re.findall(r"[^\W\d]+", as_text(use.result))) - said


def _is_acted_on(use: ToolUse) -> bool:
    """Return whether the call listed ids, and a later call of another tool took one of them."""
    if not isinstance(use.result, list):
        return False
    shown = {
        as_text(leaf) for leaf in leaves(use.result) if naming.looks_like_id(leaf)
    } - use.values
    later = use.conversation.uses[use.at + 1 : use.at + _MAX_CALLS_APART]
    return any(o.call.name != use.call.name and o.accepted and o.values & shown for o in later)
