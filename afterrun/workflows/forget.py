"""`forget`: deletes from the store, and names the task files that are left to the user."""

import logging
from dataclasses import dataclass, replace

from afterrun.api.forgetting import ForgetScope, Subject
from afterrun.client import connect
from afterrun.collector.attributes import mapping, text
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import YamlFile, short_path
from afterrun.replay.promote.anonymise.anonymiser import Anonymiser
from afterrun.replay.tasks.task import files_in
from afterrun.store.retention import ResultCounts

log = logging.getLogger(__name__)


@dataclass
class Erased:
    traces: int
    """Traces and trials."""
    task_files: list[str]
    """Those that came from them. They are in git, so removing them is left to the user."""


@dataclass
class Expired(Erased):
    deleted: ResultCounts
    kept: ResultCounts


def forget(
    project: Project, subject: Subject, name: str, dry_run: bool, scope: ForgetScope
) -> Erased:
    # Read first: after the deletion, a task that does not load could no longer be traced.
    tasks = [YamlFile.read(path) for path in files_in(project.tasks_dir)]
    with connect(project) as service:
        forgotten = service.forget(subject, name, dry_run, scope)
    if forgotten.may_lack_key:
        log.warning(
            "this store came from a backup without its key, so an id that was redacted is found "
            "only if .afterrun/key is the one of that time. Put that key in place, or give the "
            "stand-in that `afterrun sql` shows."
        )
    # A task holds a stand-in for an id that is an email or a phone number.
    key = secret_key(project)
    names, ids = (
        {*own, *(Anonymiser(key, [], [], one).text(one) for one in own)}
        for own in (forgotten.spellings, forgotten.ids)
    )
    # Their traces may have expired long ago, so the files' own labels count too.
    named = [task for task in tasks if not scope.user and _label(task, subject) in names]
    count = forgotten.count
    if origins := [one for task in named if (one := _origin(task)) and one not in ids]:
        with connect(project) as service:  # retention keeps the trials of such tasks
            more = service.forget(subject, name, dry_run, replace(scope, origins=origins)).count
        count = more if dry_run else count + more
    came = [task for task in tasks if task in named or not ids.isdisjoint(_sources(task))]
    return Erased(count, [short_path(task.path) for task in came])


def expire(project: Project, days: int, dry_run: bool, everything: bool) -> Expired:
    with connect(project) as service:
        deleted, kept = service.old_results(days, everything)
        return Expired(service.expire(days, dry_run, everything), [], deleted, kept)


def _label(task: YamlFile, subject: Subject) -> str | None:
    section, key = ("context", "user_id") if subject == "user" else ("recorded", "session")
    return text(mapping(mapping(task.data).get(section)), key)


def _origin(task: YamlFile) -> str | None:
    return text(mapping(mapping(task.data).get("recorded")), "transcript")


def _sources(task: YamlFile) -> set[str | None]:
    return {_origin(task), *mapping(mapping(task.data).get("borrowed"))}
