"""`run`. It uses the store briefly, and the project's files for the rest."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime

from afterrun.client import connect, has_store, needs_scale, without_lake
from afterrun.errors import AfterrunError
from afterrun.model.runs import Run, RunRecord, TaskRecord
from afterrun.project.settings import Project
from afterrun.replay.agents.choice import AgentChoice, limits_of, rebuilt_version
from afterrun.replay.simulators.records.rules_file import rules_version
from afterrun.replay.tasks.task import Task, find_tasks
from afterrun.replay.trials.budget import Budget
from afterrun.replay.trials.executor import Stage, stage_for
from afterrun.replay.trials.gate import slots_wanted
from afterrun.replay.trials.report import RunReport, report_run
from afterrun.replay.trials.runner import Runner
from afterrun.workflows.common import Progress
from afterrun.workflows.provenance import git_state
from afterrun.workflows.run_recorder import RunKeeper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    choice: AgentChoice = field(default_factory=AgentChoice)
    k: int | None = None
    concurrency: int = 8
    max_cost: float | None = None
    ray: str | None = None
    """The address of a cluster."""


def run(
    project: Project, wanted: Sequence[str], options: RunOptions, progress: Progress
) -> RunReport:
    tasks = find_tasks(project, wanted)
    runner, record = _prepare(project, tasks, options)
    return _play(project, tasks, runner, Run(record, []), progress)


def resume(project: Project, options: RunOptions, progress: Progress) -> RunReport:
    """Goes on with the latest run, as it was set up."""
    with connect(project) as service:
        latest = service.runs(1)
        if not latest or latest[0].finished:
            cause = (
                f"the latest run, {latest[0].run_id}, is finished" if latest else "no run is stored"
            )
            raise AfterrunError(f"{cause}, so none can be resumed. Start one with `afterrun run`.")
        earlier = service.run(latest[0].run_id)
    then = earlier.record
    tasks = find_tasks(project, [str(project.root / (t.path or "")) for t in then.tasks.values()])
    options = replace(options, choice=AgentChoice(**then.choice), k=then.k)
    runner, now = _prepare(project, tasks, options)
    for what, fields in (
        ("a task or a grader", ("tasks",)),
        ("the agent", ("agent", "limits", "rebuilt_version")),
        ("the tool rules", ("rules_version",)),
        ("the code", ("git_commit", "git_changes")),
    ):
        if any(getattr(now, name) != getattr(then, name) for name in fields):
            raise AfterrunError(f"{what} changed since {then.id} began. Start a new run.")
    runner.budget.carry_over(earlier)
    return _play(project, tasks, runner, earlier, progress)


def _prepare(project: Project, tasks: list[Task], options: RunOptions) -> tuple[Runner, RunRecord]:
    config, rules, now = project.config(), rules_version(tasks[0].rules), datetime.now(UTC)
    local = stage_for(project, tasks, options.choice)
    commit, changes = git_state(project.root)
    record = RunRecord(
        id=f"{now:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}",
        tasks={
            task.id: TaskRecord(
                task.spec.suite,
                task.spec.expected_pass_rate,
                task.version,
                {grader.name: grader.version for grader in local.graders[task.id]},
                os.path.relpath(task.file.path, project.root),
            )
            for task in tasks
        },
        started_at=now,
        agent=local.agent.name,
        choice={name: value for name, value in asdict(options.choice).items() if value},
        limits=limits_of(config, options.choice, tasks),
        k=options.k,
        git_commit=commit,
        git_changes=changes,
        rules_version=rules,
        rebuilt_version=rebuilt_version(project, config, options.choice, tasks),
    )
    stage: Stage = local
    if options.ray is not None:
        needs_scale("--ray", "ray")
        from afterrun.scale.trials import ClusterStage

        stage = ClusterStage(options.ray, project, local, options.choice, options.concurrency)
    return Runner(stage, Budget(options.max_cost), options.concurrency), record


def _play(
    project: Project, tasks: list[Task], runner: Runner, run: Run, progress: Progress
) -> RunReport:
    keeper = RunKeeper(project, run, runner.budget)
    known = _known_tools(project, tasks) - set(project.config().unwrapped)
    try:
        with runner.started(known, keeper.save_if_due):
            while slots := slots_wanted(run):
                wanted = len(run.trials) + len(slots)
                progress(len(run.trials), wanted)
                for trial in runner.play(slots):
                    keeper.add(trial)
                    progress(len(run.trials), wanted)
                if len(run.trials) < wanted:
                    log.warning("the run stopped: %s", runner.budget.refusal)
                    break
            else:
                run.record.finished = True
    finally:
        keeper.close()  # also after Ctrl-C
    return report_run(run)


def _known_tools(project: Project, tasks: list[Task]) -> set[str]:
    """Those in the project's files, and those that the same services have declared since."""
    in_files = {tool for task in tasks for tool in task.tool_names}
    if not has_store(project):
        return in_files
    by_service = []
    with (
        without_lake(project, "only the tasks' own tools are checked"),
        connect(project) as service,
    ):
        by_service = [tools for _, tools in service.tools_by_service()]
    only_one = len(by_service) == 1
    return in_files.union(*(tools for tools in by_service if only_one or in_files & set(tools)))
