"""Before the first trial: does the agent import, and can none of its tools reach production?"""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.values import Json
from afterrun.project.yaml_files import shown
from afterrun.replay.agents.wrapped_in_source import Definition, WrappedInSource

Sources = dict[Path, ast.Module]


def check_name(agent: str) -> None:
    if not re.fullmatch(r"[\w.]+:[\w.]+", agent) or ".py:" in agent:
        raise AfterrunError(
            f"the agent {agent!r} is not of the form MODULE:FUNCTION. "
            "Write it like support.agent:answer."
        )


def check_report(report: dict[str, Json], agent: str, root: Path, known_tools: set[str]) -> None:
    if report.get("gave_up"):
        raise AfterrunError(f"cannot load the agent {agent}: {report['text']}")
    if report["kind"] != "inspected":
        raise AfterrunError(
            f"cannot load the agent {agent}: {report['text'].rstrip('.')}. It is imported "
            f"from {root}, in an empty folder, with only the variables under `env` in "
            "afterrun.yaml and the model's keys."
        )
    missing = known_tools - {*report["wrapped"], *report["delegations"]}
    if not missing:
        return
    loaded = _parsed(Path(file) for file in report["files"] if file.endswith(".py"))
    later = _parsed(set(_imported_later(loaded, root)) - loaded.keys())
    # A tool that is defined, imported or listed inside a function is wrapped only once that runs.
    wrapped = WrappedInSource(loaded.values(), later.values())
    fixes = []
    for tool in sorted(missing):
        found = _definitions(loaded, tool) or _definitions(later, tool)
        bare = [(path, node) for path, node in found if not wrapped.covers(node)]
        if bare:
            path, node = bare[0]
            fixes.append(f"add @afterrun.tool above `def {tool}` at {shown(path)}:{node.lineno}")
        elif not wrapped.has(tool) and not report["takes_env"]:
            fixes.append(
                f"add @afterrun.tool above `def {tool}`, pass its tool object to afterrun.tool "
                f"as the module loads, or list {tool} under `unwrapped` in afterrun.yaml if the "
                "agent no longer has it"
            )
    if fixes:
        raise AfterrunError(
            f"no trial was run, since a tool that is not wrapped would run for real: "
            f"{'; '.join(fixes)}."
        )


def _parsed(files: Iterable[Path]) -> Sources:
    sources = {}
    for path in files:
        with suppress(SyntaxError, ValueError, OSError):
            sources[path] = ast.parse(path.read_bytes())
    return sources


def _imported_later(sources: Sources, root: Path) -> Iterator[Path]:
    """The project's modules that these files import, though loading the agent did not."""
    for path, tree in sources.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                modules = [root / alias.name.replace(".", "/") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = path.parents[node.level - 1] if node.level else root
                package = base / (node.module or "").replace(".", "/")
                modules = [package, *(package / alias.name for alias in node.names)]
            else:
                continue
            candidates = (f for m in modules for f in (Path(f"{m}.py"), m / "__init__.py"))
            yield from filter(Path.is_file, candidates)


def _definitions(sources: Sources, name: str) -> list[tuple[Path, Definition]]:
    return [
        (path, node)
        for path, tree in sources.items()
        for node in ast.walk(tree)
        if isinstance(node, Definition) and node.name == name
    ]
