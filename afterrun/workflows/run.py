"""The workflow of `afterrun run`: it chooses the agent, runs the trials and stores them.

It opens the store only briefly, and works from the project's files for the rest.
"""

import hashlib
import logging
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from afterrun.api.operations import redacted_trial
from afterrun.client import connect, has_store, require_scale, without_lake
from afterrun.collector.redaction import Redactor
from afterrun.errors import AfterrunError
from afterrun.model.results import Run, RunRecord, TaskRecord, Trial, TrialReport, short_diff
from afterrun.model.values import one_line
from afterrun.project.settings import Project
from afterrun.replay.agents import AgentChoice, choose_agent, rebuilt_version, trial_limits
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.simulators.records.rules import rules_version
from afterrun.replay.tasks.task import Task, find_tasks
from afterrun.replay.trials.gate import next_trials
from afterrun.replay.trials.report import RunReport, report_run
from afterrun.replay.trials.runner import Budget, LocalExecutor, Runner, TrialExecutor
from afterrun.workflows import Progress

_SAVE_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    """The flags of `run`. With no `k`, the gate decides how many trials each task gets."""

    choice: AgentChoice = field(default_factory=AgentChoice)
    k: int | None = None
    concurrency: int = 8
    max_cost: float | None = None
    ray: str | None = None
    """The address of a Ray cluster to run the trials on."""
    record: bool = False
    raw: bool = False


def run(
    project: Project, wanted: Sequence[str], options: RunOptions, progress: Progress
) -> RunReport:
    """Run the wanted tasks, or all of them if none is named, and return the report."""
    tasks = find_tasks(project, wanted)
    runner, record = _prepare(project, tasks, options)
    with _recording(project, runner, record, options) if options.record else nullcontext():
        return _run_trials(project, tasks, runner, Run(record, []), progress)


@contextmanager
def _recording(
    project: Project, runner: Runner, record: RunRecord, options: RunOptions
) -> Iterator[None]:
    """Let the trials in the block close their gaps from the project's real backend."""
    from afterrun.replay.gaps.backends import opened_backend
    from afterrun.replay.gaps.recorder import Recorder

    if (named := project.config().record) is None:
        raise AfterrunError(
            "--record needs a backend. Add `record: MODULE` to afterrun.yaml, naming the module "
            "with the real tools, or `record: {command: [PROGRAM, ...]}` for an MCP server."
        )
    executor = runner.executor
    assert isinstance(executor, LocalExecutor)

    def adopt(task: Task) -> None:
        executor.tasks[task.id], record.tasks[task.id].version = task, task.version

    with opened_backend(project, named) as backend:
        executor.recorder = recorder = Recorder(project, backend, adopt, options.raw)
        try:
            yield
        finally:
            recorder.report()


def resume(project: Project, options: RunOptions, progress: Progress) -> RunReport:
    """Go on with the latest run as it was set up, unless its tasks, agent or code changed."""
    with connect(project) as service:
        latest = service.runs(1)
        if not latest or latest[0].finished:
            cause = (
                f"the latest run, {latest[0].run_id}, is finished" if latest else "no run is stored"
            )
            raise AfterrunError(f"{cause}, so none can be resumed. Start one with `afterrun run`.")
        earlier = service.run(latest[0].run_id)
    stored = earlier.record
    tasks = find_tasks(project, [str(project.root / (t.path or "")) for t in stored.tasks.values()])
    options = replace(options, choice=AgentChoice(**stored.choice), k=stored.k)
    runner, current = _prepare(project, tasks, options)
    for what, fields in (
        ("a task or a grader", ("tasks",)),
        ("the agent", ("agent", "limits", "rebuilt_version")),
        ("the tool rules", ("rules_version",)),
        ("the code", ("git_commit", "git_changes")),
    ):
        if any(getattr(current, name) != getattr(stored, name) for name in fields):
            raise AfterrunError(f"{what} changed since {stored.id} began. Start a new run.")
    runner.budget.carry_over(earlier)
    return _run_trials(project, tasks, runner, earlier, progress)


