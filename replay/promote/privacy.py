"""Keeps personal data out of tasks and learned rules, both of which go into git.

This module knows which parts of those files can hold a customer's values. The `anonymise` package
finds and replaces the values. Marks left by redaction get usable values here too.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import repeat
from random import Random

from afterrun.collector import sensitive
from afterrun.collector.redaction import Redactor
from afterrun.graders.grader import Options
from afterrun.graders.redacted import replace_marks
from afterrun.model.outcome import RecordId
from afterrun.model.patterns import hint_matcher
from afterrun.model.transcript import (
    MARK,
    WAS_NUMBER,
    ToolCall,
    Transcript,
    mark_kind,
    with_check_digit,
)
from afterrun.model.values import Json, as_text, decoded, dump_json, leaves, split_path
from afterrun.project.settings import Project, secret_key
from afterrun.replay.promote.anonymise.anonymiser import Anonymiser, holds_personal_data
from afterrun.replay.promote.anonymise.fields import Sourced
from afterrun.replay.simulators.credentials import masked
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.expressions import UNKNOWN, Placeholder, split_template
from afterrun.replay.simulators.records.rules import Rule, Rules, as_data, signature
from afterrun.replay.simulators.records.translation import Untranslatable
from afterrun.replay.validate.expectations import path_entry
from afterrun.replay.validate.playback import keys_in

_Location = tuple[dict[str, Json], Sequence[str], str]
"""A mapping, the keys in it whose values are replaced, and the table or tool that it belongs to."""

# Values under any other key are replaced, so that a new part of the format leaks nothing.
_NEVER_PERSONAL = {"format", "suite", "now", "tool", "model", "failed", "causes", "role", "schema"}
_HANDLED_SEPARATELY = {
    *("history", "graders", "reference", "recorded", "recordings", "seed", "partial", "borrowed"),
    *("tools", "harness", "calls", "tool_calls", "tool_call_id", "state", "name", "first", "then"),
    *("seeds", "prompt_sources", "passages", "retrievals"),
}
_TOOL_DATA_KEYS = ("seed", "seeds", "calls", "arguments", "result", "equals")

_TEMPLATES = ("returns", "each", "sets", "appends", "edits", "also", "refuses", "not_found")
_NOT_TEMPLATES = ("when", "where", "key", "updates", "creates", "deletes", "reads", "fields")


@dataclass
class AnonymisedTask:
    """A task's document with stand-ins, and what to tell the user about them."""

    document: dict[str, Json]
    suspects: list[str] = field(default_factory=list)
    """The fields that still look personal."""
    unused: list[str] = field(default_factory=list)
    """The fields that the user named, and that the task does not have."""
    real_keys: dict[RecordId, str] = field(default_factory=dict)
    """Each record's real key, by its table and stand-in."""


def anonymise_task(
    document: dict[str, Json], project: Project, rules: Rules, fields: Sequence[str]
) -> AnonymisedTask:
    """Return a copy of a task's document, with stand-ins for its personal values.

    `fields` names fields to replace besides those in the project's settings. The document must hold
    the harness's data under `harness`.
    """
    document, config = deepcopy(document), project.config()
    worded = _parse_text_results(document, rules)
    # A file's path is no field's name: `address/city.py` holds code, and no address.
    files = document.get("seeds", {}).get("files", {})
    by_path = [name for name, part in files.items() if isinstance(part, dict)]
    files.update({name: [*map(list, files[name].items())] for name in by_path})
    places = [(m, key, of) for m, keys, of in _locations(document) for key in keys if key in m]
    expectations, tables = _expectations(document), _tables(document)
    others = document.get("seeds", {})
    other_keys = {*keys_in([*others.values()])}
    # An expected value is as personal as the field that it is expected in.
    paths = [(split_path(entry["path"]), entry.get("equals")) for entry in expectations]
    data = [
        *(Sourced(of, mapping[key]) for mapping, key, of in places),
        *(Sourced(path[0], _nested(path[2:], value)) for path, value in paths),
        *(Sourced(table, [*rows]) for table, rows in tables),
        *(Sourced(name, [*seed]) for name, seed in others.items() if _holds_tables(seed)),
    ]
    # In a seed of any other form, a key that is also a value somewhere identifies a record.
    record_keys = {key for _, rows in tables for key in rows}
    record_keys |= other_keys & {as_text(v) for m, key, _ in places for v in leaves(m[key])}
    anonymiser = Anonymiser(
        secret_key(project),
        [*config.personal, *config.redact.fields, *fields],
        config.redact.patterns,
        data,
        record_keys,
        _words_in_rules(rules),
        date.fromisoformat(document["now"][:10]) if "now" in document else None,
    )
    for mapping, key, _ in places:
        mapping[key] = anonymiser.value(mapping[key])
    for name in by_path:
        others["files"][name] = dict(others["files"][name])
    for entry in worded:
        text = _as_worded(entry, entry["result"], rules)
        entry["result"] = as_text(entry["result"]) if text is None else text
    # All customers share these texts. Replacing the example in `such as John` would reveal the
    # stand-in of a customer called John.
    for mapping, keys in _text_in_schema([document.get("tools"), document["harness"]["tools"]]):
        for key in keys:
            if key == "description" and isinstance(mapping[key], str):
                mapping[key] = anonymiser.text(mapping[key], is_shared=True)
            else:
                mapping[key] = anonymiser.value(mapping[key])
    for entry in expectations:
        _replace_expectation(entry, anonymiser, other_keys)
    real_keys = {(table, anonymiser.text(key)): key for table, rows in tables for key in rows}
    _replace_keys(document, anonymiser)
    return AnonymisedTask(document, anonymiser.suspects(), anonymiser.unused(fields), real_keys)


