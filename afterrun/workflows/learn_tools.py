"""Runs `afterrun tools learn` and `afterrun tools check`.

The first learns tool rules from the store. The second compares the answers that a trial would get
with the real ones, in conversations that the rules were not learned from.
"""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from heapq import nsmallest
from pathlib import Path
from typing import Literal

from afterrun.client import connect
from afterrun.errors import AfterrunError, suggest
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, dump_json
from afterrun.project.settings import Project, make_data_dir
from afterrun.replay.environment.recorded import rehearsed
from afterrun.replay.promote.privacy import anonymise_rule
from afterrun.replay.promote.seed import RecordSource, SeedBuilder, borrow_recordings
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.protocol import Answer, CallContext
from afterrun.replay.simulators.records.learning.declared import with_presumptions
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.recordings import recover_seed
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.records.rules import (
    ClaimedRule,
    Rule,
    Rules,
    as_data,
    edited_part,
    is_edited,
    save_rules,
)
from afterrun.replay.simulators.records.simulator import ToolCode, differences, fidelity, is_equal
from afterrun.replay.simulators.registry import load_rules
from afterrun.workflows import Progress

_FOLDS = 5
_MAX_EXAMPLES = 3
_MAX_SOURCES = 3

_Change = Literal["added", "changed", "same", "kept as edited"]

log = logging.getLogger(__name__)


@dataclass
class LearnedTool:
    """A tool's rule after learning, and how it differs from the rule before."""

    tool: str
    change: _Change
    rule: Rule


@dataclass
class WrongAnswer:
    """One place where a rule's answer differs from the real tool's."""

    transcript: str
    arguments: Json
    path: str
    answered: Json
    real: Json


@dataclass
class ToolCheck:
    """How well one tool is simulated. `exact` to `wrong` are shares of `calls` that add up to 1."""

    tool: str
    calls: int = 0
    exact: float = 0
    estimated: float = 0
    gap: float = 0
    wrong: float = 0
    guessed_right: float = 0
    """The share of calls whose answer was estimated, and yet equal to the real one."""
    examples: list[WrongAnswer] = field(default_factory=list)
    usual_gap: str | None = None


def learn_tools(project: Project, only: str | None) -> list[LearnedTool]:
    """Learn again every rule that no person has edited. `only` limits this to one service."""
    known = load_rules(project.rules_path)
    rules, learned_from = _learn(project, only, known, edited_part(known), ())
    _save(project, rules, learned_from)

    def change(tool: str, rule: Rule) -> _Change:
        if tool not in known.tools or (known[tool].is_empty and not rule.is_empty):
            return "added"
        if is_edited(known[tool]):
            return "kept as edited"
        return (
            "same"
            if as_data(known[tool]) | {"learned": 0} == as_data(rule) | {"learned": 0}
            else "changed"
        )

    return [
        LearnedTool(tool, change(tool, rule), rule)
        for tool, rule in rules.tools.items()
        if not isinstance(rule, ClaimedRule)
    ]


def with_missing_rules(
    project: Project, known: Rules, service: str | None, besides: Sequence[Transcript], save: bool
) -> Rules:
    """Return the known rules, with newly learned ones for the tools that have none.

    Existing rules stay as they are, because other tasks depend on them.
    """
    rules, learned_from = _learn(project, service, known, known, besides)
    if not save:
        return rules
    _save(project, rules, learned_from)
    return load_rules(project.rules_path)


def _learn(
    project: Project, only: str | None, known: Rules, kept: Rules, besides: Sequence[Transcript]
) -> tuple[Rules, set[str] | None]:
    """Learn the rules that are not `kept`, and return all rules.

    Also return the ids of all transcripts that they were learned from, or None if that list has not
    changed or is not known.
    """
    evidence, declared = _evidence(project, only, kept, besides)
    evidence = list({found.id: found for found in [*evidence, *besides]}.values())
    called = {call.name for transcript in evidence for call in transcript.tool_calls}
    has_new_tools = any(kept[tool].is_empty for tool in called)
    learned = learn_rules(map(Conversation.of, evidence), kept, known) if has_new_tools else kept
    new = {t: anonymise_rule(r) for t, r in learned.tools.items() if r is not kept[t]}
    learned = replace(learned, tools=learned.tools | new)
    # What was learned for a tool's plain calls goes with the translation that gave them.
    dropped = {
        t for t in known.translations if known.real_tool(t) in called - kept.translations.keys()
    }
    earlier_tools = {
        tool: rule
        for tool, rule in known.tools.items()
        if tool in learned.tools
        or known.real_tool(tool) not in dropped | learned.translations.keys()
    }
    translations = {t: one for t, one in known.translations.items() if t not in dropped}
    translations |= learned.translations
    tools = {t: Rule() for t in declared if t not in translations} | earlier_tools | learned.tools
    rules = replace(
        known,
        tools=earlier_tools | learned.tools | tools,
        tables=known.tables | learned.tables,
        translations=translations,
    )
    rules = with_presumptions(rules, map(Conversation.of, evidence))
    if any(not rule.is_empty and rule is not known[tool] for tool, rule in learned.tools.items()):
        earlier = _learned_from(project)
        if earlier is not None or not any(
            not rule.is_empty and not is_edited(rule) for rule in kept.tools.values()
        ):
            return rules, {transcript.id for transcript in evidence} | (earlier or set())
    return rules, None


