"""`migrate`: from the project's file to its lake."""

import logging
from dataclasses import dataclass

from afterrun.client import hold_file, open_file, open_lake
from afterrun.errors import AfterrunError
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.store.file import FileSpans
from afterrun.store.lake.database import copy_to_lake, traces_in_both
from afterrun.store.summaries import row_counts
from afterrun.workflows.common import Progress

log = logging.getLogger(__name__)


@dataclass
class Migrated:
    file: str
    lake: str
    rows: dict[str, int]
    """Of the file's main views. The lake has them all."""


def migrate(project: Project, progress: Progress) -> Migrated:
    if not (path := project.database_path).exists():
        raise AfterrunError(f"there is no {short_path(path)} to copy. Run this where `serve` ran.")
    with hold_file(project) as server:
        if server:
            raise AfterrunError(
                f"the server at {server.url} still writes to the file. Stop it first."
            )
        with open_file(project) as (old, file), open_lake(project) as (new, lake):
            old.finish([arrival.trace_id for arrival in FileSpans(file).unprocessed()])
            copy_to_lake(file, lake, progress)
            new.finish(traces_in_both(file, lake))
            if lake.key != secret_key(project):
                log.warning(
                    "another project made this lake, so a redacted value has one stand-in in the "
                    "copied traces and another in new ones. To `forget` a person, give both."
                )
            rows = row_counts(file)
    return Migrated(short_path(path), lake.location.url, rows)
