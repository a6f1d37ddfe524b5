"""`afterrun.retriever`, which marks the search that an application makes for its model.

In production the search runs as written, and a span shows what it found. In a trial the task's
passages answer it, in the types that it returns.
"""

import functools
import inspect
import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar, get_args, overload

from .functions import Tool, innermost, lineage
from .trial import ToolError, current, in_trial, tell_runner

Target = TypeVar("Target")

_NOTHING: Any = object()
_RETRIEVER = ("langchain_core", "BaseRetriever")
_DOCUMENT = ("langchain_core", "Document")
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_is_searching: ContextVar[bool] = ContextVar("afterrun_is_searching", default=False)


@overload
def retriever(target: Target, /, *, name: str | None = None) -> Target: ...


@overload
def retriever(*, name: str | None = None) -> Callable[[Target], Target]: ...


def retriever(target: Any = _NOTHING, /, *, name: str | None = None) -> Any:
    """Mark a retriever. In production it runs as written; in a trial the task's passages answer.

    It takes a function whose first text argument is the query, or a LangChain retriever or its
    class. `name` tells it from the agent's other retrievers.
    """
    if target is _NOTHING:
        return functools.partial(retriever, name=name)
    if _RETRIEVER in lineage(type(target)):
        # The class is replaced, because LangChain rebuilds a retriever from its class and fields.
        object.__setattr__(target, "__class__", _marked_class(target.__class__, name))
        return target
    if isinstance(target, type) and _RETRIEVER in lineage(target):
        return _marked_class(target, name)
    is_function = inspect.isroutine(target) or isinstance(target, functools.partial)
    if not is_function or inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise TypeError(
            "afterrun.retriever takes a function that returns passages, or a LangChain retriever, "
            f"not {type(target).__name__}: mark the function or the retriever inside it"
        )
    return _wrap(target, name or innermost(target).__name__, None)


@functools.cache
def _marked_class(kind: Any, name: str | None) -> Any:
    parts = {
        method: _wrap(getattr(kind, method), name or kind.__name__, "documents")
        for method in ("_get_relevant_documents", "_aget_relevant_documents")
    }
    return type(kind)(kind.__name__, (kind,), parts | {"__module__": kind.__module__})


def _wrap(function: Callable[..., Any], name: str, form: str | None) -> Callable[..., Any]:
    """Return the marked function. Of marks inside one another, only the outermost counts."""

    def search(*args: Any, **kwargs: Any) -> Any:
        if _is_searching.get():
            return function(*args, **kwargs)
        with _Search(function, name, form, args, kwargs) as one:
            one.found = one.ask_runner() if in_trial() else function(*args, **kwargs)
        return one.found

    async def search_async(*args: Any, **kwargs: Any) -> Any:
        if _is_searching.get():
            return await function(*args, **kwargs)
        with _Search(function, name, form, args, kwargs) as one:
            if in_trial():
                import asyncio

                one.found = await asyncio.to_thread(one.ask_runner)
            else:
                one.found = await function(*args, **kwargs)
        return one.found

    is_async = inspect.iscoroutinefunction(function)
    return functools.wraps(function)(search_async if is_async else search)


