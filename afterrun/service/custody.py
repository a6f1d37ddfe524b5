"""Forgetting people, and backing the store up."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path

from afterrun.collector.attributes import mapping, text
from afterrun.errors import AfterrunError
from afterrun.project import Project, owner_only, secret_key
from afterrun.replay.promotion.personal import Anonymiser
from afterrun.replay.task import files_in
from afterrun.service.access import connect
from afterrun.service.forgetting import Subject
from afterrun.service.operations import Forgotten
from afterrun.service.workflows import Progress
from afterrun.yaml_files import YamlFile, shown


@dataclass
class Erased:
    traces: int
    """Traces and trials."""
    task_files: list[str]
    """Those that came from them. They are in git, so removing them is left to the user."""


def forget(project: Project, subject: Subject, name: str, dry_run: bool) -> Erased:
    # Read first: after the deletion, a task that does not load could no longer be traced.
    tasks = [YamlFile.read(path) for path in files_in(project.tasks_dir)]
    with connect(project) as service:
        forgotten = service.forget(subject, name, dry_run)
    # A task holds a stand-in for an id that is an email or a phone number.
    key, count = secret_key(project), len(forgotten.ids)
    for names in (forgotten.spellings, forgotten.ids):
        names += [Anonymiser(key, [], [], one).text(one) for one in names]
    return Erased(count, [shown(t.path) for t in tasks if _came_from(t, subject, forgotten)])


def _came_from(task: YamlFile, subject: Subject, forgotten: Forgotten) -> bool:
    """Its trace may have expired long ago, so the file's own labels count too."""
    recorded, context = (mapping(mapping(task.data).get(key)) for key in ("recorded", "context"))
    label = text(context, "user_id") if subject == "user" else text(recorded, "session")
    sources = {text(recorded, "transcript"), *mapping(mapping(task.data).get("borrowed"))}
    return label in forgotten.spellings or not sources.isdisjoint(forgotten.ids)


def back_up(project: Project, target: Path, progress: Progress) -> int:
    """Gives the size. The file appears only once it is whole."""
    if target.exists():
        raise AfterrunError(f"{target} exists. Name a new file, such as backup-2.duckdb.")
    if not target.absolute().parent.is_dir():
        raise AfterrunError(f"there is no folder {target.parent}. Make it first.")
    draft = target.with_name(f".{target.name}.new")
    try:
        with (
            open(draft, "wb", opener=owner_only) as file,
            connect(project) as service,
        ):
            name, size = service.start_backup()
            while piece := service.backup_piece(name, file.tell()):
                file.write(base64.b64decode(piece))
                progress(file.tell(), size)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return size
