"""What a worker's process does. It never opens the store."""

import faulthandler
import os
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from afterrun.collector.assembly import assemble, has_root
from afterrun.collector.evaluations import has_feedback
from afterrun.collector.importers import chat_log
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.model.grading import Episode, Grade, GradedTranscript
from afterrun.model.transcript import Transcript
from afterrun.pipeline.memory import collect_garbage_rarely
from afterrun.project.settings import Config, Project
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.environment.recorded import live_episode
from afterrun.replay.simulators.records.rules import Rules, rules_version
from afterrun.store.rows import StoredRecords, TranscriptRows

WARM_UP = "--warm-up"
_LOAD_SECONDS = 120
_SLACK_SECONDS = 0.1


@dataclass(frozen=True)
class Snapshot:
    """The project's files as they were last sound, whatever an editor has done to them since."""

    project: Project
    config: YamlFile
    source: bytes
    rules: Rules
    timeout: float

    def graders(self) -> list[Grader]:
        config, rules = self.config.parse(Config), rules_version(self.rules)
        return Catalog(self.project, rules, config, self.source).build(self.config, "live")

    def may_stall(self, grader: Grader) -> bool:
        """With evals/tools.py, working the outcome out runs the user's code too."""
        return grader.may_stall or self.rules.code is not None


def chosen_for(transcript: Transcript, graders: list[Grader]) -> tuple[list[Grader], list[str]]:
    """The graders in code, and the names of the judges."""
    chosen = [grader for grader in graders if grader.options.selects(transcript)]
    judges = [grader.name for grader in chosen if isinstance(grader.check, Judge)]
    return [grader for grader in chosen if grader.name not in judges], judges


class _Deadline:
    """Its timer is in C, so it ends even a regular expression that never lets go of the lock."""

    def __init__(self, sink: int) -> None:
        self._sink = sink
        self._set_at = float("-inf")

    def renew(self, seconds: float) -> None:
        """Setting the timer starts a thread, which takes longer than most graders."""
        if (now := time.monotonic()) - self._set_at > _SLACK_SECONDS:
            self._set_at = now
            faulthandler.dump_traceback_later(seconds + _SLACK_SECONDS, exit=True, file=self._sink)

    @contextmanager
    def lifted_after(self) -> Iterator[None]:
        yield
        faulthandler.cancel_dump_traceback_later()
        self._set_at = float("-inf")


class _Work:
    def __init__(self, snapshot: Snapshot, deadline: _Deadline) -> None:
        self._snapshot, self._deadline = snapshot, deadline
        self._graders = snapshot.graders()
        self._prices = snapshot.config.parse(Config).prices
        self._latest: Episode | None = None

    def grade(self, name: str, transcript: Transcript | None) -> Grade:
        if transcript:
            self._latest = live_episode(transcript, self._snapshot.rules)
        assert self._latest
        return self._grade(next(one for one in self._graders if one.name == name), self._latest)

    def make(self, stored: StoredRecords) -> tuple[list[TranscriptRows], list[str]]:
        """It leaves out a trace that is not whole, carries feedback or cannot be read."""
        transcripts, empty = [], []
        for trace_id, trace in stored.traces().items():
            with suppress(Exception):
                if (has_root(trace.spans) or chat_log.line_in(trace)) and not has_feedback(trace):
                    if transcript := assemble(trace_id, trace, self._prices):
                        transcripts.append((transcript, chat_log.trial_of(trace)))
                    else:
                        empty.append(trace_id)
        with self._deadline.lifted_after():
            graded = [(self._graded(transcript), result) for transcript, result in transcripts]
        return [TranscriptRows.of_recorded(*pair) for pair in graded], empty

    def _graded(self, transcript: Transcript) -> GradedTranscript:
        in_code, judges = chosen_for(transcript, self._graders)
        episode = live_episode(transcript, self._snapshot.rules)
        return GradedTranscript(
            transcript, [self._grade(grader, episode) for grader in in_code], judges
        )

    def _grade(self, grader: Grader, episode: Episode) -> Grade:
        self._deadline.renew(self._snapshot.timeout)
        return grader(episode)


def _serve_parent() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)  # what graders print goes to standard error
    if WARM_UP in sys.argv:
        import genai_prices.data  # noqa: F401

    def reply(answer: object) -> None:
        replies.write(pickle.dumps(answer))
        replies.flush()

    deadline = _Deadline(nowhere)
    with suppress(EOFError, BrokenPipeError):
        snapshot = pickle.load(requests)
        with deadline.lifted_after():
            deadline.renew(_LOAD_SECONDS)
            work = _Work(snapshot, deadline)
        reply(None)
        collect_garbage_rarely()
        while True:
            name, *arguments = pickle.load(requests)
            with deadline.lifted_after():
                answer = getattr(work, name)(*arguments)
            reply(answer)


if __name__ == "__main__":
    _serve_parent()
