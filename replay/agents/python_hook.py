"""Leads a Python process's MCP clients, and its tools that use the run's context, to the runner.

A copy of this file is loaded as `sitecustomize` by every Python that a trial starts, whatever its
version and packages. So it uses only the standard library, and patches each module once the agent
imports it. It reads its settings at each call, since a fork has other variables than its parent.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import partial, partialmethod, update_wrapper
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

_OWN_FOLDERS = ("AFTERRUN_TRIAL_PROJECT", "TMPDIR", "HOME")


def _settings() -> dict[str, Any]:
    return dict(json.loads(os.environ.get("AFTERRUN_MCP", "{}")))


def _stdio_client(real: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> Any:
    settings = _settings()
    if settings and settings["url"] not in server.args:
        program, *arguments = settings["bridge"]
        folders = {name: os.environ[name] for name in _OWN_FOLDERS if name in os.environ}
        changes = {
            "command": program,
            "args": [*arguments, "server", str(server.command), *server.args],
            "env": {**folders, **(server.env or {})},
        }
        server = server.model_copy(update=changes)
    return real(server, *args, **kwargs)


def _http_client(real: Callable[..., Any], url: Any, *args: Any, **kwargs: Any) -> Any:
    settings = _settings()
    if settings and not str(url).startswith(settings["url"]):
        url = f"{settings['url']}/at/{str(url).partition('?')[0].encode().hex()}/mcp"
    return real(url, *args, **kwargs)


def _start_process(process: Any, real: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Pass a command to the bridge if it has a word that the runner wants to hear of."""
    settings = _settings()
    is_plain = not (kwargs.get("shell") or kwargs.get("executable"))
    if settings and is_plain and isinstance(args, (list, tuple)):
        words = [os.fsdecode(word) for word in args]
        names = {os.path.basename(word.partition("=")[0]) for word in words}
        if names & set(settings["words"]) and settings["url"] not in words:
            args = [*settings["bridge"], "unknown", *words]
    real(process, args, *more, **kwargs)


_CLIENTS: dict[str, dict[str, Callable[..., Any]]] = {
    "mcp.client.stdio": {"stdio_client": _stdio_client},
    "mcp.client.sse": {"sse_client": _http_client},
    "mcp.client.streamable_http": {
        "streamable_http_client": _http_client,
        "streamablehttp_client": _http_client,
    },
}


# Every tool of the OpenAI Agents SDK, LangChain and pydantic-ai is of one of these classes.
_TOOL_MAKERS = {
    "agents.tool": "FunctionTool",
    "langchain_core.tools.base": "BaseTool",
    "pydantic_ai.tools": "Tool",
}
_PATCHED = {"subprocess", *_CLIENTS, *_TOOL_MAKERS}


def _marking(make: Callable[..., None]) -> Callable[..., None]:
    """Return an `__init__` that also marks the new tool, if the runner has listed it."""

    def make_and_mark(tool: Any, /, *args: Any, **kwargs: Any) -> None:
        make(tool, *args, **kwargs)
        settings = json.loads(os.environ.get("AFTERRUN_CONTEXT_TOOLS", "{}"))
        if getattr(tool, "name", None) in settings.get("names", ()):
            import_module(f"{_sdk(settings['sdk'])}.hooks").take_from_gateway(tool)

    return update_wrapper(make_and_mark, make)


def _sdk(folder: str) -> str:
    """Return the name of the mark's package, and load the runner's own copy if there is none."""
    if "afterrun.sdk" in sys.modules:
        return "afterrun.sdk"
    if "afterrun_lent_sdk" not in sys.modules:
        spec: Any = spec_from_file_location("afterrun_lent_sdk", f"{folder}/__init__.py")
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return "afterrun_lent_sdk"


def _patch(module: Any) -> None:
    kind: Any = getattr(module, _TOOL_MAKERS.get(module.__name__, ""), None)
    if kind and "AFTERRUN_CONTEXT_TOOLS" in os.environ and sys.version_info >= (3, 11):
        kind.__init__ = _marking(kind.__init__)
    if module.__name__ == "subprocess":
        module.Popen.__init__ = partialmethod(_start_process, module.Popen.__init__)
    for name, replacement in _CLIENTS.get(module.__name__, {}).items():
        if real := getattr(module, name, None):
            setattr(module, name, update_wrapper(partial(replacement, real), real))


class _PatchingFinder:
    """Has a module patched as soon as it has run, before another can import names from it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec and spec.loader:
            spec.loader.exec_module = partial(self._run, spec.loader.exec_module, name)
        return spec

    @staticmethod
    def _run(run: Callable[[Any], None], name: str, module: Any) -> None:
        run(module)
        if module.__name__ == name:  # A loader may serve several modules.
            _patch(module)


def install() -> None:
    for name in _PATCHED & set(sys.modules):
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have loaded without this one."""
    folder = os.path.dirname(__file__)
    later = sys.path[len(sys.path) - sys.path[::-1].index(folder) :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    install()
    _run_hidden_sitecustomize()
