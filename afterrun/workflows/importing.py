"""Bringing files in, and grading what is stored."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from afterrun.client import AnyApi, connect
from afterrun.collector.importers import read_file
from afterrun.model.spans import Batch, Span
from afterrun.pipeline.judge_scheduler import JudgeStatus
from afterrun.project.settings import Project
from afterrun.workflows.common import Progress
from afterrun.workflows.judge_waiting import wait_for_judges

SPANS_AT_ONCE = 2000
PROBLEMS_A_FILE = 20
_TRACES_A_STEP = 1000


@dataclass
class Grading:
    transcripts: int
    graders: list[str]
    verdicts: dict[str, int]
    waiting_for_judges: int
    judge_problem: str | None


@dataclass
class Imported:
    records: int = 0
    """Spans, log records and lines of chat logs."""
    new_records: int = 0
    problems: list[str] = field(default_factory=list)


def import_files(
    project: Project,
    paths: Sequence[Path],
    service_name: str | None,
    reading: Progress,
    grading: Progress,
) -> tuple[Imported, Grading]:
    imported = Imported()
    trace_ids: dict[str, None] = {}
    with connect(project) as service:
        service.check_setup()
        for batch in _in_batches(_read(paths, imported.problems, reading)):
            for record in batch.records if service_name else ():
                record.resource["service.name"] = service_name
            ingested = service.ingest(batch)
            imported.records += len(batch.records)
            imported.new_records += ingested.new_records
            imported.problems += [
                f"left out {count:,} records, because {reason}."
                for reason, count in ingested.rejected.items()
            ]
            trace_ids |= dict.fromkeys(ingested.trace_ids)
        _finish(service, list(trace_ids), False, grading)
    return imported, _judged(project, list(trace_ids), grading)


def _read(paths: Sequence[Path], problems: list[str], progress: Progress) -> Iterator[Batch]:
    sizes = [path.stat().st_size if path.is_file() else 0 for path in paths]
    total, done = sum(sizes), 0
    for path, size in zip(paths, sizes, strict=True):
        found = 0
        for piece, position in read_file(path):
            progress(done + position, total)
            if isinstance(piece, Batch):
                yield piece
            elif (found := found + 1) <= PROBLEMS_A_FILE:
                problems.append(piece.message)
        if found > PROBLEMS_A_FILE:
            problems.append(f"{path}: {found - PROBLEMS_A_FILE:,} more lines like these.")
        done += size


def _in_batches(pieces: Iterable[Batch]) -> Iterator[Batch]:
    batch, weight = Batch(), 0
    for record in (record for piece in pieces for record in piece.records):
        if isinstance(record, Span):
            batch.spans.append(record)
        else:
            batch.logs.append(record)
        weight += 1 if isinstance(record, Span) else 10  # one may be a whole conversation
        if weight >= SPANS_AT_ONCE:
            yield batch
            batch, weight = Batch(), 0
    yield batch


def grade_again(project: Project, progress: Progress) -> Grading:
    with connect(project, warn=False) as service:
        _finish(service, trace_ids := service.trace_ids(), True, progress)
        service.note_all_graded()
    return _judged(project, trace_ids, progress)


def grade_lake(project: Project, ray: str | None, again: bool, progress: Progress) -> Grading:
    from afterrun.workflows.lake_grading import grade_once

    return _judged(project, grade_once(project, ray, again, progress), progress)


def _finish(service: AnyApi, trace_ids: list[str], again: bool, progress: Progress) -> None:
    service.check_setup()
    for start in range(0, len(trace_ids), _TRACES_A_STEP):
        progress(start, len(trace_ids))
        service.finish(trace_ids[start : start + _TRACES_A_STEP], again)


def _judged(project: Project, trace_ids: list[str], progress: Progress) -> Grading:
    with connect(project) as service:
        if not (judges := service.judging()).waiting:
            return _grading(service, trace_ids, judges)
    judges = wait_for_judges(project, judges, progress)
    with connect(project) as service:
        return _grading(service, trace_ids, judges)


def _grading(service: AnyApi, trace_ids: list[str], judges: JudgeStatus) -> Grading:
    counts = Counter(service.counts(trace_ids))
    verdicts = {verdict: counts[verdict] for verdict in ("pass", "fail", "unknown", "error")}
    return Grading(
        counts["transcripts"], service.check_setup(), verdicts, judges.waiting, judges.problem
    )
