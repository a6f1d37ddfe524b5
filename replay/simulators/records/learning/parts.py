"""Learns tools that give only a part of what others show: a field of a record, or a count."""

from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import RECORD, referenced
from afterrun.replay.simulators.records.filters import Filters
from afterrun.replay.simulators.records.learning.evidence import (
    Case,
    Evidence,
    RuleParts,
    ToolUse,
    arguments_of,
    count_distinct,
    mostly,
    possible_key_arguments,
)
from afterrun.replay.simulators.records.learning.tables import TableDraft
from afterrun.replay.simulators.records.learning.templates import learn_template
from afterrun.replay.simulators.records.results import observed_records
from afterrun.replay.simulators.records.rules import Rules, as_data, chosen_field

_MAX_CALLS = 50


def field_argument(uses: list[ToolUse]) -> str | None:
    """Return the argument that names exactly the fields which each result has."""
    return next(
        (
            name
            for name in arguments_of(uses)
            if all(
                isinstance(use.result, dict) and {*leaves(use.args.get(name))} == {*use.result}
                for use in uses
            )
        ),
        None,
    )


def learn_field_choice(uses: list[ToolUse], draft: TableDraft) -> RuleParts | None:
    """Learn a tool that takes a record's key and the name of the field to show."""
    names = arguments_of(uses)
    if len(names) != 2 or len(draft.key) != 1:
        return None
    for key in possible_key_arguments(uses):
        [chosen] = [name for name in names if name != key]
        if not all(one in draft.fields for use in uses for one in leaves(use.args.get(chosen))):
            continue
        is_wrapped = field_argument(uses) == chosen
        agreements = [
            same(record[name], use.result[name] if is_wrapped else use.result)
            for use in uses
            if (record := draft.records.get(as_text(use.args[key])))
            for name in leaves(use.args[chosen])
            if name in record
        ]
        if mostly(agreements, 0.6) or (is_wrapped and not agreements and draft.is_named_by(key)):
            returns = RECORD if is_wrapped else chosen_field(chosen)
            return {"reads": draft.name, "key": [key], "field_argument": chosen, "returns": returns}
    return None


def learn_count(tool: str, rules: Rules, evidence: Evidence) -> RuleParts | None:
    """Learn a tool that gives the number of records which a list gives for the same arguments."""
    uses = evidence.accepted(tool)[:_MAX_CALLS]
    if not uses or not all(sum(type(v) is int for v in leaves(u.result)) == 1 for u in uses):
        return None
    for name, rule in rules.tools.items():
        is_plain = rule.lists and not (rule.counts or rule.searches or rule.defaults or rule.marks)
        if not is_plain or not {*arguments_of(uses)} <= rule.arguments_known:
            continue
        cases = [
            Case(use, use.scope | {"records": records}, use.result)
            for use in uses
            if (records := _listed_for(use, evidence.accepted(name), rules)) is not None
        ]
        returns = learn_template(cases) if count_distinct(c.value for c in cases) > 1 else None
        if referenced(returns, "records"):
            same_filters = {k: v for k, v in as_data(rule).items() if k in ("where", "implied")}
            return {"lists": rule.lists, "counts": name, "returns": returns} | same_filters
    return None


def _listed_for(count: ToolUse, lists: list[ToolUse], rules: Rules) -> list[Json] | None:
    """Return the records that a list gave for a count's arguments, with no write in between."""

    def writes_before(use: ToolUse) -> int:
        return sum(rules.may_write(other.call) for other in use.conversation.uses[: use.at])

    for use in (use for use in lists if same(use.args, count.args)):
        rule = rules[use.call.name]
        is_alike = use.conversation is count.conversation or (
            rule.shared and not writes_before(use)
        )
        if is_alike and writes_before(use) == writes_before(count):
            records = [seen.fields for seen in observed_records(use.call, rules, use.scope)]
            if not Filters(rule, use.args).may_be_cut(len(records)):
                return records
    return None
