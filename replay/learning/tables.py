"""Which tools show the same kind of record, and what its key is."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, count

from afterrun.model import naming
from afterrun.model.effects import Record
from afterrun.model.values import Json, as_text, same
from afterrun.replay.learning.evidence import Evidence, Use, distinct, mostly, required
from afterrun.replay.learning.shapes import Shape
from afterrun.replay.rules import Rules
from afterrun.replay.world.scope import ASKER, joined_key

_PLAIN_IDS = ("id", "uuid", "guid", "key", "pk")


@dataclass
class Draft:
    """A table as far as it has been learned."""

    name: str
    key: list[str]
    fields: list[str]
    records: dict[str, Record] = field(default_factory=dict)
    """One example for each key."""
    key_names: set[str] = field(default_factory=set)
    """What arguments call its key."""

    @property
    def by_asker(self) -> bool:
        return self.key == [ASKER]

    def is_named_by(self, argument: str) -> bool:
        about = naming.subject(argument) if naming.is_id(argument) else []
        spellings = {naming.words(name) for name in [*self.key, *self.key_names]}
        is_plain = len(naming.words(argument)) == 1 and argument.lower().strip("_") in _PLAIN_IDS
        return naming.table_name(about) == self.name or (
            not is_plain and naming.words(argument) in spellings
        )


class Tables:
    def __init__(self, evidence: Evidence, earlier: Rules) -> None:
        """Tasks name tables and keys, so those of `earlier` stay where they still fit."""
        self.drafts: dict[str, Draft] = {}
        self._evidence = evidence
        self._earlier = earlier

    def of(self, tool: str, shape: Shape) -> Draft | None:
        """The table that a tool's records belong to."""
        return next((d for d in self.drafts.values() if self._belongs(tool, shape, d)), None)

    def add(
        self,
        tool: str,
        key: list[str],
        fields: list[str],
        path: tuple[str, ...] = (),
        preferred: str = "",
    ) -> Draft:
        name = self._earlier[tool].table
        asked = [one for one in required(self._evidence.accepted(tool)) if key] if fields else []
        if name is None or name in self.drafts:
            about = (
                naming.subject(key[0])
                if len(key) == 1 and naming.is_id(key[0]) and key != [ASKER]
                else []
            )
            options = [
                about,
                naming.tool_subject(tool) if naming.says_it_reads(tool) else [],
                naming.subject(asked[0]) if len(asked) == 1 and key != [ASKER] and not path else [],
                naming.tool_subject(tool),
                naming.subject(path[-1]) if path else [],
                list(naming.words(tool)),
            ]
            names = [naming.table_name(option) for option in options if option] or ["records"]
            names = [preferred] if preferred else names
            taken = self.drafts.keys() | self._earlier.tables.keys()
            numbered = (f"{names[0]}_{n}" for n in count(2))
            name = next((n for n in names if n not in taken), None) or next(
                n for n in numbered if n not in taken
            )
        draft = self.drafts[name] = Draft(name, key, list(fields))
        return draft

    def key_for(self, tool: str, shape: Shape) -> list[str] | None:
        """None if its results are not records that have one."""
        arguments = [] if shape.many else required(shape.uses)
        asked = [shape.echoes.get(name, name) for name in arguments]
        earlier = self._earlier.tables.get(self._earlier[tool].table or "")
        if earlier and earlier.key and {*earlier.key} <= {*shape.fields, *required(shape.uses)}:
            return earlier.key
        own = [f for f in shape.fields if _may_identify(f, shape)]
        best = max(own, key=lambda name: self._key_score(tool, shape, name), default=None)
        if shape.many:
            return self._list_key(shape, best, own)
        if not arguments:
            return [ASKER]
        by_its_arguments = self._are_ids(tool, shape, arguments)
        if best and (
            not by_its_arguments or (best not in asked and self._key_score(tool, shape, best) >= 5)
        ):
            return [best]
        if (
            best in asked
            and len(asked) > 1
            and self._key_score(tool, shape, best) >= 7
            and _is_functional([best], shape)
        ):
            return [best]
        return asked if by_its_arguments else None

    def _key_score(self, tool: str, shape: Shape, name: str) -> int:
        about = naming.subject(name)
        is_its_own = name.lower().strip("_") in _PLAIN_IDS or (
            bool(about)
            and about[-1]
            in [*naming.tool_subject(tool)[-1:], *naming.subject("_".join(shape.path))]
        )
        is_asked = name in shape.echoes.values()
        return 3 * is_its_own + 2 * is_asked + (name == shape.fields[0]) + naming.is_id(name)

    def _are_ids(self, tool: str, shape: Shape, arguments: list[str]) -> bool:
        """As opposed to a query, for which a new value must not mean "not found"."""
        elsewhere = {
            (name, as_text(value))
            for other, uses in self._evidence.uses.items()
            if other != tool and not naming.says_it_reads(other)
            for use in uses
            for name, value in use.args.items()
        }
        return any(
            naming.is_id(name)
            or naming.is_id(shape.echoes.get(name, ""))
            or mostly(naming.is_code(use.args[name]) for use in shape.uses)
            or (
                name in shape.echoes
                and any((name, as_text(u.args[name])) in elsewhere for u in shape.uses)
            )
            for name in arguments
        ) and not any(naming.is_prose(shape.uses[0].args[name]) for name in arguments)

    def _list_key(self, shape: Shape, best: str | None, own: list[str]) -> list[str]:
        """Empty for passages and the like, which have none."""
        if best is None:
            coded = [
                f
                for f in shape.fields
                if naming.is_id(f) or naming.is_date(shape.shown[0][1].get(f))
            ]
            pairs = (list(pair) for pair in combinations(coded[:6], 2))
            return next(
                (pair for pair in pairs if _is_unique(pair, shape) and _is_functional(pair, shape)),
                [],
            )
        if _is_functional([best], shape):
            return [best]
        # The same id stands for another record under another date, say.
        scalars = [
            f
            for f in shape.fields
            if f != best and (naming.is_id(f) or naming.is_date(shape.shown[0][1].get(f)))
        ]
        options = [[best, other] for other in [*required(shape.uses), *scalars]] + [
            [f] for f in own
        ]
        return next((key for key in options if _is_functional(key, shape)), [best])

    def _belongs(self, tool: str, shape: Shape, draft: Draft) -> bool:
        if self._earlier[tool].table == draft.name:
            return True
        shared = [f for f in shape.fields if f in draft.fields and f not in draft.key]
        smaller = min(len(shape.fields), len(draft.fields)) - len(draft.key)
        if not shared or len(shared) < 0.6 * smaller:
            return False
        if draft.by_asker or not draft.key:
            return len(shared) >= 0.8 * len(shape.fields) and not (shape.many and draft.by_asker)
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
        agrees = mostly(
            (same(one.get(f), other.get(f)) for one, other in known for f in shared), 0.6
        )
        if known:
            return (agrees and (is_named or len(shared) > 1)) or (
                is_named and {*shape.fields} == {*draft.fields}
            )
        is_specific = any(naming.subject(name) for name in draft.key)
        return (is_alike and (is_specific or len(shared) > 3)) or (
            is_named and {*shape.fields} <= {*draft.fields}
        )


