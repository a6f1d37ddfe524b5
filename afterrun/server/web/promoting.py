"""From a transcript to a task, through the `promote` command itself.

In a process of its own, the user's graders and the learning of rules cannot stall ingest.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

from starlette.responses import Response

from afterrun.api.operations import Explanation
from afterrun.client import SERVER_URL
from afterrun.errors import AfterrunError
from afterrun.model.values import Json
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.promote.turns import turns_of
from afterrun.server.web.visit import Visit

MAX_SECONDS = 600

_one_at_a_time = threading.Lock()


def form(visit: Visit) -> Response:
    return _page(visit, visit.explanation(visit.id))


def promote(visit: Visit) -> Response:
    found, saves = visit.explanation(visit.id), bool(visit.text("save"))
    name, flags = found.transcript.id, _flags(visit)
    try:
        made = _run(visit.project.root, [*flags, *["--dry-run"] * (not saves), "--", name])
    except AfterrunError as problem:
        return _page(visit, found, 400, problem=str(problem))
    path = Path(made["path"])
    return _page(
        visit,
        found,
        made=made,
        is_saved=saves,
        path=os.path.relpath(path, visit.project.root),
        task=YamlFile.read(path, made["text"]).data,
        command=shlex.join(["afterrun", "promote", *flags, *["--"] * name.startswith("-"), name]),
    )


def _page(visit: Visit, found: Explanation, status: int = 200, **result: object) -> Response:
    turns, own_first = turns_of(found.transcript)
    values = {"made": None, "problem": None, "turns": turns, "own_first": own_first}
    return visit.page("promote", status, found=found, **values | result)


def _flags(visit: Visit) -> list[str]:
    def lines(name: str) -> list[str]:
        return [line.strip() for line in visit.given.get(name, "").splitlines() if line.strip()]

    rows = zip(visit.given.getlist("path"), visit.given.getlist("value"), strict=False)
    values = {name: lines(name) for name in ("turn", "expect", "like", "set", "name")}
    values["expect"] += [f"{path}={value}" for path, value in rows if value.strip()]
    values["personal"] = visit.given.get("personal", "").replace(",", " ").split()
    switches = [f"--{name}" for name in ("unchanged", "raw", "force") if visit.text(name)]
    return [f"--{name}={value}" for name, given in values.items() for value in given] + switches


def _run(folder: Path, words: list[str]) -> Json:
    command = [sys.executable, "-P", "-m", "afterrun", "promote", "--format=json", *words]
    variables = {name: value for name, value in os.environ.items() if name != SERVER_URL}
    try:
        with _one_at_a_time:
            ended = subprocess.run(
                command,
                cwd=folder,
                env=variables | {"PYTHONIOENCODING": "utf-8"},
                input="",
                capture_output=True,
                encoding="utf-8",
                timeout=MAX_SECONDS,
            )
    except subprocess.TimeoutExpired:
        raise AfterrunError(
            f"it took over {MAX_SECONDS // 60} minutes. Run `afterrun promote` in a terminal."
        ) from None
    except (OSError, ValueError) as error:
        raise AfterrunError(f"`promote` did not start: {error}. Check what you typed.") from None
    if ended.returncode or not ended.stdout:
        # Warnings come before the errors, which may take several lines.
        errors = re.split("(?m)^error: ", ended.stderr)[1:]
        raise AfterrunError("".join(errors).strip() or "`promote` was cut short. Try a terminal.")
    return json.loads(ended.stdout)[0]
