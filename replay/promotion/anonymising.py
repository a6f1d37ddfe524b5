"""Applies stand-ins to the parts of a task that hold a customer's values."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

from afterrun.model.effects import RecordId
from afterrun.model.values import Json, dump_json, split_path
from afterrun.project import Project, secret_key
from afterrun.replay.promotion.expectations import path_entry
from afterrun.replay.promotion.fields import Named, values_in
from afterrun.replay.promotion.personal import Anonymiser
from afterrun.replay.rules import Rules
from afterrun.replay.rules_file import as_data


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
    places = [(holder, key) for holder, keys in _holders(document) for key in keys if key in holder]
    expectations, seed = _expectations(document), document.get("seed", {})
    # An expected value is as personal as the field that it is expected in.
    expected = [_nested(split_path(e["path"])[2:], e.get("equals")) for e in expectations]
    data = [[holder[key] for holder, key in places], expected, [[*r] for r in seed.values()]]
    anonymiser = Anonymiser(
        secret_key(project),
        [*config.personal, *config.redact.fields, *fields],
        config.redact.patterns,
        data,
        {key for rows in seed.values() for key in rows},
        _words_of(rules),
    )
    for holder, key in places:
        holder[key] = anonymiser.value(holder[key])
    for entry in expectations:
        _replace_expectation(entry, anonymiser)
    real_keys = {(table, anonymiser.text(key)): key for table in seed for key in seed[table]}
    _replace_keys(document, anonymiser)
    seen = {place for place, _ in values_in(data)}
    unused = [name for name in fields if not any(map(Named([name]).__contains__, seen))]
    return Anonymised(document, anonymiser.suspects(), unused, real_keys)


def _holders(document: dict[str, Json]) -> Iterator[tuple[dict[str, Json], Sequence[str]]]:
    """Only values are replaced: a field that the user names may be called like one of our keys."""
    recorded, reference = document["recorded"], document.get("reference", {})
    yield document, ("input", "turns", "context")
    for holder in [*document.get("seed", {}).values(), document.get("partial", {})]:
        yield holder, list(holder)
    yield recorded, ("answer", "session", "transcript")
    yield reference, ("answer",)
    for call in [*recorded.get("calls", []), *document.get("recordings", [])]:
        yield call, ("arguments", "result", "error", "found")
    for call in reference.get("calls", []):
        yield call, list(call)
    for message in document.get("history", []):
        yield message, ("content",)
        yield from ((call["function"], ("arguments",)) for call in message.get("tool_calls", []))
    for entry in (entry for entry in document["graders"] if isinstance(entry, dict)):
        yield entry, ("unchanged", "only_changed", "contains", "not_contains")
        calls = [entry.get("called"), entry.get("not_called")]
        yield from ((call, ("arguments",)) for call in calls if isinstance(call, dict))
    yield from _prose_in(document.get("tools"))
    yield document["harness"], ("system_prompt",)
    yield from _prose_in(document["harness"]["tools"])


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
