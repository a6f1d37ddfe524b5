"""From conversations to rules: first the readers and their tables, then the writers, then refusals.

A tool keeps a rule only if that reproduces its calls. No rule makes a verdict unknown, while a
wrong rule would make it wrong.
"""

from collections.abc import Iterable

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import RECORD, RECORDS
from afterrun.replay.simulators.records.learning.evidence import Conversation, Evidence
from afterrun.replay.simulators.records.learning.filters import hidden_records
from afterrun.replay.simulators.records.learning.links import is_per_user, links_of
from afterrun.replay.simulators.records.learning.readers import of_records, of_values
from afterrun.replay.simulators.records.learning.refusing import learn_refusals
from afterrun.replay.simulators.records.learning.roles import Roles, is_only_talk
from afterrun.replay.simulators.records.learning.shapes import Shape, kinds_of, shapes_of
from afterrun.replay.simulators.records.learning.tables import Draft, Tables
from afterrun.replay.simulators.records.learning.tries import tries_by_tool
from afterrun.replay.simulators.records.learning.untested import learn_untested
from afterrun.replay.simulators.records.learning.verifying import verify
from afterrun.replay.simulators.records.learning.witness import Witness
from afterrun.replay.simulators.records.learning.writers import WriterLearner
from afterrun.replay.simulators.records.results import mark_statuses, observed_records
from afterrun.replay.simulators.records.rules import (
    Rule,
    Rules,
    Table,
    as_data,
    is_edited,
    signature,
)

CONVERSATIONS_PER_TOOL = 200


def learn(
    conversations: Iterable[Conversation], kept: Rules, earlier: Rules | None = None
) -> Rules:
    """Return `kept`, plus rules for the tools that it has none for.

    Tables are named as in `earlier`. A tool whose calls fit no rule gets an empty one.
    """
    conversations = list(conversations)
    mark_statuses([conversation.calls for conversation in conversations], kept)
    evidence = Evidence(conversations)
    open_tools = [
        tool
        for tool, uses in sorted(evidence.uses.items())
        if kept[tool].is_empty and not all(use.refused for use in uses)
    ]
    rejected: set[str] = set()
    while True:  # the other rules may have leaned on one that is rejected
        rules = _proposed(evidence, [t for t in open_tools if t not in rejected], kept, earlier)
        ruled = {tool for tool in open_tools if rules[tool].verb}
        failures = verify(rules, ruled, evidence)
        if not failures.rejected:
            break
        rejected |= failures.rejected
    for tool in open_tools:
        rule, uses = rules[tool] if tool in ruled else Rule(), evidence.uses[tool]
        if tool in failures.may_refuse:
            rule.may_refuse = True
        if is_edited(kept[tool]):  # a person gave it `real`, or the wording of its replies
            learned = {} if kept[tool].real and rule.written_table else as_data(rule)
            rules.tools[tool] = Rule.model_validate(learned | as_data(kept[tool]))
            continue
        rule.learned = signature(rule, len(uses), len({use.conversation for use in uses}))
        rules.tools[tool] = rule
    return rules


def _proposed(
    evidence: Evidence, open_tools: list[str], kept: Rules, earlier: Rules | None
) -> Rules:
    shapes, tables = shapes_of(evidence), Tables(evidence, earlier or kept)
    _start_from(kept, evidence, tables)
    roles = Roles(evidence, shapes)
    writes = {tool: roles.writes(tool) for tool in open_tools}
    parts = _learn_readers(
        [tool for tool in open_tools if writes[tool] is False], shapes, tables, evidence
    )

    def so_far() -> Rules:
        specs = {
            d.name: Table(key=[] if d.by_asker else d.key, fields=d.fields)
            for d in tables.drafts.values()
        }
        made = {tool: _rule(found) for tool, found in parts.items()}
        return Rules(kept.tools | made, specs | kept.tables, kept.code)

    writers = {tool for tool in evidence.uses if writes.get(tool) or kept[tool].written_table}
    witness = Witness(evidence, so_far(), shapes, writers)
    # What creates make may be what the others change.
    for tool in sorted(filter(writes.get, open_tools), key=lambda t: not naming.suggests_create(t)):
        accepted, refused = evidence.accepted(tool), [u for u in evidence.uses[tool] if u.refused]
        if found := WriterLearner(tool, accepted, refused, shapes[tool], tables, witness).learn():
            parts[tool] = found

    rules = so_far()
    tries = tries_by_tool(evidence, rules)
    for tool, found in parts.items():
        found |= learn_refusals(rules[tool], tries[tool])
        if rules[tool].lists:
            found["where"] += hidden_records(tries[tool])
    rules, tools = so_far(), dict(kept.tools)
    for tool, found in parts.items():
        found["untested"] = list(
            dict.fromkeys(rules[tool].untested + learn_untested(rules[tool], tries[tool], rules))
        )
        tools[tool] = _rule(found)
    specs = {
        name: _table(d, tables, witness) for name, d in tables.drafts.items() if d.fields or d.key
    }
    return Rules(tools, specs | kept.tables, kept.code)


