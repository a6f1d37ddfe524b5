"""What a person adds to a seed: a file of records, single values, and answers to questions."""

from collections.abc import Callable, Iterator
from pathlib import Path

from afterrun.errors import AfterrunError, suggest
from afterrun.model.effects import RecordId
from afterrun.replay.expressions import NotThere
from afterrun.replay.promotion.expectations import assignment, typed_like
from afterrun.replay.promotion.gathered import Gathered
from afterrun.replay.world.sightings import key_of_record
from afterrun.yaml_files import YamlFile

Ask = Callable[[str], str]
"""Asks a person for the value at a path. An empty answer leaves it unknown."""

BY_HAND = "promote --set"


def add_file(gathered: Gathered, path: Path) -> None:
    """Its tables hold records by key or in a list. It may be another task."""
    file, rules = YamlFile.read(path), gathered.rules
    is_task = isinstance(file.data, dict) and "seed" in file.data
    place, tables = (["seed"], file.data["seed"]) if is_task else ([], file.data)
    if not isinstance(tables, dict):
        raise file.error(
            place, "expected tables of records, as in `orders: {A-100: {status: new}}`."
        )
    partial = (file.data.get("partial") or {}) if is_task else {}
    for table, rows in tables.items():
        known = rules.table_names
        if known and table not in known and not rules.code:
            raise file.error([*place, table], f"no tool uses this table. {suggest(table, known)}")
        entries = (
            rows.items()
            if isinstance(rows, dict)
            else enumerate(rows if isinstance(rows, list) else [rows])
        )
        for name, record in entries:
            if not isinstance(record, dict):
                raise file.error(
                    [*place, table], "expected records, each with `field: value` lines."
                )
            try:
                key = name if isinstance(name, str) else key_of_record(record, rules.table(table))
            except NotThere:
                missing = " and ".join(rules.table(table).key)
                raise file.error([*place, table, name], f"add {missing} to this record.") from None
            whole = not rules.table(table).fields and key not in partial.get(table, [])
            gathered.add((table, key), record, whole, path.name)


def set_value(gathered: Gathered, text: str) -> None:
    (table, key, field, *inner), value = assignment("--set", text, gathered.seed)
    if table not in (known := {*gathered.seed.tables, *gathered.rules.table_names}):
        raise AfterrunError(f"--set: there is no table {table}. {suggest(table, known)}")
    if inner:
        raise AfterrunError(f"--set takes a whole field. Give {table}.{key}.{field} as JSON.")
    _fill(gathered, (table, key), field, value)


def ask_for_needs(gathered: Gathered, ask: Ask | None) -> list[str]:
    """Gives the paths that are still unknown."""
    unknown = []
    for (table, key), field in list(_needs(gathered)):
        path = f"{table}.{key}.{field}"
        if ask and (answer := ask(path).strip()):
            _fill(gathered, (table, key), field, answer)
        else:
            unknown.append(path)
    return unknown


def _needs(gathered: Gathered) -> Iterator[tuple[RecordId, str]]:
    """What was never seen of the records that the conversation wrote to."""
    for (table, key), effect in gathered.effects().items():
        if (table, key) in gathered.seed.partial and effect.after is not None:
            written = sorted({name for touch in effect.touches for name in touch.fields} - {"*"})
            for name in gathered.rules.table(table).fields or written:
                if name not in gathered.seed.tables[table][key]:
                    yield (table, key), name


def _fill(gathered: Gathered, found: RecordId, field: str, text: str) -> None:
    table, key = found
    rows, spec = gathered.seed.tables.get(table, {}), gathered.rules.table(table)
    examples = [row[field] for row in [rows.get(key, {}), *rows.values()] if field in row]
    value = {field: typed_like(text, examples[0] if examples else None)}
    own_key = {spec.key[0]: key} if len(spec.key) == 1 and spec.key[0] in spec.fields else {}
    if key in rows:
        rows[key] = rows[key] | value
    gathered.add(found, own_key | value, False, BY_HAND)
