"""Divides transcripts and grades by the hour of their start, and tells which hours changed."""

from collections.abc import Container, Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

from afterrun.store.database import Transaction, Versions

UNTIMED = -1
"""The hour of the transcripts that have no time."""
HOUR = f"coalesce(epoch_us(started_at) // {3600 * 10**6}, {UNTIMED})"
"""SQL for a row's hour, counted from the epoch."""
EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_RANGES = 16

_TIMED_ROWS = (
    "(SELECT started_at, saved_in FROM internal.transcripts"
    " UNION ALL SELECT started_at, saved_in FROM internal.grades)"
)
_CHANGES = f"""SELECT
    (SELECT count(*) FROM internal.transcripts) + (SELECT count(*) FROM internal.grades) AS rows,
    (SELECT bit_xor(hash(id)) FROM internal.outlived) AS outlived,
    ARRAY(SELECT DISTINCT {HOUR} FROM {_TIMED_ROWS} WHERE saved_in > ?::BIGINT) AS hours"""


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

    It is a few ranges, by which a scan skips the rest, so it may cover some other `hours` too.
    """
    timed = sorted(hour for hour in hours if hour != UNTIMED)
    places = [at for at, hour in enumerate(timed) if hour in chosen]
    gaps = [(one, other) for one, other in pairwise(places) if other - one > 1]
    widest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[: _MAX_RANGES - 1]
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


class FileHours:
    """The number of a file's transcripts and grades in each hour, and the last to be saved.

    Rows are only added, under a higher number than any before, and deleted. So an hour for which
    these two figures are the same has the same rows.
    """

    def __init__(self) -> None:
        self._figures: dict[int, tuple[int, int]] = {}

    def versions(self, tables: Transaction) -> Versions:
        """Return each hour's version. The transaction must not have read anything yet."""
        figures = self._figures  # These are then from no later a moment than the one it sees.
        seen = max((last for _, last in figures.values()), default=None)
        [now] = tables.rows(_CHANGES, seen)
        if added := set(now["hours"]):
            figures = figures | _count(tables, covering(added, {*added, *figures})[0])
        if (
            sum(rows for rows, _ in figures.values()) != now["rows"]
        ):  # Rows were lost, or never seen.
            figures = _count(tables, "true")
        self._figures = figures
        return {hour: (own, now["outlived"]) for hour, own in figures.items()}


def _count(tables: Transaction, where: str) -> dict[int, tuple[int, int]]:
    found = tables.rows(
        f"SELECT {HOUR} AS hour, count(*) AS rows, max(saved_in) AS last FROM {_TIMED_ROWS}"
        f" WHERE {where} GROUP BY ALL"
    )
    return {row["hour"]: (row["rows"], row["last"]) for row in found}
