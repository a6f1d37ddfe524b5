"""The pages on which a person finds and reads transcripts."""

import sys
from dataclasses import fields
from datetime import UTC, datetime
from functools import partial
from typing import Any

from starlette.responses import Response

from afterrun.errors import AfterrunError
from afterrun.model.grading import LABEL, is_label
from afterrun.replay.simulators.records.gaps import LEARN_RULES
from afterrun.server.web.page import PageRequest, arrange, max_value_chars, redirect, url
from afterrun.store import search
from afterrun.store.search import Search
from afterrun.store.text_search import Spellings
from afterrun.workflows import Progress
from afterrun.workflows.learn_tools import learn_tools

_PAGE_SIZE = 50


def list_page(request: PageRequest) -> Response:
    """List the transcripts that match the filters.

    A page lies `after` or `before` a cursor, or holds the one `at` a cursor, so that it does not
    shift while traces arrive. With `open=N`, go straight to the transcript at that index. `reach`
    is how many transcripts to search at least.
    """
    filters, database = _filters(request), request.api.database
    wanted, opened = _search(filters), request.number("open")
    after, before = request.params.get("after") or None, request.params.get("before") or None
    find = partial(search.find, database, wanted, spellings=_spellings(request))
    if opened is not None:
        found = find(opened, 1, after, before)
        for one, cursor in found.cursors.items():
            return redirect(url("/transcripts", one, **filters, at=cursor))
        return redirect(url("/transcripts", **filters, at=after or before, ended=1))
    skip = request.skipped(_PAGE_SIZE)
    reach = sys.maxsize if request.text("reach") == "all" else request.number("reach")
    if cursor := request.params.get("at", ""):
        held = find(0, 0, before=cursor)
        if held.read.before:  # Its number is not known, so the page starts just before its id.
            after = cursor[:-1]
        else:
            skip = max(min(held.skipped, held.total - 1), 0) // _PAGE_SIZE * _PAGE_SIZE
            reach = max(reach or 0, 2 * held.reach)
    # Text is slow to read, so the page shows what it has and offers to go on.
    stops_early = bool(wanted.text) and not before
    found = find(skip, _PAGE_SIZE, after, before, reach=reach, stops_early=stops_early)
    place = {name: request.params.get(name) for name in ("after", "before", "at", "page")}
    further = found.reach * search.GROWTH
    return request.render(
        "transcripts",
        found=found,
        all_url=url("/transcripts", **filters, **place, reach="all"),
        further_url=url(
            "/transcripts", **filters, **place, reach=further if further < found.stored else "all"
        ),
        filters=filters,
        wanted=wanted,
        choices={what: search.commonest(database, what) for what in search.CHOICES},
    )


def transcript_page(request: PageRequest) -> Response:
    if (job := request.jobs.find(request.text("job"))) and not job.ended.is_set():
        return request.render("working", job=job, section="Transcripts")
    found, filters = request.explanation(request.id), _filters(request)
    transcript = found.transcript
    # Someone who came from a grader or its labels wants to answer that grader's question.
    asked = (request.text("grader") or "").removeprefix(f"{LABEL}:")
    graders = [*(grade.grader for grade in found.grades), asked]
    sought = None
    if filters.keys() & {"grader", "verdict", "cause"}:
        for listed in search.summaries(request.api.database, [transcript.id], _search(filters)):
            sought = listed.sought
    return request.render(
        "transcript",
        found=found,
        history=arrange(transcript.history),
        conversation=arrange(transcript.messages, found.grades),
        max_chars=None if request.text("whole") else max_value_chars([transcript]),
        asked=asked,
        questions=[name for name in dict.fromkeys(graders) if name and not is_label(name)],
        filters=filters,
        cursor=request.params.get("at"),
        sought=sought,
        job=job,
        can_learn=not found.trial and LEARN_RULES in (found.outcome.unknown or ""),
    )


def submit_learn(request: PageRequest) -> Response:
    """Learn the tool rules, as `afterrun tools learn` does, and grade this transcript with them."""
    transcript = request.graded(request.id).transcript

    def work(progress: Progress) -> dict[str, object]:
        learn_tools(request.project, transcript.service)
        request.api.finish([transcript.id], again=True)
        return {}

    job = request.jobs.start("Learning the tool rules", work)
    kept = dict(request.http.query_params) | {"job": job.id}
    return redirect(url("/transcripts", transcript.id, **kept))


def _spellings(request: PageRequest) -> Spellings:
    # Each form is another pass over all text, so look for a field's only if any is redacted.
    setup = request.api.setup
    return partial(setup.redactor().spellings, as_field=bool(setup.config().redact.fields))


def _search(filters: dict[str, str]) -> Search:
    times = filters.keys() & {"since", "until"}
    wanted: dict[str, Any] = filters | {name: _parse_time(name, filters[name]) for name in times}
    return Search(**wanted)


def _filters(request: PageRequest) -> dict[str, str]:
    return {field.name: text for field in fields(Search) if (text := request.text(field.name))}


def _parse_time(name: str, text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise AfterrunError(f"{name} is not a time. Write it like 2026-06-01T14:30.") from None
