"""Recognises generic HTTP tools by their calls, and learns their routes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from afterrun.model import naming
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, leaves, named_leaves
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.translation import Untranslatable
from afterrun.replay.simulators.translations.http.keys import unrepeated_ids, with_field_names
from afterrun.replay.simulators.translations.http.openapi import Operation, operations_for
from afterrun.replay.simulators.translations.http.paths import (
    MAX_PARTS,
    Exchange,
    collection_of,
    is_plural,
    patterns_of,
    route_name,
    stem_of,
)
from afterrun.replay.simulators.translations.http.replies import BARE, has_no_body, learn_forms
from afterrun.replay.simulators.translations.http.requests import learn_form
from afterrun.replay.simulators.translations.http.routes import Pattern, Route, parse_route
from afterrun.replay.simulators.translations.http.translation import Http

MAX_ROUTES = 300
_NAMING = naming.word_set("name login owner repo project org team user author assignee label tag")
_PROGRAM_FIELDS = ("jsonrpc", "operationName", "_method")


def propose(
    conversations: list[Conversation],
    tools: list[str],
    kept: dict[str, Any],
    described: Sequence[Operation] = (),
) -> dict[str, Http]:
    """Return a translation for each HTTP tool. One that is `kept` gains the new routes."""
    calls: dict[str, list[ToolCall]] = defaultdict(list)
    for use in (use for conversation in conversations for use in conversation.uses):
        calls[use.call.name].append(use.call)
    declared = {tool.name: tool for one in conversations for tool in one.tools}
    found: dict[str, Http] = {tool: kept[tool] for tool in kept if tool in calls}
    for tool in tools:
        definition = declared.get(tool, ToolDefinition(tool))
        if form := learn_form(definition, calls[tool], {*calls, *declared}):
            results = [call.result for call in calls[tool] if call.error is None]
            found[tool] = Http.model_validate({"request": form} | learn_forms(results))
    if not found:
        return {}
    exchanges = [one for c in conversations for one in _exchanges(c, found)]
    operations = operations_for([one.request for one in exchanges], described)
    groups = _by_pattern(exchanges, operations)
    made = {}
    for tool, http in found.items():
        own = {
            p: mine
            for p, all in groups.items()
            if (mine := [e for e in all if e.call.name == tool])
        }
        http = _with_routes(http, own, groups, operations, tool not in kept)
        if tool in kept or http.routes or (http.request.method and http.reply != BARE):
            made[tool] = http
    return made


def _exchanges(conversation: Conversation, forms: dict[str, Http]) -> Iterator[Exchange]:
    names: set[str] = set()
    for call in (use.call for use in conversation.uses if use.call.name in forms):
        with suppress(Untranslatable):
            request, reply = (
                forms[call.name].request.read(call.arguments),
                forms[call.name].reply_in(call),
            )
            names.update(
                value
                for name, value in named_leaves([request.body, reply and reply.body])
                if isinstance(value, str) and not naming.is_status(name)
                if naming.is_id_name(name) or not _NAMING.isdisjoint(naming.words(name))
            )
            if request.path.count("/") <= MAX_PARTS and not re.search(r"[(){}\s]", request.path):
                yield Exchange(call, request, reply, names, conversation.user_text)


def _worked(one: Exchange) -> bool:
    if one.reply and one.reply.status:
        return 200 <= one.reply.status < 300
    return one.reply is not None and not is_refusal(one.call)


def _by_pattern(
    exchanges: list[Exchange], operations: dict[Pattern, Operation]
) -> dict[Pattern, list[Exchange]]:
    """Group the requests that worked by pattern, without those that are not about records."""
    worked = [one for one in exchanges if _worked(one) and one.request.method != "HEAD"]
    patterns = patterns_of(worked)
    groups: dict[Pattern, list[Exchange]] = defaultdict(list)
    for one in worked:
        stated = [p for p in operations if p.values_in(one.request) is not None]
        groups[min(stated, key=lambda p: len(p.ids), default=patterns[one])].append(one)
    names = with_field_names({p: group for p, group in groups.items() if p not in operations})
    groups = {names.get(pattern, pattern): group for pattern, group in groups.items()}
    # A host that only ever gave pages of text is a web site.
    apis = {
        pattern.origin
        for pattern, group in groups.items()
        if pattern.method != "GET" or pattern.origin == "" or any(map(_has_json, group))
    }
    apis -= _mirrors(groups)
    return {
        pattern: group
        for pattern, group in groups.items()
        if pattern.origin in apis and pattern.method != "OPTIONS"
        if pattern.method != "GET" or all(one.request.only_reads for one in group)
        if not any(_holds_an_operation(one) for one in group if pattern.method != "GET")
        if pattern.method != "POST" or _is_on_records(pattern, groups)
    }


def _has_json(one: Exchange) -> bool:
    return one.reply is not None and isinstance(one.reply.body, dict | list)


def _mirrors(groups: dict[Pattern, list[Exchange]]) -> set[str]:
    """Return the hosts that serve the same API as a busier one. Their ids mean other records."""
    calls = Counter(pattern.origin for pattern, group in groups.items() for _ in group)
    hosts: dict[Json, set[str]] = defaultdict(set)
    for pattern, group in groups.items():
        for one in group:
            fields = frozenset(name for name, _ in named_leaves(one.reply and one.reply.body))
            if len(fields) > 2:
                hosts[pattern.shape[1:2], fields].add(pattern.origin)
    ranked = (sorted(same, key=lambda host: (-calls[host], host)) for same in hosts.values())
    return {host for same in ranked for host in same[1:]}


def _holds_an_operation(one: Exchange) -> bool:
    """Return whether the body says what to do, as with GraphQL and RPC."""
    body = one.request.body
    first = body[0] if isinstance(body, list) and body else body
    fields = (first if isinstance(first, dict) else {"body": first}) | one.request.query
    return (
        any(name in _PROGRAM_FIELDS for name in fields)
        or any(naming.chooses_the_operation(name, value) for name, value in fields.items())
        or naming.holds_a_program(fields)
    )


def _is_on_records(pattern: Pattern, others: dict[Pattern, Any]) -> bool:
    """Return whether a POST is to a collection or a record, and not a procedure call."""
    return bool(pattern.ids) or pattern.parts[-1] == "/search" or _is_collection(pattern, others)


def _is_collection(pattern: Pattern, others: dict[Pattern, Any]) -> bool:
    start = stem_of(pattern)
    word = start[-1][1:] if len(start) > 1 else ""
    is_procedure = "." in word or (
        len(naming.words(word)) > 1 and naming.has_verb(naming.words(word)[0])
    )
    return (is_plural(word) and not is_procedure) or any(
        stem_of(other) == (*start, "*") for other in others
    )


def _with_routes(
    http: Http,
    own: dict[Pattern, list[Exchange]],
    everyone: dict[Pattern, list[Exchange]],
    operations: dict[Pattern, Operation],
    is_new: bool,
) -> Http:
    """Return the translation with a route for each pattern that it has none for."""
    origins = Counter(pattern.origin for pattern, group in own.items() for _ in group)
    base = origins.most_common(1)[0][0] if is_new and origins and "" not in origins else http.base
    routes = dict(http.routes)
    known = {(p.method, p.shape) for p in (parse_route(r.route, base) for r in routes.values())}
    texts = _numbers_shown_as_text([one for group in everyone.values() for one in group])
    collections = {collection_of(pattern) for pattern in everyone}
    described = [
        pattern
        for pattern in operations
        if collection_of(pattern) in collections
        and (http.request.method or http.request.default_method in (None, pattern.method))
    ]
    credentials = _credentials_by_origin(own)
    for pattern in [*sorted(own, key=lambda p: (len(p.parts), p)), *described]:
        group = own.get(pattern, [])
        is_routed = bool(group) and not is_new and all(_has_route(http, one) for one in group)
        if is_routed or (pattern.method, pattern.shape) in known or len(routes) >= MAX_ROUTES:
            continue
        known.add((pattern.method, pattern.shape))
        is_list = bool(group) and all(isinstance(e.reply and e.reply.body, list) for e in group)
        is_collection = _is_collection(pattern, everyone) or (is_list and pattern.method == "GET")
        origin = "" if pattern.origin == base else pattern.origin
        parts = _from_calls(pattern, group, texts) if group else {}
        if pattern in operations:
            parts = operations[pattern].route_settings() | parts
        parts["needs"] = [*credentials.get(pattern.origin, []), *parts.get("needs", [])]
        parts["route"] = f"{pattern.method} {origin}{''.join(pattern.parts)}"
        routes[route_name(pattern, is_collection, routes)] = Route.model_validate(parts)
    return http.model_copy(update={"base": base, "routes": routes})


def _has_route(http: Http, one: Exchange) -> bool:
    with suppress(Untranslatable):
        return bool(http.route_of(one.request))
    return False


def _credentials_by_origin(groups: dict[Pattern, list[Exchange]]) -> dict[str, list[str]]:
    """Return the names of the credentials that every request to a host had, if it worked."""
    found: dict[str, frozenset[str]] = {}
    for pattern, group in groups.items():
        for one in group:
            sent = one.request.credentials
            found[pattern.origin] = found.get(pattern.origin, sent) & sent
    return {origin: sorted(names) for origin, names in found.items()}


def _numbers_shown_as_text(exchanges: list[Exchange]) -> set[str]:
    values = [leaf for one in exchanges for leaf in leaves(one.reply and one.reply.body)]
    typed = {as_text(value) for value in values if isinstance(value, int | float)}
    texts = {v for v in values if isinstance(v, str) and re.fullmatch(r"[\d.]+|true|false", v)}
    return texts - typed


def _from_calls(pattern: Pattern, group: list[Exchange], texts: set[str]) -> dict[str, Json]:
    """Return the settings of a route that its successful calls show."""
    replies = [one.reply for one in group if one.reply]
    statuses = Counter(reply.status for reply in replies if reply.status)
    parts: dict[str, Json] = {"status": [status for status, _ in statuses.most_common()] or [200]}
    parts["empty"] = pattern.method != "GET" and any(map(has_no_body, replies))
    bodies = [one.request.body for one in group]
    if all(isinstance(body, dict) for body in bodies):
        names = {name for body in bodies for name in body}
        wrapper = names.pop() if len(names) == 1 else ""
        is_whole = wrapper in ("data", "fields", "attributes") or any(
            naming.subject(wrapper) == naming.subject(part[1:]) for part in pattern.parts
        )
        if wrapper and is_whole and all(isinstance(body.get(wrapper), dict) for body in bodies):
            parts["body_in"], bodies = wrapper, [body[wrapper] for body in bodies]
        if pattern.method == "PUT":  # it may clear the fields that it is not given
            parts["needs"] = [name for name in bodies[0] if all(name in body for body in bodies)]
    sent: dict[str, list[str]] = defaultdict(list)
    for one in group:
        for name, value in (one.request.query | (pattern.values_in(one.request) or {})).items():
            sent[name].append(as_text(value))
    parts["texts"] = [name for name, values in sent.items() if not texts.isdisjoint(values)]
    return parts | {"adds": unrepeated_ids(pattern, group)}
