"""Everything that a command can ask of the store, whichever process holds the file."""

import base64
from dataclasses import dataclass

import pyarrow

from afterrun.model.grading import Grade, Graded
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.model.trials import Trial
from afterrun.project import Project
from afterrun.replay.learn import CONVERSATIONS_PER_TOOL
from afterrun.replay.live import live_outcome
from afterrun.service.live_setup import LiveSetup
from afterrun.service.pipeline import Pipeline
from afterrun.store.database import Database
from afterrun.store.spans import SpanStore
from afterrun.store.transcripts import FailureGroup, TranscriptStore, TrialRecord
from afterrun.store.user_sql import run_query


@dataclass
class Explanation:
    transcript: Transcript
    outcome: OutcomeSummary
    grades: list[Grade]
    trial: TrialRecord | None


class Service:
    """A server offers each public method to commands, as JSON shaped by its annotations."""

    def __init__(self, project: Project, database: Database) -> None:
        self.database = database
        self.setup = LiveSetup(project)
        self._spans = SpanStore(database)
        self._transcripts = TranscriptStore(database)
        self.pipeline = Pipeline(self._spans, self._transcripts, self.setup)

    def ping(self) -> None:
        pass

    def check_setup(self) -> list[str]:
        """The names of the live graders. Raises if the project's files are broken."""
        return [grader.name for grader in self.setup.current().graders]

    def ingest(self, batch: Batch) -> int:
        return self.pipeline.ingest(batch)

    def finish(self, trace_ids: list[str], again: bool = False) -> dict[str, int]:
        return self.pipeline.finish(trace_ids, again)

    def trace_ids(self) -> list[str]:
        return self._spans.trace_ids()

    def failures(self, limit: int) -> list[FailureGroup]:
        return self._transcripts.failures(limit)

    def live_counts(self) -> dict[str, int]:
        return self._transcripts.live_counts()

    def find(self, prefix: str) -> Graded:
        return self._transcripts.load(self._transcripts.resolve(prefix))

    def explain(self, prefix: str) -> Explanation:
        found = self.find(prefix)
        trial, outcome = self._transcripts.trial(found.transcript.id) or (None, None)
        if outcome is None:
            outcome = OutcomeSummary.of(live_outcome(found.transcript, self.setup.current().rules))
        return Explanation(found.transcript, outcome, found.grades, trial)

    def evidence(self, service: str | None) -> list[Transcript]:
        """What tool rules are learned from: of one service, or of all."""
        return self._transcripts.latest_using_each_tool(service, CONVERSATIONS_PER_TOOL)

    def tools_by_service(self) -> list[tuple[str | None, list[str]]]:
        return self._transcripts.tools_by_service()

    def save_trials(self, run_id: str, trials: list[Trial]) -> None:
        self._transcripts.save_trials(run_id, trials)

    def query(self, sql: str) -> str:
        """Arrow's stream format in base64, which keeps the columns' types. See `as_table`."""
        table = run_query(self.database, sql)
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        return base64.b64encode(stream.getvalue()).decode()


def as_table(answer: str) -> pyarrow.Table:
    return pyarrow.ipc.open_stream(base64.b64decode(answer)).read_all()
