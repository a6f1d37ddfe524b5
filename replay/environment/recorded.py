"""Takes recorded calls through an environment, for live outcomes, seeds and `tools check`.

A live trace's outcome is the one that the application reported, or else the one that the
simulators reach by observing its calls.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.grading import Episode
from afterrun.model.outcome import Outcome, Record, Tables, resolve_estimates
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, as_text, decoded, dump_json, leaves
from afterrun.replay.environment.environment import Environment
from afterrun.replay.environment.shared_tables import SharedTables
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.protocol import (
    RECORDS_SIMULATOR,
    Answer,
    Call,
    CallContext,
    unknown_outcome,
)
from afterrun.replay.simulators.records.expressions import UNKNOWN
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.recordings import Recording, recover_seed
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.simulator import RecordsSimulator, ToolCode, rehearse_each
from afterrun.replay.simulators.records.state import Seed, State, edit_of
from afterrun.replay.simulators.registry import claiming_simulators, make_simulators

_OUTCOME_ATTRIBUTE = "afterrun.outcome"


class ReportedChange(BaseModel):
    """One change that an application says it made, in the attribute `afterrun.outcome`."""

    table: str
    key: str | int
    before: Record | None
    after: Record | None


_CHANGES = TypeAdapter(list[ReportedChange])


Shape = tuple[tuple[str, frozenset[str], bool], ...]
"""A conversation's calls in order, each as its tool, its arguments' names and whether it worked."""


class ServiceRules(NamedTuple):
    """Rules that were learned from many of one service's conversations, and are not saved."""

    rules: Rules
    shapes: frozenset[Shape]
    """The conversations for which these rules were seen to change no outcome."""


def live_episode(
    transcript: Transcript, rules: Rules, learned: ServiceRules | None = None
) -> Episode:
    """Return the episode of a live trace. Its outcome is worked out when a grader asks for it."""
    mark_statuses([transcript.history_calls + transcript.tool_calls], rules)
    return Episode(transcript, partial(live_outcome, transcript, rules, learned))


def live_outcome(
    transcript: Transcript, rules: Rules, learned: ServiceRules | None = None
) -> Outcome:
    """Return what a live trace did to the state. It is unknown if a simulator cannot start.

    Missing rules are learned from its conversation, unless the `learned` ones explain all of it.
    """
    if needs_learning(transcript, rules):
        fitting = learned.rules if learned and shape_of(transcript) in learned.shapes else None
        if fitting is not None and (outcome := evident_outcome(transcript, fitting)):
            return outcome
        rules = with_evident_rules([Conversation.of(transcript)], rules)
    return _outcome_by(transcript, rules)


def shape_of(transcript: Transcript) -> Shape:
    """Return a conversation's shape. Of the calls that are alike, only the first counts."""
    calls = transcript.history_calls + transcript.tool_calls
    every = ((call.name, frozenset(call.named_arguments), is_accepted(call)) for call in calls)
    return tuple(dict.fromkeys(every))


def evident_outcome(transcript: Transcript, learned: Rules) -> Outcome | None:
    """Return the outcome by other conversations' rules, if this one's own calls bear it out.

    Such a rule may set a value that was only ever another user's.
    """
    outcome = _outcome_by(transcript, learned)
    try:
        outcome._require_certain()
    except Unknown:
        return None
    records = [[effect.before, effect.after] for effect in outcome._effects.values()]
    values = {v for v in leaves(resolve_estimates(records)) if not isinstance(v, bool | None)}
    calls = [[c.arguments, c.result] for c in transcript.history_calls + transcript.tool_calls]
    if not (values := values.difference(leaves(calls))):
        return outcome
    text = dump_json(calls)  # A tool may answer in prose.
    return outcome if all(dump_json(value).strip('"') in text for value in values) else None


def needs_learning(transcript: Transcript, rules: Rules) -> bool:
    calls = rules.plain(transcript.history_calls + transcript.tool_calls)
    return any(_is_new(rules[call.name]) and is_accepted(call) for call in calls)


def _outcome_by(transcript: Transcript, rules: Rules) -> Outcome:
    history, calls = transcript.history_calls, transcript.tool_calls
    context = CallContext.of(transcript)
    try:
        if (changes := reported_changes(transcript)) is not None:
            return _as_reported(changes, recover_seed(history, calls, rules, context), calls, rules)
    except Unknown as problem:
        return unknown_outcome(str(problem))
    with closing(
        Environment(make_simulators(rules, live=True), SharedTables(rules))
    ) as environment:
        if not transcript.calls_known:
            return unknown_outcome("the trace does not show which tools were called")
        try:
            environment.start(environment.recover_seeds(history, calls, context), context)
        except AfterrunError as problem:
            return unknown_outcome(str(problem))
        for call in calls:
            environment.observe(call)
        # Two live traces did not start from one state, so the same calls prove nothing.
        return replace(environment.outcome, _calls=None)


