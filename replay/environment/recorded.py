"""The true outcome of a live trace, where the application reports it.

A live trace's outcome: as the application reported it, or else from its recorded calls.
"""

from dataclasses import replace

from pydantic import BaseModel, TypeAdapter, ValidationError

from afterrun.errors import Unknown
from afterrun.model.grading import Episode
from afterrun.model.outcome import Outcome, Record
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import as_text, decoded, leaves
from afterrun.replay.simulators.custom import NoSuchKey, ToolCode
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import UNKNOWN
from afterrun.replay.simulators.records.gaps import Gap
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.recordings import observe, recover_seed
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.state import Seed, State, edit_of

ATTRIBUTE = "afterrun.outcome"


class ReportedChange(BaseModel):
    table: str
    key: str | int
    before: Record | None
    after: Record | None


_CHANGES = TypeAdapter(list[ReportedChange])


def reported_changes(transcript: Transcript) -> list[ReportedChange] | None:
    """Raises Unknown for a report that cannot be read, since it was sent to overrule ours."""
    if (report := transcript.attributes.get(ATTRIBUTE)) is None:
        return None
    report = decoded(report)
    try:
        return _CHANGES.validate_python(
            list(map(decoded, report)) if isinstance(report, list) else report
        )
    except ValidationError:
        raise Unknown(
            f"the attribute {ATTRIBUTE} is not a JSON list of objects with table, key, before "
            "and after"
        ) from None


def live_episode(transcript: Transcript, rules: Rules) -> Episode:
    mark_statuses([transcript.history_calls + transcript.tool_calls], rules)
    return Episode(transcript, lambda: live_outcome(transcript, rules))


def live_outcome(transcript: Transcript, rules: Rules) -> Outcome:
    history, calls = transcript.history_calls, transcript.tool_calls
    setting, code = CallContext.of(transcript), ToolCode(rules)
    if any(_is_new(rules[call.name]) and is_accepted(call) for call in history + calls):
        rules = _with_evident_rules(Conversation.of(transcript), rules)
    seed = recover_seed(history, calls, rules, setting)
    try:
        if (changes := reported_changes(transcript)) is not None:
            return _as_reported(changes, seed, transcript)
    except Unknown as problem:
        return Outcome(_hidden_by=str(problem), _comparable=False)
    state = State(seed, rules, setting, adopts=True)
    if not transcript.calls_known:
        state.lose_track("the trace does not show which tools were called")
    for step, call in enumerate(calls):
        if code.function(call.name) and is_accepted(call) and isinstance(call.arguments, dict):
            _run_code(code, call, step, state)
        else:
            observe(state, call, step)
    return state.outcome


def _is_new(rule: Rule) -> bool:
    """A tool that many conversations left unexplained is not explained by one."""
    return rule.is_empty and rule.learned is None


def _with_evident_rules(conversation: Conversation, rules: Rules) -> Rules:
    """Learn from one conversation, so that outcomes work from the very first trace.

    Nobody has seen these rules, so a write whose effect the conversation does not show gets none.
    """
    learned = learn([conversation], rules)
    evident = {
        tool: rule
        for tool, rule in learned.tools.items()
        if _is_new(rules[tool])
        and not (rule.sets and all(t == UNKNOWN for t in rule.sets.values()))
    }
    return replace(learned, tools=rules.tools | evident)


def _run_code(code: ToolCode, call: ToolCall, step: int, state: State) -> None:
    try:
        response = code.respond(call, state, lambda table, key: False)
    except (Gap, NoSuchKey) as problem:
        return state.lose_track(f"the effect of {call.name} is not known, as {problem}")
    if response.refused:
        return state.lose_track(f"evals/tools.py refuses a call that {call.name} accepted")
    return state.commit(call, step, response.edits) if response.edits else None


def with_reported(seed: Seed, changes: list[ReportedChange]) -> Seed:
    """The seed, corrected by what the application says was there before."""
    tables = {table: dict(rows) for table, rows in seed.tables.items()}
    partial = set(seed.partial)
    for change in reversed(changes):
        rows, key = tables.setdefault(change.table, {}), str(change.key)
        if change.before is None:
            rows.pop(key, None)
            partial.discard((change.table, key))
        else:
            partial |= set() if key in rows else {(change.table, key)}
            rows[key] = rows.get(key, {}) | change.before
    return Seed(tables, partial)


def _as_reported(changes: list[ReportedChange], seed: Seed, transcript: Transcript) -> Outcome:
    state = State(with_reported(seed, changes), Rules(), CallContext())
    passed = {as_text(v) for call in transcript.tool_calls for v in leaves(call.arguments)}
    for change in changes:
        key, held = str(change.key), state.get(change.table, str(change.key))
        after = change.after and (change.before or {}) | change.after
        edit = edit_of(change.table, key, change.before, after, held, passed)
        blamed = [
            (step, call)
            for step, call in enumerate(transcript.tool_calls)
            if key in map(as_text, leaves(call.arguments))
        ]
        step, call = blamed[-1] if blamed else (None, ToolCall("the application", {}))
        state.commit(call, step, [edit])
    return state.outcome
