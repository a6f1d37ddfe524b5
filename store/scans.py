"""Saves what discovery makes of each run, its scan and its suspicion, and finds the runs that wait.

What waits follows from the rows themselves, and a row replaces its run's earlier one. So work that
is interrupted, or done twice at once, loses and doubles nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from msgspec import json

from afterrun.model.findings import Coverage, Document, Mining
from afterrun.model.grading import LABEL
from afterrun.model.run_facts import RunFacts
from afterrun.model.values import pluralize
from afterrun.store.database import Database
from afterrun.store.grades import FEEDBACK_SEQ
from afterrun.store.retention import erase
from afterrun.store.rows import Columns
from afterrun.store.samples import IS_READY, OF_SERVICE, read_documents

_FACTS_A_QUERY, _FACTS_AT_ONCE = 250_000, 25_000
_PROBLEMS_SHOWN = 10

_IS_CURRENT = "id = transcript_id AND own.checksum IS NOT DISTINCT FROM scans.checksum"
# A reward is the truth that discovery is measured against, so it must not learn from one.
_IS_FEEDBACK = f"seq = {FEEDBACK_SEQ} AND split_part(grader, ':', 1) NOT IN ('{LABEL}', 'reward')"
_FACTS = f"""
    SELECT transcript_id AS id, coalesce(found, []) AS departed, measures,
        coalesce(failed, []) AS failed, label, feedback, topic
    FROM internal.scans LEFT JOIN (
        SELECT transcript_id, list_sort(list(finding_id)) AS found FROM internal.occurrences
        GROUP BY ALL
    ) USING (transcript_id) LEFT JOIN (
        SELECT transcript_id,
            list_sort(list(grader) FILTER (seq < {FEEDBACK_SEQ})) AS failed,
            bool_and(verdict = 'pass') FILTER (grader = '{LABEL}') AS label,
            bool_and(verdict = 'pass') FILTER ({_IS_FEEDBACK}) AS feedback
        FROM internal.grades WHERE verdict = 'fail' OR verdict = 'pass' AND seq = {FEEDBACK_SEQ}
        GROUP BY ALL
    ) USING (transcript_id) WHERE {OF_SERVICE}
"""


def services(database: Database) -> list[str | None]:
    """Return the services that have recorded runs."""
    query = "SELECT DISTINCT service FROM internal.transcripts WHERE recorded ORDER BY ALL"
    return [row["service"] for row in database.rows(query)]


def services_of(database: Database, ids: list[str]) -> set[str | None]:
    query = f"SELECT DISTINCT service FROM internal.transcripts WHERE id {database.in_list.texts}"
    return {row["service"] for row in database.rows(query, ids, among=ids)} if ids else set()


def count(database: Database, service: str | None) -> int:
    """Count the service's runs that have a scan."""
    query = f"SELECT count(*) AS runs FROM internal.scans WHERE {OF_SERVICE}"
    return int(database.rows(query, service)[0]["runs"])


def fingerprint(database: Database) -> str:
    """Return a text that changes with any run, grade, mining or decision, and is quick to get."""
    hashed = {
        "transcripts": "id, checksum, rules_version",
        "grades": "graded_ns",
        "minings": "record",
        "decisions": "finding_id, decision",
    }
    parts = (f"(SELECT bit_xor(hash({of})) FROM internal.{table})" for table, of in hashed.items())
    return str(database.rows(f"SELECT [{', '.join(parts)}]"))


@contextmanager
def waiting(
    database: Database, mining: Mining, limit: int, only_new: bool
) -> Iterator[tuple[int, Iterator[Document]]]:
    """Yield how many runs come next that lack an up-to-date scan, and a stream of them.

    With `only_new`, a scan against earlier patterns will do. The runs lie together in the store.
    Nothing may be written until the block ends.
    """
    with database.reading() as tables:
        found = tables.columns(
            "SELECT id, own.rowid AS place FROM internal.transcripts own ANTI JOIN internal.scans"
            f" ON {_IS_CURRENT} AND (version = $2 OR $4) WHERE {IS_READY} AND own.{OF_SERVICE}"
            " ORDER BY place, started_at LIMIT $3",
            *(mining.service, mining.version, limit, only_new),
        )
        rows = min(found["place"], default=0), max(found["place"], default=0)
        yield len(found["id"]), read_documents(tables, found["id"], rows)


