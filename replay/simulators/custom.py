"""evals/tools.py: functions that replace rules, or a backend that replaces them all."""

import asyncio
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from typing import Any

from pydantic_core import to_jsonable_python

from afterrun.errors import AfterrunError, Unknown, describe
from afterrun.model.outcome import KnownMapping, Record, Tables, is_known, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.project.user_code import load_module
from afterrun.replay.simulators.records.answering import Response
from afterrun.replay.simulators.records.expressions import Partial
from afterrun.replay.simulators.records.gaps import Gap
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.state import State, edits_between
from afterrun.sdk import ToolError

BACKEND = "Backend"
_log = logging.getLogger(__name__)


class NoSuchKey(KeyError):
    def __init__(self, table: str, key: str) -> None:
        super().__init__(key)
        self.table, self.key = table, key


class ToolCode:
    """Each one runs the file afresh, so no trial sees another's globals."""

    def __init__(self, rules: Rules) -> None:
        self._names = vars(load_module(*rules.code)) if rules.code else {}
        self.root = str(rules.code[0].parent.parent) if rules.code else ""
        self.backend: Callable[..., Any] | None = self._names.get(BACKEND)

    def function(self, tool: str) -> Callable[..., Any] | None:
        found = self._names.get(re.sub(r"\W", "_", tool)) if self._names else None
        if tool.startswith("_") or not inspect.isfunction(found):
            return None
        return found if list(inspect.signature(found).parameters)[:1] == ["state"] else None

    def mistakes(self, tools: set[str]) -> Iterator[str]:
        """Functions that look meant for a tool, and replace none."""
        spelled = {re.sub(r"\W", "_", tool) for tool in tools}
        for name, found in self._names.items():
            if (
                self.backend
                or not inspect.isfunction(found)
                or found.__globals__ is not self._names
            ):
                continue
            if name in spelled and not self.function(name):
                yield f"{name} in evals/tools.py is not used. Name its first parameter `state`."
            elif name not in spelled and self.function(name):
                for tool in get_close_matches(name, spelled, n=1, cutoff=0.9):
                    yield f"{name} in evals/tools.py is named like no tool. Did you mean {tool}?"

    def respond(self, call: ToolCall, state: State, absent: Callable[[str, str], bool]) -> Response:
        """Raises Gap, or NoSuchKey for a record that the function took for granted."""
        function = self.function(call.name)
        assert function
        tables = _Tables(state.tables, absent)
        offered = {"context": dict(state.setting.caller), "now": state.setting.now}
        taken = inspect.signature(function).parameters
        extras = {name: value for name, value in offered.items() if name in taken}
        try:
            result = function(tables, **(extras | resolve_estimates(call.arguments)))
            if inspect.iscoroutine(result):
                with ThreadPoolExecutor(1) as thread:  # this one may have a loop running
                    result = thread.submit(asyncio.run, result).result()
            result, after = _as_json(result), _as_tables(tables, "`state` must stay")
        except ToolError as refusal:
            return Response(error=str(refusal), refused=True)
        except NoSuchKey:
            raise
        except Unknown as missing:
            raise Gap(f"{missing}: add it to the task's seed") from None
        except (Exception, SystemExit) as error:
            raise Gap(f"evals/tools.py raised {describe(error, self.root)}") from None
        before = {name: _as_json(tables.as_given(name)) for name in [*state.tables, *after]}
        after = {name: after.get(name, {}) for name in before}
        return Response(result, edits=edits_between(before, after, state.tables, call.arguments))


class _Tables(dict[str, "_Rows"]):
    """A copy of the state, in which any table may be asked for."""

    def __init__(self, tables: Tables, absent: Callable[[str, str], bool]) -> None:
        self._tables, self._absent = tables, absent
        super().__init__({name: _Rows(name, self.as_given(name), absent) for name in tables})

    def __missing__(self, name: str) -> "_Rows":
        self[name] = _Rows(name, {}, self._absent)
        return self[name]

    def as_given(self, name: str) -> dict[str, Record]:
        return {key: _copy(f"{name}.{key}", r) for key, r in self._tables.get(name, {}).items()}


class _Rows(dict[str, Record]):
    def __init__(self, name: str, rows: Mapping[str, Record], absent: Callable[[str, str], bool]):
        super().__init__(rows)
        self._name, self._absent = name, absent

    def __missing__(self, key: object) -> Record:
        if not isinstance(key, str):
            return self[str(key)]
        if self._absent(self._name, key):
            raise NoSuchKey(self._name, key)
        raise Unknown(f"{self._name}.{key} was mentioned but never seen")

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: Any, default: Any = None, /) -> Any:
        try:
            return self[key]
        except NoSuchKey:
            return default


def _copy(path: str, record: Record) -> Record:
    if isinstance(record, Partial) or not is_known(record):
        values = {name: resolve_estimates(v) if is_known(v) else v for name, v in record.items()}
        return KnownMapping(values, path, whole=not isinstance(record, Partial))
    return dict(resolve_estimates(record))


def _as_json(value: Json) -> Json:
    return to_jsonable_python(value, fallback=str, inf_nan_mode="strings")


def _as_tables(value: Any, demand: str) -> Tables:
    tables = _as_json(value)
    if not isinstance(tables, dict) or not all(
        isinstance(rows, dict) and all(isinstance(row, dict) for row in rows.values())
        for rows in tables.values()
    ):
        raise TypeError(f"{demand} {{table: {{key: record}}}}")
    return tables


class Backend:
    """The user's own, always called from one thread, as SQLite's connections want."""

    def __init__(self, code: ToolCode, seed: Tables) -> None:
        assert code.backend
        self._root = code.root
        self._thread = ThreadPoolExecutor(1, "backend")
        self._loop = asyncio.Runner()
        self._is_stopped = False
        try:
            self._real = self._run(code.backend, resolve_estimates(seed))
            self.tables = self._state()
        except (Exception, SystemExit) as error:
            self._stop()
            cause = describe(error, self._root)
            raise AfterrunError(f"the Backend in evals/tools.py did not start: {cause}.") from error

    def respond(self, call: ToolCall, state: State) -> Response:
        try:
            try:
                result = self._run(self._real.call, call.name, resolve_estimates(call.arguments))
                response = Response(_as_json(result))
            except ToolError as refusal:
                response = Response(error=str(refusal), refused=True)
            before, self.tables = self.tables, self._state()
        except (Exception, SystemExit) as error:
            raise Gap(f"the Backend raised {describe(error, self._root)}") from None
        edits = edits_between(before, self.tables, state.tables, call.arguments)
        return Response(response.result, response.error, response.refused, edits)

    def close(self) -> None:
        if self._is_stopped:
            return
        try:
            if hasattr(self._real, "close"):
                self._run(self._real.close)
        except (Exception, SystemExit) as error:  # the trial is over, and its result stands
            _log.warning("the Backend's close() raised %s", describe(error, self._root))
        finally:
            self._stop()

    def _state(self) -> Tables:
        return _as_tables(self._run(self._real.state), "state() must return")

    def _run(self, method: Callable[..., Any], *arguments: Json) -> Any:
        result = self._thread.submit(method, *arguments).result()
        if inspect.iscoroutine(result):
            return self._thread.submit(self._loop.run, result).result()
        return result

    def _stop(self) -> None:
        self._is_stopped = True
        with self._thread:
            self._thread.submit(self._loop.close)
