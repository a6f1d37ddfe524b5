"""What a real result shows of records, read back through its rule's templates."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from afterrun.model.outcome import Record, is_known, resolve_estimates
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, decoded, dump_json
from afterrun.replay.simulators.records.expressions import NotThere, Scope, names_under, spelled
from afterrun.replay.simulators.records.rules import Rule, Rules, Table
from afterrun.replay.simulators.records.scope import joined_key, key_parts
from afterrun.replay.simulators.records.templates import (
    RECORD,
    RECORDS,
    Hole,
    pieces,
    render,
    whole_formula,
)

_LONGEST_TEXT = 2000


@dataclass(slots=True)
class Sighting:
    table: str
    key: str
    fields: Record
    whole: bool


def sightings(call: ToolCall, rules: Rules, scope: Scope) -> Iterator[Sighting]:
    """Of a call that reads, finds or lists."""
    rule = rules[call.name]
    if not rule.table or rule.written_table or call.result in (None, {}) or not is_accepted(call):
        return
    rendered = render(rule.implied, scope) if rule.implied else {}
    implied = {
        name: resolve_estimates(value) for name, value in rendered.items() if is_known(value)
    }
    template = rule.each if rule.lists else rule.reply
    for item in records_in(rule.reply, call.result) if rule.lists else [call.result]:
        fields, whole = fields_shown(template, item)
        if rule.also:
            rule = max(rule.by_table, key=partial(_likeness, fields, rules))
        with suppress(NotThere):
            if rule.reads:
                key = joined_key(key_parts(rule, scope))
            elif fields:
                key = key_of_record(implied | fields, rules.table(rule.table))
            if fields:
                yield Sighting(rule.table or "", key, implied | fields, whole and not rule.fields)


def _likeness(record: Record, rules: Rules, rule: Rule) -> float:
    expected = {*(rule.fields or rules.table(rule.table).fields)}
    return len(expected & record.keys()) / (len(expected | record.keys()) or 1)


def key_of_record(record: Record, table: Table) -> str:
    """Raises NotThere."""
    if not table.key:  # a search's scores are no part of what a passage is
        content = dump_json({k: v for k, v in record.items() if not isinstance(v, float)})
        return f"p{hashlib.sha256(content.encode()).hexdigest()[:7]}"
    parts = [resolve_estimates(record.get(name)) for name in table.key]
    if None in parts:
        raise NotThere("the record does not show its key")
    return joined_key(parts)


def records_in(template: Json, result: Json) -> list[Json]:
    found = (value for place, value in _aligned(template, result) if place == RECORDS)
    return next((value for value in found if isinstance(value, list)), [])


def fields_shown(template: Json, result: Json) -> tuple[Record, bool]:
    """Also says whether the result held the record itself, and not just some of its fields."""
    if template == RECORD:
        return (dict(result), True) if isinstance(result, dict) else ({}, False)
    fields: Record = {}
    whole = False
    for place, value in _aligned(template, result):
        formula = whole_formula(place)
        if formula == "record" and isinstance(value, dict):
            fields, whole = fields | value, True
        elif formula:
            fields |= dict.fromkeys(_field_named(formula), value)
        elif isinstance(value, str):
            fields |= _captured(place, value)
    return fields, whole


def _aligned(template: Json, result: Json) -> Iterator[tuple[str, Json]]:
    if isinstance(template, dict) and isinstance(result, dict):
        for key in (key for key in template if key in result):
            yield from _aligned(template[key], result[key])
    elif isinstance(template, list) and isinstance(result, list):
        for pair in zip(template, result, strict=False):
            yield from _aligned(*pair)
    elif isinstance(template, str) and "$" in template:
        yield template, result


def _field_named(formula: str) -> list[str]:
    return [name for name in names_under(formula, "record") if formula == spelled("record", [name])]


def _captured(template: str, text: str) -> Record:
    """Goes from one piece of literal text to the next, so the time is linear."""
    found: Record = {}
    rest, hole = text[:_LONGEST_TEXT] + "\0", None
    for piece in (*pieces(template), "\0"):
        if isinstance(piece, Hole):
            if hole:
                return {}
            hole = piece
            continue
        # The last piece may also stand inside the value before it, as a full stop does.
        ending = piece + "\0" if template.endswith(piece) and rest.endswith(piece + "\0") else piece
        value, there, rest = rest.partition(ending)
        if not there or (value and not hole):
            return {}
        rest += "\0" * (ending != piece)
        number = decoded(value) if re.fullmatch(r"-?[\d.]+", value) else value
        exact = number if as_text(number) == value else value
        found |= dict.fromkeys(_field_named(hole) if hole else (), exact)
        hole = None
    return found
