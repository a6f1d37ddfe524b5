"""Deleting whole conversations, and finding all that belongs to one."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from afterrun.model.spans import Attributes
from afterrun.model.values import dump_json
from afterrun.store.database import ANY_OF, Database

_ID_COLUMNS = [
    *((table, "trace_id") for table in ("spans", "logs", "joins", "arrivals")),
    *((table, "transcript_id") for table in ("messages", "tool_calls", "grades", "trials")),
    *(
        (table, "transcript_id")
        for table in ("past_grades", "offers", "judge_queue", "judge_cache")
    ),
    *((table, "origin") for table in ("feedback", "grades", "past_grades")),
    ("feedback", "target"),
    ("outlived", "id"),
    ("transcripts", "id"),
]
_EMPTIED_RUNS = "SELECT id FROM internal.runs WHERE id NOT IN (SELECT run_id FROM internal.trials)"
_TARGETS = (
    "SELECT unnest(list_append(response_ids, id)) AS target FROM internal.transcripts"
    f" WHERE id {ANY_OF}"
)


class Owner(NamedTuple):
    """Whose a transcript is."""

    id: str
    service: str | None
    session_id: str | None
    user_id: str | None
    recorded: bool
    is_expired: bool


def erase(database: Database, ids: list[str], log_digests: list[str] | None = None) -> None:
    """Ids are of traces or of transcripts. In pieces, so that exporters get their turn."""
    for start in range(0, len(ids), database.traces_per_delete):
        with database.writing() as tables:
            piece = ids[start : start + database.traces_per_delete]
            tables.delete("feedback", "target", tables.columns(_TARGETS, piece)["target"])
            for table, column in _ID_COLUMNS:
                tables.delete(table, column, piece)
            tables.delete("runs", "id", tables.columns(_EMPTIED_RUNS)["id"])
    if log_digests:
        with database.writing() as tables:
            tables.delete("logs", "digest", log_digests)


def erase_owners(database: Database, ids: list[str]) -> None:
    """What retention noted of these transcripts when it deleted them."""
    with database.writing() as tables:
        tables.delete("expired", "id", ids)


def records_mentioning(
    database: Database, texts: list[str]
) -> Iterator[tuple[str | None, str | None, list[Attributes]]]:
    """Each one's trace id, its digest if it is a log record, and its attributes and resource."""
    rows = database.rows(
        "SELECT trace_id, digest, attributes, resource FROM ("
        "  SELECT trace_id, NULL AS digest, attributes, resource FROM internal.spans UNION ALL"
        "  SELECT trace_id, digest, attributes, resource FROM internal.logs)"
        " WHERE regexp_matches(attributes::VARCHAR, $1) OR regexp_matches(resource::VARCHAR, $1)",
        # A whole JSON value, perhaps in JSON text: a short id is part of a great many others.
        rf"""[":] ?({"|".join(re.escape(dump_json(text)[1:-1]) for text in texts)})[\\",}}]""",
    )
    for row in rows:
        places = [json.loads(row["attributes"]), json.loads(row["resource"])]
        yield row["trace_id"], row["digest"], places


def transcripts_of(database: Database, column: str, values: list[str]) -> list[Owner]:
    """Also those that have expired, but of which something was kept."""
    where = f"WHERE {column} {ANY_OF}"
    found = database.rows(
        "SELECT id, service, session_id, user_id, recorded, false AS is_expired"
        f" FROM internal.transcripts {where} UNION ALL"
        f" SELECT id, service, session_id, user_id, true, true FROM internal.expired {where}",
        *(values, values),
    )
    return [Owner(**row) for row in found]


def carriers_of_feedback(database: Database, ids: list[str]) -> list[str]:
    """The traces that hold nothing but feedback on these transcripts."""
    found = database.rows(
        f"SELECT DISTINCT origin FROM internal.feedback WHERE target IN ({_TARGETS})"
        " AND origin NOT IN (SELECT id FROM internal.transcripts)",
        ids,
    )
    return [row["origin"] for row in found]


def trials_made_from(database: Database, ids: list[str]) -> list[str]:
    query = f"SELECT transcript_id FROM internal.trials WHERE origin {ANY_OF}"
    return [row["transcript_id"] for row in database.rows(query, ids)]
