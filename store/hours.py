"""Divides transcripts and grades by when they started and were saved, and tells what changed."""

from collections.abc import Container, Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

from afterrun.store.database import Part, Transaction, Version, Versions

UNTIMED = -1
"""The hour of the transcripts that have no time."""
HOUR = f"coalesce(epoch_us(started_at) // {3600 * 10**6}, {UNTIMED})"
"""SQL for a row's hour, counted from the epoch."""
EPOCH = datetime.fromtimestamp(0, UTC)
RANGE_ROWS = 100_000
"""How many transcripts and grades a range of `saved_in` takes before the next one begins."""
_MAX_PERIODS = 16

_TIMED_ROWS = (
    "(SELECT started_at, saved_in FROM internal.transcripts"
    " UNION ALL SELECT started_at, saved_in FROM internal.grades)"
)
_CHANGES = f"""SELECT
    (SELECT count(*) FROM internal.transcripts) + (SELECT count(*) FROM internal.grades) AS rows,
    (SELECT bit_xor(hash(id)) FROM internal.outlived) AS outlived,
    (SELECT count(*) FROM {_TIMED_ROWS} WHERE saved_in > ?::BIGINT) AS added"""


def hour_of(time: datetime) -> int:
    return (time - EPOCH) // timedelta(hours=1)


def start_of(hour: int) -> datetime:
    return EPOCH + timedelta(hours=hour)


def hours_in(day: date | None) -> Sequence[int]:
    if day is None:
        return [UNTIMED]
    first = (day - EPOCH.date()).days * 24
    return range(first, first + 24)


def literal(time: datetime) -> str:
    return f"TIMESTAMPTZ '{time.astimezone(UTC)}'"


def covering(
    chosen: Container[int], hours: Iterable[int], since: datetime | None = None
) -> tuple[str, list[int]]:
    """Return a condition for the rows after `since` in the chosen hours, and the hours it covers.

    It is a few periods, by which a scan skips the rest, so it may cover some other `hours` too.
    """
    timed = sorted(hour for hour in hours if hour != UNTIMED)
    places = [at for at, hour in enumerate(timed) if hour in chosen]
    gaps = [(one, other) for one, other in pairwise(places) if other - one > 1]
    widest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[: _MAX_PERIODS - 1]
    ends = sorted([*places[:1], *(at for gap in widest for at in gap), *places[-1:]])
    tests, covered = [], []
    for first, last in zip(ends[::2], ends[1::2], strict=True):
        start, end = start_of(timed[first]), start_of(timed[last] + 1)
        after = f"> {literal(since)}" if since and since >= start else f">= {literal(start)}"
        tests.append(f"started_at {after} AND started_at < {literal(end)}")
        covered += timed[first : last + 1]
    if UNTIMED in chosen:
        tests.append("started_at IS NULL")
        covered.append(UNTIMED)
    return f"({' OR '.join(tests) or 'false'})", covered


class FileParts:
    """The number of a file's transcripts and grades in each part, and the last to be saved.

    Rows are only added, under a higher number than any before, and deleted. So a part for which
    these two figures are the same has the same rows.
    """

    def __init__(self) -> None:
        self._versions: dict[Part, Version] = {}

    def versions(self, tables: Transaction) -> Versions:
        """Return each part's version. The transaction must not have read anything yet."""
        known = self._versions  # These are then from no later a moment than the one it sees.
        seen = max((own.last_saved or 0 for own in known.values()), default=None)
        [now] = tables.rows(_CHANGES, seen)
        if any(own.contents != now["outlived"] for own in known.values()):
            known = {}
        if not now["added"] and _total(known) == now["rows"]:
            return known
        ranges = sorted({part.range for part in known}) or [0]
        ranges += (new := _ranges_after(tables, ranges[-1]))
        # Rows are mostly lost from the latest ranges, so count back only until all adds up.
        depth = len(new) + 1
        while True:
            counted = ranges[-depth:]
            known = {part: own for part, own in known.items() if part.range < counted[0]}
            known |= _count(tables, counted, now["outlived"])
            if _total(known) == now["rows"] or counted == ranges:
                self._versions = known
                return known
            depth *= 4


def _total(versions: Versions) -> int:
    return sum(own.rows for own in versions.values())


def _ranges_after(tables: Transaction, last: int) -> list[int]:
    """Return where the ranges begin that the rows of the last one overflow into."""
    found: list[int] = tables.columns(
        "SELECT min(saved_in) AS start FROM ("
        "  SELECT saved_in, sum(count(*)) OVER (ORDER BY saved_in) - count(*) AS earlier"
        f"  FROM {_TIMED_ROWS} WHERE saved_in >= {last:d} GROUP BY saved_in)"
        f" WHERE earlier >= {RANGE_ROWS} GROUP BY earlier // {RANGE_ROWS} ORDER BY start"
    )["start"]
    return found


def _count(tables: Transaction, ranges: list[int], outlived: int | None) -> Versions:
    """Count the rows in these ranges, which are the last ones."""
    found = tables.rows(
        "SELECT hour, start, sum(rows)::BIGINT AS rows, max(saved_in) AS last_saved,"
        " min(first) AS first, max(latest) AS latest FROM ("
        f"  SELECT {HOUR} AS hour, saved_in, count(*) AS rows, min(started_at) AS first,"
        f"  max(started_at) AS latest FROM {_TIMED_ROWS} WHERE saved_in >= {ranges[0]:d}"
        "  GROUP BY ALL) ASOF JOIN unnest(?::BIGINT[]) ranges(start) ON saved_in >= start"
        " GROUP BY hour, start",
        ranges,
    )
    return {
        Part(row["hour"], row["start"]): Version(
            outlived, row["rows"], row["last_saved"], row["first"] and (row["first"], row["latest"])
        )
        for row in found
    }
