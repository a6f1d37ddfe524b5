"""Keeps the store's own bookkeeping: named values, upgrades of its format, and sign-outs.

Named values let background work continue after a restart. Their table is called `marks`.
"""

import time
from dataclasses import replace

from afterrun.errors import AfterrunError
from afterrun.model.values import Json, dump_json, parse_json
from afterrun.store.database import Database, Transaction, migrations
from afterrun.store.rows import DOCUMENT, transcript_row

TICKET_SECONDS = 14 * 86400
"""How long a sign-in to the web pages lasts, and so how long a sign-out has to be kept."""

_NEEDS_GRADING = "needs grading"
_CRASH = "^the agent (crashed|timed out): "


def read_metadata(database: Database, name: str) -> Json:
    """Return the value saved under this name, or None."""
    found = database.rows("SELECT value FROM internal.marks WHERE name = ?", name)
    return parse_json(found[0]["value"]) if found else None


def write_metadata(database: Database, name: str, value: Json) -> None:
    with database.writing() as tables:
        _put_metadata(tables, name, value)


def delete_metadata(database: Database, name: str) -> None:
    with database.writing() as tables:
        tables.delete("marks", "name", [name])


def _put_metadata(tables: Transaction, name: str, value: Json) -> None:
    tables.delete("marks", "name", [name])
    tables.insert("marks", [{"name": name, "value": dump_json(value)}])


def refuse_newer_format(stored_format: int, what: str) -> None:
    """Raise an error if a later release wrote the store, which `what` names in the message."""
    if stored_format > (known := len(migrations())):
        raise AfterrunError(
            f"{what} has format {stored_format}, and this Afterrun reads up to {known}. Upgrade "
            "Afterrun; nothing was changed."
        )


def upgrade_rows(tables: Transaction, stored_format: int) -> None:
    """Change the rows of a store that had an earlier format, whether it is a file or a lake.

    The scripts in migrations/ only add tables and columns, and this runs after all of them. A lake
    cannot do both in one transaction, so each step here must be safe to repeat.
    """
    if stored_format == 1:
        _record_crashes_of_trials(tables)
        # Only the spans show a live crash, and reading them all again is too slow to do here.
        if tables.rows("SELECT id FROM internal.transcripts WHERE recorded LIMIT 1"):
            _put_metadata(tables, _NEEDS_GRADING, True)


def _record_crashes_of_trials(tables: Transaction) -> None:
    """Copy each crash from the trial's reason to its transcript, and set the score to zero.

    Format 1 recorded a crash only in the reason, and let the trial keep a score.
    """
    query = "FROM internal.trials WHERE status = 'fail' AND regexp_matches(reason, ?)"
    if not (trials := tables.rows(query, _CRASH)):
        return
    errors = {trial["transcript_id"]: trial["reason"].partition(": ")[2] for trial in trials}
    ids = list(errors)
    found = tables.rows(
        "SELECT id, unpacked(document) AS document FROM internal.transcripts"
        f" WHERE id {tables.in_list.texts}",
        ids,
    )
    crashed = [
        replace(DOCUMENT.validate_json(row["document"]), error=errors[row["id"]]) for row in found
    ]
    tables.delete("trials", "transcript_id", ids)
    tables.insert("trials", [trial | {"score": 0.0} for trial in trials])
    tables.delete("transcripts", "id", ids)
    tables.insert_transcripts([transcript_row(one, recorded=False) for one in crashed])


def needs_grading(database: Database) -> bool:
    """Return whether an upgrade left transcripts that this release would read differently."""
    return bool(read_metadata(database, _NEEDS_GRADING))


def record_all_graded(database: Database) -> None:
    """Record that every transcript has been graded again since the upgrade."""
    if needs_grading(database):
        delete_metadata(database, _NEEDS_GRADING)


def is_signed_out(database: Database, ticket: str, expires_at: float) -> bool:
    """Return whether the web session with this ticket was ended before it expired."""
    query = "FROM internal.sign_outs WHERE ticket = ? OR ticket IS NULL AND expires_at >= ?"
    return bool(database.rows(query, ticket, expires_at))


def record_sign_out(database: Database, ticket: str | None, expires_at: float) -> None:
    """End a web session early. With no ticket, end all sessions that expire by `expires_at`."""
    with database.writing() as tables:
        past = "SELECT DISTINCT expires_at FROM internal.sign_outs WHERE expires_at < ?"
        tables.delete("sign_outs", "expires_at", tables.columns(past, time.time())["expires_at"])
        tables.insert("sign_outs", [{"ticket": ticket, "expires_at": expires_at}])
