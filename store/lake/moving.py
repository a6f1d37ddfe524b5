"""Copies every row of a file into a lake. Done again, it adds only what is missing."""

from collections.abc import Callable, Iterator

import pyarrow

from afterrun.store.file import FileDatabase
from afterrun.store.lake.database import LakeDatabase
from afterrun.store.lake.layout import Layout

_PIECE_BYTES = 128 * 2**20
# What tells that the lake has a row already. In the other tables, all its columns do.
_KEYS = {
    "spans": ["trace_id", "span_id"],
    "logs": ["digest"],
    "arrivals": ["trace_id", "batch"],
    **{name: ["id"] for name in ("transcripts", "runs")},
    **{name: ["transcript_id"] for name in ("messages", "tool_calls", "grades", "trials")},
    "marks": ["name"],
}
# A file marks how far it has got, and a lake lists each batch.
_SOURCES = {"settled": "(SELECT DISTINCT batch FROM internal.arrivals)"}


def copy(file: FileDatabase, lake: LakeDatabase, progress: Callable[[int, int], None]) -> None:
    """The file must have no trace that waits to be graded."""
    sizes = [file.rows(f"SELECT count(*) AS n FROM {_source(t)}")[0]["n"] for t in lake.tables]
    done = 0

    def counted(pieces: Iterator[pyarrow.Table]) -> Iterator[pyarrow.Table]:
        nonlocal done
        for piece in pieces:
            yield piece
            progress(done := done + piece.num_rows, sum(sizes))

    for table in lake.tables.values():
        table.append(counted(_missing(file, lake, table.layout)))


def traces_in_both(file: FileDatabase, lake: LakeDatabase) -> list[str]:
    """Those of which collectors have sent the lake a part."""
    with file.reading() as tables:
        tables.cursor.register("lake", _distinct(lake, "arrivals", _KEYS["arrivals"]))
        query = (
            "SELECT trace_id FROM lake ANTI JOIN internal.arrivals USING (trace_id, batch)"
            " INTERSECT SELECT trace_id FROM internal.arrivals"
        )
        return tables.columns(query)["trace_id"]


def _missing(file: FileDatabase, lake: LakeDatabase, layout: Layout) -> Iterator[pyarrow.Table]:
    keys = _KEYS.get(layout.name, list(layout.types))
    same = " AND ".join(f'own."{key}" IS NOT DISTINCT FROM lake."{key}"' for key in keys)
    with file.cursor() as cursor:
        cursor.register("lake", _distinct(lake, layout.name, keys))
        query = f"SELECT {layout.stored} FROM {_source(layout.name)} own ANTI JOIN lake ON {same}"
        batches, size = [], 0
        for batch in (reader := cursor.sql(query).to_arrow_reader(2048)):
            batches.append(batch)
            if (size := size + batch.nbytes) >= _PIECE_BYTES:
                yield pyarrow.Table.from_batches(batches)
                batches, size = [], 0
        yield pyarrow.Table.from_batches(batches, reader.schema)


def _distinct(lake: LakeDatabase, table: str, columns: list[str]) -> pyarrow.Table:
    names = ", ".join(f'"{column}"' for column in columns)
    with lake.cursor() as cursor, lake.location.reached():
        return cursor.sql(f"SELECT DISTINCT {names} FROM internal.{table}").to_arrow_table()


def _source(table: str) -> str:
    return _SOURCES.get(table, f"internal.{table}")
