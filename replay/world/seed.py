"""The state before the agent acted, recovered from what its calls showed."""

from collections import defaultdict
from collections.abc import Iterator

from afterrun.model.effects import RecordId
from afterrun.model.refusals import is_accepted
from afterrun.model.transcript import ToolCall
from afterrun.model.unsure import is_known, plain
from afterrun.model.values import as_text, leaves
from afterrun.replay.expressions import Partial
from afterrun.replay.rules import EVERY_FIELD, Rules
from afterrun.replay.world.following import follow
from afterrun.replay.world.scope import Setting
from afterrun.replay.world.sightings import Sighting, fields_shown, sightings
from afterrun.replay.world.state import Seed, State


def recover_seed(
    history: list[ToolCall], calls: list[ToolCall], rules: Rules, setting: Setting
) -> Seed:
    state = _after(history, rules, setting)
    start = State(_as_seed(state), rules, setting)
    # A field's first sight in these calls wins over earlier turns: the world moves between them.
    settled: dict[RecordId, set[str]] = defaultdict(set)
    for step, call in enumerate(calls):
        for found in _at_risk(state, call):
            settled[found].add(EVERY_FIELD)
        is_write = rules[call.name].written_table
        seen = [] if is_write else list(sightings(call, rules, state.scope(call)))
        for at, edit in enumerate(follow(state, call, step)):
            found = (edit.table, edit.key)
            settled[found] |= {EVERY_FIELD} if edit.created else edit.fields
            if not edit.created and EVERY_FIELD not in settled[found] - edit.fields:
                key_fields = state.effects[found].before or {}
                unwritten = {k: v for k, v in (edit.after or {}).items() if k not in edit.fields}
                if start.get(*found) is None:
                    start.see(Sighting(*found, plain(key_fields | unwritten), False))
            if at == 0 and edit.after is not None:
                seen.append(Sighting(*found, *fields_shown(rules[call.name].reply, call.result)))
            if edit.after is None:
                settled[found].add(EVERY_FIELD)
        for sighting in seen:
            done = settled[sighting.table, sighting.key]
            if EVERY_FIELD not in done:
                new = {name: v for name, v in sighting.fields.items() if name not in done}
                known = start.get(sighting.table, sighting.key) or {}
                whole = sighting.whole and done <= known.keys()
                start.see(Sighting(sighting.table, sighting.key, new, whole))
                done.update(new)
    return _as_seed(start)


def final_records(
    calls: list[ToolCall], rules: Rules, setting: Setting
) -> tuple[Seed, set[RecordId]]:
    """As the calls left them, and those that the calls deleted."""
    state = _after(calls, rules, setting)
    return _as_seed(state), {found for found, e in state.effects.items() if e.after is None}


def _after(calls: list[ToolCall], rules: Rules, setting: Setting) -> State:
    state = State(Seed(), rules, setting, adopts=True)
    for step, call in enumerate(calls):
        for table, key in _at_risk(state, call):
            record = state.tables[table][key]
            state.tables[table][key] = Partial({f: v for f, v in record.items() if v == key})
        follow(state, call, step)
    return state


def _at_risk(state: State, call: ToolCall) -> Iterator[RecordId]:
    """A tool with no rule may have changed any record that it was pointed at."""
    if state.rules[call.name].is_empty and is_accepted(call):
        for key in set(map(as_text, leaves(call.arguments))):
            yield from [(table, key) for table, rows in state.tables.items() if key in rows]


def _as_seed(state: State) -> Seed:
    seed = Seed()
    for table, rows in state.tables.items():
        for key, record in rows.items():
            known = {name: plain(value) for name, value in record.items() if is_known(value)}
            seed.tables.setdefault(table, {})[key] = known
            if isinstance(record, Partial) or len(known) < len(record):
                seed.partial.add((table, key))
    return seed
