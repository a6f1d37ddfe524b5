"""Recognises a tool that reads one record by its key."""

import re

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay import naming
from afterrun.replay.evidence import Evidence, always_passed
from afterrun.replay.refusals import found_nothing
from afterrun.replay.rules import Rule, Rules, reader_of
from afterrun.replay.templates import reference

_ACKNOWLEDGING = {"ok", "success", "message"}


def likeliest_readers(tools: list[str], evidence: Evidence) -> list[str]:
    """The first reader of a table defines its records, so the fullest goes first."""

    def rank(tool: str) -> tuple[bool, int]:
        results = [c.result for c in evidence.accepted(tool) if isinstance(c.result, dict)]
        return not naming.says_it_reads(tool), -max(map(len, results), default=0)

    return sorted((tool for tool in tools if not naming.says_it_lists(tool)), key=rank)


def learn_read(tool: str, evidence: Evidence, rules: Rules) -> Rule | None:
    calls = [call for call in evidence.accepted(tool) if not found_nothing(call)]
    if not calls or not all(isinstance(call.result, dict) for call in calls):
        return None
    keys = always_passed(evidence.accepted(tool))
    if len(keys) != 1 or not _is_reader(tool, keys[0], evidence):
        return None
    [key] = keys
    # Switches such as `verbose` are fine. Any other argument may select something else.
    switches = {
        name: value for call in calls for name, value in call.arguments.items() if name != key
    }
    if not all(isinstance(value, bool | None) for value in switches.values()):
        return None
    if switches and not naming.says_it_reads(tool):
        return None
    fields = [name for name in calls[0].result if all(name in call.result for call in calls)]
    echoes = [f for f in fields if all(_spells(c.result[f], c.arguments[key]) for c in calls)]
    if not _is_key(key, echoes, calls, evidence) or not _is_record(key, fields, echoes, calls):
        return None

    about = naming.subject(key) if naming.is_id(key) else []
    table = naming.table_name(about or naming.subject(tool))
    shape: dict[str, Json] = {"fields": fields}
    if main := reader_of(rules, table):
        shared = set(fields) & set(main.fields) - set(echoes)
        if not shared:
            table = naming.table_name(naming.subject(tool) or naming.words(tool))
            if reader_of(rules, table):
                return None
        elif not _is_view_of(main, tool, key, fields, evidence, rules):
            return None
        elif set(fields) != set(main.fields):
            shape = {"returns": {name: reference("record", name) for name in fields}}
    if switches:
        shape["ignores"] = list(switches)
    if refusal := evidence.not_found(tool, reads=True):
        shape["not_found"] = refusal
    return Rule(reads=table, key=key, **shape, learned_from=len(evidence.calls[tool]))


def _is_reader(tool: str, key: str, evidence: Evidence) -> bool:
    """A lone `void_invoice(id)` that returns the invoice looks just like a read."""
    if naming.says_it_reads(tool):
        return True
    if naming.says_it_acts(tool, key):
        return False
    return naming.is_bare_noun(tool, key) or evidence.opens_the_work(tool, key)


def _spells(value: Json, key: Json) -> bool:
    return as_text(value) == as_text(key)


def _is_key(key: str, echoes: list[str], calls: list[ToolCall], evidence: Evidence) -> bool:
    """As opposed to a search's query, for which a new value must not mean "not found"."""
    if any(map(naming.is_id, [key, *echoes])):
        return True
    updated_by_it = any(
        naming.says_it_updates(tool) and key in made[0].arguments
        for tool, made in evidence.calls.items()
    )
    coded = all(re.fullmatch(r"#?[^\W\d]+[-_]?\d[\w-]*", as_text(c.arguments[key])) for c in calls)
    return coded or (bool(echoes) and updated_by_it)


def _is_record(key: str, fields: list[str], echoes: list[str], calls: list[ToolCall]) -> bool:
    """As opposed to an acknowledgement, or an envelope around a record or a list."""
    result, value = calls[0].result, calls[0].arguments[key]
    own = [name for name in fields if name not in echoes and name not in _ACKNOWLEDGING]
    if not echoes and any(_spells(leaf, value) for leaf in leaves(result)):
        return False
    return any(not isinstance(result[name], dict | list) for name in own) or (
        bool(echoes) and any(isinstance(result[name], dict) for name in own)
    )


def _is_view_of(
    main: Rule,
    tool: str,
    key: str,
    fields: list[str],
    evidence: Evidence,
    rules: Rules,
) -> bool:
    """Whether a second tool shows the same records as a table's main reader, by the same key."""
    if naming.words(key) != naming.words(main.key or "") or not {*fields} <= {*main.fields}:
        return False
    samples = evidence.samples(tool, key, main.reads, rules)
    compared = [(s.result, s.before) for s in samples if s.before and isinstance(s.result, dict)]
    agrees = all(same(got.get(f), read.get(f)) for got, read in compared for f in fields)
    return agrees and (bool(compared) or naming.says_it_reads(tool))
