"""Finds the learned rules that do not reproduce the calls that they were learned from."""

from collections import Counter
from dataclasses import dataclass, replace

from afterrun.model.tool_status import is_accepted, is_refusal
from afterrun.replay.simulators.records.learning.evidence import Evidence
from afterrun.replay.simulators.records.recordings import recover_seed
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import fidelity, rehearse_rules

# The world also moves by itself, so a rule may miss one call in ten.
MOST_MISSED = 0.1
MOST_REFUSALS_MISSED = 0.5


@dataclass
class Failures:
    rejected: set[str]
    """The tools whose rules answer too many of their own calls wrongly."""
    may_refuse: set[str]
    """Those whose rules are right about what they do, and accept calls that were refused."""


def verify(rules: Rules, tools: set[str], evidence: Evidence) -> Failures:
    rules = replace(rules, code=None)
    missed: Counter[str] = Counter()
    refusals_missed: Counter[str] = Counter()
    for conversation in evidence.conversations:
        calls, setting = conversation.calls, conversation.setting
        seed = recover_seed([], calls, rules, setting)
        writers: list[str] = []
        blamed: set[int] = set()
        for call, answer in rehearse_rules(calls, seed, rules, setting, conversation.said):
            rule = rules[call.name]
            is_wrong = fidelity(answer, call) == "wrong"
            if is_wrong and is_refusal(call):
                refusals_missed[call.name] += 1
            elif is_wrong and (rule.written_table or not rule.table):
                missed[call.name] += answer.source != "recorded"
            elif is_wrong and writers:
                # A read shows what it finds, so the fault lies with the write before it.
                own = [at for at, w in enumerate(writers) if rules[w].table == rule.table]
                at = own[-1] if own else len(writers) - 1
                missed[writers[at]] += at not in blamed
                blamed.add(at)
            if rule.written_table and is_accepted(call):
                writers.append(call.name)
    refusing = {
        t: refusals_missed[t] / len(evidence.uses[t]) for t in tools if rules[t].written_table
    }
    return Failures(
        {t for t in tools if missed[t] > MOST_MISSED * len(evidence.accepted(t))}
        | {tool for tool, share in refusing.items() if share > MOST_REFUSALS_MISSED},
        {tool for tool, share in refusing.items() if share > MOST_MISSED},
    )
