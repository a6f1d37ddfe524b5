"""A live trace's outcome: the tool rules, applied to its recorded calls."""

from afterrun.model.grading import Episode
from afterrun.model.outcome import Outcome
from afterrun.model.transcript import Transcript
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
        rule = rules.get(call.name, Rule())
        if rule.reads or rule.touches or is_refusal(call):
            continue
        if not call.answered:
            state.lose_track(f"the trace does not show what came of {call.name}")
        elif not rule.updates:
            state.lose_track(no_rule(call.name))
        elif misfit := rule.misfit(call.arguments):
            state.lose_track(f"the effect of {call.name} is not known, as {misfit}")
        else:
            key = rule.key_in(call.arguments) or ""
            state.write(call.name, call.arguments, rule.updates, key, step)
    return state.outcome