def _prepare(project: Project, tasks: list[Task], options: RunOptions) -> tuple[Runner, RunRecord]:
    """Return the runner for a new run, and the record of how it is set up."""
    config, rules, now = project.config(), rules_version(tasks[0].rules), datetime.now(UTC)
    local = LocalExecutor(project, tasks, choose_agent(project, config, options.choice, tasks))
    commit, changes = _git_state(project.root)
    record = RunRecord(
        id=f"{now:%Y%m%d-%H%M%S}-{os.urandom(2).hex()}",
        tasks={
            task.id: TaskRecord(
                task.spec.suite,
                task.spec.expected_pass_rate,
                task.version,
                {grader.name: grader.version for grader in local.graders[task.id]},
                Path(os.path.relpath(task.file.path, project.root)).as_posix(),
            )
            for task in tasks
        },
        started_at=now,
        agent=local.agent.name,
        choice={name: value for name, value in asdict(options.choice).items() if value},
        limits=trial_limits(config, options.choice, tasks),
        k=options.k,
        git_commit=commit,
        git_changes=changes,
        rules_version=rules,
        rebuilt_version=rebuilt_version(project, config, options.choice, tasks),
    )
    executor: TrialExecutor = local
    if options.ray is not None:
        require_scale("--ray", "ray")
        from afterrun.scale.trials import RayExecutor

        executor = RayExecutor(options.ray, project, local, options.choice, options.concurrency)
    return Runner(executor, Budget(options.max_cost), options.concurrency), record


def _run_trials(
    project: Project, tasks: list[Task], runner: Runner, run: Run, progress: Progress
) -> RunReport:
    """Run trials until the gate needs no more or the budget runs out."""
    recorder = RunRecorder(project, run, runner.budget)
    known = _known_tools(project, tasks) - set(project.config().unwrapped)
    try:
        with runner.started(known, recorder.save_if_due):
            while planned := next_trials(run):
                wanted = len(run.trials) + len(planned)
                progress(len(run.trials), wanted)
                for trial in runner.run(planned):
                    recorder.add(trial)
                    progress(len(run.trials), wanted)
                if len(run.trials) < wanted:
                    log.warning("the run stopped: %s", runner.budget.stop_reason)
                    break
            else:
                run.record.finished = True
    finally:
        recorder.close()  # This keeps the finished trials after Ctrl-C too.
    if any(trial.status == "fail" for trial in run.trials):
        _warn_of_withheld_variables(project)
    return report_run(run)


def _warn_of_withheld_variables(project: Project) -> None:
    """Name the .env variables that trials lack, since an agent may quietly use a default."""
    if names := Policy(project, project.config()).withheld_but_used:
        log.warning(
            "trials do not get %s from .env. If the agent needs one to answer well, list it under "
            "`env` in afterrun.yaml.",
            one_line(", ".join(names), 400),
        )


def _known_tools(project: Project, tasks: list[Task]) -> set[str]:
    """Return the tools in the project's files, and those that their services declared since."""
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


class RunRecorder:
    """Stores a run's trials as they finish, so that a run that is cut short can be resumed.

    A store that fails does not stop the run: its trials are paid for, and still give a verdict.
    """

    def __init__(self, project: Project, run: Run, budget: Budget) -> None:
        self._project, self._run, self._budget = project, run, budget
        self._unsaved: list[Trial] = []
        self._saved_at = time.monotonic()

    def add(self, trial: Trial) -> None:
        self._unsaved.append(trial)
        report = TrialReport.of(trial)
        if report.diff:  # It goes into pull requests, and an agent may write a key into a file.
            redactor = Redactor(self._project.config().redact, os.urandom(32))
            report.diff = short_diff(redacted_trial(trial, redactor).outcome)
        self._run.trials.append(report)

    def save_if_due(self) -> None:
        if self._unsaved and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save()

    def close(self) -> None:
        if self._run.trials and self._save() and not self._run.record.finished:
            kept = len(self._run.trials)
            log.warning("finished trials are kept (%s). `afterrun run --resume` goes on.", kept)

    def _save(self) -> bool:
        record = self._run.record
        record.cost_usd, record.unpriced = self._budget.cost, self._budget.unpriced
        try:
            with connect(self._project) as service:
                service.save_trials(record, self._unsaved)
        except (AfterrunError, OSError) as problem:
            log.warning("the latest trials are not stored: %s", problem)
            return False
        finally:
            self._saved_at = time.monotonic()
        self._unsaved = []
        return True


def _git_state(root: Path) -> tuple[str | None, str | None]:
    """Return the commit and a digest of the changes to tracked files, or None for either."""
    commit = _git(root, "rev-parse", "--verify", "HEAD").decode().strip()
    changes = _git(root, "diff", "--no-ext-diff", "HEAD") if commit else b""
    return commit or None, hashlib.sha256(changes).hexdigest()[:8] if changes else None


def _git(root: Path, *words: str) -> bytes:
    try:
        done = subprocess.run(["git", *words], cwd=root, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout if done.returncode == 0 else b""
