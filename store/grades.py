"""Stores grades and their history, feedback, and the queue of grades that judges still owe.

Feedback is a verdict given elsewhere, such as a label or an evaluation event.
"""

import time
from collections.abc import Callable, Set
from dataclasses import asdict, dataclass
from datetime import date

from afterrun.model.grading import Feedback, Grade
from afterrun.model.transcript import Transcript
from afterrun.store.database import Above, Database, Transaction
from afterrun.store.rows import Row, TranscriptRows, grade_row, transcript_in

# The `seq` of every grade that came from feedback. Graders' own grades sort before it.
FEEDBACK_SEQ = 100_000


class GradeStore:
    """Keeps each transcript's current grades, and moves those they replace to `past_grades`."""

    def __init__(self, database: Database, clock: Callable[[], int] = time.time_ns) -> None:
        self._database = database
        self._clock = clock
        self._last_ns = 0

    def replace_all(
        self, tables: Transaction, items: list[TranscriptRows], were_stored: bool
    ) -> None:
        """Replace all the grades of these transcripts, and queue the judges that they wait for.

        A judge's old grade stays until its new one comes.
        """
        transcripts = [item.transcript for item in items]
        awaited = [(item.transcript["id"], name) for item in items for name in item.awaited]
        new = [row for item in items for row in item.grades]
        new += _feedback_rows(tables, transcripts, {*map(_key, new), *awaited})
        ids, kept = [transcript["id"] for transcript in transcripts] * were_stored, set(awaited)
        starts = {transcript["id"]: transcript["started_at"] for transcript in transcripts}
        self._put(tables, ids, new, lambda row: _key(row) not in kept, starts)
        tables.delete("judge_queue", "transcript_id", ids)
        jobs = [
            {"transcript_id": transcript_id, "grader": name, "queued_ns": self._next_timestamp()}
            for transcript_id, name in awaited
        ]
        tables.insert("judge_queue", jobs)

    def replace_some(self, tables: Transaction, grades: list[tuple[Transcript, Grade]]) -> None:
        """Replace only these grades, and keep the transcripts' others."""
        new = [grade_row(transcript, grade, FEEDBACK_SEQ - 1) for transcript, grade in grades]
        keys = set(map(_key, new))
        self._put(tables, list({key[0] for key in keys}), new, lambda row: _key(row) in keys)

    def add_feedback(self, feedback: list[Feedback], to_be_saved: Set[str] = frozenset()) -> None:
        """Store feedback in place of what the same traces carried before, and update the grades.

        Feedback on a transcript that is not stored yet takes effect when the transcript is saved,
        and so does that on those which are `to_be_saved` next.
        """
        if not feedback:
            return
        with self._database.writing() as tables:
            origins = list({one.origin for one in feedback if one.origin})
            tables.delete("feedback", "origin", origins)
            tables.insert(
                "feedback",
                [asdict(one) | {"stored_ns": self._next_timestamp()} for one in feedback],
            )
            if not (targets := list({one.target for one in feedback} - to_be_saved)):
                return
            answering = tables.columns(
                "SELECT id FROM (SELECT id, unnest(response_ids) AS response"
                f" FROM internal.transcripts) WHERE response {tables.in_list.texts}",
                targets,
                among=targets,
            )
            columns = "id, response_ids, unpacked(document) AS document"
            named = targets + answering["id"]
            found = tables.fetch(columns, "transcripts", "id", named).to_pylist()
            ids = [row["id"] for row in found]
            query = f"FROM internal.grades WHERE seq < ? AND transcript_id {tables.in_list.texts}"
            taken = set(map(_key, tables.rows(query, FEEDBACK_SEQ, ids, among=ids)))
            new = _feedback_rows(tables, found, taken)
            self._put(tables, ids, new, lambda row: row["seq"] == FEEDBACK_SEQ)

    def with_only_new_feedback(self, first_batches: dict[str, int]) -> set[str]:
        """Return the traces that received only evaluation events, each from its given batch on."""
        if not first_batches:
            return set()
        found = self._database.rows(
            "SELECT trace_id, max(batch) AS batch FROM internal.arrivals"
            " WHERE NOT is_feedback AND batch >= ?"
            f" AND trace_id {self._database.in_list.texts} GROUP BY ALL",
            *(min(first_batches.values()), list(first_batches)),
            among=first_batches,
        )
        return first_batches.keys() - {
            row["trace_id"] for row in found if row["batch"] >= first_batches[row["trace_id"]]
        }

    def since(self, graded_ns: int, limit: int) -> list[Row]:
        """Return live grades made after this time, in order, each with its trace's first span."""
        with self._database.reading() as tables:
            grades = tables.rows(
                "FROM internal.grades WHERE source = 'live' AND graded_ns > ?::UBIGINT AND seq < ?"
                " ORDER BY graded_ns LIMIT ?",
                *(graded_ns, FEEDBACK_SEQ, limit),
                among=Above("graded_ns", graded_ns),
            )
            if not (ids := list({grade["transcript_id"] for grade in grades})):
                return []
            found = tables.columns(
                "SELECT trace_id, min_by(span_id, (parent_span_id IS NOT NULL, start_ns))"
                f" FROM internal.spans WHERE trace_id {tables.in_list.texts} GROUP BY ALL",
                ids,
                among=ids,
            )
        spans = dict(zip(*found.values(), strict=True))
        return [grade | {"span_id": spans.get(grade["transcript_id"])} for grade in grades]

    def _put(
        self,
        tables: Transaction,
        ids: list[str],
        new: list[Row],
        is_replaced: Callable[[Row], bool],
        starts: Row | None = None,
    ) -> None:
        """Insert new grades, and move the old ones that `is_replaced` selects to the history.

        `ids` names the transcripts that may have grades already. A grade whose version and verdict
        did not change keeps its time, and adds nothing to the history. Readers look for a grade at
        its transcript's time, so those that stay move to the times in `starts`.
        """
        query = f"FROM internal.grades WHERE transcript_id {tables.in_list.texts}"
        old = tables.rows(query, ids, among=ids) if ids else []
        replaced = {_key(row): row for row in old if is_replaced(row)}
        for row in new:
            before = replaced.get(_key(row))
            if before and all(before[c] == row[c] for c in ("grader_version", "verdict")):
                row["graded_ns"] = replaced.pop(_key(row))["graded_ns"]
            else:
                row["graded_ns"] = self._next_timestamp()
        tables.delete("grades", "transcript_id", ids)
        # In a lake, an earlier try may have been cut short between the two tables.
        tables.delete("past_grades", "graded_ns", [row["graded_ns"] for row in replaced.values()])
        tables.insert("past_grades", list(replaced.values()))
        kept = [row for row in old if not is_replaced(row)]
        if starts:
            kept = [row | {"started_at": starts[row["transcript_id"]]} for row in kept]
        tables.insert("grades", new + kept)

    def _next_timestamp(self) -> int:
        """Return a unique time in nanoseconds.

        It is called under the write lock, so each is later than any committed before.
        """
        self._last_ns = max(self._clock(), self._last_ns + 1)
        return self._last_ns