def _save(project: Project, rules: Rules, learned_from: set[str] | None) -> None:
    if learned_from is not None:
        make_data_dir(project)
        _learned_from_path(project).write_text(json.dumps(sorted(learned_from)), "utf-8")
    save_rules(project.rules_path, rules)


def _evidence(
    project: Project,
    only: str | None,
    kept: Rules | None = None,
    besides: Sequence[Transcript] = (),
) -> tuple[list[Transcript], list[str]]:
    """Return the transcripts to learn from, and the names of the declared tools.

    No transcript is loaded if every declared tool has a `kept` rule. With `besides`, only their
    tools and those of recent runs count, so that `promote` need not search a large store.
    """
    with connect(project) as service:
        by_service = service.tools_by_service(recent=bool(besides))
        declared = [tool for name, tools in by_service if only in (None, name) for tool in tools]
        declared += [tool for transcript in besides for tool in transcript.tool_names]
        if kept and declared and not any(kept[tool].is_empty for tool in declared):
            return [], declared
        evidence = service.evidence(only, declared if besides else None)
        if only and not evidence:
            names = [found.service for found in service.status().services if found.service]
            if only not in names:
                hint = suggest(only, names) or "None names its service, so leave out --service."
                raise AfterrunError(f"no trace is from the service {only}. {hint}")
    return evidence, declared


def _learned_from_path(project: Project) -> Path:
    return project.data_dir / "learned-from.json"


