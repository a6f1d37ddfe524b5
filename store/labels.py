"""Grades beside people's labels, and the transcripts to label next."""

from dataclasses import dataclass

from afterrun.store.database import Database, insert


@dataclass
class Pair:
    transcript: str
    verdict: str
    reason: str
    label: str
    note: str
    offered: bool


def current_version(database: Database, grader: str) -> str | None:
    [found] = database.rows(
        "SELECT max_by(grader_version, (source = 'live', graded_ns)) AS version"
        " FROM internal.grades WHERE grader = ?",
        grader,
    )
    version: str | None = found["version"]
    return version


def verdict_counts(database: Database, grader: str, version: str) -> dict[str, int]:
    found = database.rows(
        "SELECT verdict, count(*) AS count FROM internal.grades"
        " WHERE source = 'live' AND grader = ? AND grader_version = ? GROUP BY ALL",
        grader,
        version,
    )
    return {row["verdict"]: row["count"] for row in found}


def pairs(database: Database, grader: str, version: str, labels: str) -> list[Pair]:
    found = database.rows(
        "SELECT transcript_id AS transcript, verdict, reason, label, note, transcript_id IN ("
        "  SELECT transcript_id FROM internal.offers WHERE grader = $1) AS offered"
        " FROM internal.grades JOIN ("
        "  SELECT transcript_id, verdict AS label, reason AS note FROM internal.grades"
        "  WHERE grader = $3 AND verdict IN ('pass', 'fail')) USING (transcript_id)"
        " WHERE grader = $1 AND grader_version = $2 ORDER BY started_at DESC, transcript_id",
        *(grader, version, labels),
    )
    return [Pair(**row) for row in found]


def unlabelled(
    database: Database, grader: str | None, labels: str, limit: int
) -> dict[str, list[str]]:
    """By the grader's verdict, or else by whether any failed. Within one, in a random order."""
    found = database.rows(
        """
        WITH verdicts AS (
            SELECT transcript_id AS id, min(verdict) AS verdict FROM internal.grades
            WHERE verdict IN ('pass', 'fail') AND ($1::VARCHAR IS NULL OR grader = $1) GROUP BY ALL)
        SELECT coalesce(verdict, 'pass') AS verdict, min_by(id, md5(id), $3) AS ids
        FROM internal.transcripts LEFT JOIN verdicts USING (id)
        WHERE source = 'live' AND ($1::VARCHAR IS NULL OR verdict IS NOT NULL)
            AND id NOT IN (SELECT transcript_id FROM internal.grades WHERE grader = $2)
        GROUP BY ALL
        """,
        *(grader, labels, limit),
    )
    return {"pass": [], "fail": []} | {row["verdict"]: row["ids"] for row in found}


def note_offers(database: Database, grader: str, ids: list[str]) -> None:
    with database.writing() as cursor:
        insert(cursor, "offers", [{"transcript_id": one, "grader": grader} for one in ids])


def starting_with(database: Database, prefixes: list[str]) -> dict[str, list[str]]:
    """Up to two ids for each. A whole id is only itself."""
    found = database.rows(
        """
        WITH wanted AS (SELECT DISTINCT unnest(?::VARCHAR[]) AS prefix),
        starts AS (
            SELECT id, lower(left(id, size)) AS start
            FROM internal.transcripts, (SELECT DISTINCT length(prefix) AS size FROM wanted))
        SELECT prefix, CASE WHEN bool_or(id = prefix) THEN [prefix]
            WHEN bool_or(lower(id) = lower(prefix)) THEN list(id) FILTER (lower(id) = lower(prefix))
            ELSE list(DISTINCT id ORDER BY id)[:2] END AS ids
        FROM wanted JOIN starts ON start = lower(prefix) GROUP BY prefix
        """,
        prefixes,
    )
    return {row["prefix"]: row["ids"] for row in found}