def _learn_readers(
    tools: list[str], shapes: dict[str, Shape], tables: Tables, evidence: Evidence
) -> dict[str, Json]:
    def rank(reader: tuple[str, Shape]) -> tuple[bool, bool, int]:
        """The first reader of a table defines its records, so the fullest by key goes first."""
        _, shape = reader
        return (
            shape.many or not any(use.args for use in shape.uses),
            not any(map(naming.is_id_name, shape.echoes.values())),
            -len(shape.fields),
        )

    showing = [tool for tool in tools if not all(map(is_only_talk, evidence.accepted(tool)))]
    kinds = sorted(((tool, kind) for tool in showing for kind in kinds_of(shapes[tool])), key=rank)
    learned = [(t, kind, of_records(t, kind, tables, evidence)) for t, kind in kinds]
    parts: dict[str, Json] = {}
    for tool, kind, found in learned:
        if not found:
            continue
        # Only now are all the fields known: a later reader may have shown more of them.
        draft = tables.drafts[found.get("reads") or found.get("finds") or found["lists"]]
        found["fields"] = [] if {*kind.fields} >= {*draft.fields} else kind.fields
        first = parts.setdefault(tool, found)
        if first.get("reads", draft.name) != draft.name:
            first.setdefault("also", []).append({"reads": draft.name, "fields": found["fields"]})
    for tool in (tool for tool in tools if tool not in parts):
        parts[tool] = of_values(tool, shapes[tool], tables, evidence)
    return parts


def _start_from(kept: Rules, evidence: Evidence, tables: Tables) -> None:
    """The tables of the rules that stay, for the others to join."""
    for tool, rule in kept.tools.items():
        for name in filter(None, (one.table for one in rule.by_table)):
            spec = kept.table(name)
            tables.drafts.setdefault(name, Draft(name, spec.key or rule.key, list(spec.fields)))
            tables.drafts[name].key_names.update(rule.key)
        for use in evidence.uses.get(tool, []):
            for seen in observed_records(use.call, kept, use.scope):
                draft = tables.drafts[seen.table]
                draft.records[seen.key] = seen.fields | draft.records.get(seen.key, {})
                if seen.whole and not draft.fields:
                    draft.fields = list(seen.fields)


def _rule(parts: dict[str, Json]) -> Rule:
    """Without what goes without saying."""
    usual = RECORDS if parts.get("lists") else RECORD if not parts.get("deletes") else None
    short = {
        name: [{k: v for k, v in one.items() if v} for one in value] if name == "also" else value
        for name, value in parts.items()
        if (value if name != "returns" else value != usual or parts.get("touches"))
        if (name, value) != ("each", RECORD)
    }
    return Rule.model_validate(short)


def _table(draft: Draft, tables: Tables, witness: Witness) -> Table:
    parts = {
        "key": [] if draft.by_asker else draft.key,
        "fields": draft.fields,
        "links": links_of(draft, list(tables.drafts.values())),
        "per_user": is_per_user(draft, witness),
    }
    table = Table.model_validate({name: value for name, value in parts.items() if value})
    table.learned = signature(table)
    return table