def _learned_from(project: Project) -> set[str] | None:
    """Return the ids of the transcripts that the rules were learned from.

    Return None if they are not known, as when the rules were learned on another machine.
    """
    try:
        return set(json.loads(_learned_from_path(project).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def check_tools(project: Project, only: str | None, progress: Progress) -> list[ToolCheck]:
    """Replay the stored conversations, and report how well each tool is simulated."""
    rules = load_rules(project.rules_path)
    if not rules.tools and not rules.code:
        raise AfterrunError("there are no tool rules to check. Run `afterrun tools learn` first.")
    evidence, declared = _evidence(project, only)
    if not evidence:
        raise AfterrunError("no stored transcript has a tool call. See `afterrun status`.")
    called = {call.name for transcript in evidence for call in transcript.tool_calls}
    for mistake in _likely_typos(rules, {*declared, *called}):
        log.warning(mistake)
    return _check_rules(rules, evidence, _learned_from(project), progress)


def _check_rules(
    rules: Rules,
    transcripts: list[Transcript],
    learned_from: set[str] | None,
    progress: Callable[[int, int], None],
) -> list[ToolCheck]:
    """Return a check of each tool. With no `learned_from`, every transcript is held out."""
    tallies: dict[str, _ToolTally] = {}
    sources = _sources_by_transcript(transcripts)
    callers = _callers_by_tool(transcripts)
    read: dict[str, RecordSource] = {}

    def source(transcript: Transcript, rules: Rules) -> RecordSource:
        if transcript.id not in read or read[transcript.id].rules is not rules:
            read[transcript.id] = RecordSource(transcript, rules)
        return read[transcript.id]

    for done, (transcript, held_out) in enumerate(
        _with_held_out_rules(rules, transcripts, learned_from)
    ):
        progress(done, len(transcripts))
        near = [source(one, held_out) for one in sources[transcript.id]]
        shared = {held_out.real_tool(name) for name, rule in held_out.tools.items() if rule.shared}
        searching = [
            source(one, held_out) for tool in shared for one in _nearest(callers[tool], transcript)
        ]
        for real, answer in _replayed(transcript, held_out, near, searching):
            if not rules[real.name].real:
                tallies.setdefault(real.name, _ToolTally()).add(transcript, real, answer)
    checks = [tallies[tool].summary(tool) for tool in sorted(tallies)]
    for check in checks:
        rule = rules[check.tool]
        if (
            check.gap == 1
            and not rule.is_empty
            and rule.learned
            and rule.learned.conversations == 1
        ):
            check.usual_gap = "its rule comes from one conversation, and no other can test it"
    return checks


def _likely_typos(rules: Rules, tools: set[str]) -> Iterator[str]:
    """Yield a warning for each valid name that is so near another that it is probably mistyped."""
    for tool, rule in rules.tools.items():
        if rule.table and rule.table not in rules.tables:
            for table in get_close_matches(rule.table, rules.tables, n=1, cutoff=0.8):
                yield f"{tool} uses {rule.table}, which `tables` lacks. Did you mean {table}?"
    for tool, simulator in rules.claimed.items():
        for meant in get_close_matches(tool, tools - rules.claimed.keys(), n=1, cutoff=0.8):
            if tool not in tools:
                yield f"{simulator} claims {tool}, which no trace calls. Did you mean {meant}?"
    yield from ToolCode(rules).mistakes({*tools, *rules.tools})


def _with_held_out_rules(
    rules: Rules, transcripts: list[Transcript], learned_from: set[str] | None
) -> Iterator[tuple[Transcript, Rules]]:
    """Yield each transcript with rules that were not learned from it.

    A conversation that was learned from gets the rules that the other folds give.
    """
    seen = [t for t in transcripts if learned_from is None or t.id in learned_from]
    yield from (
        (t, rules) for t in transcripts if learned_from is not None and t.id not in learned_from
    )
    sessions = sorted({transcript.session_id or transcript.id for transcript in seen})
    fold_of = {session: at % _FOLDS for at, session in enumerate(sessions)}
    for fold in range(min(_FOLDS, len(sessions))):
        others = [t for t in seen if fold_of[t.session_id or t.id] != fold]
        again = learn_rules(map(Conversation.of, others), edited_part(rules), rules)
        tools = {
            name: Rule(learned=rule.learned) if rule.is_empty else again[name]
            for name, rule in rules.tools.items()
        }
        held_out = replace(again, tools=tools)
        yield from ((t, held_out) for t in seen if fold_of[t.session_id or t.id] == fold)


def _replayed(
    transcript: Transcript, rules: Rules, sources: list[RecordSource], searching: list[RecordSource]
) -> Iterator[tuple[ToolCall, Answer]]:
    """Yield each real call with the answer that a trial would get for it."""
    context, history = CallContext.of(transcript), transcript.history_calls
    mark_statuses([history + transcript.tool_calls], rules)
    seed = recover_seed(history, transcript.tool_calls, rules, context)
    said = [m.content for m in transcript.history + transcript.messages if m.role == "user"]
    builder = SeedBuilder(seed, rules, context, transcript.tool_calls)
    borrow_recordings(builder, transcript, sources, searching)
    told = [said, [call.result for call in history]]
    return rehearsed(
        transcript.tool_calls, seed, rules, context, told, builder.real_recordings, history
    )


def _sources_by_transcript(transcripts: list[Transcript]) -> dict[str, list[Transcript]]:
    """Return, for each transcript, a few others that made one of the same calls."""
    callers: dict[str, list[Transcript]] = defaultdict(list)
    for transcript in transcripts:
        for asked in _call_keys(transcript):
            callers[asked].append(transcript)
    found = {}
    for transcript in transcripts:
        # The rarest calls come first, since they are about the same customer.
        groups = sorted((callers[asked] for asked in _call_keys(transcript)), key=len)
        others = (
            one for group in groups for one in group[: _MAX_SOURCES + 1] if one is not transcript
        )
        found[transcript.id] = list({one.id: one for one in others}.values())[:_MAX_SOURCES]
    return found


def _callers_by_tool(transcripts: list[Transcript]) -> dict[str, list[Transcript]]:
    callers: dict[str, list[Transcript]] = defaultdict(list)
    for transcript in transcripts:
        for tool in {call.name for call in transcript.tool_calls}:
            callers[tool].append(transcript)
    return callers


def _nearest(callers: list[Transcript], own: Transcript) -> list[Transcript]:
    """Return the callers of a tool that `promote` would look at, apart from the same session's."""
    from afterrun.store.transcripts import NEARBY_PER_TOOL  # the store is slow to import

    def distance(other: Transcript) -> tuple[float, str]:
        one, two = own.started_at, other.started_at
        return abs((one - two).total_seconds()) if one and two else math.inf, other.id

    session = own.session_id or own.id
    others = (one for one in callers if (one.session_id or one.id) != session)
    return nsmallest(NEARBY_PER_TOOL, others, key=distance)


def _call_keys(transcript: Transcript) -> list[str]:
    return list(dict.fromkeys(dump_json([c.name, c.arguments]) for c in transcript.tool_calls))


class _ToolTally:
    """Counts how one tool's simulated answers compare with its real ones."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._gaps: Counter[str] = Counter()
        self._examples: list[WrongAnswer] = []

    def add(self, transcript: Transcript, real: ToolCall, answer: Answer) -> None:
        kind = fidelity(answer, real)
        self._counts.update(["calls", kind])
        if kind == "wrong" and len(self._examples) < _MAX_EXAMPLES:
            self._examples.append(
                WrongAnswer(transcript.id, real.arguments, *differences(answer, real)[0])
            )
        if answer.source == "gap":
            self._gaps[(answer.error or "").partition("\n")[0].rpartition("): ")[2]] += 1
        elif answer.estimated:
            self._counts["guessed_right"] += is_equal(answer, real)

    def summary(self, tool: str) -> ToolCheck:
        calls = self._counts.pop("calls")
        shares = {kind: count / calls for kind, count in self._counts.items()}
        usual = self._gaps.most_common(1)[0][0] if self._gaps else None
        return ToolCheck(tool, calls, **shares, examples=self._examples, usual_gap=usual)
