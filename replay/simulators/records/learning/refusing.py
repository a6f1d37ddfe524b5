"""When each tool refuses, and in which words."""

import re
from collections import defaultdict

from afterrun.model.tool_status import found_nothing, says_not_found
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.records.learning.cases import Case
from afterrun.replay.simulators.records.learning.clashes import explaining_clash
from afterrun.replay.simulators.records.learning.conditions import Contrast, values_of
from afterrun.replay.simulators.records.learning.formulas import explain
from afterrun.replay.simulators.records.learning.tries import Try
from afterrun.replay.simulators.records.rules import Rule


def learn_refusals(rule: Rule, tries: list[Try]) -> dict[str, Json]:
    missing = [one for one in tries if _is_not_found(rule, one)]
    accepted = [one.scope for one in tries if one.use.accepted]
    kinds = _by_gist([one for one in tries if one.use.refused and one not in missing])
    refusals, guessed = [], []
    for kind in kinds:
        scopes = [one.scope for one in kind]
        contrast = Contrast(scopes, accepted, _words(kind[0]), rule.fields_written)
        if condition := contrast.condition():
            refusals.append({"when": condition, **_reply(kind), "calls": len(kind)})
            guessed += contrast.unsettled(condition)
        elif clash := explaining_clash(rule, kind, [one for one in tries if one.use.accepted]):
            refusals.append({"when": clash[0], **_reply(kind), "calls": len(kind)})
            guessed += clash[1:]
    # Where two conditions hold, the tool's own choice between them shows which it checks first.
    everyone = [one.scope for kind in kinds for one in kind]
    refusals.sort(key=lambda r: sum(map(bool, values_of(r["when"], everyone))) - r["calls"])
    usual = max(_by_gist(missing), key=len, default=[])
    return {
        "refuses": refusals,
        "not_found": _reply(usual) if usual else None,
        "untested": rule.untested + guessed,
    }


def _by_gist(tries: list[Try]) -> list[list[Try]]:
    kinds: dict[str, list[Try]] = defaultdict(list)
    for one in tries:
        kinds[_gist(one)].append(one)
    return list(kinds.values())


def _is_not_found(rule: Rule, one: Try) -> bool:
    if rule.reads or rule.finds:
        return found_nothing(one.use.call)
    if rule.lists or not rule.key or not says_not_found(one.use.call):
        return bool(rule.lists) and says_not_found(one.use.call)
    return not one.record_seen


def _words(one: Try) -> str:
    return one.use.call.error or as_text(one.use.result)


def _gist(one: Try) -> str:
    """A refusal's words without the values in them."""
    words = _words(one)[:500]
    record = [value for value in one.scope["record"].values() if isinstance(value, str)]
    for value in sorted({*map(as_text, leaves(one.use.args)), *record}, key=len, reverse=True):
        words = words.replace(value, "") if len(value) > 2 else words
    return " ".join(re.findall(r"\b[^\W\d]+\b", words))


def _reply(tries: list[Try]) -> dict[str, Json]:
    if tries[0].use.call.error is None:
        return {"result": explain([Case(one.use, one.scope, one.use.result) for one in tries])}
    error = explain(
        [Case(one.use, one.scope, one.use.call.error) for one in tries if one.use.call.error]
    )
    return {"error": error}
