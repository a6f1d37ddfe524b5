"""The program inside a Python agent's trial: it imports the agent, runs it once and reports.

It reads its job as JSON on standard input, and writes its report among the trial's notes. A
job with no task is the check before the first trial: the agent is only imported, and the report
describes its tools and the libraries that it loaded.
"""

import gc
import importlib
import inspect
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache, reduce
from pathlib import Path
from traceback import walk_tb
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn, TypedDict

from wrapt import register_post_import_hook

from afterrun.errors import describe
from afterrun.model.provider_errors import classify_exception, exception_chain
from afterrun.replay.sandbox.callers import note_callers
from afterrun.replay.sandbox.model_watch import ModelWatch
from afterrun.replay.sandbox.plan import (
    CALLERS,
    MODEL_NOTE,
    MODEL_WAIT,
    NOTES_VARIABLE,
    PROJECT_VARIABLE,
    REPORT,
)
from afterrun.sdk.functions import is_library, lineage
from afterrun.sdk.refusals import UntypedRefusal
from afterrun.sdk.trial import TRIAL_URL, current, register_as_afterrun_sdk, tell_runner

# These libraries patch the standard library, and must do so before anything else has seen it.
_PATCHERS = ("gevent", "eventlet")
_OPTIONAL_PARAMETERS = ("history", "context", "now", "env")

# This runs on import, so that the survey does not take it for a module that the agent loaded.
register_as_afterrun_sdk()


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    survey = ImportSurvey(job["agent"], job["root"])
    prepare(job)
    run_job(job, survey)
    gc.freeze()


def prepare(job: dict[str, Any]) -> None:
    """Do the set-up that is the same for every trial, and must come before any library loads."""
    sys.path.insert(0, job["root"])
    _disable_trace_uploads()
    # Collecting garbage while a framework is imported, and at exit, doubles a trial's CPU time.
    gc.disable()


def run_job(job: dict[str, Any], survey: "ImportSurvey | None" = None) -> None:
    """Import the agent, run or inspect it as the job asks, and write the report.

    A fork passes no `survey`, since its libraries are already loaded.
    """
    notes, root = Path(os.environ[NOTES_VARIABLE]), job["root"]
    reporter = _Reporter(notes / REPORT, root)
    sys.path[:] = [_seen(folder, root) for folder in sys.path]
    job["root"] = _seen(root, root)
    current.give_up = reporter.give_up
    note_callers(str(notes / CALLERS), job["root"])
    if "task" in job:
        ModelWatch(str(notes / MODEL_NOTE), str(notes / MODEL_WAIT)).install()
    try:
        agent = _import_agent(job["agent"])
    except (Exception, SystemExit) as error:
        reporter.report({"kind": "broken", "text": describe(error, job["root"])})
        return
    if survey and "task" not in job:
        reporter.report({"libraries": survey.result()} | _inspect(agent, job["root"]))
        return
    reporter.send_spans = _export_spans()
    if survey:
        gc.freeze()
    gc.enable()
    reporter.report(_converse(agent, job))


class _Reporter:
    """Writes the report that the runner reads once the process has ended."""

    def __init__(self, path: Path, root: str) -> None:
        self.send_spans: Callable[[], object] = lambda: None
        self._path, self._root = path, root
        self._lock = threading.Lock()

    def report(self, report: dict[str, Any]) -> None:
        """Send the agent's spans and write the report, unless one has been written already."""
        with self._lock:
            if self._path.exists():
                return
            # The spans go first, since the agent's own exporters can use up the time left at exit.
            self.send_spans()
            draft = self._path.with_suffix(f".{os.getpid()}")
            marks = {
                "wrapped": sorted(current.wrapped),
                "marks_every_tool": current.marks_every_tool,
            }
            text = json.dumps(marks | report)
            # The runner knows the project only by its real path.
            seen, real = (
                json.dumps(path)[1:-1] for path in (_seen(self._root, self._root), self._root)
            )
            draft.write_text(text.replace(seen, real), "utf-8")
            draft.replace(self._path)

    def give_up(self, reason: str) -> NoReturn:
        """Report the trial as broken, and end the process at once.

        An agent would catch an exception, and then be graded on what that made it do.
        """
        self.report({"kind": "broken", "text": reason, "gave_up": True})
        os._exit(1)


