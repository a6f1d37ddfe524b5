"""Applies calls that really happened to a state, believing their results over the rules."""

from afterrun.model.refusals import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.unsure import may_be_same
from afterrun.model.values import same
from afterrun.replay.expressions import NotThere
from afterrun.replay.rules import Rule
from afterrun.replay.templates import RECORD
from afterrun.replay.world.gaps import misfit, no_rule
from afterrun.replay.world.scope import given
from afterrun.replay.world.sightings import sightings
from afterrun.replay.world.state import NoSuchRecord, State
from afterrun.replay.world.writing import Edit, as_really_made


def follow(state: State, call: ToolCall, step: int) -> list[Edit]:
    """Gives what the rule says that the call wrote."""
    rule = state.rules[call.name]
    if rule.table and not rule.written_table and not rule.real:
        _read(state, call)
        return []
    if rule.touches or rule.real or is_refusal(call):
        return []
    if rule.is_empty or not call.answered:
        unanswered = f"the trace does not show what came of {call.name}"
        state.lose_track(no_rule(call.name) if call.answered else unanswered)
        return []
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


def _read(state: State, call: ToolCall) -> None:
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
        state.see(sighting)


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
