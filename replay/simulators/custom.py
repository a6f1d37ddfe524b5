"""Adapts the classes in evals/tools.py to the protocol: a project's simulators, and its `Backend`.

A fault in that code is never the agent's failure. It becomes a gap and an unknown outcome, or an
error for the user if the class cannot even start.
"""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from afterrun.errors import AfterrunError, Unknown, describe
from afterrun.model.outcome import Outcome, Tables, resolve_estimates
from afterrun.model.tool_status import is_refusal, may_have_acted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.project.user_code import UserThread
from afterrun.replay.simulators.protocol import (
    Answer,
    Call,
    CallContext,
    as_json,
    as_tables,
    unknown_outcome,
)
from afterrun.replay.simulators.records.gaps import Gap, no_rule
from afterrun.replay.simulators.records.recordings import Recording, call_key, recover_seed
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import ToolCode
from afterrun.replay.simulators.records.state import Seed, State, edits_between
from afterrun.sdk import ToolError

_REQUIRED_METHODS = ("start", "call", "outcome")
_USER_ERRORS = (Exception, SystemExit)

_log = logging.getLogger(__name__)


class CustomSimulator:
    """Runs a class from the project's `SIMULATORS`, and contains its faults.

    The class may leave out `recover_seed`, `observe`, `notice` and `close`. Its `call` may raise
    ToolError to refuse, or Unknown for a gap. It gets copies, so it may change what it is given.
    """

    def __init__(
        self,
        name: str,
        kind: Any,
        root: str,
        assigned: frozenset[str],
        runs: Sequence[list[Recording]] = (),
    ) -> None:
        self._label = f"the simulator {name}"
        self._kind, self._root = kind, root
        self.tools = self._checked_tools() | assigned
        self._runs = [[one.call for one in run if one.call.name in self.tools] for run in runs]
        self._asked: list[str] = []
        self._thread = _Thread(root)
        self._instance: Any = None
        self._final: Outcome | None = None
        """The outcome, once it is unknown or the simulator is closed."""

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Json:
        if not hasattr(self._kind, "recover_seed"):
            return None
        shown = [[call for call in part if _is_complete(call)] for part in (history, calls)]
        try:
            return as_json(self._run("recover_seed", *shown, context))
        except _USER_ERRORS as error:
            raise AfterrunError(f"{self._raised('recover_seed', error)}.") from error

    def start(self, seed: Json, context: CallContext) -> None:
        try:
            self._run("start", seed, context)
        except _USER_ERRORS as error:
            cause = describe(error, self._root)
            raise AfterrunError(
                f"{self._label} in evals/tools.py did not start: {cause}."
            ) from error

    def call(self, call: Call) -> Answer:
        self._asked.append(call_key(call.name, call.arguments))
        try:
            answer = self._run("call", call)
            if not isinstance(answer, Answer):
                raise Unknown(f"call() of {self._label} must return an afterrun.Answer")
            if answer.source == "gap":
                raise Unknown(answer.error)
            refused = answer.refused or answer.error is not None
            return replace(answer, result=as_json(answer.result), source="code", refused=refused)
        except ToolError as refusal:
            return Answer(error=str(refusal), source="code", refused=True)
        except _USER_ERRORS as error:
            cause = str(error) if isinstance(error, Unknown) else self._raised("call", error)
        if real := self._recording():
            self._lose_track(f"the effect of {call.name} is not known, as {cause}")
            return Answer(real.result, real.error, "recorded", refused=is_refusal(real))
        headline = Gap(cause).headline(call)
        self._lose_track(headline)
        return Answer(error=headline, source="gap")

    def observe(self, call: Call) -> None:
        if not hasattr(self._kind, "observe"):
            return self._lose_track(f"{self._label} has no observe(), which live grading needs")
        if not _is_complete(call):
            return self._lose_track(_incomplete(call))
        try:
            self._run("observe", call)
        except _USER_ERRORS as error:
            cause = str(error) if isinstance(error, Unknown) else self._raised("observe", error)
            if isinstance(error, Unknown) and not hasattr(self._kind, "recover_seed"):
                cause += f", and {self._label} has no recover_seed() to give it a seed"
            self._lose_track(f"the effect of {call.name} is not known, as {cause}")
        return None

    def notice(self, event: Call | str) -> None:
        try:
            if hasattr(self._kind, "notice"):
                self._run("notice", event)
        except _USER_ERRORS as error:
            self._lose_track(self._raised("notice", error))

    def outcome(self) -> Outcome:
        if self._final is not None:
            return self._final
        try:
            outcome = self._run("outcome")
        except _USER_ERRORS as error:
            cause = str(error) if isinstance(error, Unknown) else self._raised("outcome", error)
            return unknown_outcome(cause)
        if not isinstance(outcome, Outcome):
            return unknown_outcome(
                f"outcome() of {self._label} must return the outcome() of afterrun.TrackedTables"
            )
        return outcome

    def close(self) -> None:
        if self._instance is not None and not self._thread.is_stopped:
            self._thread.interrupt()
            self._final = self.outcome()
        self._thread.stop(self._instance, self._label)

    def _recording(self) -> ToolCall | None:
        """Return the latest call's recording, if a recorded run began with the very same calls."""
        for run in self._runs:
            start = run[: len(self._asked)]
            if [call_key(one.name, one.arguments) for one in start] == self._asked:
                return start[-1] if start[-1].answered else None
        return None

    def _checked_tools(self) -> frozenset[str]:
        where = f"{self._label} in evals/tools.py"
        if not isinstance(self._kind, type):
            raise AfterrunError(f"{where} is not a class. Give the class itself, without ().")
        tools = getattr(self._kind, "tools", None)
        is_collection = isinstance(tools, set | frozenset | list | tuple)
        if not tools or not is_collection or not all(isinstance(tool, str) for tool in tools):
            raise AfterrunError(f'{where} claims no tools. Give its class tools = {{"NAME"}}.')
        for method in _REQUIRED_METHODS:
            if not hasattr(self._kind, method):
                raise AfterrunError(f"{where} has no method {method}. Add it.")
        return frozenset(tools)

    def _run(self, method: str, *arguments: Any) -> Any:
        if self._instance is None:
            self._instance = self._thread.call(self._kind)
        return self._thread.call(getattr(self._instance, method), *deepcopy(arguments))

    def _raised(self, method: str, error: BaseException) -> str:
        return f"{method}() of {self._label} raised {describe(error, self._root)}"

    def _lose_track(self, reason: str) -> None:
        self._final = self._final or unknown_outcome(reason)