def _seen(path: str, root: str) -> str:
    """Return where this trial sees a path. It may have a copy of the project at `root`."""
    is_inside = f"{path}{os.sep}".startswith(root + os.sep)
    return os.environ.get(PROJECT_VARIABLE, root) + path[len(root) :] if is_inside else path


def _import_agent(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return reduce(getattr, attribute.split("."), importlib.import_module(module))


def _converse(agent: Callable[..., Any], job: dict[str, Any]) -> dict[str, Any]:
    """Call the agent for each of the user's turns, and return the report of how it ended."""
    task = job["task"]
    offered = {
        "history": task["history"],
        "context": task["context"],
        "now": datetime.fromisoformat(task["now"]) if task["now"] else datetime.now(UTC),
        "env": SimpleNamespace(call=_call_environment),
    }
    try:
        answer = _call_agent(agent, task["input"], offered)
        while (turn := tell_runner("turn", {"answer": answer}))["input"] is not None:
            answer = _call_agent(agent, turn["input"], offered | {"history": turn["history"]})
    except (Exception, SystemExit) as error:
        text = describe(error, job["root"])
        if found := classify_exception(error):
            return {"kind": "crashed", "text": text, "trouble": found}
        untyped = [cause for cause in exception_chain(error) if isinstance(cause, UntypedRefusal)]
        if untyped and _passed_a_handler(error, job["root"]):
            return {"kind": "broken", "text": untyped[0].advice}
        return {"kind": "crashed", "text": text}
    return {"kind": "answered", "text": answer}


def _call_agent(agent: Callable[..., Any], message: str, offered: dict[str, Any]) -> str | None:
    """Call the agent with one message, and return its answer as text."""
    answer = agent(message, **{name: offered[name] for name in _optional_parameters_of(agent)})
    if inspect.iscoroutine(answer):
        answer = _event_loop().run(answer)
    if answer is None or isinstance(answer, str):
        return answer
    try:
        from pydantic_core import to_json
    except ImportError:  # The agent's own virtual environment may lack it.
        return json.dumps(answer, default=str, ensure_ascii=False, separators=(",", ":"))
    return to_json(answer, fallback=str).decode()


def _optional_parameters_of(agent: Callable[..., Any]) -> list[str]:
    after_message = list(inspect.signature(agent).parameters)[1:]
    return [name for name in _OPTIONAL_PARAMETERS if name in after_message]


@cache
def _event_loop() -> Any:
    """Return the one event loop of all turns, since async clients belong to their first loop."""
    import asyncio

    return asyncio.Runner()


def _call_environment(name: str, arguments: dict[str, Any] | None = None) -> SimpleNamespace:
    return SimpleNamespace(**tell_runner("call", {"name": name, "arguments": arguments or {}}))


def _passed_a_handler(error: BaseException, root: str) -> bool:
    """Return whether an exception passed through agent code that has a `try` or `with`.

    If it did not, an exception of any other class would have crashed the agent too.
    """
    frames = (frame for one in exception_chain(error) for frame, _ in walk_tb(one.__traceback__))
    return any(
        code.co_exceptiontable and code.co_filename.startswith(root)
        for code in (frame.f_code for frame in frames)
        if "site-packages" not in code.co_filename
    )


def _disable_trace_uploads() -> None:
    """Stop the OpenAI Agents SDK from uploading its traces.

    It uploads to the host that also serves the model, so the sandbox cannot tell the two
    apart. The SDK's own switch would also turn off the spans that instrumentations make from its
    traces.
    """

    def disarm(processors: Any) -> None:
        if exporter := getattr(processors, "BackendSpanExporter", None):
            exporter.export = exporter._export_with_deadline = lambda *args, **kwargs: None

    register_post_import_hook(disarm, "agents.tracing.processors")


def _export_spans() -> Callable[[], object]:
    """Export the agent's spans to the runner, and return a function that flushes them.

    This serves an agent that is instrumented, but leaves it to its host to set up an exporter.
    """
    if "opentelemetry.trace" not in sys.modules:
        return lambda: None
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:  # The agent's own virtual environment may have only the API.
        return lambda: None
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    if not isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        return lambda: None
    processor = BatchSpanProcessor(OTLPSpanExporter(f"{os.environ[TRIAL_URL]}/v1/traces"))
    provider.add_span_processor(processor)
    return processor.force_flush


def _inspect(agent: Any, root: str) -> dict[str, Any]:
    """Check that the agent can be called, and report its tools and its source files."""
    try:
        if (
            inspect.isclass(agent)
            or inspect.isasyncgenfunction(agent)
            or inspect.isgeneratorfunction(agent)
        ):
            raise TypeError("a class or a generator returns no answer")
        optional = _optional_parameters_of(agent)
        inspect.signature(agent).bind("", **dict.fromkeys(optional))
    except (TypeError, ValueError) as error:
        takes = ", ".join(_OPTIONAL_PARAMETERS)
        text = f"it must be a function that takes the message, and may take {takes} ({error})"
        return {"kind": "broken", "text": text}
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    return {
        "kind": "inspected",
        "wrapped": sorted(name for name in current.wrapped if not _is_shadowed(name, agent)),
        "delegations": sorted(_delegations()),
        "takes_env": "env" in optional,
        "files": [f for f in files if f and f.startswith(root) and "site-packages" not in f],
    }


def _is_shadowed(name: str, agent: Any) -> bool:
    """Return whether the agent's own module has an unwrapped function of this name."""
    found = getattr(sys.modules.get(getattr(agent, "__module__", "")), name, None)
    return inspect.isfunction(found) and inspect.unwrap(found) not in current.wrapped[name]


def _delegations() -> Iterator[str]:
    """Yield the names of the OpenAI Agents SDK's handoffs and sub-agents.

    The SDK shows them to a model as tools, but they need no wrapping.
    """
    sdk = sys.modules.get("agents")
    if not isinstance(kind := getattr(sdk, "Agent", None), type):
        return
    if ("agents", "AgentBase") not in lineage(kind):  # It is the user's own agents.py.
        return
    for agent in [found for found in gc.get_objects() if issubclass(type(found), kind)]:
        yield from (tool.name for tool in agent.tools if getattr(tool, "_is_agent_tool", False))
        for target in agent.handoffs:
            yield getattr(target, "tool_name", None) or vars(sdk)["handoff"](target).tool_name


class Libraries(TypedDict):
    """What importing the agent loaded, which tells the fork server what it may preload."""

    files: dict[str, str]
    """The file of each library module, in the order in which the modules finished loading."""
    own: list[str]
    """The modules that each trial must import itself."""
    variables: list[str]
    """The environment variables that changed as the agent loaded, such as from a .env file."""


class ImportSurvey:
    """Sorts the modules that importing an agent loads into libraries and the agent's own.

    It must be made before the agent is imported, and before its project is on the path.
    """

    def __init__(self, agent: str, root: str) -> None:
        self._package = agent.partition(":")[0].partition(".")[0]
        self._folders = tuple(
            spelling + os.sep
            for folder in sys.path
            if is_library(folder) or folder.endswith("dist-packages")
            for spelling in (folder, _seen(folder, root))
        )
        self._variables = dict(os.environ)
        self._at_start = set(sys.modules)

    def is_library(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        return package != self._package and (
            package == "afterrun" or file.startswith(self._folders)
        )

    def result(self) -> Libraries:
        """Return what has been loaded and changed since the survey was made."""
        changed = {name for name, _ in self._variables.items() ^ os.environ.items()}
        found = Libraries(files={}, own=[], variables=sorted(changed))
        for name, module in list(sys.modules.items()):
            if name in self._at_start:
                continue
            names = namespace(module)
            if not isinstance(file := names.get("__file__"), str):
                if not names.get("__spec__"):  # It may be the agent's stand-in for a library.
                    found["own"].append(name)
            elif self.is_library(name, file) and not self._is_patched(names):
                found["files"][name] = file
            else:
                found["own"].append(name)
        if any(name in sys.modules for name in _PATCHERS):
            found["files"] = {}
        return found

    def _is_patched(self, names: dict[str, Any]) -> bool:
        """Return whether a module holds one of the user's functions as a global.

        It would lack that function if it were loaded before the user's code.
        """
        values = list(names.values())  # A thread of the agent may be adding to them.
        homes = (value.__globals__ for value in values if type(value) is FunctionType)
        return any(
            not self.is_library(str(home.get("__name__")), file)
            for home in homes
            if home is not names and isinstance(file := home.get("__file__"), str)
        )


def namespace(module: object) -> dict[str, Any]:
    """Return a module's globals without waking a lazy module, as reading any attribute would."""
    if not issubclass(type(module), ModuleType):
        return {}
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


if __name__ == "__main__":
    main()
