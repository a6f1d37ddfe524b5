"""Learns what each tool does: first which tools a built-in simulator explains, then record rules.

A simulator keeps a tool only if it reproduces the tool's recorded calls. Record rules are
learned from plain calls, after any translations.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from afterrun.errors import AfterrunError
from afterrun.model.naming import suggests_action
from afterrun.replay.simulators.built_in import BuiltIn
from afterrun.replay.simulators.protocol import Call
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.records.rules import Rule, Rules, is_edited, signature
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.registry import BUILT_IN, TRANSLATIONS, settings_of, tools_in_code
from afterrun.replay.simulators.text.formats import TextFormat
from afterrun.replay.simulators.text.learning.propose import propose_formats
from afterrun.replay.simulators.translations.http.described import with_described_rules
from afterrun.replay.simulators.translations.http.keys import with_path_keys
from afterrun.replay.simulators.translations.http.learning import propose as propose_http
from afterrun.replay.simulators.translations.http.openapi import read_operations
from afterrun.replay.simulators.translations.learning import learn_translations

# State also changes for reasons that traces do not show, so a simulator may miss one call in ten.
_MAX_MISSED = 0.1


def learn_rules(
    conversations: Iterable[Conversation], kept: Rules, earlier: Rules | None = None
) -> Rules:
    """Return `kept`, plus a simulator or a rule for each tool that it has neither for.

    Tables are named as in `earlier`. A tool that nothing explains gets an empty rule.
    """
    conversations = list(conversations)
    mark_statuses([conversation.calls for conversation in conversations], kept)
    called = {use.call.name for conversation in conversations for use in conversation.uses}
    known = called | {tool.name for one in conversations for tool in one.tools}
    open_tools = {tool for tool in known if kept[tool].is_empty and not is_edited(kept[tool])}
    open_tools -= tools_in_code(kept, open_tools) | kept.translations.keys()
    kinds, described = dict(TRANSLATIONS), read_operations(kept.openapi)
    if described:
        kinds["http"] = replace(kinds["http"], propose=partial(propose_http, described=described))
    if earlier:
        steps = (pair for stage in earlier.translator.stages for pair in stage.items())
        formats = {tool: step for tool, step in steps if isinstance(step, TextFormat)}
        kinds["text"] = replace(kinds["text"], propose=partial(propose_formats, earlier=formats))
    assigned: dict[str, dict[str, Rule]] = {}
    tables: dict[str, set[str]] = {}
    for name, kind in BUILT_IN.items():
        offered = open_tools if kind.takes_uncalled else open_tools & called
        found, tables[name] = _assign(kind, conversations, offered, settings_of(name, kept))
        assigned[name] = {
            t: _rule(name, t, settings, conversations) for t, settings in found.items()
        }
        open_tools -= found.keys()
    while True:
        claims = {tool: rule for rules in assigned.values() for tool, rule in rules.items()}
        so_far = replace(kept, tools=kept.tools | claims)
        translations, plain = learn_translations(kinds, conversations, so_far)
        keys = with_path_keys(earlier or so_far, Rules(translations=translations), plain)
        rules = learn(plain, replace(so_far, translations={}), keys)
        rules = replace(rules, translations=translations, openapi=kept.openapi)
        rules = with_described_rules(rules, described, plain) if described else rules
        # A table that both hold is the same data, and neither would see the other's writes.
        clashing = [
            name for name in assigned if assigned[name] and tables[name] & rules.table_names
        ]
        if not clashing:
            return rules
        del assigned[clashing[0]]


def _assign(
    kind: BuiltIn, conversations: list[Conversation], open_tools: set[str], kept: dict[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Return the settings of the open tools that a simulator reproduces, and its tables."""
    while open_tools and (proposed := dict(kind.propose(conversations, sorted(open_tools), kept))):
        wrong, calls, tables = _replay(kind, kept | proposed, conversations)
        shares = {tool: wrong[tool] / max(calls[tool], 1) for tool in proposed}
        worst = max(shares, key=shares.__getitem__)
        if shares[worst] <= _MAX_MISSED:
            return proposed, set() if kind.shares_tables else tables
        open_tools = open_tools - {worst}  # the others may have missed because of this one
    return {}, set()


def _replay(
    kind: BuiltIn, settings: dict[str, Any], conversations: list[Conversation]
) -> tuple[Counter[str], Counter[str], set[str]]:
    """Return each tool's counts of wrong answers and of calls, and the tables that they touch."""
    wrong: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    tables: set[str] = set()
    for conversation in conversations:
        made = [use.call for use in conversation.uses]
        if kind.shares_tables:  # what follows another tool's write may be that write's doing
            made = [*takewhile(lambda c: c.name in settings or not suggests_action(c.name), made)]
        calls = [call for call in made if call.name in settings]
        if not calls:
            continue
        counts.update(call.name for call in calls)
        with closing(kind.make(settings)) as simulator:
            try:
                seed = simulator.recover_seed([], calls, conversation.context)
                simulator.start(seed, conversation.context)
            except AfterrunError:
                continue
            for step, real in enumerate(calls):
                answer = simulator.call(Call(real.name, real.arguments, step=step))
                if fidelity(answer, real) == "wrong":
                    wrong[real.name] += 1
                    break  # the state is off from here on
            outcome = simulator.outcome()
        tables |= {*outcome._seed, *(table for table, _ in outcome._effects)}
    return wrong, counts, tables


def _rule(simulator: str, tool: str, settings: Any, conversations: list[Conversation]) -> Rule:
    data = settings.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    rule = Rule.model_validate({"simulator": simulator} | ({"settings": data} if data else {}))
    counts = [sum(use.call.name == tool for use in one.uses) for one in conversations]
    rule.learned = signature(rule, sum(counts), sum(map(bool, counts)))
    return rule
