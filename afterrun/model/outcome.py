"""The outcome: the state of the environment after the agent acted.

An `Outcome` is a seed plus an `Effect` for each record that calls touched. Values that a tool's
rule could not work out are `Estimated`, and a grader that reads one gets `Unknown`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NoReturn

from afterrun.errors import Unknown
from afterrun.model import naming
from afterrun.model.values import Json, as_text, resolve_path, same, split_path

Record = dict[str, Json]
RecordId = tuple[str, str]
Tables = dict[str, dict[str, Record]]

_NOT_WORKED_OUT = "was set to a value that its tool's rule cannot work out"


# Estimated values


@dataclass(frozen=True, slots=True)
class Estimated:
    """A value in a record that a write set, and that could not be worked out exactly."""

    guess: Json = None
    varies: bool = False
    """Whether it differs on every call, like a time or a fresh id, and so is no evidence."""
    seen: bool = False
    """Whether the real tool gave this very value."""


def resolve_estimates(value: Json) -> Json:
    """Return a copy in which each estimate is replaced by its guess."""
    if isinstance(value, dict):
        return {key: resolve_estimates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve_estimates(item) for item in value]
    return resolve_estimates(value.guess) if isinstance(value, Estimated) else value


def estimates_in(value: Json, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Estimated]]:
    """Yield each estimate in a value, with its dotted path."""
    if isinstance(value, Estimated):
        yield ".".join(path), value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (dict, list, Estimated)):
                yield from estimates_in(item, (*path, str(key)))


def is_known(value: Json) -> bool:
    """Return whether a value holds no estimate, apart from those that vary on every call."""
    if isinstance(value, (dict, list)):
        return all(map(is_known, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Estimated) or value.varies


def known_part(record: Record) -> Record:
    """Return a plain copy of a record, without the fields that are not known."""
    return {name: resolve_estimates(value) for name, value in record.items() if is_known(value)}


def may_be_same(left: Json, right: Json) -> bool:
    """Return whether two values could be equal. An estimate matches anything."""
    if isinstance(left, Estimated) or isinstance(right, Estimated):
        return True
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(may_be_same(left[k], right[k]) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(may_be_same, left, right))
    return same(left, right)


def confirm_estimates(value: Json, truth: Json) -> Json:
    """Return the value that the real tool showed, with the parts that vary still marked as such."""
    if isinstance(value, Estimated) and value.varies:
        return Estimated(truth, varies=True, seen=True)
    if isinstance(value, dict) and isinstance(truth, dict):
        return {key: confirm_estimates(value.get(key), item) for key, item in truth.items()}
    if isinstance(value, list) and isinstance(truth, list) and len(value) == len(truth):
        return list(map(confirm_estimates, value, truth))
    return truth


def guess_from_earlier(value: Json, earlier: Json) -> Json:
    """Give each estimate that has no guess the value that stood in its place before."""
    if isinstance(value, Estimated):
        return replace(value, guess=resolve_estimates(earlier)) if value.guess is None else value
    if isinstance(value, dict) and isinstance(earlier, dict):
        return {key: guess_from_earlier(item, earlier.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(earlier, list) and earlier:
        last = len(earlier) - 1
        return [guess_from_earlier(item, earlier[min(at, last)]) for at, item in enumerate(value)]
    return value


# Effects on records


@dataclass(frozen=True)
class Write:
    """A call that a tool accepted. `step` counts the transcript's tool calls from 0."""

    tool: str
    arguments: dict[str, Json]
    step: int | None = None


@dataclass(frozen=True)
class RecordWrite:
    """What one call did to one record."""

    write: Write
    fields: frozenset[str] = frozenset()
    significant_arguments: Json = None
    """The tool and those of its arguments that may make a difference, for comparing calls."""
    partly_known: bool = False
    unexplained: bool = False
    """Whether the call has arguments whose effect the record does not show."""
    made: bool = True
    """Whether the call is known to have been accepted."""
    is_side_effect: bool = False
    """Whether the call was about another record, and changed this one as a side effect."""
    is_blind: bool = False
    """Whether the call may have done anything at all to the record."""
    may_sort: frozenset[str] = frozenset()
    """The fields that it set to a list which the real tool may have sorted."""