class _Search:
    """One call of a marked retriever. Leaving its context reports what was `found`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        form: str | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._function, self._name, self._form = function, name, form
        self._args, self._kwargs = args, kwargs
        self.found: Any = None

    def __enter__(self) -> "_Search":
        self._started, self._entered = time.time_ns(), _is_searching.set(True)
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        _is_searching.reset(self._entered)
        if error is None:
            with suppress(Exception):  # tracing must never break production
                self._report()

    def ask_runner(self) -> Any:
        query, options = self._asked()
        if query is None:
            current.give_up(f"the retriever {self._name} got no text. Mark one that takes a query.")
        answer = tell_runner("retrieve", {"name": self._name, "query": query, "options": options})
        if answer["error"]:
            raise ToolError(answer["error"])
        return _as_returned(self._function, answer["passages"], self._form or answer["form"])

    def _asked(self) -> tuple[str | None, dict[str, Any]]:
        """Return the query, and the other values that may change what is found."""
        bound = inspect.signature(self._function).bind(*self._args, **self._kwargs)
        bound.apply_defaults()
        given: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_spread = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            given |= value if is_spread else {name: value}
        texts = [name for name, value in given.items() if isinstance(value, str)]
        first = min(texts, key=lambda name: name not in ("query", "question"), default="")
        query, owner = given.pop(first, None), given.get("self")
        if _RETRIEVER in lineage(type(owner)):
            settings = {name: getattr(owner, name, None) for name in ("k", "top_k", "search_type")}
            given = settings | getattr(owner, "search_kwargs", {}) | given
        for name in given.keys() & {
            "filter",
            "filters",
            "where",
        }:  # many stores have a class for it
            given[name] = json.loads(json.dumps(given[name], default=_as_filter))
        return query, {name: v for name, v in given.items() if v is not None and _is_plain(v)}

    def _report(self) -> None:
        """Add a span to the trace that the search is part of, if there is one."""
        trace = sys.modules.get("opentelemetry.trace")
        if trace is None or os.environ.get(_CAPTURE, "").lower() in ("false", "no_content"):
            return
        parent = trace.get_current_span()
        # This library keeps its spans out of OpenTelemetry's context.
        if library := sys.modules.get("openinference.instrumentation.langchain"):
            parent = library.get_current_span() or parent
        if not parent.is_recording():
            return
        (query, options), (passages, form) = self._asked(), _as_passages(self.found)
        mark = {"name": self._name, "options": options, "form": form}
        trace.get_tracer("afterrun").start_span(
            f"retrieval {self._name}",
            context=trace.set_span_in_context(parent),
            start_time=self._started,
            attributes={
                "gen_ai.operation.name": "retrieval",
                "gen_ai.retrieval.query.text": query or "",
                "gen_ai.retrieval.documents": json.dumps(passages, default=_as_data),
                "afterrun.retriever": json.dumps(mark),
            },
        ).end()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _as_data(value: Any) -> Any:
    import dataclasses

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, which many scores are
        return value.tolist()
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def _as_filter(value: Any) -> Any:
    """Return a filter as data, without the address in memory that a function's text has."""
    data = _as_data(value)
    return re.sub(r" at 0x\w+", "", data) if isinstance(data, str) else data


def _as_passages(found: Any) -> tuple[list[Any], str]:
    """Return what a retriever found as a list, with the name of the form that it had."""

    def is_document(value: Any) -> bool:
        return _DOCUMENT in lineage(type(value))

    def passage(document: Any) -> dict[str, Any]:
        parts = {"id": document.id, "metadata": document.metadata}
        return {"content": document.page_content} | {k: v for k, v in parts.items() if v}

    if not isinstance(found, list | tuple):
        return [found], "one"
    if found and all(map(is_document, found)):
        return list(map(passage, found)), "documents"
    if found and all(isinstance(p, tuple) and len(p) == 2 and is_document(p[0]) for p in found):
        return [passage(one) | {"score": float(score)} for one, score in found], "scored documents"
    has_objects = any(not isinstance(one, dict | list | tuple | str) for one in found)
    return list(found), "objects" if has_objects else "list"


def _as_returned(function: Callable[..., Any], passages: list[Any], form: str | None) -> Any:
    """Return passages in their recorded form, or else in the one that the function declares."""
    from .results import Misfit, converted, declared_result

    declared = declared_result(Tool(function))
    item = next(iter(get_args(declared)), None)
    texts = [one.get("content", one) if isinstance(one, dict) else one for one in passages]
    if form is None and declared is str:
        return "\n\n".join(map(str, texts))
    if form is None and item is str:
        return texts
    if form is None and any(
        isinstance(kind, type) and _DOCUMENT in lineage(kind) for kind in (item, *get_args(item))
    ):
        form = "scored documents" if get_args(item) else "documents"
    if form in ("documents", "scored documents"):
        from importlib import import_module

        make = import_module("langchain_core.documents").Document
        parts = [one if isinstance(one, dict) else {} for one in passages]
        made = [
            make(str(text), id=one.get("id"), metadata=one.get("metadata") or {})
            for text, one in zip(texts, parts, strict=True)
        ]
        scores = [one.get("score", 0.0) for one in parts]
        return made if form == "documents" else list(zip(made, scores, strict=True))
    name = innermost(function).__name__
    try:
        found = converted(declared, passages[0] if form == "one" and passages else passages)
    except Misfit as misfit:
        current.give_up(f"what the task has for the retriever {name} {misfit}")
    if form == "objects" and found and _is_plain(found):
        current.give_up(
            f"the retriever {name} returns objects of a class that it does not name. Give it a "
            "return annotation such as `list[Hit]`, with a dataclass or a pydantic model."
        )
    return found
