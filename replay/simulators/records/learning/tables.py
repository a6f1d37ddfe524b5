"""Finds the records in tools' results, learns their keys, and groups them into tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, combinations, count

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.learning.evidence import (
    Evidence,
    ToolUse,
    count_distinct,
    mostly,
    possible_key_arguments,
    usual_keys,
)
from afterrun.replay.simulators.records.results import USER_KEY, joined_key
from afterrun.replay.simulators.records.rules import Rules

_ACKNOWLEDGEMENT = re.compile(
    r"ok(ay)?|done|succe.*|sucesso|updated|changed|modified|saved|200|201|.* success(ful(ly)?)?\W*",
    re.IGNORECASE,
)
_REPLY_METADATA = naming.word_set(
    "ok success found error errors message msg meta metadata pagination paging links warnings "
    "page pages cursor next more offset limit count took latency elapsed request trace cached "
    "object version api"
)
_MAX_RECORD_KINDS = 12
_MAX_RECEIPT_LENGTH = 500
_COUNT_WORDS = naming.word_set("total count size items results records")
_ITEM_METADATA = naming.word_set("cursor score rank distance relevance similarity typename")

_PLAIN_IDS = ("id", "uuid", "guid", "key", "pk")


def is_acknowledgement(value: Json) -> bool:
    """Return whether a value only reports success, as "ok" and 200 do."""
    return isinstance(value, str | int) and bool(_ACKNOWLEDGEMENT.fullmatch(str(value)[-100:]))


def is_bare_acknowledgement(use: ToolUse) -> bool:
    """Return whether a reply does no more than report success and repeat the arguments."""

    def is_bare(name: str, value: Json) -> bool:
        if isinstance(value, dict):
            return all(is_bare(*part) for part in value.items())
        return (
            value in (None, "")
            or as_text(value) in use.values
            or value in use.args.values()
            or (is_acknowledgement(value) and len(str(value)) < 100)
            or (value is True and is_acknowledgement(name))
            or naming.is_time(value)
            or (isinstance(value, str) and "message" in naming.words(name))
        )

    return is_bare("ok", use.result)


def reports_action(use: ToolUse) -> bool:
    """Return whether a reply is a bare acknowledgement, or says that the tool's verb was done."""
    reply = as_text(use.result)
    if reply.count("\n") > 2:  # a page of text can hold any word
        return False
    return is_bare_acknowledgement(use) or (
        len(reply) < _MAX_RECEIPT_LENGTH and naming.reply_reports_action(use.call.name, reply)
    )


@dataclass
class ResultShape:
    """Says where a tool's records are in its results: at the top, or inside an envelope."""

    uses: list[ToolUse]
    """The calls that found something."""
    path: tuple[str, ...]
    """The fields that lead from the top of a result to its payload."""

    def payload(self, use: ToolUse) -> Json:
        """Return the part of a call's result that is inside the envelope."""
        value = use.result
        for name in self.path:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def records(self, use: ToolUse) -> list[Record]:
        items = self.items(use)
        if self.node:
            return [item[self.node] for item in items if isinstance(item.get(self.node), dict)]
        return items

    @cached_property
    def node(self) -> str | None:
        """Return the field of each list item that holds its record, as in `{cursor, node}`."""
        items = [item for use in self.uses for item in self.items(use)] if self.many else []
        names = {n for item in items for n in item if _ITEM_METADATA.isdisjoint(naming.words(n))}
        name = names.pop() if len(names) == 1 else None
        return name if all(isinstance(item.get(name or ""), dict) for item in items) else None

    def items(self, use: ToolUse) -> list[Record]:
        """Return the mappings in a call's payload, each of which is a record or wraps one."""
        found = self.payload(use)
        return [
            one for one in (found if isinstance(found, list) else [found]) if isinstance(one, dict)
        ]

    def has_more(self, use: ToolUse) -> bool:
        """Return whether the envelope says that there are more records than it holds."""
        size = len(self.items(use))
        return any(
            bool(value)
            if {"more", "next", "truncated"} & {*naming.words(name)}
            else type(value) is int and value > size and _is_total(name)
            for name, value in _named_leaves(use.result)
        )

    @cached_property
    def many(self) -> bool:
        """Return whether the payload is usually a list."""
        return mostly(isinstance(self.payload(use), list) for use in self.uses)

    @cached_property
    def shown(self) -> list[tuple[ToolUse, Record]]:
        """Return every record in the results, each with its call."""
        return [(use, record) for use in self.uses for record in self.records(use)]

    @cached_property
    def fields(self) -> list[str]:
        """Return the fields that nearly every record has."""
        return usual_keys([record for _, record in self.shown], 0.95)

    @cached_property
    def echoes(self) -> dict[str, str]:
        """Map each argument that a single returned record repeats to the field that repeats it."""
        found = {}
        for name in () if self.many else possible_key_arguments(self.uses):
            fields = [
                f
                for f in self.fields
                if mostly(_equals_ignoring_case(r.get(f), u.args[name]) for u, r in self.shown)
            ]
            if fields:
                found[name] = max(
                    fields, key=lambda f: (naming.same_field(name, f), naming.is_id_name(f))
                )
        return found