def _parse_text_results(document: dict[str, Json], rules: Rules) -> list[dict[str, Json]]:
    """Put records in place of the recorded texts that spell them, and return those calls' entries.

    Field names show what is personal, and a stand-in of another length needs a new layout.
    """
    parsed = []
    for entry in [*document["recorded"].get("calls", []), *document.get("recordings", [])]:
        if isinstance(text := entry.get("result"), str):
            parts = rules.plain([ToolCall(entry["tool"], entry.get("arguments"), text, None, True)])
            records = parts[0].result if len(parts) == 1 else None
            if isinstance(records, dict | list) and _as_worded(entry, records, rules) == text:
                entry["result"] = records
                parsed.append(entry)
    return parsed


def _as_worded(entry: dict[str, Json], records: Json, rules: Rules) -> Json:
    call = ToolCall(entry["tool"], entry.get("arguments"))
    with suppress(Untranslatable):
        return rules.translator.join(call, repeat(Answer(records))).result
    return None


def _locations(document: dict[str, Json]) -> Iterator[_Location]:
    """Yield the places in a task's document whose values are replaced.

    The format's own keys are not passed on, because a field that the user names may be called like
    one of them.
    """

    def rest_of(mapping: dict[str, Json], source: str = "") -> _Location:
        keys = [key for key in mapping if key not in _NEVER_PERSONAL | _HANDLED_SEPARATELY]
        return mapping, keys, source

    recorded, reference = document["recorded"], document.get("reference", {})
    yield from map(rest_of, (document, recorded, reference))
    for table, rows in _tables(document):
        yield rows, list(rows), table
    others = document.get("seeds", {})
    yield from ((others, [name], name) for name in others if not _holds_tables(others[name]))
    yield document.get("passages", {}), list(document.get("passages", {})), "passages"
    yield from ((one, ("query", "options"), "") for one in document.get("retrievals", []))
    yield document.get("partial", {}), list(document.get("partial", {})), ""
    for call in [*recorded.get("calls", []), *document.get("recordings", [])]:
        yield rest_of(call, call["tool"])
    for call in reference.get("calls", []):
        yield from ((call, [tool], tool) for tool in call)
    tools = {}
    for message in document.get("history", []):
        for call in message.get("tool_calls", []):
            tools[call.get("id")] = call["function"]["name"]
            yield call["function"], ("arguments",), call["function"]["name"]
        yield rest_of(message, tools.get(message.get("tool_call_id"), ""))
    for entry in (entry for entry in document["graders"] if isinstance(entry, dict)):
        for kind in (kind for kind in entry if kind not in ("state", *Options.model_fields)):
            if isinstance(entry[kind], dict) and kind != "json_schema":
                yield rest_of(entry[kind], str(entry[kind].get("tool", "")))
                yield entry[kind], ("reference",), ""
            elif kind not in ("called", "not_called", "json_schema"):
                yield entry, (kind,), ""
    yield document["harness"], ("system_prompt",), ""


def _tables(document: dict[str, Json]) -> list[tuple[str, dict[str, Json]]]:
    """Return the seed's tables, and those of other seeds of the form `{table: {key: record}}`."""
    others = filter(_holds_tables, document.get("seeds", {}).values())
    return [table for seed in [document.get("seed", {}), *others] for table in seed.items()]


def _holds_tables(seed: Json) -> bool:
    return isinstance(seed, dict) and all(
        isinstance(rows, dict) and all(isinstance(record, dict) for record in rows.values())
        for rows in seed.values()
    )


