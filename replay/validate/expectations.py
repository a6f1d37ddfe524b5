"""Turns `--unchanged` and `--expect PATH=VALUE` into grader entries, for `promote` and `twin`.

A value on the command line is text, so it takes its type from the seed and the tool rules.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

from afterrun.errors import AfterrunError, suggest
from afterrun.graders.comparison import Comparison, holds_sequence
from afterrun.graders.outcome import field_name
from afterrun.model.outcome import Tables
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, decoded, resolve_path, same, split_path
from afterrun.replay.environment.recorded import tables_of_other_seeds
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import EACH, whole_formula
from afterrun.replay.simulators.records.rules import Rules, Writing
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.validate.playback import copied_argument

_LIST_FUNCTIONS = ("sorted(", "union(", "joined(", "without(")


def expected_entries(
    unchanged: bool,
    expectations: Sequence[str],
    seed: Seed,
    rules: Rules,
    calls: Sequence[ToolCall] = (),
    tools: Sequence[ToolDefinition] = (),
) -> list[Json]:
    """Return the grader entries for the flags, or raise AfterrunError if they do not fit the seed.

    `calls` and `tools` may show that a field which is empty in the seed holds a list.
    """
    calls = rules.plain(calls)
    wanted = [_state_entry(text, unchanged, seed, rules, calls, tools) for text in expectations]
    for one, other in combinations(wanted, 2):
        if one["path"] == other["path"] and not same(one, other):
            path = ".".join(split_path(one["path"]))
            raise AfterrunError(f"--expect gives {path} two values. Drop one of them.")
    states = [{"state": one} for one in wanted]
    return ["unchanged", *states] if unchanged else [*states]


def graded_seed(
    tables: Tables, others: dict[str, Json], rules: Rules, context: CallContext
) -> Seed:
    """Return every table that graders can name: the records, and those of the other seeds."""
    return Seed(tables | tables_of_other_seeds(others, rules, context))


def parse_assignment(flag: str, text: str, seed: Seed) -> tuple[list[str], str]:
    """Split `TABLE.KEY.FIELD=VALUE` into the parts of its path and the text of its value."""
    written, equals, value = text.partition("=")
    parts = _path_parts(written.strip(), seed)
    if not equals or len(parts) < 3 or not all(parts):
        raise AfterrunError(
            f"{flag} {text!r} is not of the form TABLE.KEY.FIELD=VALUE. "
            f'Write it like {flag} "orders.A-100.status=pending".'
        )
    return parts, value.strip()


def typed_like(text: str, example: Json) -> Json:
    """Parse the text as JSON, unless `example` shows that the field holds text.

    A postcode then stays text, however much it looks like a number.
    """
    value = decoded(text)
    return text if isinstance(example, str) and not isinstance(value, str | None) else value


def path_entry(parts: list[str]) -> str | list[str]:
    """Return a path as a task file holds it: dotted, or as a list if a part contains a dot."""
    return parts if any("." in part for part in parts) else ".".join(parts)


def settable_fields(rules: Rules, table: str) -> set[str]:
    """Return the fields of a table that some tool sets. `*` stands for any field."""
    writings = [one for rule in rules.tools.values() for one in (rule, *rule.also)]
    names = {name for one in writings if one.updates == table for name in one.fields_written}
    return {"*" if "$" in name else name for name in names}


def has_several_items(value: Json) -> bool:
    """Return whether the value is or contains a list of more than one item."""
    if isinstance(value, dict):
        return any(map(has_several_items, value.values()))
    return isinstance(value, list) and (len(value) > 1 or any(map(has_several_items, value)))


def _state_entry(
    expectation: str,
    unchanged: bool,
    seed: Seed,
    rules: Rules,
    calls: Sequence[ToolCall],
    tools: Sequence[ToolDefinition],
) -> dict[str, Json]:
    parts, value = parse_assignment("--expect", expectation, seed)
    if parts[0] == "files" in rules.claimed.values() and parts[-1] == "text":
        # The file may be one that the agent should have made, or one that was never read.
        parts = ["files", ".".join(parts[1:-1]), "text"]
        seed = Seed({"files": {parts[1]: {"text": ""} | seed.tables["files"].get(parts[1], {})}})
    table, key, field, *inner = parts
    if table not in seed.tables:
        hint = suggest(table, seed.tables) or "See `afterrun show` and evals/tools.yaml."
        raise AfterrunError(f"--expect: the conversation saw no table {table}. {hint}")
    if key not in seed.tables[table]:
        hint = suggest(key, seed.tables[table])
        raise AfterrunError(f"--expect: the conversation saw no record {table}.{key}. {hint}")
    record = seed.tables[table][key]
    fields = {*record, *settable_fields(rules, table)} - {"*"}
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
    expected = _expected_value(value, example)
    is_list = isinstance(example, list) or (
        not inner and example is None and _is_written_as_list(rules, table, field, calls, tools)
    )
    if is_list and not isinstance(expected, list | None):
        like = example[0] if example else None if isinstance(expected, dict) else ""
        expected = [_expected_value(item, like) for item in _items_in(value)]
        if current and not inner and _only_grows(rules, table, field):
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


def _expected_value(text: str, example: Json) -> Json:
    """Parse an expected value. With no example, `3.10` stays text, since it may be a version."""
    value = typed_like(text, example)
    return text if example is None and type(value) is float and as_text(value) != text else value


def _path_parts(written: str, seed: Seed) -> list[str]:
    listed = decoded(written)
    return resolve_path(split_path(listed if isinstance(listed, list) else written), seed.tables)


def _is_written_as_list(
    rules: Rules, table: str, field: str, calls: Sequence[ToolCall], tools: Sequence[ToolDefinition]
) -> bool:
    """Return whether a rule, a call or a tool's schema shows that the field gets a list."""
    for tool, writing in _field_writers(rules, table, field):
        template = writing.sets.get(field)
        if (
            field in writing.appends
            or isinstance(template, list)
            or (isinstance(template, dict) and EACH in template)
            or (whole_formula(template) or "").startswith(_LIST_FUNCTIONS)
        ):
            return True
        name = copied_argument(template)
        passed = [c.arguments for c in calls if c.name == tool and isinstance(c.arguments, dict)]
        schemas = [t.parameters for t in tools if t.name == tool and isinstance(t.parameters, dict)]
        match [schema.get("properties") for schema in schemas]:
            case [dict() as named] if isinstance(one := named.get(name), dict):
                if one.get("type") == "array":
                    return True
        if any(isinstance(arguments.get(name), list) for arguments in passed):
            return True
    return False


def _only_grows(rules: Rules, table: str, field: str) -> bool:
    """Return whether the tools can only add to the list in this field."""
    writings = [writing for _, writing in _field_writers(rules, table, field)]
    return bool(writings) and all(
        field in one.appends and field not in one.removes for one in writings
    )


def _items_in(text: str) -> list[str]:
    """Split `a,b` and `[a, b]` into items. A phrase with a comma in it is one item."""
    is_bracketed = text.startswith("[") and text.endswith("]")
    parts = [
        part.strip().strip("'\"") for part in (text[1:-1] if is_bracketed else text).split(",")
    ]
    if isinstance(decoded(text), dict) or not (is_bracketed or all(" " not in p for p in parts)):
        return [text]
    return list(filter(None, parts))


def _field_writers(rules: Rules, table: str, field: str) -> Iterator[tuple[str, Writing]]:
    for tool, rule in rules.tools.items():
        for writing in (rule, *rule.also):
            if writing.updates == table and field in writing.fields_written:
                yield tool, writing