def shapes_of(evidence: Evidence) -> dict[str, ResultShape]:
    """Find the shape of each tool's results, by unwrapping one envelope at a time."""
    with_results = {tool: evidence.with_results(tool) for tool in list(evidence.uses)}
    tops = [_top_keys([use.result for use in uses]) for uses in with_results.values()]
    shapes = {}
    for tool, uses in with_results.items():
        shape = shapes[tool] = ResultShape(uses, ())
        while mostly(isinstance(shape.payload(use), dict) for use in uses) and len(shape.path) < 5:
            shared = not shape.path and tops.count(_top_keys([use.result for use in uses])) > 1
            if (inner := _payload_field(shape, shared)) is None:
                break
            shape = shapes[tool] = ResultShape(uses, (*shape.path, inner))
        shapes[tool] = ResultShape(
            [use for use in uses if shape.payload(use) not in (None, [], {})], shape.path
        )
    return shapes


def split_by_record_kind(shape: ResultShape) -> list[ResultShape]:
    """Return one shape for each kind of record that a tool returns, the commonest first.

    A tool that takes any id may answer with quite different records.
    """
    kinds: list[tuple[set[str], list[ToolUse]]] = []
    arguments = possible_key_arguments(shape.uses)
    if shape.many or len(arguments) != 1 or len(shape.shown) != len(shape.uses):
        return [shape]
    for use, record in shape.shown:
        names = {*record}
        alike = (
            uses for first, uses in kinds if 2 * len(first & names) > min(len(first), len(names))
        )
        if (uses := next(alike, None)) is not None:
            uses.append(use)
        elif len(kinds) == _MAX_RECORD_KINDS:
            return [shape]
        else:
            kinds.append((names, [use]))
    found = [ResultShape(uses, shape.path) for _, uses in sorted(kinds, key=lambda k: -len(k[1]))]
    are_records = all(kind.echoes and len(kind.fields) > 2 for kind in found)
    return found if len(found) > 1 and are_records else [shape]


def _named_leaves(value: Json) -> Iterator[tuple[str, Json]]:
    for name, part in value.items() if isinstance(value, dict) else ():
        yield from _named_leaves(part) if isinstance(part, dict | list) else [(name, part)]


def _is_total(name: str) -> bool:
    return "total" in naming.words(name) and {*naming.words(name)} <= _COUNT_WORDS


def _top_keys(results: list[Json]) -> set[str]:
    return set(usual_keys([result for result in results if isinstance(result, dict)]))


def _payload_field(shape: ResultShape, other_tools_alike: bool) -> str | None:
    """Return the one field that holds the payload, if all the others only describe the reply."""
    outer = [(use, value) for use in shape.uses if isinstance(value := shape.payload(use), dict)]
    names = [
        n for n in usual_keys([value for _, value in outer]) if not _is_envelope_field(n, outer)
    ]
    inner = {name: ResultShape(shape.uses, (*shape.path, name)) for name in names}
    boxes = [n for n in names if any(isinstance(value.get(n), dict | list) for _, value in outer)]
    is_keyed = any(
        naming.is_id_name(name) or naming.is_id_name(f) for name, f in shape.echoes.items()
    )
    echoing = [
        name
        for name in boxes
        if inner[name].echoes.keys() >= shape.echoes.keys() and inner[name].echoes
    ]
    if len(echoing) == 1 and len(names) - len(boxes) <= (0 if is_keyed else 2):
        return echoing[0]
    if len(boxes) != 1 or len(names) != 1:
        return None
    box = inner[boxes[0]]
    if is_keyed:  # a record may be no more than its key and one list
        is_own = not box.many or other_tools_alike or not any(map(naming.is_id_name, box.fields))
        return None if is_own and not _is_deeper_envelope(box) else boxes[0]
    return boxes[0]


def _is_deeper_envelope(box: ResultShape) -> bool:
    return not box.many and box.path[-1].lower() in ("data", "result", "payload", "response")


