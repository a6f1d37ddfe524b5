"""What a person adds to a seed: a file of records, single values, and answers to questions."""

from collections.abc import Callable, Iterator
from pathlib import Path

from afterrun.errors import AfterrunError, suggest
from afterrun.model.outcome import Record, RecordId
from afterrun.model.values import as_text
from afterrun.project.yaml_files import Location, YamlFile
from afterrun.replay.promote.expectations import assignment, settable, typed_like
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.simulators.records.expressions import NotThere
from afterrun.replay.simulators.records.rules import Table
from afterrun.replay.simulators.records.sightings import key_of_record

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
    if not isinstance(partial, dict) or not all(isinstance(v, list) for v in partial.values()):
        raise file.error(["partial"], "expected keys by table, as in `orders: [A-100]`.")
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
            key = _key(file, [*place, table, name], record, rules.table(table))
            is_partial = key in map(as_text, partial.get(table, []))
            whole = not rules.table(table).fields and not is_partial
            gathered.add((table, key), record, whole, path.name)
            gathered.by_hand += [] if is_partial else [(table, key)]


def _key(file: YamlFile, place: Location, record: Record, table: Table) -> str:
    """The end of `place` is the key that the record stands under, or its position in a list."""
    name = place[-1]
    try:
        own = key_of_record(record, table)
    except NotThere:
        if isinstance(name, str):
            return name
        raise file.error(place, f"add {' and '.join(table.key)} to this record.") from None
    if isinstance(name, str) and table.key and own != name:
        raise file.error(place, f"its {' and '.join(table.key)} is {own}. Make the two the same.")
    return name if isinstance(name, str) else own


def set_value(gathered: Gathered, text: str) -> None:
    (table, key, field, *inner), value = assignment("--set", text, gathered.seed)
    if table not in (known := {*gathered.seed.tables, *gathered.rules.table_names}):
        raise AfterrunError(f"--set: there is no table {table}. {suggest(table, known)}")
    if inner:
        raise AfterrunError(f"--set takes a whole field. Give {table}.{key}.{field} as JSON.")
    rows, listed = gathered.seed.tables.get(table, {}), gathered.rules.table(table).fields
    fields = {*listed, *settable(gathered.rules, table)}.union(*rows.values())
    if listed and fields.isdisjoint([field, "*"]):
        raise AfterrunError(f"--set: {table} has no field {field}. {suggest(field, fields)}")
    _fill(gathered, (table, key), field, value)
    gathered.by_hand.append((table, key))


def incomplete(gathered: Gathered, needs: list[str]) -> Iterator[str]:
    """Warnings of added records that no agent could read, as after a slip in a key or a field."""
    for table, key in dict.fromkeys(gathered.by_hand):
        record = gathered.seed.tables[table][key]
        lacking = [
            name
            for name in gathered.rules.table(table).fields
            if name not in record and f"{table}.{key}.{name}" not in needs
        ]
        if lacking and (table, key) in gathered.seed.partial:
            yield (
                f"{table}.{key} lacks {', '.join(lacking)}, so an agent that reads it will be "
                "inconclusive: check its key, and complete it"
            )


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
