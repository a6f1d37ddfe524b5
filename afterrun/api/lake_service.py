"""The service of any of the processes that share a lake. It leaves live traces to `grade`."""

import hmac
import time
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

from afterrun.api.forgetting import PersonalData
from afterrun.api.monitoring import Status
from afterrun.api.operations import Api
from afterrun.collector.attributes import sequence
from afterrun.errors import AfterrunError
from afterrun.pipeline.scheduler import Backlog
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.store import retention
from afterrun.store.lake.database import LakeDatabase, LakeSpans
from afterrun.store.metadata import delete_metadata, read_metadata, write_metadata
from afterrun.store.spans import Arrival

_OVERDUE_SECONDS = 120
_NO_BACKUP = (
    "`backup` copies one file, and this store is a lake. Stop what writes to it, and copy its "
    "whole folder or prefix, where private/ holds the key. To restore, name the copy under `lake`."
)


class _NoBacklog(Backlog):
    def add(self, arrivals: Iterable[Arrival], joined: Container[str] = ()) -> None:
        """The lake itself lists them."""


class LakeService(Api):
    database: LakeDatabase
    _spans: LakeSpans

    def __init__(self, project: Project, url: str) -> None:
        _make_folder(url)
        lake = LakeDatabase(url, project.data_dir, lambda: secret_key(project))
        super().__init__(project, lake, LakeSpans(lake), _NoBacklog([]), lambda: lake.key)
        if lake.location.is_folder:
            self.health.folders.append(Path(url))

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        """Another process may have taken them in, so none is passed over as graded already."""
        super().finish(trace_ids, again=True)

    def status(self) -> Status:
        status, (waiting, since) = super().status(), self._spans.waiting()
        if since and time.time() - since > _OVERDUE_SECONDS:
            status.problems.append(
                f"Traces have waited for over {_OVERDUE_SECONDS // 60} minutes. Check that one "
                "`afterrun grade --watch` is running, and keeps up."
            )
        if (file := self.project.database_path).exists():
            status.problems.append(
                f"{short_path(file)} is not in use, and `forget` does not reach it. Copy it to the "
                "lake with `afterrun migrate`, if you have not yet, and then delete it."
            )
        return replace(status, waiting_traces=waiting, lake=self.database.location.url)

    def expire(self, days: float, dry_run: bool = False, everything: bool = False) -> int:
        if not dry_run:
            cutoff = time.time() - max(days * 86400, _OVERDUE_SECONDS)
            retention.erase(self.database, self._spans.unlisted_traces(cutoff))
        return super().expire(days, dry_run, everything)

    def start_backup(self) -> tuple[str, int]:
        raise AfterrunError(_NO_BACKUP)

    def backup_piece(self, name: str, offset: int) -> str:
        raise AfterrunError(_NO_BACKUP)

    def _erase(self, found: PersonalData, request: str, dry_run: bool) -> list[str]:
        """Tables are changed one by one, and what led to an id may go before the id's own rows.
        So the ids are noted first, for a rerun to find."""
        lake = self.database
        mark = "forgetting " + hmac.digest(lake.key, request.encode(), "sha256").hex()
        ids = sorted(found.ids.union(map(str, sequence(read_metadata(lake, mark)))))
        if not dry_run:
            write_metadata(lake, mark, [*ids])
            with lake.purging():
                retention.erase(lake, ids, sorted(found.log_digests))
                retention.erase_owners(lake, ids)
            with lake.purging():  # a grader may have stored one of them meanwhile
                retention.erase(lake, ids)
                delete_metadata(lake, mark)
        return ids

    def _mark_progress(self) -> None:
        """What it grades was never listed as waiting."""


def _make_folder(url: str) -> None:
    """Not its parent, which may be a share that is not mounted."""
    if "://" in url or (folder := Path(url)).is_dir():
        return
    if not folder.parent.is_dir():
        raise AfterrunError(f"there is no folder {folder.parent} for the lake. Mount or make it.")
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
