"""`--unchanged` and `--expect PATH=VALUE` to graders' entries."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from afterrun.errors import AfterrunError, Unknown, suggest
from afterrun.model.values import Json, decoded, same, split_path
from afterrun.replay.rules import Rules
from afterrun.replay.task import Task
from afterrun.replay.world.state import Seed


def expected_entries(
    unchanged: bool, expectations: Sequence[str], seed: Seed, rules: Rules
) -> list[Json]:
    wanted = [_state(text, unchanged, seed, rules) for text in expectations]
    for one, other in combinations(wanted, 2):
        if one["path"] == other["path"] and not same(one, other):
            path = ".".join(split_path(one["path"]))
            raise AfterrunError(f"--expect gives {path} two values. Drop one of them.")
    states = [{"state": one} for one in wanted]
    return ["unchanged", *states] if unchanged else [*states]


def _state(expectation: str, unchanged: bool, seed: Seed, rules: Rules) -> dict[str, Json]:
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
    expected = typed_like(value, current)
    if unchanged and current is not None and not same(current, expected):
        raise AfterrunError(
            f"--expect asks for {'.'.join(parts)} to change and --unchanged forbids it, so "
            "no agent could pass. Drop one of them."
        )
    return {"path": path_entry(parts), "equals": expected}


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
    """The seed tells where a key that holds dots ends."""
    if isinstance(listed := decoded(written), list):
        return split_path(listed)
    for table, records in seed.tables.items():
        for key in sorted(records, key=len, reverse=True):
            if written.startswith(prefix := f"{table}.{key}."):
                return [table, key, *split_path(written.removeprefix(prefix))]
    return split_path(written)


def out_of_reach(task: Task) -> list[str]:
    """Warnings of expected values that no agent could bring about in this environment."""
    if task.rules.code:
        return []
    idle, warnings = task.environment().outcome, []
    for entry in task.spec.graders:
        wanted = entry.get("state") if isinstance(entry, dict) else None
        if not isinstance(wanted, dict) or len(path := split_path(wanted["path"])) < 3:
            continue
        is_set = not settable(task.rules, path[0]).isdisjoint(["*", path[2]])
        with suppress(Unknown):
            if not is_set and not same(idle.value(path), wanted["equals"]):
                warnings.append(
                    f"no tool rule sets {path[2]} in {path[0]}, so no agent can pass yet: add it "
                    "under a tool's `sets` in evals/tools.yaml"
                )
    return warnings