@dataclass(frozen=True)
class Effect:
    """What all calls together did to one record.

    `before` is None if the record was created, and `after` if it was deleted.
    """

    before: Record | None
    after: Record | None
    touches: tuple[RecordWrite, ...] = ()
    """What each call did to the record, in order."""
    fresh_key: bool = False
    in_doubt: bool = False
    """Whether one of its calls got no answer, and so may or may not have been accepted."""
    is_partial: bool = False
    """Whether some fields of `before` were never seen."""
    may_have_missed: str = ""
    """Why it is not known whether the calls reached the record at all. It is then in doubt."""
    is_gone: bool = False
    """Whether a removed record is known to be gone, and not just moved out of sight."""

    @property
    def changed_fields(self) -> list[str]:
        """The fields that differ or were set to an unknown value, except those that vary."""
        before, after = self.before or {}, self.after or {}
        if self.before is None or self.after is None:
            return list(before or after)
        return [
            name
            for name in before | after
            if not (isinstance(after.get(name), Estimated) and after[name].varies)
            and not (
                name in before
                and name in after
                and is_known(after[name])
                and may_be_same(before[name], after[name])
            )
        ]


Effects = Mapping[RecordId, Effect]


# The outcome


class KnownMapping(dict[str, Json]):
    """A record, a table or the whole state, as far as it is known.

    Reading an unknown key raises Unknown. So do `get` and `in`, unless the key is known to be
    absent.
    """

    def __init__(
        self,
        values: Mapping[str, Json],
        path: str = "",
        whole: bool = False,
        absent: frozenset[str] = frozenset(),
    ) -> None:
        self._unsure = {name for name, value in values.items() if not is_known(value)}
        super().__init__({k: v for k, v in values.items() if k not in self._unsure})
        self._path = path
        self._whole = whole
        self._absent = absent

    def __missing__(self, key: str) -> NoReturn:
        why = _NOT_WORKED_OUT if key in self._unsure else "was never seen"
        raise Unknown(f"{self._path}.{key} {why}".lstrip("."))

    def __contains__(self, key: object) -> bool:
        if super().__contains__(key):
            return True
        if key in self._unsure or not (self._whole or key in self._absent):
            self.__missing__(str(key))
        return False

    def get(self, key: str, default: Json = None, /) -> Json:
        return self[key] if self.__contains__(key) else default

    def __bool__(self) -> bool:
        return True  # `if change.before` asks whether the record existed


@dataclass(frozen=True)
class Change:
    """One record before and after the agent acted.

    `before` is None only if the record was created, and `after` only if it was deleted.
    """

    table: str
    key: str
    before: KnownMapping | None
    after: KnownMapping | None
    fields: list[str]
    """The fields that differ, or that were set while their old or new value is not known."""


