"""The true outcome of a live trace, where the application reports it."""

from pydantic import BaseModel, TypeAdapter, ValidationError

from afterrun.errors import Unknown
from afterrun.model.outcome import Record
from afterrun.model.transcript import Transcript
from afterrun.model.values import decoded

ATTRIBUTE = "afterrun.outcome"


class ReportedChange(BaseModel):
    table: str
    key: str | int
    before: Record | None
    after: Record | None


_CHANGES = TypeAdapter(list[ReportedChange])


def reported_changes(transcript: Transcript) -> list[ReportedChange] | None:
    """Raises Unknown for a report that cannot be read, since it was sent to overrule ours."""
    if (report := transcript.attributes.get(ATTRIBUTE)) is None:
        return None
    report = decoded(report)
    try:
        return _CHANGES.validate_python(
            list(map(decoded, report)) if isinstance(report, list) else report
        )
    except ValidationError:
        raise Unknown(
            f"the attribute {ATTRIBUTE} is not a JSON list of objects with table, key, before "
            "and after"
        ) from None
