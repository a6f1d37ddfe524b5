"""Unpacks projects as earlier releases left them. tests/releases/make.py tells what each holds."""

import json
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass

from afterrun.api.results import as_json
from afterrun.client import connect
from afterrun.project.settings import Project
from helpers import ROOT, Workspace, listening
from lakes import need_scale
from scripted_model import calls

RELEASES = sorted(path.name.split(".")[0] for path in (ROOT / "tests/releases").glob("*.tar.xz"))
FIRST_RELEASE = "5182191"
KINDS = ("file", "lake")


@dataclass
class Released(Workspace):
    printed: dict
    """What that release printed: `views`, `shown` transcripts, and each table's `rows`."""

    @property
    def backup(self):
        return self.root.parent / "backup.duckdb"


def unpack(folder, kind, release=FIRST_RELEASE):
    if kind == "lake":
        need_scale("deltalake")
    with tarfile.open(ROOT / f"tests/releases/{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Released(folder / kind, json.loads((folder / f"{kind}.json").read_text()))


@contextmanager
def with_judge(project):
    """Put a scripted judge in place of the one that the project was made with."""
    ruling = calls("verdict", {"reasoning": "It is.", "quote": "", "verdict": "pass"})
    with listening(lambda post: ruling) as judge:
        config = project.yaml("afterrun.yaml")
        config["judges"] = {"model": "scripted", "base_url": f"{judge.url}/v1"}
        project.write("afterrun.yaml", config)
        yield project


def assert_has_every_row(project, printed):
    """Check that each view still has the rows and columns that the release printed."""

    def in_order(rows):
        return sorted(json.dumps(row, sort_keys=True) for row in rows)

    with connect(Project(project.root)) as service:
        for view, rows in printed["views"].items():
            query = f"select {', '.join(rows[0])} from {view}"
            found = json.loads(as_json(service.query(query)))
            wanted = [as_migrated(row) for row in rows] if view == "trials" else rows
            assert in_order(found) == in_order(wanted), view


def as_migrated(trial):
    """Return a trial's row after migration. The first release left a crashed trial its score."""
    return trial | {"score": 0.0} if "the agent crashed" in (trial["reason"] or "") else trial