@dataclass(frozen=True)
class Outcome:
    """The state of the environment after the agent acted.

    Every accessor raises Unknown when a call with an unknown effect hides the answer.
    """

    _seed: Tables = field(default_factory=dict)
    _effects: Effects = field(default_factory=dict)
    _partial: frozenset[RecordId] = frozenset()
    _settable: frozenset[tuple[str, str]] = frozenset()
    _hidden_by: str | None = None
    _comparable: bool = True
    """Whether each call with an unknown effect was on a known record, which is then in doubt."""
    _calls: tuple[str, ...] | None = None
    """The calls that may have written, in order. None unless they all began from the seed."""
    _presumed: frozenset[str] = frozenset()
    """The writes whose rule is only presumed. Each may have changed other records too."""
    _whole: frozenset[str] = frozenset()
    """The tables of which every record is known, so that any other key is absent."""
    _lacks: tuple[Callable[[Sequence[str]], bool], ...] = field(default=(), compare=False)
    """Each says whether a path leads to a record that is known not to exist."""
    _side_effects: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each table that a database's own rules may have changed, the reason."""
    _marked: Mapping[RecordId, Record] = field(default_factory=dict)
    """The flags that only reading has set. They are in the state, and not among the changes."""

    @property
    def writes(self) -> list[Write]:
        """The writes that tools accepted, in order."""
        touches = [
            touch for effect in self._shown().values() for touch in effect.touches if touch.made
        ]
        once = {id(touch.write): touch.write for touch in touches}.values()
        return deepcopy(sorted(once, key=lambda write: write.step or 0))

    @property
    def state(self) -> KnownMapping:
        """The final state, as tables of records by key."""
        state = {}
        for table, rows in self._final().items():
            kept = {key: row for key, row in rows.items() if row is not None}
            records = {key: self._known(table, key, row) for key, row in kept.items()}
            gone = frozenset(rows.keys() - kept.keys())
            state[table] = KnownMapping(records, table, table in self._whole, gone)
        return KnownMapping(state)

    @property
    def changes(self) -> list[Change]:
        """The records that were created, changed or deleted."""
        self._require_certain()
        return self._certain_changes

    @property
    def _certain_changes(self) -> list[Change]:
        """The changes, without the records that a write may have missed."""
        return [
            Change(*found, self._known(*found, e.before), self._known(*found, e.after), fields)
            for found, e in self._shown().items()
            if not e.may_have_missed
            if (fields := e.changed_fields) or (e.before is None) != (e.after is None)
        ]

    def _require_certain(self, scope: Sequence[str] = ()) -> None:
        """Raise Unknown if a write may or may not have reached a record under a path."""
        for found, effect in self._shown().items():
            if effect.may_have_missed and paths_overlap(found, scope):
                raise Unknown(effect.may_have_missed)
        for found, flags in self._marked.items() if scope else ():
            for name in (name for name in flags if paths_overlap((*found, name), scope)):
                raise Unknown(f"{'.'.join(found)}.{name} may have changed when it was listed")

    @property
    def _is_exact(self) -> bool:
        """Whether every change is known in full, with no estimate and no call in doubt."""
        effects = self._effects.values()
        return not self._hidden_by and all(is_known(e.after) and not e.in_doubt for e in effects)

    def value(self, path: str | Sequence[str | int]) -> Json:
        """Return the final value at a path, or None if a tool could have set it and did not."""
        found: Json = self._final()
        parts = resolve_path(split_path(path), found, self._seed)
        for depth, part in enumerate(parts):
            found = found.guess if isinstance(found, Estimated) and found.varies else found
            if isinstance(found, Estimated) or (depth == 2 and found is None):
                break
            if isinstance(found, list) and part.isdecimal() and int(part) < len(found):
                found = found[int(part)]
            elif isinstance(found, dict) and part in found:
                found = found[part]
            elif (depth == 1 and parts[0] in self._whole) or (
                depth >= 2
                and (parts[0], parts[2]) in self._settable
                and (depth > 2 or (parts[0], parts[1]) not in self._partial)
            ):
                return None
            else:
                if depth == 1 and any(lacks(parts) for lacks in self._lacks):
                    return None
                raise Unknown(f"{'.'.join(parts[: depth + 1])} was never seen")
        if not is_known(found):
            raise Unknown(f"{'.'.join(parts)} {_NOT_WORKED_OUT}")
        return resolve_estimates(found)

    def last_write_to(self, path: Sequence[str]) -> int | None:
        """Return the step of the last call that wrote at a path, which is the one to blame."""
        steps = [
            touch.write.step
            for found, effect in self._shown().items()
            for touch in effect.touches
            if paths_overlap(found, path) and (len(path) < 3 or path[2] in touch.fields)
        ]
        return max((step for step in steps if step is not None), default=None)

    def same_as(self, other: "Outcome") -> bool | None:
        """Return whether both changed the same fields to the same values.

        Return None if a gap hides the answer.
        """
        if not (self._comparable and other._comparable):
            # The same calls do the same to the same seed, whatever that is.
            is_repeat = self._calls is not None and self._calls == other._calls
            return True if is_repeat and self._seed == other._seed else None
        verdict = same_effects(self._effects, other._effects)
        is_uneven = self._may_have_reached(other) or other._may_have_reached(self)
        is_uneven |= self._presumed != other._presumed
        return None if verdict is False and is_uneven else verdict

    def _may_have_reached(self, other: "Outcome") -> bool:
        """Return whether a write in doubt may have changed a record that only `other` has seen.

        A recording can show one run a record that the seed lacks.
        """
        return any(effect.in_doubt for effect in self._effects.values()) and any(
            effect.before and not effect.in_doubt and key not in self._seed.get(table, {})
            for (table, key), effect in other._effects.items()
            if (table, key) not in self._effects or self._effects[table, key].in_doubt
        )

    def _spelled_as(self, other: "Outcome", equal: Callable[[Json, Json, str], bool]) -> "Outcome":
        """Return a copy that spells each value as `other` does, where `equal` accepts the two."""
        theirs: dict[str, list[Json]] = {}

        def note(name: str, value: Json) -> Json:
            theirs.setdefault(name, []).append(value)
            return value

        def respell(name: str, value: Json) -> Json:
            known = theirs.get(name, [])
            return (
                value
                if value in known
                else next((v for v in known if equal(value, v, name)), value)
            )

        _map_values(other._effects, note)
        return replace(self, _effects=_map_values(self._effects, respell))

    def _shown(self) -> Mapping[RecordId, Effect]:
        """Return the effects that graders may see, or raise Unknown if a call hides them."""
        if self._hidden_by:
            raise Unknown(self._hidden_by)
        return {
            found: effect
            for found, effect in self._effects.items()
            if not effect.in_doubt or effect.after
        }

    def _final(self) -> dict[str, dict[str, Record | None]]:
        final: dict[str, dict[str, Record | None]] = {t: {**rows} for t, rows in self._seed.items()}
        for (table, key), effect in self._shown().items():
            final.setdefault(table, {})[key] = effect.after
        for (table, key), flags in self._marked.items():
            if record := final.get(table, {}).get(key):
                final[table][key] = record | flags
        return final

    def _known(self, table: str, key: str, record: Record | None) -> KnownMapping | None:
        if record is None:
            return None
        values = {name: resolve_estimates(v) if is_known(v) else v for name, v in record.items()}
        return KnownMapping(values, f"{table}.{key}", whole=(table, key) not in self._partial)