def key_arguments(draft: Draft, shape: Shape) -> list[str] | None:
    """The arguments that give the table's key, if the tool takes it."""
    arguments = required(shape.uses)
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


def key_in(draft: Draft, shape: Shape, use: Use, record: Record) -> str | None:
    parts = [record.get(name, use.args.get(name)) for name in draft.key]
    if None in parts and (arguments := key_arguments(draft, shape)):
        parts = [use.args[name] for name in arguments]
    return None if None in parts or not parts else joined_key(parts)


def _may_identify(name: str, shape: Shape) -> bool:
    values = [record.get(name) for _, record in shape.shown]
    if not mostly(type(value) in (str, int) and not naming.is_prose(value) for value in values):
        return False
    is_first = name == shape.fields[0]
    if not (naming.is_id(name) or (is_first and mostly(map(naming.is_code, values)))):
        return False
    if shape.many:
        return _is_unique([name], shape)
    return name in shape.echoes.values() or distinct(values) >= 0.7 * distinct(
        u.args for u in shape.uses
    )


def _is_unique(key: list[str], shape: Shape) -> bool:
    results = map(shape.records, shape.uses)
    return mostly(
        distinct([r.get(name) for name in key] for r in found) == len(found) for found in results
    )


def _is_functional(key: list[str], shape: Shape) -> bool:
    """Whether a key means one record, whatever the call that showed it."""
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
