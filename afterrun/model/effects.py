"""What accepted calls did to records, and whether two runs did the same."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from afterrun.model import naming
from afterrun.model.unsure import Unsure, is_known, may_be_same
from afterrun.model.values import Json, as_text

Record = dict[str, Json]
RecordId = tuple[str, str]


@dataclass(frozen=True)
class Write:
    """A call that a tool accepted. `step` counts the transcript's tool calls from 0."""

    tool: str
    arguments: dict[str, Json]
    step: int | None = None


@dataclass(frozen=True)
class Touch:
    """One call's part in the story of one record."""

    write: Write
    fields: frozenset[str] = frozenset()
    telling: Json = None
    """The tool, and the arguments that may make a difference."""
    partly_known: bool = False
    unexplained: bool = False
    """It has arguments whose effect the record does not show."""
    made: bool = True
    is_aside: bool = False
    """The call was about another record."""
    is_blind: bool = False
    """Anything may have become of the record."""


@dataclass(frozen=True)
class Effect:
    """`before` is None for a record that was created, and `after` for one that was deleted."""

    before: Record | None
    after: Record | None
    touches: tuple[Touch, ...] = ()
    fresh_key: bool = False
    in_doubt: bool = False
    """One of its calls got no answer, and so may or may not have been accepted."""
    is_partial: bool = False
    """Some fields of `before` were never seen."""

    @property
    def changed_fields(self) -> list[str]:
        """Those that differ, or were set with a value not known. Times do not count."""
        before, after = self.before or {}, self.after or {}
        if self.before is None or self.after is None:
            return list(before or after)
        return [
            name
            for name in before | after
            if not (isinstance(after.get(name), Unsure) and after[name].varies)
            and not (
                name in before
                and name in after
                and is_known(after[name])
                and may_be_same(before[name], after[name])
            )
        ]


Effects = Mapping[RecordId, Effect]


def same_effects(mine: Effects, theirs: Effects) -> bool | None:
    my_names, their_names = _pair_created(mine, theirs)
    left, right = my_names.applied(mine), their_names.applied(theirs)
    verdicts = {one: _same_effect(left.get(one), right.get(one)) for one in left | right}
    differing = {one for one, verdict in verdicts.items() if not verdict}
    for side, across in ((left, right), (right, left)):
        for one, other in product(side.keys() - across.keys(), differing & across.keys()):
            if _may_be_one_thing(one, other) and not all(t.is_aside for t in across[other].touches):
                verdicts[one] = None
    return _all_of(verdicts.values())


def _may_be_one_thing(one: RecordId, other: RecordId) -> bool:
    """Return whether two tables' keys start alike, as a sheet's and one of its cells' do."""
    short, long = sorted((one[1], other[1]), key=len)
    return one[0] != other[0] and not short.isdecimal() and f"{long}/".startswith(f"{short}/")


def _all_of(verdicts: Iterable[bool | None]) -> bool | None:
    found = set(verdicts)
    return False if False in found else None if None in found else True


def _same_effect(one: Effect | None, other: Effect | None) -> bool | None:
    """None stands for a record that no call touched."""
    some = one or other
    assert some
    idle = Effect(some.before, some.before)
    one, other = one or idle, other or idle
    if one.in_doubt or other.in_doubt:  # the same calls do the same, whatever that is
        calls = [[touch.telling for touch in effect.touches] for effect in (one, other)]
        return True if may_be_same(*calls) else None
    if one.after is None or other.after is None:
        return _same_removal(one, other)
    # A field that only one side set may have had that value before, or have it by default.
    lopsided = one.after.keys() ^ other.after.keys()
    given = {name for effect in (one, other) for t in effect.touches[:1] for name in t.fields}
    is_open = bool(lopsided) and (some.is_partial or (some.before is None and lopsided <= given))
    is_reordered = False
    for name in {*one.changed_fields, *other.changed_fields}:
        if name not in one.after or name not in other.after:
            if is_known(one.after.get(name, other.after.get(name))) and not is_open:
                return False
        elif not may_be_same(one.after[name], other.after[name]):
            # Several calls added to a list, which the real tool may keep sorted.
            if not (one.touches[1:] and _is_reordered(one.after[name], other.after[name])):
                return False
            is_reordered = True
    if is_open or is_reordered:
        return None
    unexplained = any(touch.unexplained for touch in one.touches + other.touches)
    if not unexplained and is_known(one.after) and is_known(other.after):
        return True
    if may_be_same(_behind_the_unknown(one), _behind_the_unknown(other)):
        return True
    # Two different calls may end alike in the parts that are not known.
    # Two may also undo each other, and one about another record may have left this one alone.
    touches = one.touches + other.touches
    return None if len(touches) > 1 or touches[0].is_aside else False


