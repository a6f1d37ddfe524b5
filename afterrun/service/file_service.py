"""The service of the one process that holds the file. It grades what it takes in."""

import base64

from afterrun.errors import AfterrunError
from afterrun.pipeline.backlog import Backlog
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.service.forgetting import Holdings
from afterrun.service.keys import adopt_key
from afterrun.service.operations import Service
from afterrun.service.status import Status
from afterrun.store import retention
from afterrun.store.file import FileDatabase, FileSpans, add_backup_key

REPLACED = "replaced-"
"""The start of the name of a folder with a store that `restore` set aside."""
_BACKUP_PIECE = 16 * 2**20


class FileService(Service):
    database: FileDatabase
    _spans: FileSpans

    def __init__(self, project: Project, database: FileDatabase) -> None:
        adopt_key(project, database)
        spans = FileSpans(database)
        backlog = Backlog(spans.unprocessed())
        super().__init__(project, database, spans, backlog, lambda: secret_key(project))

    def finish_all(self) -> None:
        self.finish([arrival.trace_id for arrival in self._spans.unprocessed()])

    def status(self) -> Status:
        status = super().status()
        status.problems += [
            f"{short_path(folder)} holds the store that `restore` replaced, and `forget` does not "
            "reach it. Delete it once you have checked."
            for folder in sorted(self.project.data_dir.glob(f"{REPLACED}*"))
        ]
        return status

    def start_backup(self) -> tuple[str, int]:
        copy = self.database.copy()
        add_backup_key(copy, self.key())
        return copy.name, copy.stat().st_size

    def backup_piece(self, name: str, offset: int) -> str:
        copy = next((path for path in self.database.copies.glob("*") if path.name == name), None)
        if copy is None:
            raise AfterrunError("the server no longer has this backup. Start it again.")
        with copy.open("rb") as file:
            file.seek(offset)
            piece = file.read(_BACKUP_PIECE)
        if not piece:
            copy.unlink()
        return base64.b64encode(piece).decode()

    def _erase(self, found: Holdings, request: str, dry_run: bool) -> list[str]:
        ids = sorted(found.ids)
        if not dry_run and (ids or found.log_digests or self.database.needs_purging):
            with self.database.purging():
                retention.erase(self.database, ids, sorted(found.log_digests))
                retention.erase_owners(self.database, ids)
        return ids

    def _mark_progress(self) -> None:
        with self.intake.committing:
            self._spans.mark_processed(self._backlog.oldest_batch())
