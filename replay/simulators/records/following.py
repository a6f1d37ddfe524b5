"""Applies calls that really happened to a state, believing their results over the rules."""

from afterrun.model.naming import holds_a_program
from afterrun.model.outcome import may_be_same
from afterrun.model.tool_status import is_accepted, may_have_acted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import quoted, same
from afterrun.replay.simulators.records.expressions import NotThere
from afterrun.replay.simulators.records.gaps import misfit, no_rule
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.scope import given
from afterrun.replay.simulators.records.sightings import sightings
from afterrun.replay.simulators.records.state import NoSuchRecord, State
from afterrun.replay.simulators.records.templates import RECORD
from afterrun.replay.simulators.records.writing import Edit, as_really_made


def follow(state: State, call: ToolCall, step: int) -> list[Edit]:
    """Gives what the rule says that the call wrote."""
    rule = state.rules[call.name]
    if has_unknown_effect(call, state.rules):
        state.lose_track(why_unknown(call, state.rules))
        return []
    if not rule.written_table or not is_accepted(call):
        _read(state, call, step)
        return []
    state.note_named(call, step)
    if problem := misfit(rule, call.arguments):
        state.lose_track(f"the effect of {call.name} is not known, as {problem.cause}")
    try:
        edits = state.plan(call)
    except (NoSuchRecord, NotThere):
        state.lose_track(f"the record that {call.name} wrote to was never seen")
        return []
    if _is_foreign_reply(rule, call):
        state.lose_track(
            f"{call.name} did not reply as its rule says, so it may have done something else"
        )
    made = as_really_made(edits, rule, call.result, state.rules.table(rule.table))
    state.commit(call, step, made, rule)
    return made


def has_unknown_effect(call: ToolCall, rules: Rules) -> bool:
    """Return whether a call that really happened may have written, and no rule says what."""
    if not rules.may_write(call) or (call.answered and not may_have_acted(call)):
        # A program that fails may have run in part.
        return rules.may_write(call) and holds_a_program(call.arguments)
    return not (rules.understands(call) and is_accepted(call))


def may_have_written(call: ToolCall, rules: Rules) -> bool:
    return has_unknown_effect(call, rules) or (rules.may_write(call) and is_accepted(call))


def why_unknown(call: ToolCall, rules: Rules) -> str:
    if not call.answered:
        return f"the trace does not show what came of {call.name}"
    if not rules.understands(call):
        return no_rule(call.name, rules[call.name], call.arguments)
    reply = quoted(call.error or call.result, 120)
    return f"{call.name} gave {reply}, which does not tell whether it wrote"


def _read(state: State, call: ToolCall, step: int) -> None:
    for sighting in sightings(call, state.rules, state.scope(call)):
        effect = state.effects.get((sighting.table, sighting.key))
        # A create's rule may be from names alone, so a read knows its fields better.
        for touch in effect.touches if effect and effect.before is not None else ():
            if effect and effect.after is None:
                state.lose_track(f"a later read shows that {touch.write.tool} deleted nothing")
                break
            for name in touch.fields & sighting.fields.keys():
                if effect and not may_be_same((effect.after or {})[name], sighting.fields[name]):
                    state.lose_track(
                        f"a later read shows that {touch.write.tool} did not set {name} as its "
                        "rule says"
                    )
        if suspect := state.unexplained_change(call, step, sighting):
            state.lose_track(
                f"a later read shows that {sighting.table}.{sighting.key} changed after "
                f"{suspect}, whose rule does not say so"
            )
        state.see(sighting)
    state.note_named(call, step)


def _is_foreign_reply(rule: Rule, call: ToolCall) -> bool:
    expected, result = rule.returns, call.result
    if not isinstance(expected, dict):
        return expected == RECORD and not isinstance(result, dict)
    if not isinstance(result, dict) or (expected and expected.keys().isdisjoint(result)):
        return True
    return any(
        name in result and not same(result[name], value)
        for argument, value in given(call.arguments).items()
        for name, template in expected.items()
        if template == f"$args.{argument}" and template in rule.sets.values()
    )