def _same_removal(one: Effect, other: Effect) -> bool | None:
    """A record that no list shows any more may only have been moved, and so to either place."""
    if one.after is not other.after:
        kept = other if one.after is None else one
        return None if any(touch.is_blind for touch in kept.touches) else False
    last = [touch for effect in (one, other) for touch in effect.touches[-1:]]
    if one.before is None or may_be_same(last[0].telling, last[-1].telling):
        return True
    tools = {touch.write.tool for touch in last}
    is_alike = len(tools) == 1 or all(map(naming.says_it_deletes, tools))
    return True if is_alike and not any(touch.unexplained for touch in last) else None


def _behind_the_unknown(effect: Effect) -> list[Json]:
    """Return the calls that are only partly known, in order among the others on their fields."""
    fields = {name for touch in effect.touches if touch.partly_known for name in touch.fields}
    return [t.telling for t in effect.touches if t.partly_known or t.fields & fields]


def _is_reordered(one: Json, other: Json) -> bool:
    is_flat = isinstance(one, list) and all(isinstance(item, str | int) for item in one)
    return is_flat and in_any_order(one) == in_any_order(other)


def in_any_order(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: in_any_order(item) for key, item in value.items()}
    if isinstance(value, list):
        items = map(in_any_order, value)
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True, default=str))
    return value


@dataclass
class _Names:
    """Names for one run's fresh ids that do not depend on what they happened to be."""

    by_key: dict[str, Json] = field(default_factory=dict)

    def applied(self, effects: Effects) -> dict[RecordId, Effect]:
        return {
            (table, self._key(key, effect)): self.renamed(effect)
            for (table, key), effect in effects.items()
            if effect.before is not None or effect.after is not None or effect.in_doubt
        }

    def renamed(self, effect: Effect) -> Effect:
        touches = tuple(replace(t, telling=self._value(t.telling)) for t in effect.touches)
        return replace(effect, after=self._value(effect.after), touches=touches)

    def _key(self, key: str, effect: Effect) -> str:
        return as_text(self.by_key[key]) if effect.fresh_key else key

    def _value(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        # A small number equals a fresh id by chance too often.
        is_id = isinstance(value, str) or (type(value) is int and value > 99)
        return self.by_key.get(str(value), value) if is_id else value


def _pair_created(mine: Effects, theirs: Effects) -> tuple[_Names, _Names]:
    created = [
        [(found, effect) for found, effect in effects.items() if effect.fresh_key]
        for effects in (mine, theirs)
    ]
    # Until it is paired, a fresh id matches anything.
    my_names, their_names = (
        _Names({key: Unsure(varies=True) for (_, key), _ in c}) for c in created
    )
    for wanted in (True, None):
        for (table, key), effect in list(created[0]):
            for (other_table, other_key), other in created[1]:
                if table == other_table and wanted is _same_effect(
                    my_names.renamed(effect), their_names.renamed(other)
                ):
                    my_names.by_key[key] = their_names.by_key[other_key] = f"\0both {key}"
                    created[0].remove(((table, key), effect))
                    created[1].remove(((table, other_key), other))
                    break
    for side, names in enumerate((my_names, their_names)):
        names.by_key |= {key: f"\0{side} {key}" for (_, key), _ in created[side]}
    return my_names, their_names
