"""Work that uses the store briefly and the project's files for the rest."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

from afterrun.errors import AfterrunError, suggest
from afterrun.graders.catalog import Catalog
from afterrun.model.transcript import Transcript
from afterrun.model.trials import Trial
from afterrun.project import Config, Project
from afterrun.replay.launcher import Launcher
from afterrun.replay.learn import learn_into
from afterrun.replay.promote import Promotion, Wishes, draft_task, write_and_prove
from afterrun.replay.report import RunReport, report_run
from afterrun.replay.rules import Rules, load_rules
from afterrun.replay.runner import run_trials
from afterrun.replay.task import Task, find_tasks
from afterrun.service.access import connect, has_store

Progress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


def learn_tools(project: Project, only: str | None, besides: Sequence[Transcript] = ()) -> Rules:
    """Gives the entries that were added to evals/tools.yaml."""
    with connect(project) as service:
        evidence, by_service = service.evidence(only), service.tools_by_service()
        if only and not evidence:
            names = [found.service for found in service.status().services if found.service]
            if only not in names:
                raise AfterrunError(f"no trace is from the service {only}. {suggest(only, names)}")
    evidence = list({found.id: found for found in [*evidence, *besides]}.values())
    declared = [tool for name, tools in by_service if only in (None, name) for tool in tools]
    return learn_into(project.rules_path, evidence, declared)


def promote(project: Project, prefixes: Sequence[str], wishes: Wishes) -> list[Promotion]:
    if wishes.name and len(prefixes) > 1:
        raise AfterrunError("--name names one task. Promote the transcripts one at a time.")
    catalog, config = Catalog(project), project.config_file()
    config.parse(Config)
    catalog.build(config, "live")  # a mistake there is named at its own line, not the task's
    with connect(project) as service:
        sources = {found.transcript.id: found for found in map(service.find, prefixes)}.values()
    for name in dict.fromkeys(source.transcript.service for source in sources):
        learn_tools(project, name, [s.transcript for s in sources if s.transcript.service == name])
    rules = load_rules(project.rules_path)
    tasks = [draft_task(project, source, rules, wishes) for source in sources]
    for task in tasks:
        catalog.build(task.file, "graders")
    return [write_and_prove(task, catalog) for task in tasks]


@dataclass(frozen=True)
class RunOptions:
    agent: str | None
    k: int
    concurrency: int
    timeout: float | None


def run(
    project: Project, wanted: Sequence[str], options: RunOptions, progress: Progress
) -> RunReport:
    config = project.config()
    if not (agent := options.agent or config.agent):
        raise AfterrunError(
            "no agent to run. Add `agent: MODULE:FUNCTION` to afterrun.yaml, or pass --agent."
        )
    tasks = find_tasks(project, wanted)
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"
    running = run_trials(
        tasks,
        Catalog(project),
        Launcher(project.root, agent, config.env, options.timeout or config.timeout),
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
    return report_run(run_id, agent, options.k, tasks, trials)


def _known_tools(project: Project, tasks: list[Task]) -> set[str]:
    """Those in the project's files, and those that the same services have declared since."""
    in_files = {tool for task in tasks for tool in task.tool_names}
    if not has_store(project):
        return in_files
    with connect(project) as service:
        by_service = [tools for _, tools in service.tools_by_service()]
    only_one = len(by_service) == 1
    return in_files.union(*(tools for tools in by_service if only_one or in_files & set(tools)))