def _text_in_schema(schema: Json) -> Iterator[tuple[dict[str, Json], Sequence[str]]]:
    """Yield the parts of tool definitions that can hold a customer's values."""
    if isinstance(schema, dict):
        keys = ("description", "default", "const", "enum", "examples")
        yield schema, [key for key in keys if isinstance(schema.get(key), str | list)]
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _text_in_schema(part)


def _replace_keys(document: dict[str, Json], anonymiser: Anonymiser) -> None:
    """Replace personal values in the keys of the seeds' records, and in paths to them."""

    def path(text: str) -> str:
        table = max((t for t in seed if text.startswith(f"{t}.")), key=len)
        return f"{table}.{anonymiser.text(text[len(table) + 1 :])}"

    def rekeyed(rows: dict[str, Json]) -> dict[str, Json]:
        return {anonymiser.text(key): record for key, record in rows.items()}

    seed, others = document.get("seed", {}), document.get("seeds", {})
    for table, rows in seed.items():
        seed[table] = rekeyed(rows)
    for name, other in others.items():
        if _holds_tables(other):  # What looks like a table may be named after a customer.
            others[name] = {anonymiser.key(table): rekeyed(rows) for table, rows in other.items()}
    if borrowed := document.get("borrowed"):
        document["borrowed"] = {anonymiser.text(s): [*map(path, p)] for s, p in borrowed.items()}


def _replace_expectation(
    entry: dict[str, Json], anonymiser: Anonymiser, other_keys: set[str]
) -> None:
    """Replace the path and value of a `state` grader. `other_keys` are the keys in `seeds`."""
    parts = split_path(entry["path"])
    table = [anonymiser.key(name) if name in other_keys else name for name in parts[:1]]
    replaced = [*table, *map(anonymiser.text, parts[1:2]), *map(anonymiser.key, parts[2:])]
    if replaced != parts:
        entry["path"] = path_entry(replaced)
    if "equals" in entry:
        entry["equals"] = anonymiser.value(entry["equals"], tuple(parts[2:]))


def _expectations(document: dict[str, Json]) -> list[dict[str, Json]]:
    entries = [entry.get("state") for entry in document["graders"] if isinstance(entry, dict)]
    return [entry for entry in entries if isinstance(entry, dict)]


def _nested(path: list[str], value: Json) -> Json:
    return {path[0]: _nested(path[1:], value)} if path else value


def _words_in_rules(rules: Rules) -> set[str]:
    """Return the words that the rules use.

    A field with such a name keeps it, or the rules would no longer find the field.
    """
    entries = [*rules.tools.values(), *rules.tables.values(), *rules.translations.values()]
    return set(re.findall(r"\w+", dump_json(list(map(as_data, entries)))))


def fill_redaction_marks(
    document: dict[str, Json], transcript: Transcript, project: Project
) -> dict[str, Json]:
    """Return the document with made-up values in place of the marks that redaction left.

    No agent can pass `redacted-card-…` to a tool that wants an integer or sixteen digits. A mark
    stays where it works as well as a value would.
    """
    text = dump_json(document)
    if not (marks := dict.fromkeys(match[0] for match in MARK.finditer(text))):
        return document
    redactor = Redactor(project.config().redact, secret_key(project))

    def as_stored(value: Json) -> Json:
        if isinstance(value, dict):
            return {key: as_stored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(as_stored, value))
        if isinstance(value, str) and " " in value:  # An expected answer may hold one in prose.
            stored = redactor.value(value)
            value = stored if all(match[0] in marks for match in MARK.finditer(stored)) else value
        return next((one for one in redactor.spellings(as_text(value)) if one in marks), value)

    # Graders and flags hold the real values, so those are first turned into their marks.
    document = document | {"graders": as_stored(document["graders"])}
    schemas = dict(_schemas_of_arguments(transcript))
    values = {
        mark: _value_for_mark(
            mark, schemas.get(mark, []), WAS_NUMBER + mark in transcript.attributes
        )
        for mark in marks
    }
    # An id may have been taken for a card in one place, and kept by its label in another.
    for *_, number in sensitive.CARDS.candidates(dump_json(document)):
        if (mark := as_stored(number)) in marks:
            values[mark] = type(values[mark])(number)
    values = {mark: value for mark, value in values.items() if value != mark}
    numbers = {mark: value for mark, value in values.items() if isinstance(value, int)}
    made: dict[str, Json] = replace_marks(
        _with_numbers(document, numbers), {mark: str(value) for mark, value in values.items()}
    )
    return made


