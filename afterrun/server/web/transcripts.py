"""Finding transcripts, and reading one."""

from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from afterrun.errors import AfterrunError
from afterrun.model.grading import LABEL, is_label
from afterrun.server.web.conversation import arranged, room_for
from afterrun.server.web.rendering import url
from afterrun.server.web.visit import Visit, redirect
from afterrun.store import search
from afterrun.store.search import Search

PAGE_SIZE = 50


def listing(visit: Visit) -> Response:
    filters, database = _filters(visit), visit.store.database
    times = {
        name: _time(name, text) for name, text in filters.items() if name in ("since", "until")
    }
    wanted: dict[str, Any] = filters | times
    place = visit.number("open")
    skip = (max(visit.number("page") or 1, 1) - 1) * PAGE_SIZE
    if place is not None:
        skip = place
    found = search.find(database, Search(**wanted), skip, PAGE_SIZE)
    if place is not None:
        if not found.transcripts:
            return redirect(url("/transcripts", **filters))
        return redirect(url("/transcripts", found.transcripts[0].id, **filters, at=place))
    return visit.page(
        "transcripts",
        found=found,
        filters=filters,
        times=times,
        skip=skip,
        size=PAGE_SIZE,
        choices={what: search.commonest(database, what) for what in search.CHOICES},
    )


def one(visit: Visit) -> Response:
    found = visit.explanation(visit.id)
    transcript = found.transcript
    # Whoever came here by a grader, or by its labels, means that grader's question.
    asked = (visit.text("grader") or "").removeprefix(f"{LABEL}:")
    graders = [*(grade.grader for grade in found.grades), asked]
    return visit.page(
        "transcript",
        found=found,
        history=arranged(transcript.history),
        conversation=arranged(transcript.messages, found.grades),
        room=None if visit.text("whole") else room_for([transcript]),
        asked=asked,
        questions=[name for name in dict.fromkeys(graders) if name and not is_label(name)],
        filters=_filters(visit),
        place=visit.number("at"),
    )


def _filters(visit: Visit) -> dict[str, str]:
    return {field.name: text for field in fields(Search) if (text := visit.text(field.name))}


def _time(name: str, text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise AfterrunError(f"{name} is not a time. Write it like 2026-06-01T14:30.") from None
