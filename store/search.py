"""Finds transcripts by their fields, grades and text, and groups live failures by cause."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from afterrun.errors import AfterrunError
from afterrun.model.grading import Grade
from afterrun.store import totals
from afterrun.store.database import Among, Database, Transaction
from afterrun.store.hours import EPOCH, HOUR, literal
from afterrun.store.reach import Stretch, around, cheaper, counts_by_hour
from afterrun.store.rows import Row
from afterrun.store.summaries import STORED_GRADES, STORED_TRANSCRIPTS
from afterrun.store.text_search import Spellings, text_condition
from afterrun.store.totals import Hourly

REACH = 20_000
"""How many transcripts a search for text reads at first. A store this small is read whole."""
GROWTH = 8
"""How many times as many it reads at each further try."""
_MAX_KEYS = 200_000
_END_OF_TIME = datetime(9999, 1, 1, tzinfo=UTC)

_MAX_CHOICES = 200
CHOICES = ("service", "grader", "tool", "harness")
_SHOWN_CHARACTERS = 300

_RECENT_FAILURE = timedelta(days=7)


@dataclass(frozen=True)
class Search:
    """The conditions of a search, all of which must hold.

    `grader`, `verdict` and `cause` must hold for one and the same grade.
    """

    text: str | None = None
    source: str | None = None
    service: str | None = None
    harness: str | None = None
    tool: str | None = None
    grader: str | None = None
    verdict: str | None = None
    cause: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    topic: str | None = None
    sort: str | None = None
    """With "suspicion", the most suspicious come first, and otherwise the newest."""


@dataclass
class TranscriptSummary:
    """One transcript in a list of results, with its texts shortened."""

    id: str
    source: str
    service: str | None
    started_at: datetime | None
    duration_ms: float | None
    cost_usd: float | None
    input: str | None
    final_message: str | None
    session_id: str | None
    user_id: str | None
    grades: list[Grade]
    sought: Grade | None = None
    """The grade by which the search found it, if the search asks for a certain one."""
    suspicion: float | None = None
    task: str | None = None
    status: str | None = None
    """The trial's status. Like `task`, it is None for a live transcript."""


@dataclass
class SearchResults:
    transcripts: list[TranscriptSummary]
    total: int
    """How many match in the stretch that was read."""
    skipped: int
    """How many of the total come before this page."""
    cursors: dict[str, str]
    """Each transcript's place in the order, which holds however many more arrive."""
    read: Stretch
    reach: int
    """How many transcripts on either side of the page's start the stretch could hold."""
    stored: int
    """How many transcripts there are, whether they match or not."""