def _is_envelope_field(name: str, outer: list[tuple[ToolUse, Record]]) -> bool:
    """Return whether a field only describes the reply, as a count, a time or a page does."""
    if not _REPLY_METADATA.isdisjoint(naming.words(name)[:2]):
        return not any(_has_records(value.get(name)) for _, value in outer)

    def tells_nothing(use: ToolUse, value: Record) -> bool:
        found = value.get(name)
        sizes = [len(other) for other in value.values() if isinstance(other, list)]
        is_count = type(found) is int and any(
            found == size or (found > size and "total" in naming.words(name)) for size in sizes
        )
        is_echo = not isinstance(found, dict | list) and as_text(found) in use.values
        is_own_address = name in ("url", "href", "self") and not any(map(naming.is_id_name, value))
        return (
            is_count
            or is_echo
            or (is_own_address and bool(sizes))
            or found is None
            or is_acknowledgement(found)
            or naming.is_time(found)
        )

    return all(tells_nothing(use, value) for use, value in outer)


def _has_records(value: Json) -> bool:
    if isinstance(value, dict):
        return len(value) > 3 and any(naming.is_prose(leaf) for leaf in leaves(value))
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _equals_ignoring_case(value: Json, argument: Json) -> bool:
    return (
        not isinstance(value, dict | list) and as_text(value).lower() == as_text(argument).lower()
    )


def _learn_key(tool: str, shape: ResultShape, evidence: Evidence) -> list[str] | None:
    """Return the fields or arguments that identify a tool's records, or None if none do."""
    arguments = [] if shape.many else possible_key_arguments(shape.uses)
    asked = [shape.echoes.get(name, name) for name in arguments]
    own = [f for f in shape.fields if _may_identify(f, shape)]
    best = max(own, key=lambda name: _key_score(tool, shape, name), default=None)
    if shape.many:
        return _list_key(shape, best, own)
    if not arguments:
        return [USER_KEY]
    by_its_arguments = _are_ids(tool, shape, arguments, evidence)
    if best and (
        not by_its_arguments or (best not in asked and _key_score(tool, shape, best) >= 5)
    ):
        return [best]
    if (
        best in asked
        and len(asked) > 1
        and _key_score(tool, shape, best) >= 7
        and _determines_record([best], shape)
    ):
        return [best]
    return asked if by_its_arguments else None


def _key_score(tool: str, shape: ResultShape, name: str) -> int:
    """Score how much a field's name and position suggest that it is the record's own id."""
    about = naming.subject(name)
    is_its_own = name.lower().strip("_") in _PLAIN_IDS or (
        bool(about)
        and about[-1] in [*naming.tool_subject(tool)[-1:], *naming.subject("_".join(shape.path))]
    )
    is_asked = name in shape.echoes.values()
    return 3 * is_its_own + 2 * is_asked + (name == shape.fields[0]) + naming.is_id_name(name)


def _are_ids(tool: str, shape: ResultShape, arguments: list[str], evidence: Evidence) -> bool:
    """Return whether the arguments are ids, as opposed to a query.

    The difference matters because a new value of a query must not mean "not found".
    """
    elsewhere = {
        (name, as_text(value))
        for other, uses in evidence.uses.items()
        if other != tool and not naming.suggests_read(other)
        for use in uses
        for name, value in use.args.items()
    }
    return any(
        naming.is_id_name(name)
        or naming.is_id_name(shape.echoes.get(name, ""))
        or mostly(naming.looks_like_id(use.args[name]) for use in shape.uses)
        or (
            name in shape.echoes
            and any((name, as_text(u.args[name])) in elsewhere for u in shape.uses)
        )
        for name in arguments
    ) and not any(naming.is_prose(shape.uses[0].args[name]) for name in arguments)


def _list_key(shape: ResultShape, best: str | None, own: list[str]) -> list[str]:
    """Return the key of the records in a list. It is empty for passages of text and the like."""
    if best is None:
        coded = [
            f
            for f in shape.fields
            if naming.is_id_name(f) or naming.is_date(shape.shown[0][1].get(f))
        ]
        pairs = (list(pair) for pair in combinations(coded[:6], 2))
        return next(
            (pair for pair in pairs if _is_unique(pair, shape) and _determines_record(pair, shape)),
            [],
        )
    if _determines_record([best], shape):
        return [best]
    # The same id may stand for different records, on different dates for example.
    scalars = [
        f
        for f in shape.fields
        if f != best and (naming.is_id_name(f) or naming.is_date(shape.shown[0][1].get(f)))
    ]
    options = [[best, other] for other in [*possible_key_arguments(shape.uses), *scalars]] + [
        [f] for f in own
    ]
    return next((key for key in options if _determines_record(key, shape)), [best])


