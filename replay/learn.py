"""Tool rules from recorded calls, with no model in the loop.

A tool gets a rule only if its calls fit one. No rule makes a verdict unknown, while a wrong rule
would make it wrong.
"""

from collections.abc import Iterable
from pathlib import Path

from afterrun.model.transcript import ToolCall, Transcript
from afterrun.replay.evidence import Evidence
from afterrun.replay.learn_reads import learn_read, likeliest_readers
from afterrun.replay.learn_updates import learn_update
from afterrun.replay.rules import Rule, Rules, add_rules, load_rules

CONVERSATIONS_PER_TOOL = 200


def learn(conversations: Iterable[list[ToolCall]], known: Rules) -> Rules:
    """`known`, plus rules for the tools that it has none for."""
    evidence = Evidence(conversations)
    rules = dict(known)

    def open_tools() -> list[str]:
        tools = sorted(evidence.calls)
        return [t for t in tools if rules.get(t, Rule()).is_empty and evidence.accepted(t)]

    for tool in likeliest_readers(open_tools(), evidence):
        if rule := learn_read(tool, evidence, rules):
            rules[tool] = rule
    for tool in open_tools():
        if rule := learn_update(tool, evidence, rules):
            rules[tool] = rule
    return rules


def learn_into(path: Path, transcripts: list[Transcript], declared: Iterable[str]) -> Rules:
    """Adds to the file, which also lists declared tools with no rule. Gives what is new."""
    known = load_rules(path)
    rules = learn(map(conversation_calls, transcripts), known)
    rules |= {tool: Rule() for tool in declared if tool not in rules}
    added = {tool: rule for tool, rule in rules.items() if rule is not known.get(tool)}
    add_rules(path, added)
    return added


def conversation_calls(transcript: Transcript) -> list[ToolCall]:
    return transcript.history_calls + transcript.tool_calls
