"""The state of the environment after the agent acted."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NoReturn

from afterrun.errors import Unknown
from afterrun.model.effects import Effect, Effects, Record, RecordId, Write, same_effects
from afterrun.model.paths import resolve_path
from afterrun.model.unsure import Unsure, is_known, plain
from afterrun.model.values import Json, split_path

Tables = dict[str, dict[str, Record]]


class Known(dict[str, Json]):
    """A record, a table or the state, as far as it is known.

    Reading what is not raises Unknown. `get` and `in` do too, unless it is known to be absent.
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


_NOT_WORKED_OUT = "was set to a value that its tool's rule cannot work out"


@dataclass(frozen=True)
class Change:
    """`before` is None only for a record that was created, `after` for one that was deleted."""

    table: str
    key: str
    before: Known | None
    after: Known | None
    fields: list[str]
    """Those that differ, or were set with their earlier or their new value not known."""


@dataclass(frozen=True)
class Outcome:
    """Every accessor raises Unknown when a call with an unknown effect hides the answer."""

    _seed: Tables = field(default_factory=dict)
    _effects: Effects = field(default_factory=dict)
    _partial: frozenset[RecordId] = frozenset()
    _settable: frozenset[tuple[str, str]] = frozenset()
    _hidden_by: str | None = None
    _comparable: bool = True
    """Every call whose effect is not known was on a known record, which is marked as in doubt."""
    _calls: tuple[str, ...] | None = None
    """The calls that may have written, in order. None unless they all began from the seed."""

    @property
    def writes(self) -> list[Write]:
        touches = [
            touch for effect in self._shown().values() for touch in effect.touches if touch.made
        ]
        once = {id(touch.write): touch.write for touch in touches}.values()
        return deepcopy(sorted(once, key=lambda write: write.step or 0))

    @property
    def state(self) -> Known:
        state = {}
        for table, rows in self._final().items():
            kept = {key: row for key, row in rows.items() if row is not None}
            records = {key: self._known(table, key, row) for key, row in kept.items()}
            state[table] = Known(records, table, absent=frozenset(rows.keys() - kept.keys()))
        return Known(state)

    @property
    def changes(self) -> list[Change]:
        return [
            Change(*found, self._known(*found, e.before), self._known(*found, e.after), fields)
            for found, e in self._shown().items()
            if (fields := e.changed_fields) or (e.before is None) != (e.after is None)
        ]

    def value(self, path: str | Sequence[str | int]) -> Json:
        """The final value at a path. None where a tool could have set it and did not."""
        found: Json = self._final()
        parts = resolve_path(split_path(path), found, self._seed)
        for depth, part in enumerate(parts):
            found = found.guess if isinstance(found, Unsure) and found.varies else found
            if isinstance(found, Unsure) or (depth == 2 and found is None):
                break
            if isinstance(found, list) and part.isdecimal() and int(part) < len(found):
                found = found[int(part)]
            elif isinstance(found, dict) and part in found:
                found = found[part]
            elif (
                depth >= 2
                and (parts[0], parts[2]) in self._settable
                and (depth > 2 or (parts[0], parts[1]) not in self._partial)
            ):
                return None
            else:
                raise Unknown(f"{'.'.join(parts[: depth + 1])} was never seen")
        if not is_known(found):
            raise Unknown(f"{'.'.join(parts)} {_NOT_WORKED_OUT}")
        return plain(found)

    def last_write_to(self, path: Sequence[str]) -> int | None:
        """The step to blame for what stands at a path."""
        steps = [
            touch.write.step
            for found, effect in self._shown().items()
            for touch in effect.touches
            if overlap(found, path) and (len(path) < 3 or path[2] in touch.fields)
        ]
        return max((step for step in steps if step is not None), default=None)

    def same_as(self, other: "Outcome") -> bool | None:
        """Whether both changed the same fields to the same values; None if a gap hides that."""
        if not (self._comparable and other._comparable):
            # The same calls do the same to the same seed, whatever that is.
            is_repeat = self._calls is not None and self._calls == other._calls
            return True if is_repeat and self._seed == other._seed else None
        return same_effects(self._effects, other._effects)

    def _spelled_as(self, other: "Outcome", equal: Callable[[Json, Json, str], bool]) -> "Outcome":
        """With the other's spelling for each value that `equal` takes for one of its values."""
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

        _mapped(other._effects, note)
        return replace(self, _effects=_mapped(self._effects, respell))

    def _shown(self) -> Mapping[RecordId, Effect]:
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
        return final

    def _known(self, table: str, key: str, record: Record | None) -> Known | None:
        if record is None:
            return None
        values = {name: plain(v) if is_known(v) else v for name, v in record.items()}
        return Known(values, f"{table}.{key}", whole=(table, key) not in self._partial)


def _mapped(effects: Effects, change: Callable[[str, Json], Json]) -> Effects:
    """`change` gets each value with its field's name."""

    def walk(value: Json, name: str = "", lists: bool = True) -> Json:
        if isinstance(value, dict):
            return {key: walk(item, key, lists) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            items = [walk(item, name, lists) for item in value]
            return change(name, items) if lists and is_known(items) else items
        return value if value is None or isinstance(value, Unsure) else change(name, value)

    return {
        found: replace(
            effect,
            before=walk(effect.before),
            after=walk(effect.after),
            touches=tuple(replace(t, telling=walk(t.telling, lists=False)) for t in effect.touches),
        )
        for found, effect in effects.items()
    }


def overlap(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether one path lies within the other."""
    return all(left == right for left, right in zip(one, other, strict=False))