def find(
    database: Database,
    search: Search,
    skip: int,
    limit: int,
    after: str | None = None,
    before: str | None = None,
    spellings: Spellings = lambda text: [text],
    reach: int | None = None,
    stops_early: bool = False,
) -> SearchResults:
    """Return one page of the matching transcripts, which starts `after` or ends `before` a cursor.

    It reads `reach` transcripts, and then more and more until it has a match beyond the page or has
    read all. With `stops_early` it does not go on, so the page may be short of matches that exist.
    """
    cursor = _parse_cursor(before or after)
    counts, times = counts_by_hour(database), _times(search)
    stored = sum(counts.values())
    reach = reach or (REACH if search.text or stored <= REACH else 1 + REACH // GROWTH)
    start = cursor.time if cursor else _END_OF_TIME
    start = min(start, search.until or start)
    while True:
        # Suspicion is not in order of time, and topics are worked out for the whole store at once.
        is_whole = search.sort == "suspicion" or search.topic
        read = Stretch() if is_whole else around(database, counts, start, reach, times)
        if stops_early and not (is_whole or cursor or skip) and stored > 2 * reach:
            read = cheaper(database, read, reach, times)
        within = " AND ".join([*times, *read.conditions]) or "true"
        with database.reading() as tables:
            conditions = _conditions(database, search, spellings, within)
            is_narrow = database.lake_url and not read.is_whole and reach <= _MAX_KEYS
            ids = f"SELECT id FROM internal.transcripts WHERE {within}"
            among = tables.columns(ids)["id"] if is_narrow else None
            found = _page(tables, search, conditions, cursor, bool(before), skip, limit, among)
            is_at_end = not (read.before if before else read.after)
            if found["rest"] > skip + limit or is_at_end or stops_early:
                page, skipped = found["page"], found["total"] - found["rest"] + skip
                if before:
                    page, skipped = page[::-1], found["rest"] - skip - len(page)
                cursors = {one["id"]: f"{one['rank']}_{one['age']}_{one['id']}" for one in page}
                listed = _summaries(tables, list(cursors), search, _narrowed(within, page))
                return SearchResults(listed, found["total"], skipped, cursors, read, reach, stored)
        reach *= GROWTH


def _narrowed(within: str, page: list[Row]) -> str:
    """Add the page's own times to a condition, so that a scan decompresses little but its rows."""
    ages = [one["age"] for one in page]
    if not ages or max(ages) > 0:
        return within
    first, last = (literal(EPOCH - timedelta(microseconds=pick(ages))) for pick in (max, min))
    return f"{within} AND started_at BETWEEN {first} AND {last}"


class _Cursor(NamedTuple):
    rank: float
    age: int
    id: str

    @property
    def time(self) -> datetime:
        return EPOCH + min(timedelta(microseconds=max(-self.age, -1)), _END_OF_TIME - EPOCH)


def _page(
    tables: Transaction,
    search: Search,
    conditions: dict[str, list[object]],
    cursor: _Cursor | None,
    is_backwards: bool,
    skip: int,
    limit: int,
    among: Among,
) -> Row:
    """Return the `total` of matches, how many of them `rest` beyond the cursor, and the `page`."""
    where = " AND ".join(conditions)
    rank, joined = "0", ""
    if search.sort == "suspicion":
        rank = "coalesce(-suspicion, 1)"
        joined = "LEFT JOIN internal.suspicions ON id = transcript_id"
    beyond, order = "true", "rank, age, id"
    if cursor:
        beyond = f"(rank, age, id) {'<' if is_backwards else '>'} (?::DOUBLE, ?::BIGINT, ?)"
        order = "rank DESC, age DESC, id DESC" if is_backwards else order
    # The transcripts' own columns are quicker to scan again than to keep.
    keeping = "MATERIALIZED" if joined or "SELECT" in where else "NOT MATERIALIZED"
    [found] = tables.rows(
        f"WITH hits AS {keeping} ("
        f"  SELECT {rank}::DOUBLE AS rank, coalesce(-epoch_us(started_at), 1) AS age, id"
        f"  FROM internal.transcripts {joined} WHERE {where}),"
        f" rest AS NOT MATERIALIZED (FROM hits WHERE {beyond})"
        " SELECT (SELECT count(*) FROM hits) AS total, (SELECT count(*) FROM rest) AS rest,"
        f" ARRAY(SELECT rest FROM rest ORDER BY {order} LIMIT {limit:d} OFFSET {skip:d}) AS page",
        *(value for values in conditions.values() for value in values),
        *(cursor or ()),
        among=among,
    )
    return found


def _parse_cursor(cursor: str | None) -> _Cursor | None:
    if cursor is None:
        return None
    if parts := re.fullmatch(r"(?s)(-?\d\.?\d*(?:e-\d+)?)_(-?\d{1,18})_(.*)", cursor):
        return _Cursor(float(parts[1]), int(parts[2]), parts[3])
    raise AfterrunError("the address names no place in the list. Start the search again.")


def commonest(database: Database, what: str) -> list[str]:
    """Return the commonest values of one of the CHOICES, in alphabetical order."""
    query = (
        f"SELECT {what} AS value FROM hourly WHERE value IS NOT NULL"
        f" GROUP BY ALL ORDER BY sum(count) DESC, value LIMIT {_MAX_CHOICES}"
    )
    if what != "tool":
        rows = totals.rows(
            database, STORED_GRADES if what == "grader" else STORED_TRANSCRIPTS, query
        )
    elif database.lake_url:  # To find one hour's calls, a lake would read the ids of all.
        calls = "SELECT name AS tool, 1 AS count FROM internal.tool_calls"
        rows = database.rows(f"WITH hourly AS ({calls}) {query}")
    else:
        hourly = Hourly(
            f"SELECT {HOUR} AS hour, name AS tool, count(*) AS count FROM internal.tool_calls"
            " JOIN internal.transcripts USING (saved_in) WHERE {hours} AND id = transcript_id"
            " GROUP BY ALL"
        )
        rows = totals.rows(database, hourly, query)
    return sorted(row["value"] for row in rows)


def _times(search: Search) -> list[str]:
    bounds = {">=": search.since, "<": search.until}
    return [f"started_at {side} {literal(time)}" for side, time in bounds.items() if time]


def _conditions(
    database: Database, search: Search, spellings: Spellings, within: str
) -> dict[str, list[object]]:
    """Return the search's SQL conditions, each mapped to its parameters.

    `within` is the condition on the time, which each table is given so that it can skip the rest.
    """
    saved = within if within == "true" else database.saved_with.format(within)
    calls = f"SELECT transcript_id FROM internal.tool_calls WHERE {saved}"
    plain = {
        "source = ?": search.source,
        "service = ?": search.service,
        "harness = ?": search.harness,
        f"id IN ({calls} AND name = ?)": search.tool,
        "id IN (SELECT transcript_id FROM topic_runs WHERE topic_id = ?)": search.topic,
    }
    conditions: dict[str, list[object]] = {within: []}
    conditions |= {test: [value] for test, value in plain.items() if value}
    if given := _grade_conditions(search):
        where = " AND ".join([within, *given])
        graded = f"id IN (SELECT transcript_id FROM internal.grades WHERE {where})"
        values: list[object] = list(given.values())
        # A trial can fail with no failed grade, by a crash or an imported reward.
        if search.verdict == "fail" and len(given) == 1:
            graded += " OR id IN (SELECT transcript_id FROM internal.trials WHERE status = 'fail')"
        conditions[f"({graded})"] = values
    if search.text and search.text.strip():
        said = text_condition(search.text, spellings, saved)
        conditions[said.sql] = said.parameters
    return conditions


def _grade_conditions(search: Search) -> dict[str, str]:
    of_grade = {name: getattr(search, name) for name in ("grader", "verdict", "cause")}
    return {f"{name} = ?": value for name, value in of_grade.items() if value}


def summaries(database: Database, ids: list[str], search: Search) -> list[TranscriptSummary]:
    """Summarise these transcripts, in this order, as results of this search."""
    with database.reading() as tables:
        return _summaries(tables, ids, search, "true")


def _summaries(
    tables: Transaction, ids: list[str], search: Search, within: str
) -> list[TranscriptSummary]:
    if not ids:
        return []
    among = f"IN ({', '.join('?' * len(ids))})"
    read = partial(tables.rows, among=ids)
    columns = (
        "id, source, service, started_at, duration_ms, cost_usd, session_id, user_id,"
        f" left(input, {_SHOWN_CHARACTERS}) AS input,"
        f" left(final_message, {_SHOWN_CHARACTERS}) AS final_message"
    )
    rows = tables.fetch(columns, "transcripts", "id", ids, within).to_pylist()
    listed = {row["id"]: TranscriptSummary(**row, grades=[]) for row in rows}
    query = f"SELECT transcript_id, suspicion FROM internal.suspicions WHERE transcript_id {among}"
    for row in read(query, *ids):
        if owner := listed.get(row["transcript_id"]):
            owner.suspicion = row["suspicion"]
    is_certain = search.grader or search.cause or search.verdict in ("unknown", "error")
    sought = _grade_conditions(search) if is_certain else {}
    for row in read(
        f"SELECT transcript_id, grader, verdict, left(reason, {_SHOWN_CHARACTERS}) AS reason, step,"
        f" {' AND '.join(sought) or 'false'} AS is_sought"
        f" FROM internal.grades WHERE {within} AND transcript_id {among} ORDER BY seq, grader",
        *sought.values(),
        *ids,
    ):
        if owner := listed.get(row.pop("transcript_id")):
            is_sought = row.pop("is_sought")
            owner.grades.append(grade := Grade(**row))
            owner.sought = owner.sought or (grade if is_sought else None)
    query = f"SELECT transcript_id, task_id, status FROM trials WHERE transcript_id {among}"
    for row in read(query, *ids):
        if owner := listed.get(row["transcript_id"]):
            owner.task, owner.status = row["task_id"], row["status"]
    return [listed[one] for one in ids if one in listed]


@dataclass
class FailureGroup:
    """The live failures that share one cause."""

    id: str
    service: str | None
    grader: str
    layer: str | None
    tool: str | None
    error: str | None
    path: list[str]
    """The commonest sequence of tool calls among these failures."""
    count: int
    first_seen: datetime
    last_seen: datetime
    reason: str
    """The reason given for the latest failure."""
    transcripts: list[str]
    """The ids of the latest failed transcripts, newest first."""
    tasks: list[str]
    fixed_by: str | None = None
    """The last of the group's tasks to start passing."""
    fixed_at: datetime | None = None
    came_back: bool = False


def failure_groups(
    database: Database,
    limit: int,
    tasks: Mapping[str, list[str]],
    service: str | None = None,
    since: datetime | None = None,
) -> list[FailureGroup]:
    """Group live failures by cause, the largest group first.

    `limit` is how many transcripts to name in each group. `tasks` maps each cause to the tasks that
    were made for it.
    """
    # The newest that each hour has include the newest of all.
    failures = Hourly(
        f"""
        WITH chosen AS (
            FROM internal.grades WHERE source = 'live' AND verdict = 'fail' AND {{hours}}),
        -- A chat log has no time, and a sender's clock can be ahead.
        arrivals AS (
            SELECT trace_id AS transcript_id, to_timestamp(min(received_at)) AS arrived
            FROM internal.arrivals WHERE trace_id IN (
                SELECT transcript_id FROM chosen
                WHERE coalesce(epoch(started_at) > graded_ns / 1e9, true))
            GROUP BY ALL),
        failed AS (
            SELECT *, least(started_at, arrived) AS seen,
                struct_pack(seen := seen, id := transcript_id) AS place
            FROM chosen LEFT JOIN arrivals USING (transcript_id))
        SELECT {HOUR} AS hour, cause, service, grader, tool, error, path, any_value(layer) AS layer,
            count(*) AS count, min(seen) AS first_seen, max(place, ?) AS newest,
            max_by(reason, place) AS reason
        FROM failed GROUP BY ALL
        """,
        (limit,),
    )
    found = totals.rows(
        database,
        failures,
        """
        WITH by_path AS (
            SELECT *, sum(count) OVER own AS uses, max(newest[1]) OVER own AS last_use
            FROM hourly WHERE $2::VARCHAR IS NULL OR service = $2
            WINDOW own AS (PARTITION BY cause, service, grader, tool, error, path))
        SELECT cause AS id, service, grader, any_value(layer) AS layer, tool, error,
            max_by(path, (uses, last_use)) AS path, sum(count)::BIGINT AS count,
            min(first_seen) AS first_seen, max(newest[1].seen) AS last_seen,
            max_by(reason, newest[1]) AS reason,
            [one.id FOR one IN list_reverse_sort(flatten(list(newest)))[:$1]]
                AS transcripts
        FROM by_path GROUP BY cause, service, grader, tool, error
        ORDER BY count DESC, last_seen DESC, grader, id
        """,
        *(limit, service),
        since=since,
    )
    groups = [FailureGroup(**row, tasks=tasks.get(row["id"], [])) for row in found]
    passes = _passing_since(database, [task for group in groups for task in group.tasks])
    for group in groups:
        if passing := [(passes[task], task) for task in group.tasks if task in passes]:
            group.fixed_at, group.fixed_by = max(passing)
            # A fix ships some time after its task passes, and failures go on until then. So "came
            # back" has to expire once they stop.
            is_recent = datetime.now(UTC) - group.last_seen < _RECENT_FAILURE
            group.came_back = group.last_seen > group.fixed_at and is_recent
    return groups


def _passing_since(database: Database, tasks: list[str]) -> dict[str, datetime]:
    """Return when each task last went from failing to passing, or else when it first passed."""
    if not tasks:
        return {}
    found = database.rows(
        f"""
        WITH runs AS (
            SELECT task_id, max(started_at) AS ended, bool_and(status = 'pass') AS passed
            FROM internal.trials JOIN internal.transcripts ON id = transcript_id
            WHERE NOT recorded AND task_id {database.in_list.texts}
            GROUP BY task_id, run_id HAVING passed OR bool_or(status = 'fail')),
        turns AS (
            FROM runs QUALIFY passed
                AND NOT lag(passed, 1, false) OVER (PARTITION BY task_id ORDER BY ended))
        SELECT task_id, max(ended) AS ended FROM turns WHERE ended IS NOT NULL GROUP BY task_id
        """,
        tasks,
    )
    return {row["task_id"]: row["ended"] for row in found}
