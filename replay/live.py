"""A live trace's outcome: the tool rules, applied to its recorded calls."""

from afterrun.model.grading import Episode
from afterrun.model.outcome import Outcome
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import same
from afterrun.replay.learn import conversation_calls, learn
from afterrun.replay.refusals import is_refusal
from afterrun.replay.rules import Rule, Rules
from afterrun.replay.seed import recover_seed
from afterrun.replay.state import State, no_rule


def live_episode(transcript: Transcript, rules: Rules) -> Episode:
    return Episode(transcript, lambda: live_outcome(transcript, rules))


def live_outcome(transcript: Transcript, rules: Rules) -> Outcome:
    calls = conversation_calls(transcript)
    if any(rules.get(call.name, Rule()).is_empty for call in calls):
        # So outcomes work from the very first trace, and never depend on what came before it.
        rules = learn([calls], rules)
    state = State(recover_seed(transcript.history_calls, transcript.tool_calls, rules), rules)
    if not transcript.calls_known:
        state.lose_track("the trace does not show which tools were called")
    for step, call in enumerate(transcript.tool_calls):
        if not is_refusal(call) and (doubt := _apply(call, step, rules, state)):
            state.lose_track(doubt)
    return state.outcome


def _apply(call: ToolCall, step: int, rules: Rules, state: State) -> str | None:
    """Gives the reason, if the call leaves the outcome in doubt."""
    rule = rules.get(call.name, Rule())
    key = rule.key_in(call.arguments) or ""
    if rule.reads:
        shown = rule.fields_shown(call.result)
        writes = [write for write in state.writes if (write.table, write.key) == (rule.reads, key)]
        written = {field: (w.tool, value) for w in writes for field, value in w.values.items()}
        for field, (tool, value) in written.items():
            if field in shown and not same(shown[field], value):
                return f"a later read shows that {tool} did not set {field} as its rule says"
    if rule.reads or rule.touches:
        return None
    if not call.answered:
        return f"the trace does not show what came of {call.name}"
    if not rule.updates:
        return no_rule(call.name)
    if misfit := rule.misfit(call.arguments):
        return f"the effect of {call.name} is not known, as {misfit}"
    state.write(call.name, call.arguments, rule.updates, key, step)
    if rule.contradicted_by(call.result, state.writes[-1].values):
        return f"{call.name} did not reply as its rule says, so it may have done something else"
    return None