def _may_identify(name: str, shape: ResultShape) -> bool:
    values = [record.get(name) for _, record in shape.shown]
    if not mostly(type(value) in (str, int) and not naming.is_prose(value) for value in values):
        return False
    is_first = name == shape.fields[0]
    if not (naming.is_id_name(name) or (is_first and mostly(map(naming.looks_like_id, values)))):
        return False
    if shape.many:
        return _is_unique([name], shape)
    return name in shape.echoes.values() or count_distinct(values) >= 0.7 * count_distinct(
        u.args for u in shape.uses
    )


def _is_unique(key: list[str], shape: ResultShape) -> bool:
    """Return whether a key tells apart the records within each result."""
    results = map(shape.records, shape.uses)
    return mostly(
        count_distinct([r.get(name) for name in key] for r in found) == len(found)
        for found in results
    )


def _determines_record(key: list[str], shape: ResultShape) -> bool:
    """Return whether a key means the same record, whichever call showed it."""
    seen: dict[str, list[tuple[Json, Record]]] = defaultdict(list)
    for use, record in shape.shown:
        seen[joined_key([record.get(n, use.args.get(n)) for n in key])].append((use.args, record))
    verdicts = [
        sum(
            not same(first.get(f), record.get(f)) and not isinstance(record.get(f), float)
            for f in record
        )
        <= 1
        for (arguments, first), *others in seen.values()
        for other_arguments, record in others
        if other_arguments != arguments
    ]
    return not verdicts or mostly(verdicts, 0.7)


@dataclass
class TableDraft:
    """A table, as far as it has been learned."""

    name: str
    key: list[str]
    fields: list[str]
    records: dict[str, Record] = field(default_factory=dict)
    """One example record for each key."""
    key_names: set[str] = field(default_factory=set)
    """The names of the arguments by which tools take the table's key."""

    @property
    def is_keyed_by_user(self) -> bool:
        """Return whether the table has one record per user, found by who is asking."""
        return self.key == [USER_KEY]

    def is_named_by(self, argument: str) -> bool:
        """Return whether an argument's name says that it holds a key of this table."""
        about = naming.subject(argument) if naming.is_id_name(argument) else []
        spellings = {naming.words(name) for name in [*self.key, *self.key_names]}
        is_plain = len(naming.words(argument)) == 1 and argument.lower().strip("_") in _PLAIN_IDS
        return naming.table_name(about) == self.name or (
            not is_plain and naming.words(argument) in spellings
        )

    def is_shown_whole(self, shape: ResultShape, argument: str) -> bool:
        """Return whether a tool's replies are this table's records, with an argument as the key."""
        has_fields = len(self.fields) > 2 and {*shape.fields} == {*self.fields}
        return has_fields and [shape.echoes.get(argument)] == self.key