def save_by_run(database: Database, table: str, rows: Columns) -> None:
    """Replace these runs' rows in `scans` or `suspicions`, but for runs that were deleted since."""
    if not (ids := rows["transcript_id"]):
        return
    query = f"SELECT id FROM internal.transcripts WHERE id {database.in_list.texts}"
    with database.writing() as tables:
        if len(stored := set(tables.columns(query, ids, among=ids)["id"])) < len(ids):
            places = [place for place, one in enumerate(ids) if one in stored]
            rows = {name: [column[place] for place in places] for name, column in rows.items()}
        tables.delete(table, "transcript_id", ids)
        tables.insert_columns(table, rows)
    # In a lake, another process may have deleted some between the look and the commit.
    left = database.rows(query, ids, among=ids) if database.lake_url else None
    if left is not None and (gone := stored - {row["id"] for row in left}):
        with database.purging():
            erase(database, sorted(gone))


def run_facts(database: Database, service: str | None, limit: int) -> list[RunFacts]:
    """Return a random sample of a service's checked runs, and as many with a label or feedback."""
    with database.reading() as tables:
        found = tables.columns(
            f"FROM ({_FACTS}) QUALIFY row_number() OVER (ORDER BY md5_number(id)) <= $2"
            " OR coalesce(label, feedback) IS NOT NULL AND row_number() OVER ("
            "  ORDER BY label IS NULL, feedback IS NULL, md5_number(id)) <= $2 ORDER BY id",
            *(service, limit),
        )
    return _facts(found)


def facts_of(database: Database, service: str | None, ids: list[str]) -> list[RunFacts]:
    query = f"FROM ({_FACTS}) WHERE id IN (SELECT unnest($2::VARCHAR[])) ORDER BY id"
    with database.reading() as tables:
        return _facts(tables.columns(query, service, ids))


def unranked(
    database: Database, service: str | None, ranking: str | None
) -> Iterator[tuple[list[RunFacts], list[int]]]:
    """Yield the runs that have no suspicion from this ranking of what they now show, in pieces.

    With no `ranking`, they are those that have no suspicion at all. Each run comes with the stamp
    to save beside its suspicion.
    """
    is_same = "own.stamp = old.stamp" if ranking else "true"
    while True:
        with database.reading() as tables:
            found = tables.cursor.sql(
                f"FROM (SELECT *, (hash(run, $2) >> 1)::BIGINT AS stamp FROM ({_FACTS}) run) own"
                f" ANTI JOIN internal.suspicions old ON id = transcript_id AND {is_same}"
                f" LIMIT {_FACTS_A_QUERY}",
                params=[service, ranking or ""],
            ).to_arrow_table()
        for start in range(0, found.num_rows, _FACTS_AT_ONCE):
            piece = found.slice(start, _FACTS_AT_ONCE).to_pydict()
            yield _facts(piece), piece["stamp"]
        if found.num_rows < _FACTS_A_QUERY:
            return


def coverage(database: Database, service: str | None, mining: Mining | None) -> Coverage:
    with database.reading() as tables:
        [counts] = tables.rows(
            "SELECT count(*) AS runs, count(*) FILTER (version = $2::VARCHAR) AS checked,"
            " count(*) FILTER (input IS NULL AND final_message IS NULL) AS no_content,"
            " to_timestamp(max(scanned_at)) AS checked_at"
            f" FROM internal.transcripts own LEFT JOIN internal.scans ON {_IS_CURRENT}"
            f" WHERE recorded AND own.{OF_SERVICE}",
            *(service, mining and mining.version),
        )
        errors = tables.rows(
            "SELECT min_by(problem, transcript_id) AS problem, min(transcript_id) AS id,"
            " count(*) AS runs FROM (SELECT transcript_id, unnest(problems) AS problem"
            f"  FROM internal.scans WHERE {OF_SERVICE})"
            f" GROUP BY split_part(problem, ':', 1) ORDER BY runs DESC, 1 LIMIT {_PROBLEMS_SHOWN}",
            service,
        )
    problems = [
        f"{one['problem']} ({pluralize(one['runs'], 'run')}, such as {one['id']})" for one in errors
    ]
    return Coverage(
        service,
        mined_at=datetime.fromtimestamp(mining.mined_at, UTC) if mining else None,
        patterns=len(mining.patterns) if mining else 0,
        problems=[*(mining.problems if mining else ()), *problems],
        **counts,
    )


def _facts(found: Columns) -> list[RunFacts]:
    columns: dict[str, Sequence[object]] = found | {
        "measures": [*map(json.decode, found["measures"])]
    }
    return list(map(RunFacts, *(columns[name] for name in RunFacts._fields)))
