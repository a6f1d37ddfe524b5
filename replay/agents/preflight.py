"""Before the first trial: does the agent import, and can none of its tools reach production?"""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.values import Json
from afterrun.yaml_files import shown

Definition = ast.FunctionDef | ast.AsyncFunctionDef


def check_name(agent: str) -> None:
    if not re.fullmatch(r"[\w.]+:[\w.]+", agent) or ".py:" in agent:
        raise AfterrunError(
            f"the agent {agent!r} is not of the form MODULE:FUNCTION. "
            "Write it like support.agent:answer."
        )


def check_report(report: dict[str, Json], agent: str, root: Path, known_tools: set[str]) -> None:
    if report["kind"] != "inspected":
        raise AfterrunError(
            f"cannot load the agent {agent}: {report['text'].rstrip('.')}. It is imported "
            f"from {root}, in an empty folder, with only the variables under `env` in "
            "afterrun.yaml and the model's keys."
        )
    missing = known_tools - set(report["wrapped"])
    loaded = [Path(file) for file in report["files"] if file.endswith(".py")]
    fixes = []
    for tool in sorted(missing):
        # A tool that is defined or imported inside a function is wrapped only once that runs.
        found = _definitions(loaded, tool) or _definitions(_imported_later(loaded, root), tool)
        bare = [(path, node) for path, node in found if not _is_wrapped(node)]
        if found and not bare:
            continue
        if bare:
            path, node = bare[0]
            fixes.append(f"add @afterrun.tool above `def {tool}` at {shown(path)}:{node.lineno}")
        elif not report["takes_env"]:
            fixes.append(
                f"add @afterrun.tool above `def {tool}`, or list {tool} under `unwrapped` in "
                "afterrun.yaml if the agent no longer has it"
            )
    if fixes:
        raise AfterrunError(
            f"no trial was run, since a tool that is not wrapped would run for real: "
            f"{'; '.join(fixes)}."
        )


def _imported_later(files: list[Path], root: Path) -> Iterator[Path]:
    """The project's modules that these files import, though loading the agent did not."""
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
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


def _definitions(files: Iterable[Path], name: str) -> list[tuple[Path, Definition]]:
    found = []
    for path in files:
        with suppress(SyntaxError, ValueError, OSError):
            if f"def {name}".encode() in (source := path.read_bytes()):
                nodes = ast.walk(ast.parse(source))
                found += [(path, n) for n in nodes if isinstance(n, Definition) and n.name == name]
    return found


def _is_wrapped(definition: Definition) -> bool:
    return any(ast.unparse(line) == "afterrun.tool" for line in definition.decorator_list)
