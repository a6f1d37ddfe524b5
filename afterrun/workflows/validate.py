"""`check` and `graduate`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.project.settings import Project
from afterrun.project.yaml_files import YamlFile, short_path
from afterrun.replay.simulators.records.rules_file import load_rules, rules_version
from afterrun.replay.tasks.task import Task, task_paths
from afterrun.replay.validate import graduation, suite
from afterrun.replay.validate.checking import check_task
from afterrun.replay.validate.demands import demands_of
from afterrun.replay.validate.findings import Checked, Finding
from afterrun.replay.validate.history import Tally, latest
from afterrun.workflows.common import Progress
from afterrun.workflows.task_history import runs_by_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckReport:
    tasks: list[Checked]
    suite: list[Finding]


@dataclass(frozen=True)
class Candidate:
    task: str
    path: str
    graduates: bool
    reason: str


def check(
    project: Project, wanted: Sequence[str], ask_judges: bool, progress: Progress
) -> CheckReport:
    paths, rules = task_paths(project, wanted), load_rules(project.rules_path)
    catalog = Catalog(project, rules_version(rules))
    try:
        runs = runs_by_task(project)
    except AfterrunError as problem:
        log.warning("the stored trials were not checked, because %s", problem)
        runs = {}
    checked, demands = [], {}
    for done, path in enumerate(paths):
        progress(done, len(paths))
        try:
            _refuse_namesake(path, paths[:done])
            task = Task.of(YamlFile.read(path), rules)
            graders = catalog.build(task.file, "graders")
            trials = sum(runs.get((task.id, task.version), []), Tally())
            demands[task.id] = demands_of(task, graders)
            checked.append(check_task(task, graders, trials, ask_judges))
        except AfterrunError as problem:
            cause, _, step = str(problem).rpartition(". ")
            finding = Finding("unsound", "file", cause or step, step if cause else "Correct it.")
            checked.append(Checked(path.stem, str(path), [finding]))
    of_suite = [] if wanted else [*suite.one_sided(demands), *suite.too_small(len(paths))]
    return CheckReport(checked, of_suite)


def graduate(
    project: Project, wanted: Sequence[str], needed: int, dry_run: bool, progress: Progress
) -> tuple[list[Candidate], list[str]]:
    """Each capability task, and the problems with files that were passed over."""
    paths, rules = task_paths(project, wanted), load_rules(project.rules_path)
    catalog, runs = Catalog(project, rules_version(rules)), runs_by_task(project)
    candidates, problems = [], []
    for done, path in enumerate(paths):
        progress(done, len(paths))
        try:
            task = Task.of(YamlFile.read(path), rules)
            if task.spec.suite != "capability":
                continue
            recent = latest(runs.get((task.id, task.version), []), needed)
            obstacle = graduation.why_not_yet(recent, needed)
            graders = catalog.build(task.file, "graders")
            if not obstacle and not check_task(task, graders, recent, ask_judges=False).sound:
                obstacle = f"it is unsound: see `afterrun check {task.id}`"
            if not obstacle and not dry_run:
                graduation.move_to_regression(task)
            reason = obstacle or f"it passed its latest {recent.passed} decided trials"
            candidates.append(Candidate(task.id, str(path), not obstacle, reason))
        except AfterrunError as problem:
            problems.append(str(problem))
        except OSError as error:
            problems.append(f"cannot edit {short_path(path)}: {error.strerror}. Check its folder.")
    return candidates, problems


def _refuse_namesake(path: Path, earlier: list[Path]) -> None:
    if other := next((one for one in earlier if one.stem == path.stem), None):
        raise AfterrunError(
            f"{short_path(other)} and {short_path(path)} have the same name. Rename one."
        )
