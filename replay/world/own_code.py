"""evals/tools.py: functions that replace rules, or a backend that replaces them all."""

import inspect
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from afterrun.errors import AfterrunError, ToolError, Unknown, describe
from afterrun.model.effects import Record
from afterrun.model.outcome import Known, Tables
from afterrun.model.transcript import ToolCall
from afterrun.model.unsure import is_known, plain
from afterrun.model.values import Json
from afterrun.replay.expressions import Partial
from afterrun.replay.rules import Rules
from afterrun.replay.world.answering import Response
from afterrun.replay.world.diffing import edits_between
from afterrun.replay.world.gaps import Gap
from afterrun.replay.world.state import State
from afterrun.user_code import load_module

BACKEND = "Backend"


class NoSuchKey(KeyError):
    def __init__(self, table: str, key: str) -> None:
        super().__init__(key)
        self.table, self.key = table, key


class OwnCode:
    """Each one runs the file afresh, so no trial sees another's globals."""

    def __init__(self, rules: Rules) -> None:
        self._names = vars(load_module(*rules.code)) if rules.code else {}
        self.root = str(rules.code[0].parent.parent) if rules.code else ""
        self.backend: Callable[..., Any] | None = self._names.get(BACKEND)

    def function(self, tool: str) -> Callable[..., Any] | None:
        found = self._names.get(re.sub(r"\W", "_", tool))
        if tool.startswith("_") or not inspect.isfunction(found):
            return None
        return found if list(inspect.signature(found).parameters)[:1] == ["state"] else None

    def respond(self, call: ToolCall, state: State, absent: Callable[[str, str], bool]) -> Response:
        """Raises Gap, or NoSuchKey for a record that the function took for granted."""
        function = self.function(call.name)
        assert function
        tables = _Tables(state.tables, absent)
        offered = {"context": dict(state.setting.context), "now": state.setting.now}
        taken = inspect.signature(function).parameters
        extras = {name: value for name, value in offered.items() if name in taken}
        try:
            result = _as_json(function(tables, **(extras | plain(call.arguments))))
            after = {name: _as_json(dict(rows)) for name, rows in tables.items()}
        except ToolError as refusal:
            return Response(error=str(refusal), refused=True)
        except NoSuchKey:
            raise
        except Unknown as missing:
            raise Gap(f"{missing}: add it to the task's seed") from None
        except (Exception, SystemExit) as error:
            raise Gap(f"evals/tools.py raised {describe(error, self.root)}") from None
        before = {name: _as_json(tables.as_given(name)) for name in after}
        return Response(result, edits=edits_between(before, after, state.tables, call.arguments))


class _Tables(dict[str, "_Rows"]):
    """A table is copied when the function first asks for it."""

    def __init__(self, tables: Tables, absent: Callable[[str, str], bool]) -> None:
        self._tables, self._absent = tables, absent

    def __missing__(self, name: str) -> "_Rows":
        self[name] = _Rows(name, self.as_given(name), self._absent)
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
        values = {name: plain(v) if is_known(v) else v for name, v in record.items()}
        return Known(values, path, whole=not isinstance(record, Partial))
    return dict(plain(record))


def _as_json(value: Json) -> Json:
    return to_jsonable_python(value, fallback=str, inf_nan_mode="strings")


class Backend:
    """The user's own, always called from one thread, as SQLite's connections want."""

    def __init__(self, code: OwnCode, seed: Tables) -> None:
        assert code.backend
        self._root = code.root
        self._thread = ThreadPoolExecutor(1, "backend")
        try:
            self._real = self._thread.submit(code.backend, plain(seed)).result()
            self.tables = self._state()
        except (Exception, SystemExit) as error:
            self._thread.shutdown()
            cause = describe(error, self._root)
            raise AfterrunError(f"the Backend in evals/tools.py did not start: {cause}.") from error

    def respond(self, call: ToolCall, state: State) -> Response:
        try:
            try:
                result = self._thread.submit(self._real.call, call.name, plain(call.arguments))
                response = Response(_as_json(result.result()))
            except ToolError as refusal:
                response = Response(error=str(refusal), refused=True)
            before, self.tables = self.tables, self._state()
        except (Exception, SystemExit) as error:
            raise Gap(f"the Backend raised {describe(error, self._root)}") from None
        edits = edits_between(before, self.tables, state.tables, call.arguments)
        return Response(response.result, response.error, response.refused, edits)

    def close(self) -> None:
        with self._thread, suppress(AttributeError, RuntimeError):
            self._thread.submit(self._real.close).result()

    def _state(self) -> Tables:
        tables = _as_json(self._thread.submit(self._real.state).result())
        if not isinstance(tables, dict) or not all(
            isinstance(rows, dict) and all(isinstance(row, dict) for row in rows.values())
            for rows in tables.values()
        ):
            raise TypeError("state() must return {table: {key: record}}")
        return tables
