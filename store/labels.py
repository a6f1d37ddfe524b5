"""Queries grades beside people's labels, and picks the transcripts to label next.

A parameter called `labels` is the grader name under which those labels are stored.
"""

from dataclasses import dataclass

from afterrun.model.grading import LABEL, is_label, label_name
from afterrun.stats.agreement import Stratum
from afterrun.store.database import Database

_FAILED_BY_ANY = (
    "SELECT transcript_id FROM internal.grades"
    f" WHERE verdict = 'fail' AND split_part(grader, ':', 1) <> '{LABEL}'"
)


@dataclass
class LabelledGrade:
    """A grader's verdict on a transcript, beside a person's label of it."""

    transcript: str
    verdict: str
    reason: str
    label: str
    note: str
    offered: bool


@dataclass
class LabelCount:
    grader: str
    grades: int
    labels: int
    """How many labels answer this grader's own question."""


def counts_by_grader(database: Database) -> list[LabelCount]:
    """Count each live grader's grades and labels. Labels of whole runs have a row of their own."""
    found = database.rows(
        "SELECT grader, count(*) AS count FROM internal.grades WHERE source = 'live'"
        " GROUP BY ALL ORDER BY ALL"
    )
    counts = {row["grader"]: row["count"] for row in found}
    return [
        LabelCount(name, count, count if name == LABEL else counts.get(label_name(name), 0))
        for name, count in counts.items()
        if name == LABEL or not is_label(name)
    ]


def current_version(database: Database, grader: str) -> str | None:
    """Return the version of a grader's latest grade, preferring live grades to those of trials."""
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


def labelled_grades(
    database: Database, grader: str, version: str, labels: str
) -> list[LabelledGrade]:
    """Return the grades of this grader version whose transcripts have a label, newest first."""
    found = database.rows(
        "SELECT transcript_id AS transcript, verdict, reason, label, note, transcript_id IN ("
        "  SELECT transcript_id FROM internal.offers WHERE labels = $3) AS offered"
        " FROM internal.grades JOIN ("
        "  SELECT transcript_id, verdict AS label, reason AS note FROM internal.grades"
        "  WHERE grader = $3 AND verdict IN ('pass', 'fail')) USING (transcript_id)"
        " WHERE grader = $1 AND grader_version = $2 ORDER BY started_at DESC, transcript_id",
        *(grader, version, labels),
    )
    return [LabelledGrade(**row) for row in found]


def strata(database: Database, grader: str, version: str, labels: str) -> list[Stratum]:
    """Count live transcripts and their labels, in groups that were sampled alike for labelling.

    They are grouped by the grader's verdict, and by whether they may have been picked because of a
    different verdict: an earlier version's or, for labels of whole runs, another grader's.
    """
    found = database.rows(
        f"""
        WITH live AS (
            SELECT verdict, label, EXISTS (
                    FROM internal.past_grades past
                    WHERE past.transcript_id = g.transcript_id AND past.grader = $1
                        AND past.verdict <> g.verdict
                ) OR ($3 = '{LABEL}' AND transcript_id IN ({_FAILED_BY_ANY})) AS apart
            FROM internal.grades g LEFT JOIN (
                SELECT transcript_id, verdict AS label FROM internal.grades
                WHERE grader = $3 AND verdict IN ('pass', 'fail')) USING (transcript_id)
            WHERE source = 'live' AND grader = $1 AND grader_version = $2
                AND verdict IN ('pass', 'fail')),
        -- A part with no label of its own has to go by those of the rest.
        split AS (
            SELECT verdict, count(DISTINCT apart) FILTER (label IS NOT NULL) = 2 AS is_split
            FROM live GROUP BY verdict)
        SELECT verdict = 'pass' AS grader_passes, count(*) AS live,
            count(*) FILTER (label = 'pass') AS labelled_pass,
            count(*) FILTER (label = 'fail') AS labelled_fail
        FROM live JOIN split USING (verdict) GROUP BY verdict, is_split AND apart ORDER BY ALL
        """,
        *(grader, version, labels),
    )
    return [Stratum(**row) for row in found]


def unlabelled(
    database: Database, grader: str | None, version: str | None, labels: str, limit: int
) -> dict[str, list[str]]:
    """Return the ids of unlabelled live transcripts by verdict, each list in a random order.

    With no grader, the verdict is whether any grader failed the transcript.
    """
    found = database.rows(
        f"""
        SELECT verdict, min_by(id, md5(id), $4) AS ids FROM (
            SELECT transcript_id AS id, source, verdict FROM internal.grades
            WHERE grader = $1 AND grader_version = $2 AND verdict IN ('pass', 'fail')
            UNION ALL
            SELECT id, source, if(id IN ({_FAILED_BY_ANY}), 'fail', 'pass')
            FROM internal.transcripts WHERE $1::VARCHAR IS NULL)
        WHERE source = 'live'
            AND id NOT IN (SELECT transcript_id FROM internal.grades WHERE grader = $3)
        GROUP BY ALL
        """,
        *(grader, version, labels, limit),
    )
    return {"pass": [], "fail": []} | {row["verdict"]: row["ids"] for row in found}


def record_offers(database: Database, labels: str, ids: list[str]) -> None:
    """Record that these transcripts were picked for labelling, and so are not a plain sample."""
    with database.writing() as tables:
        tables.insert("offers", [{"transcript_id": one, "labels": labels} for one in ids])


def ids_starting_with(database: Database, prefixes: list[str]) -> dict[str, list[str]]:
    """Return up to two transcript ids for each prefix. A whole id matches only itself."""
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
