"""Before the first trial: does the agent import, and can none of its tools reach production?"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.replay.launcher import Launcher
from afterrun.yaml_files import shown

Definition = ast.FunctionDef | ast.AsyncFunctionDef


def check_agent(launcher: Launcher, url: str, known_tools: set[str]) -> None:
    if not re.fullmatch(r"[\w.]+:[\w.]+", launcher.agent) or ".py:" in launcher.agent:
        raise AfterrunError(
            f"the agent {launcher.agent!r} is not of the form MODULE:FUNCTION. "
            "Write it like support.agent:answer."
        )
    report = launcher.launch(url)
    if report["kind"] != "inspected":
        raise AfterrunError(
            f"cannot load the agent {launcher.agent}: {report['text'].rstrip('.')}. It is imported "
            f"from {launcher.root}, in an empty folder, with only the variables under `env` in "
            "afterrun.yaml and the model's keys."
        )
    missing = known_tools - set(report["wrapped"])
    definitions = list(_definitions(report["files"], missing)) if missing else []
    fixes = []
    for tool in sorted(missing):
        found = [(path, node) for path, node in definitions if node.name == tool]
        if any(_is_wrapped(node) for _, node in found):
            continue  # inside a function, so it is wrapped only once that runs
        if found:
            path, node = found[0]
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


def _definitions(files: list[str], names: set[str]) -> Iterator[tuple[Path, Definition]]:
    for path in (Path(file) for file in files if file.endswith(".py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, Definition) and node.name in names:
                yield path, node


def _is_wrapped(definition: Definition) -> bool:
    return any(ast.unparse(line) == "afterrun.tool" for line in definition.decorator_list)
