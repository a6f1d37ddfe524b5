"""What commands can ask about grades. It is part of the Service."""

import re
import time
from dataclasses import dataclass
from datetime import datetime

from afterrun.errors import AfterrunError
from afterrun.model.grading import Feedback, label_name
from afterrun.pipeline.judge_scheduler import Desk, JudgeStatus
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.service import calibration
from afterrun.service.calibration import Calibration
from afterrun.service.label_file import Label
from afterrun.service.trends import Trend, trends_of
from afterrun.store import labels
from afterrun.store.database import Database
from afterrun.store.grades import GradeStore
from afterrun.store.search import FailureGroup, failure_groups
from afterrun.store.summaries import TrendQuery


@dataclass
class Labelled:
    recorded: int
    problems: list[str]


class GradeOperations:
    def __init__(self, database: Database, setup: LiveSetup) -> None:
        self.database = database
        self.setup = setup
        self.grades = GradeStore(database)
        self.judge_desk = Desk(database, self.grades, setup)

    def failures(
        self,
        limit: int,
        tasks: dict[str, list[str]] | None = None,
        service: str | None = None,
        since: datetime | None = None,
    ) -> list[FailureGroup]:
        """`tasks` names those that were made for each cause."""
        return failure_groups(self.database, limit, tasks or {}, service, since)

    def trends(self, chosen: TrendQuery) -> list[Trend]:
        return trends_of(self.database, chosen)

    def judging(self, until_ns: int | None = None) -> JudgeStatus:
        return self.judge_desk.status(until_ns)

    def calibrate(
        self, grader: str, against: str | None, by_verdict: bool | None = None
    ) -> Calibration:
        return calibration.calibrate(self.database, grader, against, by_verdict)

    def label_counts(self) -> list[labels.LabelCount]:
        return labels.counts_by_grader(self.database)

    def next_to_label(self, grader: str | None, count: int) -> list[str]:
        return calibration.next_to_label(self.database, grader, count)

    def label(self, given: list[Label]) -> Labelled:
        """Records those that are sound."""
        ids = labels.ids_starting_with(self.database, [label.transcript for label in given])
        graders = {name: self._grader_problem(name) for name in {one.grader for one in given}}
        by_target: dict[tuple[str, str], list[Label]] = {}
        problems, feedback, redact = [], [], self.setup.redactor().value
        for label in given:
            found = ids.get(label.transcript, [])
            if problem := graders[label.grader] or _id_problem(label.transcript, found):
                problems.append(label.place + problem)
            else:
                by_target.setdefault((found[0], label_name(label.grader)), []).append(label)
        for (target, name), [*earlier, last] in by_target.items():
            if other := next((one for one in earlier if one.verdict != last.verdict), None):
                problems.append(
                    f"{last.place}{target} is labelled {last.verdict} here and {other.verdict} at "
                    f"{other.place.removesuffix(': ')}. Keep one."
                )
            else:
                note = redact(last.note[:10_000]) or f"labelled {last.verdict}"
                feedback.append(Feedback(target, name, last.verdict, note, time.time_ns()))
        self.grades.add_feedback(feedback)
        return Labelled(len(feedback), problems)

    def _grader_problem(self, name: str | None) -> str | None:
        try:
            if name and all(grader.name != name for grader in self.setup.last_good().graders):
                calibration.version_of(self.database, name)
        except AfterrunError as problem:
            return str(problem)
        return None


def _id_problem(prefix: str, found: list[str]) -> str | None:
    if len(found) > 1:
        return f"{prefix!r} is the start of several ids, such as {' and '.join(found)}. Give more."
    if found:
        return None
    if re.fullmatch(r"\d[.,]?\d*E\+\d+", prefix, re.IGNORECASE):
        return f"a spreadsheet has turned this id into the number {prefix}. Format ids as text."
    return f"no transcript's id starts with {prefix[:80]!r}. Check it with `afterrun show`."
