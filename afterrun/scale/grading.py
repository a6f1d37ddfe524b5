"""Ray tasks read traces from the lake, assemble them and grade them. They write nothing, so one
that is lost or run twice does no harm."""

import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any, TypeVar

import ray

from afterrun.pipeline.live_setup import ProjectSetup
from afterrun.pipeline.memory import collect_garbage_rarely
from afterrun.pipeline.processor import AssembledTrace, Draft, LocalProcessor
from afterrun.project.settings import Project
from afterrun.scale.cluster import RETRIES, NodeConfig, join, leave, results
from afterrun.store.lake.database import LakeDatabase, LakeSpans
from afterrun.store.rows import TranscriptRows
from afterrun.store.spans import BatchesByTrace

_TRACES_A_CPU, _MOST_AT_ONCE = 2500, 20_000
_SMALLEST_TASK, _LARGEST_TASK = 50, 1000

_S3_VARIABLES = [
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_*REGION"),
    *("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED"),
]

Item = TypeVar("Item")

_on_this_node: list[tuple[LocalProcessor, ProjectSetup]] = []


class ClusterProcessor:
    def __init__(
        self, address: str, project: Project, lake: str, setup: ProjectSetup, stop: threading.Event
    ) -> None:
        self._address, self._project, self._lake, self._stop = address, project, lake, stop
        self._ship(setup)

    @property
    def at_once(self) -> int:
        return min(_TRACES_A_CPU * self._cpus, _MOST_AT_ONCE)

    def read(
        self, places: BatchesByTrace, owners: dict[str, str], setup: ProjectSetup
    ) -> list[AssembledTrace]:
        traces: dict[str, BatchesByTrace] = defaultdict(dict)
        for trace_id, batches in places.items():
            traces[owners.get(trace_id, trace_id)][trace_id] = batches
        # Traces that came together are in the same files.
        in_order = sorted(traces.values(), key=lambda trace: min(map(min, trace.values())))
        shares = [dict(chain(*map(dict.items, some))) for some in self._shares(in_order)]
        tasks = [(own, {one: owners[one] for one in owners if one in own}) for own in shares]
        return self._run(_read, tasks, setup)

    def grade(self, drafts: list[Draft], setup: ProjectSetup) -> list[TranscriptRows]:
        return self._run(_grade, [(some,) for some in self._shares(drafts)], setup)

    def close(self) -> None:
        leave()

    def _ship(self, setup: ProjectSetup) -> None:
        leave()
        self._cpus = join(self._address, self._project)
        self._luggage = NodeConfig(self._project, [*_S3_VARIABLES, *setup.config.env])
        self._shipped = setup

    def _shares(self, items: list[Item]) -> list[list[Item]]:
        size = min(max(ceil(len(items) / self._cpus), _SMALLEST_TASK), _LARGEST_TASK)
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _run(
        self, work: Callable[..., list[Item]], tasks: Sequence[tuple[Any, ...]], setup: ProjectSetup
    ) -> list[Item]:
        if setup is not self._shipped:  # the project's files were edited
            self._ship(setup)
        remote = ray.remote(max_retries=RETRIES, scheduling_strategy="SPREAD")(work)
        jobs = [remote.remote(self._luggage, self._lake, *task) for task in tasks]
        return list(chain.from_iterable(results(jobs, self._stop)))


def _read(
    luggage: NodeConfig, lake: str, places: BatchesByTrace, owners: dict[str, str]
) -> list[AssembledTrace]:
    maker, setup = _unpacked(luggage, lake)
    return maker.read(places, owners, setup)


def _grade(luggage: NodeConfig, lake: str, drafts: list[Draft]) -> list[TranscriptRows]:
    maker, setup = _unpacked(luggage, lake)
    return maker.grade(drafts, setup)


def _unpacked(luggage: NodeConfig, lake: str) -> tuple[LocalProcessor, ProjectSetup]:
    """Once in each of Ray's processes, which serves one shipment only."""
    if not _on_this_node:
        project = luggage.unpack()
        database = LakeDatabase(lake, Path(tempfile.gettempdir()), None)
        _on_this_node.append(
            (LocalProcessor(LakeSpans(database), database.traces_per_write), ProjectSetup(project))
        )
        collect_garbage_rarely()
    return _on_this_node[0]
