"""The transcripts nearest in time to one, among those that tell of the same records."""

import re

from afterrun.model.transcript import Transcript
from afterrun.store import rows
from afterrun.store.database import ANY_OF, Database

_FOR_EACH_VALUE = 3
_FOR_EACH_TOOL = 30
_MOST_VALUES = 1000


def nearby_ids(database: Database, source: str, values: list[str], tools: list[str]) -> list[str]:
    """Chosen for each value and tool, so that a rare one is not crowded out."""
    cores = {re.sub(r"^\W+|\W+$", "", v, flags=re.ASCII) for v in values[:_MOST_VALUES]} - {""}
    literals = [re.sub(r"([!-/:-@[-^`{-~])", r"\\\1", core) for core in sorted(cores, key=len)]
    pattern = rf"\b(?:{'|'.join(reversed(literals))})\b" if literals else r"\b\B"
    found = database.rows(
        """
        WITH source AS (FROM internal.transcripts WHERE id = $5), uses AS (
            SELECT transcript_id AS id, name, 'arguments' AS place,
                unnest(regexp_extract_all(arguments::VARCHAR, $1)) AS value, $2 AS wanted
            FROM internal.tool_calls UNION
            SELECT transcript_id, name, 'result',
                unnest(regexp_extract_all(result::VARCHAR, $1)), $2
            FROM internal.tool_calls UNION
            SELECT transcript_id, name, '', '', $3 FROM internal.tool_calls
            WHERE list_contains($4::VARCHAR[], name)
        )
        SELECT DISTINCT uses.id FROM uses JOIN internal.transcripts other USING (id), source
        WHERE other.recorded AND other.id <> $5
            AND other.service IS NOT DISTINCT FROM source.service
        QUALIFY wanted >= row_number() OVER (
            PARTITION BY name, place, value, coalesce(other.user_id = source.user_id, false)
            ORDER BY abs(epoch(other.started_at) - epoch(source.started_at)), other.id)
        """,
        pattern,
        _FOR_EACH_VALUE,
        _FOR_EACH_TOOL,
        tools,
        source,
    )
    return sorted(row["id"] for row in found)


def load_all(database: Database, ids: list[str]) -> list[Transcript]:
    found = database.rows(f"SELECT document FROM internal.transcripts WHERE id {ANY_OF}", ids)
    return [rows.DOCUMENT.validate_json(row["document"]) for row in found]
