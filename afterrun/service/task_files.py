"""Finds task files without reading them, so that a broken one stops no other."""

from collections.abc import Sequence
from pathlib import Path

from afterrun.project import Project
from afterrun.replay.task import files_in, find_tasks


def task_paths(project: Project, wanted: Sequence[str]) -> list[Path]:
    """By name, file or folder; with nothing asked for, all of the project's."""
    own = files_in(project.tasks_dir)
    if not wanted:
        return own or _or_say_why(project, [])
    paths: list[Path] = []
    for name in wanted:
        place = Path(name).resolve()
        named = [path for path in own if name in (path.stem, path.name)]
        found = named or ([place] if place.is_file() else files_in(place))
        paths += found or _or_say_why(project, [name])
    return list(dict.fromkeys(paths))


def _or_say_why(project: Project, wanted: list[str]) -> list[Path]:
    return [task.file.path for task in find_tasks(project, wanted)]
