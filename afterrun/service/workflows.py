"""`run`. It uses the store briefly, and the project's files for the rest."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

from afterrun.graders.catalog import Catalog
from afterrun.model.trials import Trial
from afterrun.project import Project
from afterrun.replay.agents.choice import AgentChoice, agent_for
from afterrun.replay.report import RunReport, report_run
from afterrun.replay.rules_file import rules_version
from afterrun.replay.runner import run_trials
from afterrun.replay.task import Task, find_tasks
from afterrun.service.access import connect, has_store

Progress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


@dataclass(frozen=True)
class RunOptions:
    choice: AgentChoice
    k: int
    concurrency: int


def run(
    project: Project, wanted: Sequence[str], options: RunOptions, progress: Progress
) -> RunReport:
    config = project.config()
    agent = agent_for(project, config, options.choice)
    tasks = find_tasks(project, wanted)
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
    running = run_trials(
        tasks,
        Catalog(project, rules_version(tasks[0].rules), config),
        agent,
        known_tools=_known_tools(project, tasks) - set(config.unwrapped),
        prices=config.prices,
        k=options.k,
        concurrency=options.concurrency,
    )
    trials: list[Trial] = []
    try:
        with closing(running):
            progress(0, len(tasks) * options.k)
            for trial in running:
                trials.append(trial)
                progress(len(trials), len(tasks) * options.k)
    finally:
        if trials:  # also after Ctrl-C
            with connect(project) as service:
                service.save_trials(run_id, trials)
    return report_run(run_id, agent.name, options.k, tasks, trials)


def _known_tools(project: Project, tasks: list[Task]) -> set[str]:
    """Those in the project's files, and those that the same services have declared since."""
    in_files = {tool for task in tasks for tool in task.tool_names}
    if not has_store(project):
        return in_files
    with connect(project) as service:
        by_service = [tools for _, tools in service.tools_by_service()]
    only_one = len(by_service) == 1
    return in_files.union(*(tools for tools in by_service if only_one or in_files & set(tools)))
