"""`--unchanged` and `--expect PATH=VALUE` to graders' entries."""

from collections.abc import Sequence
from itertools import combinations

from afterrun.errors import AfterrunError, suggest
from afterrun.graders.comparison import Comparison, holds_sequence
from afterrun.graders.grader import split_entry
from afterrun.graders.outcome import field_name
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, decoded, resolve_path, same, split_path
from afterrun.replay.promote.lists import (
    has_several_items,
    is_written_as_list,
    items_in,
    only_grows,
)
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.state import Seed


def expected_entries(
    unchanged: bool,
    expectations: Sequence[str],
    seed: Seed,
    rules: Rules,
    calls: Sequence[ToolCall] = (),
    tools: Sequence[ToolDefinition] = (),
) -> list[Json]:
    """`calls` and `tools` may show that a field which is empty in the seed holds a list."""
    wanted = [_state(text, unchanged, seed, rules, calls, tools) for text in expectations]
    for one, other in combinations(wanted, 2):
        if one["path"] == other["path"] and not same(one, other):
            path = ".".join(split_path(one["path"]))
            raise AfterrunError(f"--expect gives {path} two values. Drop one of them.")
    states = [{"state": one} for one in wanted]
    return ["unchanged", *states] if unchanged else [*states]


def _state(
    expectation: str,
    unchanged: bool,
    seed: Seed,
    rules: Rules,
    calls: Sequence[ToolCall],
    tools: Sequence[ToolDefinition],
) -> dict[str, Json]:
    parts, value = assignment("--expect", expectation, seed)
    table, key, field, *inner = parts
    if table not in seed.tables:
        hint = suggest(table, seed.tables) or "See `afterrun show` and evals/tools.yaml."
        raise AfterrunError(f"--expect: the conversation saw no table {table}. {hint}")
    if key not in seed.tables[table]:
        hint = suggest(key, seed.tables[table])
        raise AfterrunError(f"--expect: the conversation saw no record {table}.{key}. {hint}")
    record = seed.tables[table][key]
    fields = {*record, *settable(rules, table)} - {"*"}
    if field not in fields:
        raise AfterrunError(f"--expect: {table} has no field {field}. {suggest(field, fields)}")

    current = record.get(field)
    for depth, part in enumerate(inner, 3):
        if isinstance(current, list):
            current = {str(at): item for at, item in enumerate(current)}
        if not isinstance(current, dict | None):
            whole = ".".join(parts[:depth])
            raise AfterrunError(
                f"--expect: {whole} is one value, with no {part}. End the path there."
            )
        current = (current or {}).get(part)
    others = [] if inner else [row.get(field) for row in seed.tables[table].values()]
    example = next((one for one in [current, *others] if one not in (None, [])), current)
    expected = _as_typed(value, example)
    is_list = isinstance(example, list) or (
        not inner and example is None and is_written_as_list(rules, table, field, calls, tools)
    )
    if is_list and not isinstance(expected, list | None):
        like = example[0] if example else None if isinstance(expected, dict) else ""
        expected = [_as_typed(item, like) for item in items_in(value)]
        if current and not inner and only_grows(rules, table, field):
            expected = [*current, *(item for item in expected if item not in current)]
    if (
        unchanged
        and (current is not None or (field in record and not inner))
        and not Comparison().equal(current, expected)
    ):
        raise AfterrunError(
            f"--expect asks for {'.'.join(parts)} to change and --unchanged forbids it, so "
            "no agent could pass. Drop one of them."
        )
    entry = {"path": path_entry(parts), "equals": expected}
    if has_several_items(expected):
        is_reordering = not same(current, expected) and Comparison(any_order=True).equal(
            current, expected
        )
        entry["any_order"] = not (is_reordering or holds_sequence(field_name(parts), expected))
    return entry


def _as_typed(text: str, example: Json) -> Json:
    """With no example, 3.10 stays text, since it may be a version."""
    value = typed_like(text, example)
    return text if example is None and type(value) is float and as_text(value) != text else value


def within_seed(entries: list[Json], seed: Seed, rules: Rules) -> tuple[list[Json], list[str]]:
    """Return live graders' entries with their paths resolved, and the paths of those left out.

    A grader of a record that the task lacks could only ever say unknown.
    """
    kept, left_out = [], []
    created = {one.creates for rule in rules.tools.values() for one in (rule, *rule.also)}
    for entry in entries:
        kind, given, _ = split_entry(entry)
        name = {"state": "path", "unchanged": "path", "only_changed": "paths"}.get(kind)
        written = given.get(name) if isinstance(given, dict) else given
        if not name or not isinstance(written, str | list):
            kept.append(entry)
            continue
        paths = written if name == "paths" and isinstance(written, list) else [written]
        resolved = [resolve_path(split_path(path), seed.tables) for path in paths]
        record = tuple(resolved[0][:2]) if name == "path" and not rules.code else ()
        if len(record) == 2 and (record[0], record[1]) not in seed and record[0] not in created:
            left_out.append(".".join(resolved[0]))
            continue
        if resolved != list(map(split_path, paths)):
            value = [*map(path_entry, resolved)] if name == "paths" else path_entry(resolved[0])
            entry = entry | {kind: given | {name: value} if isinstance(given, dict) else value}
        kept.append(entry)
    return kept, left_out


def path_entry(parts: list[str]) -> str | list[str]:
    return parts if any("." in part for part in parts) else ".".join(parts)


def assignment(flag: str, text: str, seed: Seed) -> tuple[list[str], str]:
    written, equals, value = text.partition("=")
    parts = _parts(written.strip(), seed)
    if not equals or len(parts) < 3 or not all(parts):
        raise AfterrunError(
            f"{flag} {text!r} is not of the form TABLE.KEY.FIELD=VALUE. "
            f'Write it like {flag} "orders.A-100.status=pending".'
        )
    return parts, value.strip()


def typed_like(text: str, example: Json) -> Json:
    """A postcode stays text if it was text, however much it looks like a number."""
    value = decoded(text)
    return text if isinstance(example, str) and not isinstance(value, str | None) else value


def settable(rules: Rules, table: str) -> set[str]:
    """`*` stands for any field."""
    writings = [one for rule in rules.tools.values() for one in (rule, *rule.also)]
    names = {name for one in writings if one.updates == table for name in one.fields_written}
    return {"*" if "$" in name else name for name in names}


def _parts(written: str, seed: Seed) -> list[str]:
    listed = decoded(written)
    return resolve_path(split_path(listed if isinstance(listed, list) else written), seed.tables)
