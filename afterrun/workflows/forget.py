"""Deletes a person's data, or old data, from the store for `afterrun forget`.

Task files are only listed. They are in git, so removing them is left to the user.
"""

import logging
from dataclasses import dataclass, replace

from afterrun.api.forgetting import ForgetScope, Subject
from afterrun.client import connect
from afterrun.collector.attributes import mapping, text
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import YamlFile, short_path
from afterrun.replay.promote.anonymise.anonymiser import Anonymiser, stand_ins_of_id
from afterrun.replay.tasks.task import files_in
from afterrun.store.retention import ResultCounts

log = logging.getLogger(__name__)


@dataclass
class Erased:
    """What was deleted, or in a dry run would be."""

    traces: int
    """The number of traces and trials."""
    task_files: list[str]
    """The task files that were made from them."""


@dataclass
class Expired(Erased):
    """What was deleted for its age, with counts of the old labels and trials deleted and kept."""

    deleted: ResultCounts
    kept: ResultCounts


def forget(
    project: Project, subject: Subject, name: str, dry_run: bool, scope: ForgetScope
) -> Erased:
    """Delete the traces and trials of a user or a session, and list the tasks made from them."""
    # Read the tasks first. If one does not load, nothing is deleted, so it can still be traced.
    tasks = [YamlFile.read(path) for path in files_in(project.tasks_dir)]
    with connect(project) as api:
        forgotten = api.forget(subject, name, dry_run, scope)
    if forgotten.may_lack_key:
        log.warning(
            "this store came from a backup without its key, so an id that was redacted is found "
            "only if .afterrun/key is the one of that time. Put that key in place, or give the "
            "stand-in that `afterrun sql` shows."
        )
    # A task holds a stand-in for an id with personal data in it, so look for those too.
    key = secret_key(project)
    names = {found for one in forgotten.spellings for found in (one, *stand_ins_of_id(key, one))}
    ids = {*forgotten.ids, *(Anonymiser(key, [], [], one).text(one) for one in forgotten.ids)}
    # The traces may have expired long ago, so also match the user or session that a task names.
    named = [task for task in tasks if not scope.user and _subject_id(task, subject) in names]
    count = forgotten.count
    if origins := [one for task in named if (one := _source_transcript(task)) and one not in ids]:
        # Retention keeps the trials of such tasks, so delete those too.
        with connect(project) as api:
            more = api.forget(subject, name, dry_run, replace(scope, origins=origins)).count
        count = more if dry_run else count + more
    affected = [
        task for task in tasks if task in named or not ids.isdisjoint(_transcripts_used(task))
    ]
    return Erased(count, [short_path(task.path) for task in affected])


def expire(project: Project, days: int, dry_run: bool, everything: bool) -> Expired:
    """Delete what is older than `days`. Unless `everything` is set, `retention_keeps` applies."""
    with connect(project) as api:
        deleted, kept = api.old_results(days, everything)
        return Expired(api.expire(days, dry_run, everything), [], deleted, kept)


def _subject_id(task: YamlFile, subject: Subject) -> str | None:
    """Return the id of the user or session that the task file names."""
    section, key = ("context", "user_id") if subject == "user" else ("recorded", "session")
    return text(mapping(mapping(task.data).get(section)), key)


def _source_transcript(task: YamlFile) -> str | None:
    return text(mapping(mapping(task.data).get("recorded")), "transcript")


def _transcripts_used(task: YamlFile) -> set[str | None]:
    """Return the ids of the task's own transcript and of those that it borrowed records from."""
    return {_source_transcript(task), *mapping(mapping(task.data).get("borrowed"))}