class BackendSimulator:
    """Runs the project's `Backend` in place of the records simulator.

    It reads the backend's state after every call, and takes the difference for the call's effect.
    """

    tools: frozenset[str] = frozenset()

    def __init__(self, rules: Rules, code: ToolCode, runs: Sequence[list[Recording]] = ()) -> None:
        self._rules, self._code = rules, code
        self._recorded = [recording.call for run in runs for recording in run]
        self._thread = _Thread(code.root)
        self._backend: Any = None

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Seed:
        return recover_seed(history, calls, self._rules, context)

    def start(self, seed: Seed | None, context: CallContext) -> None:
        assert self._code.backend
        try:
            tables = resolve_estimates((seed or Seed()).tables)
            self._backend = self._thread.call(self._code.backend, tables)
            self._tables = self._read_tables()
        except _USER_ERRORS as error:
            cause = describe(error, self._code.root)
            raise AfterrunError(f"the Backend in evals/tools.py did not start: {cause}.") from error
        self._state = State(Seed(self._tables), self._rules, context)
        self._possible_writes: list[str] = []
        self._is_simulated = True
        """Whether it answered every call that may have written."""

    def call(self, call: Call) -> Answer:
        try:
            try:
                arguments = resolve_estimates(call.arguments)
                result = self._thread.call(self._backend.call, call.name, arguments)
                answer = Answer(as_json(result), source="code")
            except ToolError as refusal:
                answer = Answer(error=str(refusal), source="code", refused=True)
            self._commit_changes(call)
        except _USER_ERRORS as error:
            gap = Gap(f"the Backend raised {describe(error, self._code.root)}")
            self._state.lose_track(gap.headline(call))
            self._possible_writes.append(call_key(call.name, call.arguments))
            return Answer(error=gap.message(call, self._recorded), source="gap")
        return answer

    def observe(self, call: Call) -> None:
        self._is_simulated = False
        if not _is_complete(call):
            if self._rules.may_write(call):
                self._state.lose_track(_incomplete(call))
            return
        try:
            self._thread.call(self._backend.observe, deepcopy(call))
            self._commit_changes(call)
        except _USER_ERRORS as error:
            cause = f"the Backend raised {describe(error, self._code.root)}"
            self._state.lose_track(f"the effect of {call.name} is not known, as {cause}")

    def notice(self, event: Call | str) -> None:
        if not isinstance(event, str) and not self._rules.understands(event):
            self._state.lose_track(no_rule(event.name, self._rules[event.name]))
            self._is_simulated = False

    def outcome(self) -> Outcome:
        calls = tuple(self._possible_writes) if self._is_simulated else None
        return replace(self._state.outcome, _calls=calls)

    def close(self) -> None:
        self._thread.stop(self._backend, "the Backend")

    def _read_tables(self) -> Tables:
        return as_tables(self._thread.call(self._backend.state), "state() must return")

    def _commit_changes(self, call: Call) -> None:
        before, self._tables = self._tables, self._read_tables()
        if edits := edits_between(before, self._tables, self._state.tables, call.arguments):
            self._state.commit(call, call.step, edits)
            self._possible_writes.append(call_key(call.name, call.arguments))


class _Thread(UserThread):
    """Runs every method of one object of the user's."""

    is_stopped = False

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.run(partial(method, *arguments))

    def stop(self, instance: Any, label: str) -> None:
        """Call the object's `close`, if it has one, and end the thread."""
        if self.is_stopped:
            return
        self.is_stopped = True
        self.interrupt()
        try:
            if hasattr(instance, "close"):
                self.run(instance.close)
        except _USER_ERRORS as error:  # the trial is over, and its result stands
            _log.warning("%s's close() raised %s", label, describe(error, self._root))
        self.close()


def _is_complete(call: ToolCall) -> bool:
    """Return whether a recorded call shows its arguments and its end, which a timeout does not."""
    was_cut_short = call.error is not None and may_have_acted(call)
    return call.answered and isinstance(call.arguments, dict) and not was_cut_short


def _incomplete(call: ToolCall) -> str:
    return f"the trace does not show what came of {call.name}"
