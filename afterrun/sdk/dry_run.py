"""Runs a tool's body cut off from everything, to see what it would do to the run's context.

The function's code is given other globals and arguments. Data is copied, objects are stood in for,
and the project's helper functions are cut off in the same way. All else, such as a client, a
library or `open`, is an `Unknown`, so the body can neither reach nor change anything real.
"""

import builtins
import contextlib
import dis
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import cache, partial
from importlib.util import resolve_name
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from .assignments import HOLDERS
from .functions import AGENTS, FRAMEWORKS, innermost, is_library, lineage
from .stand_ins import MISSING, SUBSTITUTES, Made, Maker, Pure, Shadow, fields_of, is_instance
from .unknowns import Findings, Key, Known, Reach, Stuck, Way

_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "bytes", "chr", "dict", "divmod", "enumerate", "filter"),
    *("float", "format", "frozenset", "int", "iter", "len", "list", "map", "max", "min", "next"),
    *("ord", "range", "repr", "reversed", "round", "set", "sorted", "str", "sum", "tuple", "zip"),
}
_PURE_MODULES = {
    *("json", "math", "re", "string", "textwrap", "statistics", "decimal", "fractions"),
    *("datetime", "zoneinfo", "collections", "itertools", "copy", "base64", "hashlib"),
}
_CHANCE_MODULES = {"random", "uuid", "secrets"}
_HARMLESS_MODULES = {"logging", "structlog", "loguru", "logfire", "opentelemetry", "warnings"}
_PLUMBING = {"agents", "pydantic_ai", "langchain_core", "langgraph", "langsmith"}
_ASKS_A_MODEL = AGENTS | {
    ("agents", "Runner"),
    ("langchain_core", "BaseLanguageModel"),
    ("langchain_classic", "LLMChain"),
}
_MAKES_AN_AGENT = ("create_agent", "create_react_agent", "init_chat_model")
_SCALARS = (type(None), bool, int, float, str, bytes, Enum)
_MOST_WAYS = 200


@dataclass
class Copy:
    """A container or an object of the agent's, and what stands in for it in one dry run."""

    real: Any
    stand_in: Any
    key: Key
    is_context: bool
    at_first: Any = None
    """A container's items, as the body first saw them."""


