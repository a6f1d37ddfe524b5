"""Collects task files as pytest tests.

pytest loads this plugin in every project, so it imports little until a task runs.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from afterrun.errors import AfterrunError, describe

if TYPE_CHECKING:
    from afterrun.replay.trials.report import RunReport

_REPORTS = pytest.StashKey[dict[tuple[Path, ...], "RunReport | AfterrunError"]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("afterrun")
    group.addoption("--afterrun", action="store_true", help="Run task files that were not named.")
    group.addoption("--afterrun-k", type=int, metavar="N", help="Trials a task.")
    group.addoption("--afterrun-agent", metavar="MODULE:FUNCTION", help="The agent to try.")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "TaskModule | None":
    is_yaml = file_path.suffix.lower() in (".yaml", ".yml") and not file_path.name.startswith(".")
    if is_yaml and _evals_folder(file_path):
        return TaskModule.from_parent(parent, path=file_path)
    return None


def _evals_folder(path: Path) -> Path | None:
    return next((f.parent for f in path.parents if f.parts[-2:] == ("evals", "tasks")), None)


class TaskModule(pytest.File):
    """A task file, which holds one test."""

    def collect(self) -> Iterator["TaskItem"]:
        yield TaskItem.from_parent(self, name=self.path.stem)


class TaskItem(pytest.Item):
    """The test of one task.

    It fails only where the agent failed. Where the run could not tell, it is an error in set-up.
    """

    def setup(self) -> None:
        if not self._is_wanted():
            pytest.skip("trials may cost money: name evals/tasks, or pass --afterrun")
        if self.config.getoption("setuponly", False):
            return
        from afterrun.replay.trials.report import task_reasons, task_summary

        if isinstance(report := self._report(), AfterrunError):
            pytest.fail(str(report), pytrace=False)
        [self._task] = [task for task in report.tasks if task.task == self.name]
        self._has_slipped = report.has_slipped and self._task.failed > 0
        pooled = [report.reason] * self._has_slipped
        self._details = "\n".join([*pooled, task_summary(self._task), *task_reasons(self._task)])
        if self._task.gate == "undecided":
            pytest.fail(f"could not tell: {self._details}", pytrace=False)

    def runtest(self) -> None:
        task = self._task
        if task.gate is None and not task.is_solved:
            pytest.xfail(f"a capability task: {self._details}")
        if task.gate == "failed" or (task.gate and self._has_slipped):
            pytest.fail(self._details, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def _is_wanted(self) -> bool:
        """Return whether the user asked for this task, by its path or with --afterrun."""
        start, evals = self.config.invocation_params.dir, _evals_folder(self.path) or self.path
        tasks = (evals / "tasks").resolve()
        named = [(start / word.partition("::")[0]).resolve() for word in self.config.args]
        return self.config.getoption("afterrun") or any(
            path.is_relative_to(tasks) and self.path.resolve().is_relative_to(path)
            for path in named
        )

    def _report(self) -> "RunReport | AfterrunError":
        """Return the report of the run that holds this task, or the error that stopped it.

        All of a project's selected tasks share one run, since the gate weighs them together.
        """
        from afterrun.project.settings import Project
        from afterrun.replay.agents import AgentChoice
        from afterrun.workflows.run import RunOptions, run

        evals = _evals_folder(self.path) or self.path
        # A worker of pytest-xdist cannot know which of the others will be its own.
        items = [self] if hasattr(self.config, "workerinput") else self.session.items
        paths = tuple(
            item.path
            for item in items
            if isinstance(item, TaskItem)
            and _evals_folder(item.path) == evals
            and item._is_wanted()
        )
        reports = self.config.stash.setdefault(_REPORTS, {})
        if paths not in reports:
            k, agent = (self.config.getoption(f"afterrun_{name}") for name in ("k", "agent"))
            if k is not None and k < 1:
                return AfterrunError("--afterrun-k must be 1 or more.")
            options = RunOptions(AgentChoice(agent=agent), k)
            try:
                project = Project(evals.parent.resolve())
                reports[paths] = run(project, list(map(str, paths)), options, lambda *_: None)
            except AfterrunError as problem:
                reports[paths] = problem
            # It is kept, or each task would pay for the whole run again.
            except Exception as error:
                reports[paths] = AfterrunError(f"unexpected {describe(error)}. Try `afterrun run`.")
        return reports[paths]