def _with_numbers(value: Json, numbers: dict[str, int], is_data: bool = False) -> Json:
    """Replace marks with numbers inside the data of tools.

    A message that consists of such a mark stays text.
    """
    if isinstance(value, dict):
        is_message = value.get("role") == "tool"
        return {
            key: _with_numbers(item, numbers, is_data or key in _TOOL_DATA_KEYS or is_message)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_numbers(item, numbers, is_data) for item in value]
    if not is_data or not isinstance(value, str) or not any(mark in value for mark in numbers):
        return value
    if isinstance(inner := decoded(value), dict | list):
        return as_text(_with_numbers(inner, numbers, True))
    return numbers.get(value, value)


def _schemas_of_arguments(transcript: Transcript) -> Iterator[tuple[str, list[Json]]]:
    """Yield each mark that was passed to a tool, with the schemas that its value could fit."""

    def within(value: Json, schema: Json) -> Iterator[tuple[str, list[Json]]]:
        if not isinstance(schema, dict):
            return
        branches = [schema, *(b for b in schema.get("anyOf") or [] if isinstance(b, dict))]
        if isinstance(value, str) and MARK.fullmatch(value):
            yield value, branches
        for branch in branches:
            if isinstance(value, dict) and isinstance(branch.get("properties"), dict):
                for name, item in value.items():
                    yield from within(item, branch["properties"].get(name))
            for item in value if isinstance(value, list) else ():
                yield from within(item, branch.get("items"))

    parameters = {tool.name: tool.parameters for tool in transcript.tools}
    for call in transcript.history_calls + transcript.tool_calls:
        yield from within(call.arguments, parameters.get(call.name))


def _value_for_mark(mark: str, schemas: list[Json], was_number: bool) -> str | int:
    """Return a made-up value for a mark, which fits one of the schemas if it can.

    The value depends only on the mark, which reveals nothing without the project's key.
    """
    draw, kind = Random(mark), mark_kind(mark)
    types = as_text([schema.get("type") for schema in schemas]).lower()
    is_number = bool(re.search("integer|number", types)) or was_number
    card = with_check_digit(f"4{draw.randrange(10**14):014}")
    if is_number and "string" not in types:
        return int(card) if kind == "card" else draw.randrange(10**5, 10**6)
    for schema in schemas:
        if isinstance(pattern := schema.get("pattern"), str) and (
            text := _text_matching(pattern, draw)
        ):
            return card if kind == "card" and _allows_sixteen_digits(pattern) else text
        if schema.get("format") == "date":
            return str(date(1960, 1, 1) + timedelta(draw.randrange(14_000)))
    if kind == "phone":
        return f"+1 {draw.randrange(201, 990)} 555 01{draw.randrange(100):02}"
    return card if kind == "card" else mark


def _allows_sixteen_digits(pattern: str) -> bool:
    with suppress(Exception):
        return hint_matcher(pattern)("4" + "1" * 15)
    return False


def _text_matching(pattern: str, draw: Random) -> str | None:
    """Return a random text that matches the pattern, or None.

    The pattern comes from a trace, so one that could produce a huge text is skipped.
    """
    from rstr.xeger import Xeger

    if len(re.findall(r"\)[*+{]", pattern)) <= 2 and not re.search(r"\d{3}\}", pattern):
        with suppress(re.error, ValueError, LookupError, RecursionError):
            return Xeger(draw).xeger(pattern)
    return None


def anonymise_rule(rule: Rule) -> Rule:
    """Return the rule with `$unknown` for each personal value that it would give or set.

    A value that recurs in one customer's conversations looks like a constant to the learner.
    """
    data = as_data(rule)
    cleaned = data | {
        name: _anonymised_template(data[name], "") for name in _TEMPLATES if name in data
    }
    if cleaned == data:
        return rule
    made = Rule.model_validate(cleaned)
    if rule.learned:
        made.learned = signature(made, rule.learned.calls, rule.learned.conversations)
    return made


def _anonymised_template(template: Json, name: str) -> Json:
    if isinstance(template, dict):
        return {
            key: item
            if key in _NOT_TEMPLATES
            else _anonymised_template(item, name if "$" in key else key)
            for key, item in template.items()
        }
    if isinstance(template, list):
        return [_anonymised_template(item, name) for item in template]
    own = template
    if isinstance(template, str):
        own = " ".join(
            piece for piece in split_template(template) if not isinstance(piece, Placeholder)
        )
    is_private = own and (holds_personal_data({name: own}) or masked({name: own}) != {name: own})
    return UNKNOWN if is_private else template
