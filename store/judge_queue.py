"""The transcripts that wait for a judge, what judges have answered, and what that cost."""

from dataclasses import dataclass
from datetime import date

from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript
from afterrun.store.database import ANY_NUMBER, ANY_OF, Database, Transaction
from afterrun.store.grades import GradeStore


@dataclass(frozen=True)
class Job:
    transcript_id: str
    grader: str
    queued_ns: int
    """Tells it from every other job."""
    attempts: int


@dataclass(frozen=True)
class Spending:
    usd: float = 0
    """Of the calls that have a price."""
    calls: int = 0

    def __add__(self, more: "Spending") -> "Spending":
        return Spending(self.usd + more.usd, self.calls + more.calls)


@dataclass(frozen=True)
class Finished:
    job: Job
    transcript: Transcript
    grade: Grade
    digest: str | None = None
    """Of the question, if its answer is worth keeping."""


class JudgeQueue:
    def __init__(self, database: Database, grades: GradeStore) -> None:
        self._database = database
        self._grades = grades

    def next(self, limit: int) -> list[Job]:
        """So many of each grader's. The newest first, so that a backlog does not hide today."""
        order = "ORDER BY attempts, queued_ns DESC"
        query = f"FROM internal.judge_queue QUALIFY row_number() OVER (PARTITION BY grader {order})"
        return [Job(**row) for row in self._database.rows(f"{query} <= ? {order}", limit)]

    def waiting(self, until_ns: int | None) -> tuple[dict[str, int], int]:
        """How many of those queued by then are left for each grader, and when the latest was."""
        found = self._database.rows(
            "SELECT grader, count(*) AS count, max(queued_ns) AS latest FROM internal.judge_queue"
            " WHERE $1::UBIGINT IS NULL OR queued_ns <= $1 GROUP BY grader ORDER BY grader",
            until_ns,
        )
        counts = {row["grader"]: row["count"] for row in found}
        return counts, max((row["latest"] for row in found), default=0)

    def answers(self, digests: list[str]) -> dict[str, Grade]:
        found = self._database.rows(f"FROM internal.judge_cache WHERE digest {ANY_OF}", digests)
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
        finished: list[Finished],
        failed: list[Job],
        dropped: list[Job],
        cost: Spending,
        day: date,
    ) -> None:
        """A job that was queued again or forgotten meanwhile is left as it now is."""
        with self._database.writing() as tables:
            taken = _take(tables, [*(one.job for one in finished), *failed, *dropped])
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


def _take(tables: Transaction, jobs: list[Job]) -> set[int]:
    query = f"SELECT queued_ns FROM internal.judge_queue WHERE queued_ns {ANY_NUMBER}"
    found = tables.columns(query, [job.queued_ns for job in jobs])["queued_ns"]
    tables.delete("judge_queue", "queued_ns", found)
    return set(found)
