"""The live graders that a promoted task takes over."""

from afterrun.graders.catalog import DEFAULT_SET
from afterrun.graders.grader import split_entry
from afterrun.model.grading import GradedTranscript
from afterrun.model.values import Json
from afterrun.project.settings import DEFAULTS


def inherited_entries(live: list[Json], source: GradedTranscript) -> list[Json]:
    """Of the default set only those that failed: nobody chose the others to gate a release."""
    failed = {grade.grader for grade in source.grades if grade.verdict == "fail"}
    if "no_crash" in failed:
        # The tool still gives its error in a trial, and an agent that survives that is fixed.
        failed.discard("no_unrecovered_error")
    listed = {split_entry(entry)[0] for entry in live}
    entries: list[Json] = []
    for entry in live:
        kind, _, options = split_entry(entry)
        if not options.is_for(source.transcript):
            continue
        if isinstance(entry, dict):
            entry = {key: value for key, value in entry.items() if key not in ("only", "sample")}
        if kind != DEFAULTS:
            entries.append(entry)
            continue
        kept = options.model_dump(exclude_unset=True, exclude={"only", "sample"})
        names = [name for name in DEFAULT_SET if name in failed - listed]
        entries += [{name: True} | kept if kept else name for name in names]
    return entries
