"""Ties the ids in a path to the fields of the records that its replies show.

A path may name a record by other fields than its `id`, as /projects/shop/tickets/3 does. Writes
come by that path too, so those fields must be the table's key.
"""

from collections import defaultdict
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.learning.evidence import Conversation, mostly
from afterrun.replay.simulators.records.rules import Rule, Rules, Table
from afterrun.replay.simulators.translations.http.paths import (
    Exchange,
    collection_of,
    ends_in_an_id,
)
from afterrun.replay.simulators.translations.http.replies import records_in
from afterrun.replay.simulators.translations.http.routes import Pattern, placeholder
from afterrun.replay.simulators.translations.http.translation import routes_in

_Shown = list[tuple[dict[str, Json], Json]]
"""For some calls, the ids in the path by name and the body of the reply."""


def with_field_names(groups: dict[Pattern, list[Exchange]]) -> dict[Pattern, Pattern]:
    """Return each pattern with its ids named after the fields that hold them, where any do."""
    names: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for pattern, group in groups.items():
        shown = _shown_by(pattern, group)
        for at, part in enumerate(pattern.parts, 2):
            if not (found := placeholder(part)):
                continue
            about, is_own = naming.subject(found[0]), [found[0]] == pattern.ids[-1:]
            for field in _fields_holding(found[0], shown):
                if naming.subject(field) == about:
                    names[pattern.shape[:at]].insert(0, field)
                elif is_own and ends_in_an_id(pattern):
                    names[pattern.shape[:at]].append("_".join([*about, *naming.words(field)]))

    def renamed(pattern: Pattern) -> Pattern:
        parts = list(pattern.parts)
        for at, part in enumerate(parts):
            options = [
                n for n in names[pattern.shape[: at + 2]] if n.isidentifier() and n.isascii()
            ]
            taken = pattern._replace(parts=tuple(parts)).ids
            if (found := placeholder(part)) and options and options[0] not in taken:
                parts[at] = part.replace(found[0], options[0], 1)
        return pattern._replace(parts=tuple(parts))

    return {pattern: renamed(pattern) for pattern in groups}


def unrepeated_ids(pattern: Pattern, group: list[Exchange]) -> list[str]:
    """Return the outer ids of a path that its records do not show, as an issue's repository."""
    shown = _shown_by(pattern, group)
    records = [record for _, body in shown for record in records_in(body)]
    if not all(any(map(naming.is_id_name, record)) for record in records):
        return []
    return [
        name
        for name in (pattern.ids[:-1] if ends_in_an_id(pattern) else pattern.ids)
        if not (_fields_holding(name, shown) or any(name in record for record in records))
        if records
    ]


def _shown_by(pattern: Pattern, group: list[Exchange]) -> _Shown:
    return [(dict(pattern.values_in(e.request) or {}), e.reply and e.reply.body) for e in group]


def with_path_keys(earlier: Rules, rules: Rules, conversations: list[Conversation]) -> Rules:
    """Return `earlier`, from which the learner takes keys, with the tables that paths show.

    `rules` hold the translations, and the conversations hold plain calls.
    """
    routes = routes_in(rules)
    shown: dict[str, _Shown] = defaultdict(list)
    for use in (use for one in conversations for use in one.uses if use.call.name in routes):
        shown[use.call.name] += [(use.args, use.result)] if use.accepted else []
    tools, tables = dict(earlier.tools), dict(earlier.tables)
    for tool, pattern in routes.items():
        fields = [_fields_holding(name, shown[tool]) for name in pattern.ids]
        if not ends_in_an_id(pattern) or not fields[-1] or "id" in map(str.lower, fields[-1]):
            continue
        name = naming.table_name(naming.tool_subject(tool))
        readers = [
            other
            for other, route in routes.items()
            if route.method == "GET" and collection_of(route) == collection_of(pattern)
        ]
        if name not in tables and not any(earlier[reader].table for reader in readers):
            key = [next(iter(own), one) for own, one in zip(fields, pattern.ids, strict=True)]
            tables[name] = Table(key=key)
            tools |= dict.fromkeys(readers, Rule(lists=name))
    return replace(earlier, tools=tools, tables=tables)


def _fields_holding(name: str, shown: _Shown) -> list[str]:
    """Return the fields in which nearly all records repeat an id, the best named first."""
    pairs = [(as_text(ids.get(name)), one) for ids, body in shown for one in records_in(body)]
    fields = [
        field
        for field in (pairs[0][1] if pairs else ())
        if mostly(as_text(record.get(field)) == value for value, record in pairs)
    ]
    about = naming.subject(name)
    return sorted(fields, key=lambda f: (f != name, naming.subject(f) not in (about, [])))
