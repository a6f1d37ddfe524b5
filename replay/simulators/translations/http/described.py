"""Gives rules to routes that an OpenAPI file describes and that no trace has called.

The table must be known from another route on the same collection. The file says which fields a
write takes, but not when the server refuses it, so the reply to such a write is an estimate.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import (
    RECORD,
    UNKNOWN,
    literal,
    path_expression,
    placeholder,
)
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.templates import new_id_formula
from afterrun.replay.simulators.records.results import observed_records
from afterrun.replay.simulators.records.rules import Rule, Rules, Table, signature
from afterrun.replay.simulators.translations.http.openapi import Operation
from afterrun.replay.simulators.translations.http.paths import collection_of, ends_in_an_id
from afterrun.replay.simulators.translations.http.routes import Pattern
from afterrun.replay.simulators.translations.http.translation import DONE, routes_in


def with_described_rules(
    rules: Rules, described: Sequence[Operation], conversations: list[Conversation]
) -> Rules:
    """Return the rules, with one for each uncalled route whose effect the file makes plain."""
    routes = routes_in(rules)
    made = {}
    for tool, pattern in routes.items():
        fitting = (
            one
            for one in described
            if one.pattern.method == pattern.method
            and pattern.parts[-len(one.pattern.parts) :] == one.pattern.parts
        )
        operation = max(fitting, key=lambda one: len(one.pattern.parts), default=None)
        others = {
            name: rules[name]
            for name, other in routes.items()
            if collection_of(other) == collection_of(pattern) and rules[name].table
        }
        if tool not in rules.tools and operation and len({r.table for r in others.values()}) == 1:
            keys = [rule.key for name, rule in others.items() if ends_in_an_id(routes[name])]
            if parts := _rule_for(pattern, operation, others, keys, rules, conversations):
                made[tool] = Rule.model_validate(parts)
                made[tool].learned = signature(made[tool])
    return replace(rules, tools=rules.tools | made)


def _rule_for(
    pattern: Pattern,
    operation: Operation,
    others: dict[str, Rule],
    keys: list[list[str]],
    rules: Rules,
    conversations: list[Conversation],
) -> dict[str, Json] | None:
    name = next(iter(others.values())).table or ""
    table, method = rules.table(name), pattern.method
    if len(table.key) != 1 or len(pattern.ids) != ends_in_an_id(pattern):
        return None  # nothing shows how an outer id, as in /projects/7/issues, limits the records
    reply = _reply(operation, table)
    fields = [field for field in operation.takes if field in table.fields]
    sets = {literal(f): placeholder(path_expression("args", [f])) for f in fields}
    if not pattern.ids:
        if method != "POST" or not fields or table.key[0] in fields:
            return None
        ids = [
            seen.fields.get(table.key[0])
            for conversation in conversations
            for use in conversation.uses
            if use.call.name in others
            for seen in observed_records(use.call, rules, use.scope)
        ]
        if not (new_id := ids and None not in ids and new_id_formula(ids[:200])):
            return None
        sets = {literal(table.key[0]): placeholder(new_id)} | sets
        return {"creates": name, "sets": sets, "may_refuse": True, "returns": reply}
    [key] = pattern.ids
    is_its_key = naming.same_field(key, table.key[0]) or naming.words(key)[-1:] == (table.key[0],)
    if not (is_its_key or [key] in keys):
        return None
    if method == "GET":
        return None if reply == UNKNOWN else {"reads": name, "key": key, "returns": reply}
    # A state in which another write is refused may stop this one too.
    conditions = (c for r in others.values() for c in [*r.untested, *(x.when for x in r.refuses)])
    states = [part for c in conditions for part in c.split(" and ") if re.match(r"record\.", part)]
    write = {"key": key, "may_refuse": True, "returns": reply}
    write |= {"untested": list(dict.fromkeys(states))} if states else {}
    if method == "DELETE":
        return {"deletes": name} | write
    times = {literal(f): "${now()}" for f in table.fields if re.search("(?i)updated|modified", f)}
    return {"updates": name, "sets": times | sets} | write if sets and method != "POST" else None


def _reply(operation: Operation, table: Table) -> Json:
    """Return the template of a success, as far as its schema shows the table's record."""
    if operation.gives is None:
        return DONE
    if table.fields and {*operation.gives} == {*table.fields}:
        return RECORD
    if len(operation.gives) == 1:
        [(name, fields)] = operation.gives.items()
        if table.fields and {*fields} == {*table.fields}:
            return {literal(name): RECORD}
    return UNKNOWN
