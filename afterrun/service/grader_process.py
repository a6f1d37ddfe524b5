"""Runs the user's graders in a process of their own: one that hangs or dies costs one grade."""

import faulthandler
import os
import pickle
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import Grader
from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript
from afterrun.project import Config, Project
from afterrun.replay.live import live_episode
from afterrun.replay.rules import Rules
from afterrun.replay.rules_file import rules_version
from afterrun.yaml_files import YamlFile

STRIKES = 3
PAUSE_SECONDS = 300
_LOAD_SECONDS = 120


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


class GraderProcess:
    """Not for two threads at once. The process starts when it is first needed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._process: subprocess.Popen[bytes] | None = None
        self._asked_at = 0.0
        self._strikes: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}

    def grade(self, transcript: Transcript, graders: list[Grader]) -> dict[str, Grade]:
        grades, sent = {}, False
        if self._process and self._process.poll() is not None:
            self.close()
        for grader in graders:
            if time.monotonic() < self._paused_until.get(grader.name, 0):
                reason = f"not run: it hung or died {STRIKES} times in a row. Fix it; then regrade."
                grades[grader.name] = grader.signed(Grade("error", reason))
                continue
            try:
                grades[grader.name] = self._ask(grader.name, None if sent else transcript)
                self._strikes[grader.name], sent = 0, True
            except (EOFError, OSError, pickle.UnpicklingError):
                grades[grader.name], sent = grader.signed(Grade("error", self._lost(grader))), False
        return grades

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()

    def _ask(self, name: str, transcript: Transcript | None) -> Grade:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is no fault of a grader's
            )
            self._exchange(self._snapshot)
        grade: Grade = self._exchange((name, transcript))
        return grade

    def _exchange(self, message: object) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        self._asked_at = time.monotonic()
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _lost(self, grader: Grader) -> str:
        self.close()
        self._strikes[grader.name] += 1
        if self._strikes[grader.name] >= STRIKES:
            self._paused_until[grader.name] = time.monotonic() + PAUSE_SECONDS
        timeout = self._snapshot.timeout
        if time.monotonic() - self._asked_at >= timeout:
            return f"the grader ran for over {timeout:g} seconds (`grader_timeout`)"
        return "the grader ended its own process"


def _serve_parent() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)  # what graders print goes to standard error

    def reply(work: Callable[[], object], seconds: float) -> None:
        # This timer is in C, so it ends even a regular expression that never lets go of the lock.
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        answer = work()
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, replies)
        replies.flush()

    snapshot: Snapshot = pickle.load(requests)
    graders: dict[str, Grader] = {}
    reply(lambda: graders.update({g.name: g for g in snapshot.graders()}), _LOAD_SECONDS)
    with suppress(EOFError, BrokenPipeError):
        while True:
            name, transcript = pickle.load(requests)
            if transcript:
                episode = live_episode(transcript, snapshot.rules)
            reply(partial(graders[name], episode), snapshot.timeout)


if __name__ == "__main__":
    _serve_parent()
