"""Which tools show the same kind of record."""

from dataclasses import dataclass, field
from itertools import chain, count

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import same
from afterrun.replay.simulators.records.learning.evidence import Evidence, Use, mostly, required
from afterrun.replay.simulators.records.learning.keys import PLAIN_IDS, learn_key
from afterrun.replay.simulators.records.learning.shapes import Shape
from afterrun.replay.simulators.records.results import USER_KEY, joined_key
from afterrun.replay.simulators.records.rules import Rules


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
        return self.key == [USER_KEY]

    def is_named_by(self, argument: str) -> bool:
        about = naming.subject(argument) if naming.is_id_name(argument) else []
        spellings = {naming.words(name) for name in [*self.key, *self.key_names]}
        is_plain = len(naming.words(argument)) == 1 and argument.lower().strip("_") in PLAIN_IDS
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
        name = self._earlier_table(tool, fields)
        asked = [one for one in required(self._evidence.accepted(tool)) if key] if fields else []
        if name is None or name in self.drafts:
            about = (
                naming.subject(key[0])
                if len(key) == 1 and naming.is_id_name(key[0]) and key != [USER_KEY]
                else []
            )
            options = [
                about,
                naming.tool_subject(tool) if naming.suggests_read(tool) else [],
                naming.subject(asked[0])
                if len(asked) == 1 and key != [USER_KEY] and not path
                else [],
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
        earlier = self._earlier.tables.get(self._earlier_table(tool, shape.fields) or "")
        if earlier and earlier.key and {*earlier.key} <= {*shape.fields, *required(shape.uses)}:
            return earlier.key
        return learn_key(tool, shape, self._evidence)

    def _earlier_table(self, tool: str, fields: list[str]) -> str | None:
        """Unless it held records of another kind, as can be where a tool takes any id."""
        for name in (rule.table for rule in self._earlier[tool].by_table):
            known = {*self._earlier.table(name).fields}
            if 2 * len(known & {*fields}) > min(len(known), len(fields)) or not (known and fields):
                return name
        return None

    def _belongs(self, tool: str, shape: Shape, draft: Draft) -> bool:
        if self._earlier_table(tool, shape.fields) == draft.name:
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
    """Part by part, since some records keep all that they have in one field."""
    found = []
    for name in fields:
        mine, theirs = one.get(name), other.get(name)
        if isinstance(mine, dict) and isinstance(theirs, dict) and len(fields) == 1:
            found += [same(value, theirs.get(part)) for part, value in mine.items()]
        else:
            found.append(same(mine, theirs))
    return found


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
