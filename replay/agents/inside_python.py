"""The inside of a trial's process: imports the user's agent, runs it once and reports.

It reads its job as JSON on standard input, and writes its report to the file that the job names.
"""

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache, reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from afterrun import wrapping
from afterrun.errors import describe

OPTIONAL_PARAMETERS = ("history", "context", "now", "env")

_NO_CONNECTION = {
    *("APIConnectionError", "ConnectError", "ConnectTimeout", "EndpointConnectionError"),
    *("ConnectionRefusedError", "ConnectionResetError", "gaierror"),
}


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    sys.path.insert(0, job["root"])
    try:
        agent = _import(job["agent"])
    except (Exception, SystemExit) as error:
        report = {"kind": "broken", "text": describe(error, job["root"])}
    else:
        report = _run(agent, job) if "task" in job else _inspect(agent, job["root"])
    draft = Path(f"{job['report']}.new")
    draft.write_text(json.dumps(report))
    draft.replace(job["report"])
    # Tracer providers flush their spans as the interpreter exits.


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return reduce(getattr, attribute.split("."), importlib.import_module(module))


def _inspect(agent: Any, root: str) -> dict[str, Any]:
    try:
        if (
            inspect.isclass(agent)
            or inspect.isasyncgenfunction(agent)
            or inspect.isgeneratorfunction(agent)
        ):
            raise TypeError("a class or a generator returns no answer")
        extras = _extras_taken(agent)
        inspect.signature(agent).bind("", **dict.fromkeys(extras))
    except (TypeError, ValueError) as error:
        takes = ", ".join(OPTIONAL_PARAMETERS)
        text = f"it must be a function that takes the message, and may take {takes} ({error})"
        return {"kind": "broken", "text": text}
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    return {
        "kind": "inspected",
        "wrapped": sorted(name for name in wrapping.wrapped if not _is_shadowed(name, agent)),
        "takes_env": "env" in extras,
        "files": [f for f in files if f and f.startswith(root) and "site-packages" not in f],
    }


def _is_shadowed(name: str, agent: Any) -> bool:
    """Whether the agent's own module has another function of this name, which is not wrapped."""
    found = getattr(sys.modules.get(getattr(agent, "__module__", "")), name, None)
    return inspect.isfunction(found) and inspect.unwrap(found) not in wrapping.wrapped[name]


def _extras_taken(agent: Callable[..., Any]) -> list[str]:
    after_message = list(inspect.signature(agent).parameters)[1:]
    return [name for name in OPTIONAL_PARAMETERS if name in after_message]


def _run(agent: Callable[..., Any], job: dict[str, Any]) -> dict[str, Any]:
    _collect_spans()
    task = job["task"]
    offered = {
        "history": task["history"],
        "context": task["context"],
        "now": datetime.fromisoformat(task["now"]) if task["now"] else datetime.now(UTC),
        "env": SimpleNamespace(call=_call_environment),
    }
    try:
        answer = _ask(agent, task["input"], offered)
        while (turn := wrapping.tell_runner("turn", {"answer": answer}))["input"] is not None:
            answer = _ask(agent, turn["input"], offered | {"history": turn["history"]})
    except (Exception, SystemExit) as error:
        text = describe(error, job["root"])
        if any(map(_is_outage, _causes(error))):
            return {"kind": "outage", "text": f"a provider was not available: {text}"}
        return {"kind": "crashed", "text": text}
    return {"kind": "answered", "text": answer}


def _ask(agent: Callable[..., Any], message: str, offered: dict[str, Any]) -> str | None:
    answer = agent(message, **{name: offered[name] for name in _extras_taken(agent)})
    if inspect.iscoroutine(answer):
        answer = _event_loop().run(answer)
    if answer is None or isinstance(answer, str):
        return answer
    from pydantic_core import to_json

    return to_json(answer, fallback=str).decode()


@cache
def _event_loop() -> Any:
    """One for all turns, since async clients belong to the loop that first used them."""
    import asyncio

    return asyncio.Runner()


def _call_environment(name: str, arguments: dict[str, Any] | None = None) -> SimpleNamespace:
    return SimpleNamespace(
        **wrapping.tell_runner("call", {"name": name, "arguments": arguments or {}})
    )


def _collect_spans() -> None:
    """For an agent that is instrumented, but leaves it to its host to set an exporter up."""
    if "opentelemetry.trace" not in sys.modules:
        return
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        exporter = OTLPSpanExporter(f"{os.environ[wrapping.TRIAL_URL]}/v1/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter))


def _causes(error: object) -> Iterator[BaseException]:
    if isinstance(error, BaseException):
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        handling = None if error.__suppress_context__ else error.__context__
        for inner in (error.__cause__ or handling, getattr(error, "reason", None), *members):
            yield from _causes(inner)


def _is_outage(error: BaseException) -> bool:
    """429, 5xx or no connection, as the common HTTP and model clients report them."""
    holder = getattr(error, "response", None)
    statuses = [
        getattr(at, name, None) for at in (error, holder) for name in ("status_code", "status")
    ]
    if any(isinstance(status, int) and (status == 429 or status >= 500) for status in statuses):
        return True
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & _NO_CONNECTION) or type(error).__name__ == "ConnectionError"


if __name__ == "__main__":
    main()