class DryRun:
    """One way through a tool's body, and how that ended.

    Unless `trusts_data` is set, the data and objects outside the context are unknown too, since
    they may stand for production.
    """

    def __init__(self, function: Any, way: Way, trusts_data: bool) -> None:
        self.way, self._trusts_data = way, trusts_data
        self._home = str(innermost(function).__module__)
        self.copies: dict[int, Copy] = {}
        self.functions: list[FunctionType] = []
        self.helpers: dict[Any, set[str]] = {}
        """The project's functions that were given part of the context, with those parameters."""
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_stuck = False
        """Whether it ended in an error that the real body would perhaps not have met."""

    def run(self, function: Any, given: inspect.BoundArguments, contexts: set[str]) -> None:
        try:
            seen = {n: self.see(v, (n,), n in contexts, True) for n, v in given.arguments.items()}
            bound = inspect.BoundArguments(given.signature, seen)
            self.result = self._cut_off(function)(*bound.args, **bound.kwargs)
            if inspect.iscoroutine(self.result):
                self.result = _finished(self.result)
        except (Exception, Stuck) as error:
            self.error = error
            self.is_stuck = isinstance(error, Stuck) or not _was_raised_on_purpose(error)

    def see(self, value: Any, key: Key, is_context: bool = False, is_given: bool = False) -> Any:
        """Return what stands in for a value, which the body reaches by `key`."""
        self.way.step()
        kind = type(value)
        if issubclass(kind, _SCALARS) or _package(kind) in ("datetime", "decimal", "uuid", "re"):
            return value
        if id(value) in self.copies:
            return self.copies[id(value)].stand_in
        if any("__class__" in vars(base) for base in kind.__mro__[:-1]):  # a proxy for something
            return self.way.value(key, "outside")
        if issubclass(kind, ModuleType):
            return Shadow(self, Copy(value, None, (value.__name__,), False))
        if reach := _reach_of(value):
            return self.way.value(key, reach, value)
        if issubclass(kind, type) or _is_routine(value) or kind is partial:
            return self._callable(value, key)
        is_trusted = is_context or is_given or self._trusts_data
        if issubclass(kind, dict | list | set | frozenset | tuple | deque):
            items = value.values() if isinstance(value, dict) else value
            if (
                is_trusted
                or kind in (tuple, frozenset)
                or any(_reach_of(item) == "agent" for item in items)
            ):
                return self._copy_of(value, key, is_context, is_given)
        elif is_trusted and self._has_fields(value, key, is_context):
            copy = self.copies[id(value)] = Copy(value, None, key, is_context)
            copy.stand_in = Shadow(self, copy)
            return copy.stand_in
        is_state = is_context and (
            ("langgraph", "BaseStore") in lineage(kind) or key[1:] == ("state",)
        )
        return self.way.value(key, "state" if is_state else "outside")

    def attribute(self, copy: Copy, owner: Any, name: str) -> Any:
        """Return what stands in for an attribute. No real property or method is run."""
        found, key = inspect.getattr_static(copy.real, name, MISSING), (*copy.key, name)
        if isinstance(copy.real, ModuleType) and copy.real.__name__ == "time":
            return self.way.value(key, "harmless" if name == "sleep" else "chance", found)
        if found is MISSING or type(found) is MemberDescriptorType:
            found = fields_of(copy.real).get(name, MISSING)
        if found is MISSING:
            is_lazy = inspect.getattr_static(copy.real, "__getattr__", None) is not None
            if (
                name.startswith("__")
                or not is_lazy
                or ("pydantic", "BaseModel") in _kinds(copy.real)
            ):
                raise AttributeError(name)
            return self.way.value(key, "outside")
        is_frameworks = copy.is_context and _package(type(copy.real)) in FRAMEWORKS
        if is_frameworks and _is_routine(found):  # such as the writer of a graph's stream
            return self.way.value(key, "harmless")
        if type(found) is property:
            return self._callable(found.fget, key)(owner)
        if type(found) is staticmethod:
            return self._callable(found.__func__, key)
        if type(found) is classmethod:
            return partial(self._callable(found.__func__, key), owner)
        is_method = type(found) is FunctionType and name not in fields_of(copy.real)
        if is_method and not isinstance(copy.real, ModuleType | type):
            if self._trusts_data or len(copy.key) <= 2:
                return partial(self._callable(found, key), owner)
            return self.way.value(key, "outside")
        return self.see(found, key, copy.is_context, copy.key == ("self",) and self._trusts_data)

    def _has_fields(self, value: Any, key: Key, is_context: bool) -> bool:
        """Return whether an object is data or a context, as opposed to a client of something."""
        kind = type(value)
        if _is_data_class(kind):
            return True
        if is_context and len(key) == 1 and _package(kind) in FRAMEWORKS:
            return ("langgraph", "BaseStore") not in lineage(kind)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<built-in>"
        if not self._is_own(kind.__module__, file):
            return False
        is_plain = all(
            issubclass(kind, (*_SCALARS, dict, list, set, tuple)) or _is_data_class(kind)
            for kind in map(type, fields_of(value).values())
        )
        return is_plain or key[-1] in (*HOLDERS, "self")

    def _copy_of(self, value: Any, key: Key, is_context: bool, is_given: bool) -> Any:
        def seen(item: Any, step: Any) -> Any:
            return self.see(item, (*key, step), is_context, is_given)

        made: Any
        if isinstance(value, dict):
            made = {name: seen(item, name) for name, item in value.items()}
            if isinstance(value, defaultdict):
                made = defaultdict(self.see(value.default_factory, (*key, "factory")), made)
        else:
            kind = next(k for k in (list, set, frozenset, tuple, deque) if isinstance(value, k))
            made = kind(seen(item, at) for at, item in enumerate(value))
        at_first = dict(made) if isinstance(made, dict) else list(made)
        self.copies[id(value)] = Copy(value, made, key, is_context, at_first)
        return made

    def _callable(self, value: Any, key: Key) -> Any:
        package = _package(value)
        if isinstance(value, type) and issubclass(value, BaseException | Enum):
            exceptions = self.way.findings.exceptions
            if issubclass(value, Exception) and value not in exceptions:
                exceptions.append(value)
            return value
        if isinstance(value, type) and _is_data_class(value):
            return Maker(self, Copy(value, None, key, False))
        name = getattr(value, "__name__", None)
        if package in _PURE_MODULES or (package == "builtins" and name in _PURE_BUILTINS):
            return Pure(self.way, value, key)
        if (package, name) in SUBSTITUTES:
            return SUBSTITUTES[package, name]
        inner = innermost(value.__func__ if inspect.ismethod(value) else value)
        if (
            type(inner) is FunctionType
            and self._is_own(inner.__module__, inner.__code__.co_filename)
            and not hasattr(value, "_afterrun_tool")
        ):

            def call(*args: Any, **kwargs: Any) -> Any:
                self._note_helper(
                    inner, dict(zip(inner.__code__.co_varnames, args, strict=False)) | kwargs
                )
                return self._cut_off(value)(*args, **kwargs)

            if getattr(value, "__code__", inner.__code__).co_filename != contextlib.__file__:
                return call
            is_async = inspect.isasyncgenfunction(inner)
            return (
                contextlib.asynccontextmanager(call)
                if is_async
                else contextlib.contextmanager(call)
            )
        # A framework's own functions trace, stream and convert. Its objects may be clients.
        is_plumbing = package in _PLUMBING and (
            (inspect.isfunction(value) and "." not in value.__qualname__) or name == "ItemHelpers"
        )
        is_harmless = is_plumbing or (package, name) in (("os", "getenv"), ("asyncio", "sleep"))
        return self.way.value(key, "harmless" if is_harmless else "outside")

    def _note_helper(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        contexts = {id(copy.stand_in) for copy in self.copies.values() if copy.is_context}
        if names := {name for name, value in arguments.items() if id(value) in contexts}:
            self.helpers[function] = names

    def _is_own(self, module: str, file: str) -> bool:
        """Return whether code is the project's, or comes in one package with the tool."""
        package = self._home.partition(".")[0]
        if package in FRAMEWORKS or package.startswith("lang"):
            return module == self._home
        return module.partition(".")[0] == package or not is_library(file)

    def _cut_off(self, function: Any) -> Callable[..., Any]:
        """Return a function with the same code, which sees only stand-ins."""
        if inspect.ismethod(function) and _reach_of(function.__self__) == "agent":
            return self.way.value(("self", function.__name__), "agent")  # type: ignore[no-any-return]
        if inspect.ismethod(function):
            owner = self.see(function.__self__, ("self",), is_given=True)
            return partial(self._cut_off(function.__func__), owner)
        if type(function) is partial:
            args = [self.see(value, ("bound", at)) for at, value in enumerate(function.args)]
            kwargs = {name: self.see(value, (name,)) for name, value in function.keywords.items()}
            return partial(self._cut_off(function.func), *args, **kwargs)
        if hasattr(function, "__wrapped__"):
            return self._cut_off(function.__wrapped__)
        if type(function) is not FunctionType:
            raise Stuck
        self.functions.append(function)
        code, real = function.__code__, vars(builtins) | function.__globals__
        own: dict[str, Any] = {"isinstance": is_instance, "getattr": getattr, "hasattr": hasattr}
        own |= {"setattr": setattr, "__import__": partial(self._import, real.get("__package__"))}
        own |= {name: self.way.value((name,), "harmless") for name in ("print", "type")}
        names = {
            name: self.see(real[name], (name,))
            for name in _globals_read_by(code)
            if name in real and (name not in own or name in function.__globals__)
        }
        cells = [
            CellType(self.see(cell.cell_contents, (name,)))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        defaults = [
            self.see(one, ("default",), is_given=True) for one in function.__defaults__ or ()
        ]
        made = FunctionType(code, names | {"__builtins__": own}, None, (*defaults,), (*cells,))
        made.__kwdefaults__ = self.see(function.__kwdefaults__, ("default",), is_given=True)
        return made

    def _import(self, package: str | None, name: str, *details: Any) -> Any:
        _, _, wanted, level = details
        name = resolve_name("." * level + name, package)
        name = name if wanted else name.partition(".")[0]
        if name in sys.modules:
            return self.see(sys.modules[name], (name,))
        return self.way.value((name,), "outside")


class DryRuns:
    """Makes the dry runs of one call."""

    def __init__(self, function: Any, given: inspect.BoundArguments, contexts: set[str]) -> None:
        self._function, self._given, self._contexts = function, given, contexts
        self._findings = Findings()

    def every_way(self, trusts_data: bool, known: Known | None = None) -> Iterator[DryRun]:
        """Yield a run for each way through the body. If there are too many, the last is stuck.

        `known` holds the values that the answer showed. With it, clocks and draws are real.
        """
        waiting: deque[Known] = deque([{}])
        for count in range(1, _MOST_WAYS + 1):
            choices = waiting.popleft()
            run = DryRun(self._function, Way(choices, known, self._findings), trusts_data)
            run.run(self._function, self._given, self._contexts)
            for key, alternatives in run.way.open:
                if not (run.way.went_wrong and key[-1] == "(ends)"):
                    waiting += [choices | {key: other} for other in range(1, alternatives)]
                choices = choices | {key: 0}
            if waiting and count == _MOST_WAYS:
                run.is_stuck, run.error, run.way.went_wrong = True, Stuck(), False
            yield run
            if not waiting:
                return


def is_command(value: Any) -> bool:
    """Return whether a dry run made LangGraph's Command."""
    return type(value) is Made and ("langgraph", "Command") in lineage(value._kind)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@cache
def _globals_read_by(code: CodeType) -> set[str]:
    instructions = (one for inner in codes_in(code) for one in dis.get_instructions(inner))
    return {one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _finished(coroutine: Any) -> Any:
    """Return a coroutine's result. Stand-ins are always ready, so it needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise Stuck


def _was_raised_on_purpose(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_globals.get("__name__") == Shadow.__module__:
        return False
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and not isinstance(error, AttributeError)


def _is_routine(value: Any) -> bool:
    """Tell a function by its type alone, since `isinstance` would wake a lazy proxy."""
    kind = type(value)
    is_builtin = kind in (BuiltinFunctionType, MethodType)
    return is_builtin or (callable(value) and hasattr(kind, "__get__") and kind is not type)


def _kinds(value: Any) -> set[tuple[str, str]]:
    return lineage(value if issubclass(type(value), type) else type(value))


def _package(value: Any) -> str:
    """Return the package of a class or a function, or of the object that a method is bound to."""
    owner = getattr(value, "__self__", None) if _is_routine(value) else None
    if owner is not None and not isinstance(owner, ModuleType):
        value = owner if isinstance(owner, type) else type(owner)
    return str(getattr(value, "__module__", "")).partition(".")[0].lstrip("_")


def _reach_of(value: Any) -> Reach | None:
    """Return what calling a value does, if it is known to touch nothing of production's."""
    is_function = _is_routine(value)
    package = _package(value if is_function or issubclass(type(value), type) else type(value))
    if _kinds(value) & _ASKS_A_MODEL:
        return "agent"
    if is_function and package.startswith("lang") and value.__name__ in _MAKES_AN_AGENT:
        return "agent"
    if is_function and package in _CHANCE_MODULES:
        return "chance"
    return "harmless" if package in _HARMLESS_MODULES else None


def _is_data_class(kind: type) -> bool:
    return (
        is_dataclass(kind) or kind is SimpleNamespace or ("pydantic", "BaseModel") in lineage(kind)
    )
