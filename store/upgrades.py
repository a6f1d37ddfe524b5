"""What a migration does to rows. It is the same for a file and a lake.

The files in migrations/ only add tables and columns. The steps here run after all of them. A lake
cannot do both in one transaction, so each step must be safe to repeat.
"""

from dataclasses import replace

from afterrun.errors import AfterrunError
from afterrun.store.database import ANY_OF, Database, Transaction, migrations
from afterrun.store.marks import drop_mark, put_mark, read_mark
from afterrun.store.rows import DOCUMENT, transcript_row

_NEEDS_GRADING = "needs grading"
_CRASH = "^the agent (crashed|timed out): "


def refuse_newer(found: int, what: str) -> None:
    if found > (known := len(migrations())):
        raise AfterrunError(
            f"{what} has format {found}, and this Afterrun reads up to {known}. Upgrade Afterrun; "
            "nothing was changed."
        )


def upgrade_rows(tables: Transaction, found: int) -> None:
    """`found` is the format that the store had."""
    if found == 1:
        _record_crashes_of_trials(tables)
        # Only the spans tell of a live crash, and reading them all again is too slow to do here.
        if tables.rows("SELECT id FROM internal.transcripts WHERE recorded LIMIT 1"):
            put_mark(tables, _NEEDS_GRADING, True)


def needs_grading(database: Database) -> bool:
    """Whether it has transcripts that this release would read otherwise."""
    return bool(read_mark(database, _NEEDS_GRADING))


def note_all_graded(database: Database) -> None:
    if needs_grading(database):
        drop_mark(database, _NEEDS_GRADING)


def _record_crashes_of_trials(tables: Transaction) -> None:
    """Format 1 told of a crash only in the trial's reason, and let the trial keep a score."""
    query = "FROM internal.trials WHERE status = 'fail' AND regexp_matches(reason, ?)"
    if not (trials := tables.rows(query, _CRASH)):
        return
    errors = {trial["transcript_id"]: trial["reason"].partition(": ")[2] for trial in trials}
    ids = list(errors)
    found = tables.rows(f"SELECT id, document FROM internal.transcripts WHERE id {ANY_OF}", ids)
    crashed = [
        replace(DOCUMENT.validate_json(row["document"]), error=errors[row["id"]]) for row in found
    ]
    tables.delete("trials", "transcript_id", ids)
    tables.insert("trials", [trial | {"score": 0.0} for trial in trials])
    tables.delete("transcripts", "id", ids)
    tables.insert("transcripts", [transcript_row(one, recorded=False) for one in crashed])
