"""Bringing files in, and grading what is stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from afterrun.collector.files import Problem, read_file
from afterrun.model.spans import Batch
from afterrun.project import Project
from afterrun.service.access import connect
from afterrun.service.operations import Service
from afterrun.service.pipeline import TRACES_AT_ONCE
from afterrun.service.workflows import Progress

SPANS_AT_ONCE = 2000


@dataclass
class Grading:
    transcripts: int
    graders: list[str]
    verdicts: dict[str, int]


@dataclass
class Imported:
    spans: int = 0
    new_spans: int = 0
    problems: list[str] = field(default_factory=list)


def import_files(
    project: Project,
    paths: Sequence[Path],
    service_name: str | None,
    reading: Progress,
    grading: Progress,
) -> tuple[Imported, Grading]:
    imported, waiting = Imported(), Batch()
    trace_ids: dict[str, None] = {}
    with connect(project) as service:
        service.check_setup()
        for done, path in enumerate(paths):
            reading(done, len(paths))
            for piece in read_file(path):
                if isinstance(piece, Problem):
                    imported.problems.append(piece.message)
                    continue
                for span in piece.spans:
                    if service_name:
                        span.resource["service.name"] = service_name
                    trace_ids[span.trace_id] = None
                    imported.spans += 1
                    waiting.spans.append(span)
                    if len(waiting.spans) == SPANS_AT_ONCE:
                        imported.new_spans += service.ingest(waiting)
                        waiting = Batch()
        imported.new_spans += service.ingest(waiting)
        reading(len(paths), len(paths))
        return imported, _finish(service, list(trace_ids), False, grading)


def grade_again(project: Project, progress: Progress) -> Grading:
    with connect(project) as service:
        return _finish(service, service.trace_ids(), True, progress)


def _finish(service: Service, trace_ids: list[str], again: bool, progress: Progress) -> Grading:
    graders = service.check_setup()
    counts: Counter[str] = Counter()
    for start in range(0, len(trace_ids), TRACES_AT_ONCE):
        progress(start, len(trace_ids))
        counts.update(service.finish(trace_ids[start : start + TRACES_AT_ONCE], again))
    verdicts = {verdict: counts[verdict] for verdict in ("pass", "fail", "unknown", "error")}
    return Grading(counts["transcripts"], graders, verdicts)
