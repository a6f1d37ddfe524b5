"""The adapter for an agent that is a command, in any language."""

import json
import os
import re
import shlex
import shutil
import time
from dataclasses import replace

from afterrun.errors import AfterrunError
from afterrun.model.values import Json
from afterrun.replay.agents.blind_spots import doubt_unseen_provider, doubt_unseen_tools
from afterrun.replay.agents.diagnosis import (
    ProviderTrouble,
    check_no_tool_ran_outside,
    failure_ending,
    note_refusals,
    trouble_in_stderr,
    with_provider_trouble,
)
from afterrun.replay.sandbox.process import Launcher, ProcessResult, with_absolute_path
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.mcp_tools import connections

_OUTAGE_STATUS = 75  # EX_TEMPFAIL
# Shells and `env` exit with these statuses for a program that they cannot run.
_NOT_STARTED_STATUSES = (126, 127)
_ERROR = re.compile(r"(Error|Exception)\b|Traceback|\bpanic")
_SCRIPT = re.compile(r"\.\.?/\S+|[\w./-]+\.([cm]?[jt]s|py|rb|sh|php|pl|jar|go|dll)")


class CommandAgent:
    """Starts the command once for each of the user's turns.

    The command reads its job as JSON on standard input, and prints its answer. All turns share one
    time limit.
    """

    def __init__(self, command: list[str], launcher: Launcher, unwrapped: list[str]) -> None:
        self._unwrapped = unwrapped
        self.name = shlex.join(command)
        self._launcher = launcher
        self._program, *self._arguments = command

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        root = self._launcher.root
        self._find_program()
        # Later arguments are the script's own business, and may be paths inside a container.
        first = next((word for word in self._arguments if not word.startswith("-")), "")
        if _SCRIPT.fullmatch(first) and not os.path.exists(root / first):
            raise self._cannot_start(f"there is no {first} in {root}")

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        ending, trouble, stderr = self._converse(attempt, url)
        check_no_tool_ran_outside(attempt, self._unwrapped)
        ending = with_provider_trouble(ending, attempt, trouble)
        doubt_unseen_provider(attempt, ending, self._launcher, not _ERROR.search(stderr))
        doubt_unseen_tools(attempt, ending, self._launcher, self.name, self._unwrapped)
        return ending

    def _converse(self, attempt: Attempt, url: str) -> tuple[Ending, ProviderTrouble | None, str]:
        """Run every turn, and return the ending, any provider trouble, and a failure's log."""
        job, time_left = attempt.agent_input() | {"mcp": connections(url)}, self._launcher.timeout
        while True:
            started, calls_before = time.monotonic(), len(attempt.calls)
            result = self._launch(job, url, time_left)
            time_left -= time.monotonic() - started
            note_refusals(result, attempt)
            if attempt.fault:
                return attempt.fault, None, ""
            if result.status in _NOT_STARTED_STATUSES and len(attempt.calls) == calls_before:
                raise self._cannot_start(result.last_error_line or f"status {result.status}")
            if result.status != 0:
                trouble = trouble_in_stderr(result.stderr, attempt) if result.status else None
                if result.status == _OUTAGE_STATUS and not trouble:
                    trouble = (
                        "outage",
                        result.last_error_line or f"the agent exited with {_OUTAGE_STATUS}",
                    )
                return failure_ending(result, self._launcher.timeout), trouble, result.stderr
            answer = result.stdout.strip() or None
            job |= attempt.next_turn(answer)
            if job["input"] is None:
                return Ending("answered", answer), None, ""

    def cancel(self) -> None:
        self._launcher.cancelled.set()

    def close(self) -> None:
        pass

    def _launch(self, job: dict[str, Json], url: str, seconds: float) -> ProcessResult:
        program, root = self._find_program(), self._launcher.root
        command = [program, *(with_absolute_path(word, root) for word in self._arguments)]
        launcher = replace(self._launcher, timeout=seconds)
        with launcher.start(command, url, stdin=json.dumps(job)) as process:
            return launcher.finish(process)

    def _find_program(self) -> str:
        own = self._launcher.root / self._program
        on_path = None if os.path.dirname(self._program) else shutil.which(self._program)
        if found := on_path or shutil.which(own):
            # Links are not resolved, or a virtual environment would be lost.
            return os.path.abspath(found)
        problem = "is not executable" if os.path.exists(own) else "is not in the project or on PATH"
        raise self._cannot_start(f"{self._program} {problem}")

    def _cannot_start(self, cause: str) -> AfterrunError:
        return AfterrunError(
            f"cannot start the agent `{self.name}`: {cause.rstrip('.')}. "
            "Check `agent.command` in afterrun.yaml."
        )
