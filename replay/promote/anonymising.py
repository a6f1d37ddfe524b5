"""Applies stand-ins to the parts of a task that hold a customer's values."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date

from afterrun.graders.grader import Options
from afterrun.model.outcome import RecordId
from afterrun.model.values import Json, dump_json, split_path
from afterrun.project.settings import Project, secret_key
from afterrun.replay.promote.expectations import path_entry
from afterrun.replay.promote.fields import About
from afterrun.replay.promote.personal import Anonymiser
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.rules_file import as_data

Holder = tuple[dict[str, Json], Sequence[str], str]
"""A mapping, those of its keys whose values are replaced, and the table or tool that it is of."""

# All else is replaced, so that a new part of the format leaks nothing.
_OUR_OWN = {"format", "suite", "now", "tool", "model", "failed", "causes", "role", "schema"}
_HANDLED_APART = {
    *("history", "graders", "reference", "recorded", "recordings", "seed", "partial", "borrowed"),
    *("tools", "harness", "calls", "tool_calls", "tool_call_id", "state", "name", "first", "then"),
}


@dataclass
class Anonymised:
    document: dict[str, Json]
    suspects: list[str] = field(default_factory=list)
    """The fields that still look personal."""
    unused: list[str] = field(default_factory=list)
    """Those that were asked for, and that the task does not have."""
    real_keys: dict[RecordId, str] = field(default_factory=dict)


def anonymise(
    document: dict[str, Json], project: Project, rules: Rules, fields: Sequence[str]
) -> Anonymised:
    document, config = deepcopy(document), project.config()
    places = [(h, key, of) for h, keys, of in _holders(document) for key in keys if key in h]
    expectations, seed = _expectations(document), document.get("seed", {})
    # An expected value is as personal as the field that it is expected in.
    paths = [(split_path(entry["path"]), entry.get("equals")) for entry in expectations]
    data = [
        *(About(of, holder[key]) for holder, key, of in places),
        *(About(path[0], _nested(path[2:], value)) for path, value in paths),
        *(About(table, [*rows]) for table, rows in seed.items()),
    ]
    anonymiser = Anonymiser(
        secret_key(project),
        [*config.personal, *config.redact.fields, *fields],
        config.redact.patterns,
        data,
        {key for rows in seed.values() for key in rows},
        _words_of(rules),
        date.fromisoformat(document["now"][:10]) if "now" in document else None,
    )
    for holder, key, _ in places:
        holder[key] = anonymiser.value(holder[key])
    # `such as John` there would give away the stand-in of a customer called John.
    for holder, keys in _prose_in([document.get("tools"), document["harness"]["tools"]]):
        for key in keys:
            is_shared = key == "description" and isinstance(holder[key], str)
            holder[key] = (
                anonymiser.shared(holder[key]) if is_shared else anonymiser.value(holder[key])
            )
    for entry in expectations:
        _replace_expectation(entry, anonymiser)
    real_keys = {(table, anonymiser.text(key)): key for table in seed for key in seed[table]}
    _replace_keys(document, anonymiser)
    return Anonymised(document, anonymiser.suspects(), anonymiser.unused(fields), real_keys)


def _holders(document: dict[str, Json]) -> Iterator[Holder]:
    """Only values are replaced: a field that the user names may be called like one of our keys."""

    def rest_of(holder: dict[str, Json], source: str = "") -> Holder:
        return holder, [key for key in holder if key not in _OUR_OWN | _HANDLED_APART], source

    recorded, reference = document["recorded"], document.get("reference", {})
    yield from map(rest_of, (document, recorded, reference))
    for table, rows in document.get("seed", {}).items():
        yield rows, list(rows), table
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
            elif kind not in ("called", "not_called", "json_schema"):
                yield entry, (kind,), ""
    yield document["harness"], ("system_prompt",), ""


def _prose_in(schema: Json) -> Iterator[tuple[dict[str, Json], Sequence[str]]]:
    """The parts of tool definitions that can hold a customer's values. The rest is structure."""
    if isinstance(schema, dict):
        keys = ("description", "default", "const", "enum", "examples")
        yield schema, [key for key in keys if isinstance(schema.get(key), str | list)]
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _prose_in(part)


def _replace_keys(document: dict[str, Json], anonymiser: Anonymiser) -> None:
    def path(text: str) -> str:
        table = max((t for t in seed if text.startswith(f"{t}.")), key=len)
        return f"{table}.{anonymiser.text(text[len(table) + 1 :])}"

    seed = document.get("seed", {})
    for table, rows in seed.items():
        seed[table] = {anonymiser.text(key): record for key, record in rows.items()}
    if borrowed := document.get("borrowed"):
        document["borrowed"] = {anonymiser.text(s): [*map(path, p)] for s, p in borrowed.items()}


def _replace_expectation(entry: dict[str, Json], anonymiser: Anonymiser) -> None:
    parts = split_path(entry["path"])
    replaced = [*parts[:1], *map(anonymiser.text, parts[1:2]), *map(anonymiser.key, parts[2:])]
    if replaced != parts:
        entry["path"] = path_entry(replaced)
    if "equals" in entry:
        entry["equals"] = anonymiser.value(entry["equals"], tuple(parts[2:]))


def _expectations(document: dict[str, Json]) -> list[dict[str, Json]]:
    entries = [entry.get("state") for entry in document["graders"] if isinstance(entry, dict)]
    return [entry for entry in entries if isinstance(entry, dict)]


def _nested(path: list[str], value: Json) -> Json:
    return {path[0]: _nested(path[1:], value)} if path else value


def _words_of(rules: Rules) -> set[str]:
    """The rules would no longer find a field that was renamed."""
    entries = [*rules.tools.values(), *rules.tables.values()]
    return set(re.findall(r"\w+", dump_json(list(map(as_data, entries)))))
