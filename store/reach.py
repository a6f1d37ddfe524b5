"""Chooses the stretch of time that a search reads, so that its cost does not follow the store."""

from dataclasses import dataclass
from datetime import datetime

from afterrun.store import totals
from afterrun.store.database import Database
from afterrun.store.hours import UNTIMED, hour_of, literal, start_of
from afterrun.store.summaries import STORED_TRANSCRIPTS


@dataclass(frozen=True)
class Stretch:
    """The transcripts that started between two times. Those with no time count as the oldest."""

    after: datetime | None = None
    """None if no older transcript is left out."""
    before: datetime | None = None
    """None if no newer one is."""
    saved_after: int | None = None
    """If given, the stretch is not one of time: it has the transcripts with a higher `saved_in`."""

    @property
    def is_whole(self) -> bool:
        return self == Stretch()

    @property
    def conditions(self) -> list[str]:
        if self.saved_after is not None:
            return [f"saved_in > {self.saved_after:d}"]
        tests = [f"started_at > {literal(self.after)}"] if self.after else []
        if self.before:
            tests.append(f"started_at < {literal(self.before)}")
        return tests if self.after else [f"({test} OR started_at IS NULL)" for test in tests]


def counts_by_hour(database: Database) -> dict[int, int]:
    """Count the stored transcripts in each hour, the oldest first."""
    query = "SELECT hour, sum(count)::BIGINT AS count FROM hourly GROUP BY ALL ORDER BY hour"
    return {row["hour"]: row["count"] for row in totals.rows(database, STORED_TRANSCRIPTS, query)}


def around(
    database: Database, counts: dict[int, int], time: datetime, reach: int, within: list[str]
) -> Stretch:
    """Return the stretch with up to `reach` transcripts on either side of a time.

    Only those that meet the conditions `within` count.
    """
    if sum(counts.values()) <= reach:
        return Stretch()
    own = hour_of(time)

    def first_beyond(side: str, order: str, hours: list[int]) -> datetime | None:
        tests, passed = [*within, f"started_at {side} {literal(time)}"], 0
        for hour in hours:
            if passed > reach:  # The bound spares a lake the files of other days.
                tests.append(f"started_at >= {literal(start_of(min(hour, own)))}")
                tests.append(f"started_at < {literal(start_of(max(hour, own) + 1))}")
                break
            passed += counts[hour]
        found = database.rows(
            f"SELECT started_at FROM internal.transcripts WHERE {' AND '.join(tests)}"
            f" ORDER BY started_at {order} LIMIT 1 OFFSET {reach:d}"
        )
        return found[0]["started_at"] if found else None

    older = [hour for hour in reversed(counts) if UNTIMED < hour < own]
    newer = [hour for hour in counts if hour > own]
    return Stretch(first_beyond("<", "DESC", older), first_beyond(">", "ASC", newer))


def cheaper(database: Database, stretch: Stretch, reach: int, within: list[str]) -> Stretch:
    """Return the stretch, or the `reach` transcripts saved last if that is far less text to read.

    A file's text lies in the order of saving. So a stretch is spread over much of it if traces
    arrived in no order of time, or have no times.
    """
    if database.lake_url:
        return stretch
    saved = database.saved_with.format(" AND ".join([*within, *stretch.conditions]) or "true")
    [spread] = database.rows(f"SELECT count(*) AS size FROM internal.transcripts WHERE {saved}")
    if spread["size"] <= 2 * reach:
        return stretch
    found = database.rows(
        "SELECT saved_in, sum(count(*)) OVER (ORDER BY saved_in DESC) - count(*) AS later"
        f" FROM internal.transcripts WHERE {' AND '.join(within) or 'true'} GROUP BY saved_in"
        f" QUALIFY later >= {reach:d} ORDER BY saved_in DESC LIMIT 1"
    )
    if found and 2 * found[0]["later"] < spread["size"]:
        return Stretch(saved_after=found[0]["saved_in"])
    return stretch