def _key(row: Row) -> tuple[str, str]:
    return row["transcript_id"], row["grader"]


def _feedback_rows(
    tables: Transaction, transcripts: list[Row], taken: set[tuple[str, str]]
) -> list[Row]:
    """Make grade rows from the latest feedback under each name that no grader has `taken`."""
    targets = {target: t for t in transcripts for target in (*t["response_ids"], t["id"])}
    query = (
        f"FROM internal.feedback WHERE target {tables.in_list.texts} ORDER BY given_ns, stored_ns"
    )
    latest = {}
    for given in tables.rows(query, list(targets), among=targets) if targets else ():
        name, version = given["grader"], given["version"]
        grade = Grade(
            given["verdict"], given["reason"], grader=name, version=version, layer="outcome"
        )
        target = transcript_in(targets[given["target"]])
        row = grade_row(target, grade, FEEDBACK_SEQ)
        score = row["score"] if given["score"] is None else given["score"]
        latest[_key(row)] = row | {"score": score, "origin": given["origin"]}
    return [row for key, row in latest.items() if key not in taken]


@dataclass(frozen=True)
class JudgeJob:
    """A transcript that waits for one judge."""

    transcript_id: str
    grader: str
    queued_ns: int
    """When the job was queued. No two jobs have the same time, so it also serves as an id."""
    attempts: int


