"""The transcripts nearest in time to one, among those that tell of the same records."""

import re

from afterrun.model.transcript import Transcript
from afterrun.store.database import ANY_OF, Database
from afterrun.store.rows import DOCUMENT

REACH = 20_000
"""How many transcripts are searched: the same user's, and then the nearest in time."""
_FOR_EACH_VALUE = 3
_FOR_EACH_TOOL = 30
_MOST_VALUES = 1000


def nearby_ids(database: Database, source: str, values: list[str], tools: list[str]) -> list[str]:
    """Chosen for each value and tool, so that a rare one is not crowded out."""
    cores = {re.sub(r"^\W+|\W+$", "", v, flags=re.ASCII) for v in values[:_MOST_VALUES]} - {""}
    literals = [re.sub(r"([!-/:-@[-^`{-~])", r"\\\1", core) for core in sorted(cores, key=len)]
    pattern = rf"\b(?:{'|'.join(reversed(literals))})\b" if literals else r"\b\B"
    query = "SELECT service, user_id, epoch_us(started_at) AS time FROM internal.transcripts"
    if not (own := next(iter(database.rows(f"{query} WHERE id = ?", source)), None)):
        return []
    found = database.rows(
        """
        WITH near AS MATERIALIZED (
            SELECT id, coalesce(user_id = $7, false) AS is_own,
                abs(epoch_us(started_at) - $8::BIGINT) AS distance
            FROM internal.transcripts
            WHERE recorded AND id <> $5 AND service IS NOT DISTINCT FROM $6::VARCHAR
            ORDER BY is_own DESC, distance LIMIT $9
        ), calls AS MATERIALIZED (
            SELECT transcript_id AS id, name, arguments, result
            FROM internal.tool_calls WHERE transcript_id IN (SELECT id FROM near)
        ), uses AS (
            SELECT id, name, 'arguments' AS place,
                unnest(regexp_extract_all(arguments, $1)) AS value, $2 AS wanted
            FROM calls UNION
            SELECT id, name, 'result', unnest(regexp_extract_all(result, $1)), $2 FROM calls UNION
            SELECT id, name, '', '', $3 FROM calls WHERE list_contains($4::VARCHAR[], name)
        )
        SELECT DISTINCT id FROM uses JOIN near USING (id) QUALIFY wanted >= row_number() OVER (
            PARTITION BY name, place, value, is_own ORDER BY distance, id)
        """,
        *(pattern, _FOR_EACH_VALUE, _FOR_EACH_TOOL, tools),
        *(source, own["service"], own["user_id"], own["time"], REACH),
    )
    return sorted(row["id"] for row in found)


def load_all(database: Database, ids: list[str]) -> list[Transcript]:
    """In this order. Given the ids, and not a query for them, a lake reads only their files."""
    found = database.rows(f"SELECT id, document FROM internal.transcripts WHERE id {ANY_OF}", ids)
    documents = {row["id"]: row["document"] for row in found}
    return [DOCUMENT.validate_json(documents[one]) for one in ids if one in documents]
