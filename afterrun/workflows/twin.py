"""`twin`: from a task to the file of its counter-case."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.model.values import Json, as_text
from afterrun.project import yaml_files
from afterrun.project.settings import Project
from afterrun.project.yaml_files import YamlFile, compact, short_path
from afterrun.replay.simulators.records.rules_file import rules_version
from afterrun.replay.tasks.task import Task, TaskFile, files_in, find_tasks
from afterrun.replay.validate.checking import check_task
from afterrun.replay.validate.findings import Finding
from afterrun.replay.validate.flips import Flip, given_flips, inferred_flip
from afterrun.replay.validate.history import Tally
from afterrun.replay.validate.twin import TwinMaker
from afterrun.workflows.task_history import records_read

_LEVELS_ON_OWN_LINES = {"graders": 1, "turns": 1, "reference": 2, "seed": 2}


@dataclass(frozen=True)
class TwinWishes:
    values: tuple[str, ...]
    expect: tuple[str, ...]
    unchanged: bool
    name: str | None
    force: bool


@dataclass(frozen=True)
class Twinned:
    task: str
    path: str
    sound: bool
    """An unsound twin is not written, since its failures would be held against the agent."""
    flipped: dict[str, Json]
    graders: list[Json]
    notes: list[str]
    findings: list[Finding]


def twin(project: Project, name: str, wishes: TwinWishes) -> Twinned:
    original, *others = find_tasks(project, [name])
    if others:
        raise AfterrunError(f"{name} holds several tasks. Name one of them.")
    if not any(original.spec.seed.values()):
        raise AfterrunError(f"{original.id} has no seed to flip. Write its counter-case by hand.")
    catalog = Catalog(project, rules_version(original.rules))
    graders = catalog.build(original.file, "graders")
    flips = given_flips(original, wishes.values) or [
        inferred_flip(original, graders, lambda table: _records(project, original, table))
    ]
    _refuse_invisible(original, flips)
    path = _path(project, original, flips[0], wishes)
    maker = TwinMaker(original, catalog, project.config().live, path)
    made = maker.make(flips, wishes.unchanged, wishes.expect)
    checked = check_task(made.task, catalog.build(made.task.file, "graders"), Tally(), False)
    if checked.sound:
        yaml_files.write(path, _laid_out(made.task.file.data))
    return Twinned(
        path.stem,
        str(path),
        checked.sound,
        {flip.path: flip.new for flip in flips},
        made.task.spec.graders,
        made.notes,
        checked.findings,
    )


def _records(project: Project, task: Task, table: str) -> list[Json]:
    records = records_read(project, task.rules, table)
    for path in files_in(project.tasks_dir):
        with suppress(AfterrunError):
            records += YamlFile.read(path).parse(TaskFile).seed.get(table, {}).values()
    return records


def _refuse_invisible(task: Task, flips: list[Flip]) -> None:
    for flip in flips:
        if not task.rules.code and flip.table not in task.rules.table_names:
            raise AfterrunError(
                f"no tool rule uses the table {flip.table}, so no agent could see the flip. "
                "Run `afterrun tools learn`, or write the rules in evals/tools.yaml."
            )


def _path(project: Project, original: Task, flip: Flip, wishes: TwinWishes) -> Path:
    name = _default_name(original.id, flip) if wishes.name is None else wishes.name
    name = name.removesuffix(".yaml")
    if not re.fullmatch(r"\w[\w.-]{0,150}", name):
        raise AfterrunError(
            f"{name!r} cannot be a task's file name. Give --name with letters, digits and dashes."
        )
    if name == original.id:
        raise AfterrunError(f"the twin would replace {name} itself. Choose another --name.")
    own = files_in(project.tasks_dir)
    folder = original.file.path.parent if original.file.path in own else project.tasks_dir
    path = next((one for one in own if one.stem == name), folder / f"{name}.yaml")
    if path.exists() and not wishes.force:
        raise AfterrunError(f"{short_path(path)} exists. Choose another --name, or add --force.")
    return path


def _default_name(original: str, flip: Flip) -> str:
    old, new = (_slug(as_text(value)) for value in (flip.old, flip.new))
    suffix = new if isinstance(flip.new, str) and new else _slug(f"{flip.field} {new}")
    return f"{original.removesuffix(f'-{old}')[:100]}-{suffix}"


def _slug(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text.lower())[:40].strip("-")


def _laid_out(document: dict[str, Json]) -> dict[str, Json]:
    keys = sorted(document, key=lambda key: key not in ("format", "suite", "description"))
    return {key: compact(document[key], 0, _LEVELS_ON_OWN_LINES.get(key, 1)) for key in keys}