@dataclass(frozen=True)
class Spending:
    """What calls to judges have cost."""

    usd: float = 0
    """The cost of the calls whose price is known."""
    calls: int = 0

    def __add__(self, more: "Spending") -> "Spending":
        return Spending(self.usd + more.usd, self.calls + more.calls)


@dataclass(frozen=True)
class FinishedJob:
    """A job together with the grade that it produced."""

    job: JudgeJob
    transcript: Transcript
    grade: Grade
    digest: str | None = None
    """The digest of the question put to the judge, if the answer should be cached."""


class JudgeQueue:
    """Stores the jobs that wait for judges, the judges' cached answers, and their cost."""

    def __init__(self, database: Database, grades: GradeStore) -> None:
        self._database = database
        self._grades = grades

    def next(self, limit: int) -> list[JudgeJob]:
        """Return up to `limit` jobs for each grader, those with the fewest attempts first.

        Among those the newest come first, so that a backlog does not hide today's failures.
        """
        order = "ORDER BY attempts, queued_ns DESC"
        query = f"FROM internal.judge_queue QUALIFY row_number() OVER (PARTITION BY grader {order})"
        return [JudgeJob(**row) for row in self._database.rows(f"{query} <= ? {order}", limit)]

    def waiting(self, until_ns: int | None) -> tuple[dict[str, int], int]:
        """Count by grader the jobs queued up to this time, and return the latest one's time too."""
        found = self._database.rows(
            "SELECT grader, count(*) AS count, max(queued_ns) AS latest FROM internal.judge_queue"
            " WHERE $1::UBIGINT IS NULL OR queued_ns <= $1 GROUP BY grader ORDER BY grader",
            until_ns,
        )
        counts = {row["grader"]: row["count"] for row in found}
        return counts, max((row["latest"] for row in found), default=0)

    def answers(self, digests: list[str]) -> dict[str, Grade]:
        """Return the cached answers to the questions with these digests."""
        found = self._database.rows(
            f"FROM internal.judge_cache WHERE digest {self._database.in_list.texts}",
            digests,
            among=digests,
        )
        return {row["digest"]: Grade(row["verdict"], row["reason"]) for row in found}

    def spent(self, day: date) -> Spending:
        [found] = self._database.rows(
            "SELECT coalesce(sum(usd), 0) AS usd, coalesce(sum(calls), 0)::BIGINT AS calls"
            " FROM internal.judge_spending WHERE day = ?",
            day,
        )
        return Spending(**found)

    def update(
        self,
        finished: list[FinishedJob],
        failed: list[JudgeJob],
        dropped: list[JudgeJob],
        cost: Spending,
        day: date,
    ) -> None:
        """Store finished jobs' grades, requeue failed jobs, remove dropped ones and add the cost.

        A job that was queued again or forgotten in the meantime is left alone.
        """
        with self._database.writing() as tables:
            taken = _dequeue(tables, [*(one.job for one in finished), *failed, *dropped])
            finished = [one for one in finished if one.job.queued_ns in taken]
            self._grades.replace_some(tables, [(one.transcript, one.grade) for one in finished])
            answers = [
                {
                    "digest": one.digest,
                    "transcript_id": one.job.transcript_id,
                    "verdict": one.grade.verdict,
                    "reason": one.grade.reason,
                }
                for one in finished
                if one.digest
            ]
            tables.insert("judge_cache", answers)
            again = [vars(j) | {"attempts": j.attempts + 1} for j in failed if j.queued_ns in taken]
            tables.insert("judge_queue", again)
            if cost != Spending():
                tables.insert("judge_spending", [{"day": day, **vars(cost)}])


def _dequeue(tables: Transaction, jobs: list[JudgeJob]) -> set[int]:
    """Remove these jobs from the queue, and return the `queued_ns` of those that were in it."""
    query = f"SELECT queued_ns FROM internal.judge_queue WHERE queued_ns {tables.in_list.numbers}"
    found = tables.columns(query, [job.queued_ns for job in jobs])["queued_ns"]
    tables.delete("judge_queue", "queued_ns", found)
    return set(found)