class Tables:
    """The tables learned so far. It decides which tools show the same kind of record."""

    def __init__(self, evidence: Evidence, earlier: Rules, reserved: Iterable[str] = ()) -> None:
        """Keep the table names and keys of `earlier` where they still fit, since tasks use them.

        No new table gets one of the `reserved` names.
        """
        self._reserved = set(reserved)
        self.drafts: dict[str, TableDraft] = {}
        self._evidence = evidence
        self._earlier = earlier

    def of(self, tool: str, shape: ResultShape) -> TableDraft | None:
        """Return the table that a tool's records belong to, or None if there is none yet."""
        return next((d for d in self.drafts.values() if self._belongs(tool, shape, d)), None)

    def add(
        self,
        tool: str,
        key: list[str],
        fields: list[str],
        path: tuple[str, ...] = (),
        preferred: str = "",
    ) -> TableDraft:
        """Add a table for a tool's records, under its earlier name or a new one."""
        name = self._earlier_table(tool, fields)
        if name is None or name in self.drafts:
            names = [preferred] if preferred else self._possible_names(tool, key, fields, path)
            numbered = (f"{names[0]}_{n}" for n in count(2))
            taken = self.drafts.keys() | self._earlier.tables.keys() | self._reserved
            name = next(n for n in chain(names, numbered) if n not in taken)
        draft = self.drafts[name] = TableDraft(name, key, list(fields))
        return draft

    def key_for(self, tool: str, shape: ResultShape) -> list[str] | None:
        """Return the key for a new table of a tool's records, or None if it has no records."""
        earlier = self._earlier.tables.get(self._earlier_table(tool, shape.fields) or "")
        if (
            earlier
            and earlier.key
            and {*earlier.key} <= {*shape.fields, *possible_key_arguments(shape.uses)}
        ):
            return earlier.key
        return _learn_key(tool, shape, self._evidence)

    def _possible_names(
        self, tool: str, key: list[str], fields: list[str], path: tuple[str, ...]
    ) -> list[str]:
        """Return names for a new table, the best first."""
        has_own_key = bool(key) and key != [USER_KEY]
        is_one_id = has_own_key and len(key) == 1 and naming.is_id_name(key[0])
        asked = possible_key_arguments(self._evidence.accepted(tool))
        is_asked_for = has_own_key and bool(fields) and len(asked) == 1 and not path
        options = [
            naming.subject(key[0]) if is_one_id else [],
            naming.tool_subject(tool) if naming.suggests_read(tool) else [],
            naming.subject(asked[0]) if is_asked_for else [],
            naming.tool_subject(tool),
            naming.subject(path[-1]) if path else [],
            list(naming.words(tool)),
        ]
        return [naming.table_name(option) for option in options if option] or ["records"]

    def _earlier_table(self, tool: str, fields: list[str]) -> str | None:
        """Return the table that the tool had in the earlier rules, if it held this kind of record.

        A tool that takes any id can have tables of several kinds.
        """
        for name in (rule.table for rule in self._earlier[tool].by_table):
            known = {*self._earlier.table(name).fields}
            if 2 * len(known & {*fields}) > min(len(known), len(fields)) or not (known and fields):
                return name
        return None

    def _belongs(self, tool: str, shape: ResultShape, draft: TableDraft) -> bool:
        if self._earlier_table(tool, shape.fields) == draft.name:
            return True
        shared = [f for f in shape.fields if f in draft.fields and f not in draft.key]
        smaller = min(len(shape.fields), len(draft.fields)) - len(draft.key)
        if not shared or len(shared) < 0.6 * smaller:
            return False
        if draft.is_keyed_by_user or not draft.key:
            return len(shared) >= 0.8 * len(shape.fields) and not (
                shape.many and draft.is_keyed_by_user
            )
        keys = [key_in(draft, shape, use, record) for use, record in shape.shown]
        if None in keys:
            return False
        known = [
            (r, draft.records[k])
            for k, (_, r) in zip(keys, shape.shown, strict=True)
            if k in draft.records
        ]
        is_named = naming.mentions(tool, draft.name) or any(map(draft.is_named_by, shape.echoes))
        is_alike = len(shared) + len(draft.key) >= 0.75 * max(len(shape.fields), len(draft.fields))
        agreements = [_agreements(one, other, shared) for one, other in known]
        agrees = mostly(chain.from_iterable(agreements), 0.6)
        if known:
            return (agrees and (is_named or len(agreements[0]) > 1)) or (
                is_named and {*shape.fields} == {*draft.fields}
            )
        is_specific = any(naming.subject(name) for name in draft.key)
        return (is_alike and (is_specific or len(shared) > 3)) or (
            is_named and {*shape.fields} <= {*draft.fields}
        )


def _agreements(one: Record, other: Record, fields: list[str]) -> list[bool]:
    """Return whether two records agree in each field.

    Some records keep everything in a single field, which is then compared part by part.
    """
    found = []
    for name in fields:
        mine, theirs = one.get(name), other.get(name)
        if isinstance(mine, dict) and isinstance(theirs, dict) and len(fields) == 1:
            found += [same(value, theirs.get(part)) for part, value in mine.items()]
        else:
            found.append(same(mine, theirs))
    return found


def key_arguments(draft: TableDraft, shape: ResultShape) -> list[str] | None:
    """Return the arguments that give the table's key, or None if the tool does not take it."""
    arguments = possible_key_arguments(shape.uses)
    by_field = {field: name for name, field in shape.echoes.items()}
    found = []
    for name in draft.key:
        unshown = [
            a
            for a in arguments
            if name not in shape.fields
            and (a == name or (len(draft.key) == 1 and draft.is_named_by(a)))
        ]
        if not (argument := by_field.get(name) or next(iter(unshown), None)):
            return None
        found.append(argument)
    return found


def key_in(draft: TableDraft, shape: ResultShape, use: ToolUse, record: Record) -> str | None:
    """Return the key of a record that a call showed, from the record or from the arguments."""
    parts = [record.get(name, use.args.get(name)) for name in draft.key]
    if None in parts and (arguments := key_arguments(draft, shape)):
        parts = [use.args[name] for name in arguments]
    return None if None in parts or not parts else joined_key(parts)