def _is_new(rule: Rule) -> bool:
    """Return whether learning has never seen the tool.

    One that many conversations left unexplained will not be explained by a single one.
    """
    return rule.is_empty and rule.learned is None


def with_evident_rules(conversations: list[Conversation], rules: Rules) -> Rules:
    """Add the rules that conversations show, so that outcomes work from the very first trace.

    Nobody has checked these rules, so a write whose effect is not shown gets none.
    """
    learned = learn_rules(conversations, replace(rules, openapi=()))
    evident = {
        tool: rule
        for tool, rule in learned.tools.items()
        if _is_new(rules[tool])
        and not (rule.sets and all(t == UNKNOWN for t in rule.sets.values()))
    }
    new = {t: one for t, one in learned.translations.items() if _is_new(rules[t])}
    return replace(learned, tools=rules.tools | evident, translations=rules.translations | new)


def reported_changes(transcript: Transcript) -> list[ReportedChange] | None:
    """Return the changes that the application reported, or None if it sent no report.

    A report that cannot be read raises Unknown, since it was sent to overrule our own outcome.
    """
    if (report := transcript.attributes.get(_OUTCOME_ATTRIBUTE)) is None:
        return None
    report = decoded(report)
    try:
        return _CHANGES.validate_python(
            list(map(decoded, report)) if isinstance(report, list) else report
        )
    except ValidationError:
        raise Unknown(
            f"the attribute {_OUTCOME_ATTRIBUTE} is not a JSON list of objects with table, key, "
            "before and after"
        ) from None


def with_reported(seed: Seed, changes: list[ReportedChange]) -> Seed:
    """Return the seed, corrected by what the application says was there before."""
    tables = {table: dict(rows) for table, rows in seed.tables.items()}
    in_part = set(seed.partial)
    for change in reversed(changes):
        rows, key = tables.setdefault(change.table, {}), str(change.key)
        if change.before is None:
            rows.pop(key, None)
            in_part.discard((change.table, key))
        else:
            in_part |= set() if key in rows else {(change.table, key)}
            rows[key] = rows.get(key, {}) | change.before
    return Seed(tables, in_part)


def _as_reported(
    changes: list[ReportedChange], seed: Seed, calls: list[ToolCall], rules: Rules
) -> Outcome:
    """Return the reported outcome. Each change is put down to the last call that names its key."""
    state = State(with_reported(seed, changes), Rules(), CallContext())
    values = [
        {as_text(v) for c in rules.plain([one]) for v in leaves(c.arguments)} for one in calls
    ]
    passed = set().union(*values)
    for change in changes:
        key, held = str(change.key), state.get(change.table, str(change.key))
        after = change.after and (change.before or {}) | change.after
        edit = edit_of(change.table, key, change.before, after, held, passed)
        naming_it = [(step, call) for step, call in enumerate(calls) if key in values[step]]
        step, call = naming_it[-1] if naming_it else (None, ToolCall("the application", {}))
        state.commit(call, step, [edit])
    return state.outcome


def recover_other_seeds(
    history: list[ToolCall], calls: list[ToolCall], rules: Rules, context: CallContext
) -> dict[str, Json]:
    """Return a task's `seeds`: those of the simulators other than records, without empty ones."""
    if not rules.claimed:
        return {}
    with closing(Environment(claiming_simulators(rules, ToolCode(rules)))) as environment:
        seeds = environment.recover_seeds(*SharedTables(rules).for_seeds(history, calls), context)
    return {name: seed for name, seed in seeds.items() if seed not in (None, {}, [])}


def tables_of_other_seeds(seeds: dict[str, Json], rules: Rules, context: CallContext) -> Tables:
    """Return the tables that graders see at the start, of the simulators other than records."""
    if not rules.claimed:
        return {}
    with closing(Environment(claiming_simulators(rules, ToolCode(rules)))) as environment:
        environment.start(seeds, context)
        return environment.outcome._seed


def rehearsed(
    calls: list[ToolCall],
    seed: Seed,
    rules: Rules,
    context: CallContext,
    said: Json,
    borrowed: list[ToolCall],
    history: Sequence[ToolCall] = (),
) -> Iterator[tuple[ToolCall, Answer]]:
    """Yield each call with the answer that a trial would get if that call had not been recorded.

    The records simulator holds the recordings of the calls before it, and the borrowed ones.
    """
    seeds = recover_other_seeds(list(history), calls, rules, context)
    simulators = make_simulators(rules, said, [[], *([Recording(call)] for call in borrowed)])
    records, shared = simulators[RECORDS_SIMULATOR], SharedTables(rules)

    def rehearse(call: Call) -> Answer:
        is_plain = not rules[call.name].is_claimed and not shared.answer(call)
        if isinstance(records, RecordsSimulator) and is_plain:
            shared.note(call)
            return records.rehearse(call)
        return environment.call(call.name, call.arguments)

    with closing(Environment(simulators, shared)) as environment:
        environment.start(seeds | {RECORDS_SIMULATOR: seed}, context)
        yield from rehearse_each(calls, rules, rehearse)
