"""The state before the agent acted, recovered from what its calls showed."""

from collections import defaultdict

from afterrun.model.outcome import RecordId, is_known, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.expressions import Partial
from afterrun.replay.simulators.records.following import follow, has_unknown_effect
from afterrun.replay.simulators.records.mentions import bare
from afterrun.replay.simulators.records.rules import EVERY_FIELD, Rules
from afterrun.replay.simulators.records.scope import Setting
from afterrun.replay.simulators.records.sightings import Sighting, fields_shown, sightings
from afterrun.replay.simulators.records.state import Seed, State


def recover_seed(
    history: list[ToolCall], calls: list[ToolCall], rules: Rules, setting: Setting
) -> Seed:
    state = _after(history, rules, setting)
    start = State(_as_seed(state), rules, setting)
    # A field's first sight in these calls wins over earlier turns: the world moves between them.
    settled: dict[RecordId, set[str]] = defaultdict(set)
    for step, call in enumerate(calls):
        if has_unknown_effect(call, rules):
            break  # what is seen from here on may be this call's doing
        is_write = rules[call.name].written_table
        seen = [] if is_write else list(sightings(call, rules, state.scope(call)))
        for at, edit in enumerate(follow(state, call, step)):
            found = (edit.table, edit.key)
            settled[found] |= {EVERY_FIELD} if edit.created else edit.fields
            if not edit.created and EVERY_FIELD not in settled[found] - edit.fields:
                key_fields = state.effects[found].before or {}
                unwritten = {k: v for k, v in (edit.after or {}).items() if k not in edit.fields}
                if start.get(*found) is None:
                    start.see(Sighting(*found, resolve_estimates(key_fields | unwritten), False))
            if at == 0 and edit.after is not None:
                seen.append(Sighting(*found, *fields_shown(rules[call.name].reply, call.result)))
            if edit.created:  # a reply may spell its id as #41, and a read as 41
                settled[edit.table, bare(edit.key)].add(EVERY_FIELD)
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
        if has_unknown_effect(call, rules):  # all that was seen before it may be out of date
            state = State(Seed(), rules, setting, adopts=True)
        else:
            follow(state, call, step)
    return state


def _as_seed(state: State) -> Seed:
    seed = Seed()
    for table, rows in state.tables.items():
        for key, record in rows.items():
            known = {
                name: resolve_estimates(value) for name, value in record.items() if is_known(value)
            }
            seed.tables.setdefault(table, {})[key] = known
            if isinstance(record, Partial) or len(known) < len(record):
                seed.partial.add((table, key))
    return seed