def _map_values(effects: Effects, change: Callable[[str, Json], Json]) -> Effects:
    """Return the effects with `change` applied to each value. It also gets the field's name."""

    def walk(value: Json, name: str = "", lists: bool = True) -> Json:
        if isinstance(value, dict):
            return {key: walk(item, key, lists) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            items = [walk(item, name, lists) for item in value]
            return change(name, items) if lists and is_known(items) else items
        return value if value is None or isinstance(value, Estimated) else change(name, value)

    return {
        found: replace(
            effect,
            before=walk(effect.before),
            after=walk(effect.after),
            touches=tuple(
                replace(t, significant_arguments=walk(t.significant_arguments, lists=False))
                for t in effect.touches
            ),
        )
        for found, effect in effects.items()
    }


def paths_overlap(one: Sequence[str], other: Sequence[str]) -> bool:
    """Return whether one path lies within the other."""
    return all(left == right for left, right in zip(one, other, strict=False))


# Comparing the effects of two runs


def same_effects(mine: Effects, theirs: Effects) -> bool | None:
    """Return whether two runs did the same to the records, or None if that cannot be told."""
    my_names, their_names = _pair_created(mine, theirs)
    left, right = my_names.applied(mine), their_names.applied(theirs)
    verdicts = {one: _same_effect(left.get(one), right.get(one)) for one in left | right}
    differing = {one for one, verdict in verdicts.items() if not verdict}
    for side, across in ((left, right), (right, left)):
        for one, other in product(side.keys() - across.keys(), differing & across.keys()):
            if _may_be_same_record(one, other) and not all(
                t.is_side_effect for t in across[other].touches
            ):
                verdicts[one] = None
    return _all_of(verdicts.values())


def _may_be_same_record(one: RecordId, other: RecordId) -> bool:
    """Return whether two tables' keys start alike, as a sheet's and one of its cells' do."""
    short, long = sorted((one[1], other[1]), key=len)
    return one[0] != other[0] and not short.isdecimal() and f"{long}/".startswith(f"{short}/")


def _all_of(verdicts: Iterable[bool | None]) -> bool | None:
    """Combine verdicts: False if any is, else None if any is, else True."""
    found = set(verdicts)
    return False if False in found else None if None in found else True


def _same_effect(one: Effect | None, other: Effect | None) -> bool | None:
    """Compare two effects on one record. An effect is None if no call touched the record."""
    some = one or other
    assert some
    idle = Effect(some.before, some.before)
    one, other = one or idle, other or idle
    if one.in_doubt or other.in_doubt:  # the same calls do the same, whatever that is
        calls = [
            [touch.significant_arguments for touch in effect.touches] for effect in (one, other)
        ]
        return True if may_be_same(*calls) else None
    if one.after is None or other.after is None:
        return _same_removal(one, other)
    # A field that only one side set may have had that value before, or have it by default.
    one_sided = one.after.keys() ^ other.after.keys()
    given = {name for effect in (one, other) for t in effect.touches[:1] for name in t.fields}
    is_open = bool(one_sided) and (some.is_partial or (some.before is None and one_sided <= given))
    is_reordered = False
    for name in {*one.changed_fields, *other.changed_fields}:
        if name not in one.after or name not in other.after:
            if is_known(one.after.get(name, other.after.get(name))) and not is_open:
                return False
        elif not may_be_same(one.after[name], other.after[name]):
            # The real tool may sort a list, or keep sorted one that several calls added to.
            may_sort = one.touches[1:] or any(name in touch.may_sort for touch in one.touches)
            if not (may_sort and _is_reordered(one.after[name], other.after[name])):
                return False
            is_reordered = True
    if is_open or is_reordered:
        return None
    unexplained = any(touch.unexplained for touch in one.touches + other.touches)
    if not unexplained and is_known(one.after) and is_known(other.after):
        return True
    if may_be_same(_partly_known_calls(one), _partly_known_calls(other)):
        return True
    # Two different calls may agree in the parts that are not known, or undo each other. A call
    # about another record may have left this one alone.
    touches = one.touches + other.touches
    return None if len(touches) != 1 or touches[0].is_side_effect else False


def _same_removal(one: Effect, other: Effect) -> bool | None:
    """Compare two effects, at least one of which removed the record.

    A record that no list shows any more may only have been moved, and two different calls may have
    moved it to different places.
    """
    if one.after is not other.after:
        kept = other if one.after is None else one
        return None if any(touch.is_blind for touch in kept.touches) else False
    last = [touch for effect in (one, other) for touch in effect.touches[-1:]]
    if one.is_gone and other.is_gone:
        return True
    if one.before is None or may_be_same(
        last[0].significant_arguments, last[-1].significant_arguments
    ):
        return True
    tools = {touch.write.tool for touch in last}
    is_alike = len(tools) == 1 or all(map(naming.suggests_delete, tools))
    return True if is_alike and not any(touch.unexplained for touch in last) else None


def _partly_known_calls(effect: Effect) -> list[Json]:
    """Return the calls with a partly known effect, in order among the others on their fields."""
    fields = {name for touch in effect.touches if touch.partly_known for name in touch.fields}
    return [t.significant_arguments for t in effect.touches if t.partly_known or t.fields & fields]


def _is_reordered(one: Json, other: Json) -> bool:
    is_flat = isinstance(one, list) and all(isinstance(item, str | int) for item in one)
    return is_flat and in_any_order(one) == in_any_order(other)


def in_any_order(value: Json) -> Json:
    """Return a value with all its lists sorted, for comparing it regardless of order."""
    if isinstance(value, dict):
        return {key: in_any_order(item) for key, item in value.items()}
    if isinstance(value, list):
        items = map(in_any_order, value)
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True, default=str))
    return value


@dataclass
class _FreshIdNames:
    """Replaces the ids that one run generated with names that do not depend on chance."""

    by_key: dict[str, Json] = field(default_factory=dict)

    def applied(self, effects: Effects) -> dict[RecordId, Effect]:
        return {
            (table, self._key(key, effect)): self.renamed(effect)
            for (table, key), effect in effects.items()
            if effect.before is not None or effect.after is not None or effect.in_doubt
        }

    def renamed(self, effect: Effect) -> Effect:
        touches = tuple(
            replace(t, significant_arguments=self._value(t.significant_arguments))
            for t in effect.touches
        )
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


def _pair_created(mine: Effects, theirs: Effects) -> tuple[_FreshIdNames, _FreshIdNames]:
    """Pair up the records that each run created, and give each pair's ids one name."""
    created = [
        [(found, effect) for found, effect in effects.items() if effect.fresh_key]
        for effects in (mine, theirs)
    ]
    # Until it is paired, a fresh id matches anything.
    my_names, their_names = (
        _FreshIdNames({key: Estimated(varies=True) for (_, key), _ in c}) for c in created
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
