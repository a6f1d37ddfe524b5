"""Labelling by keyboard, with the grades hidden, and how the graders hold up against labels."""

import inspect
from contextlib import suppress

from starlette.responses import Response

from afterrun.api.labels import Label, verdict_from
from afterrun.errors import AfterrunError
from afterrun.graders.grader import split_entry
from afterrun.graders.judging.judge import JUDGE_KINDS, Judge, judge_entries
from afterrun.model.grading import LABEL, label_name
from afterrun.model.values import as_text
from afterrun.project.settings import Config
from afterrun.server.web.conversation import arranged, room_for
from afterrun.server.web.rendering import url
from afterrun.server.web.visit import Visit, redirect
from afterrun.store.labels import counts_by_grader

_AT_ONCE = 10  # or passes and failures would come in turn
_MOST_SKIPPED = 100


def questions(visit: Visit) -> Response:
    counts, rows = counts_by_grader(visit.store.database), []
    whole_runs = sum(count.labels for count in counts if count.grader == LABEL)
    for count in (count for count in counts if count.grader != LABEL):
        calibration = None
        if count.labels or whole_runs:
            with suppress(AfterrunError):  # no labelled transcript has a grade of this version
                calibration = visit.store.calibrate(count.grader, None)
        rows.append((count, calibration))
    chosen = next((c for count, c in rows if count.grader == visit.text("grader")), None)
    return visit.page("review", rows=rows, whole_runs=whole_runs, chosen=chosen)


def ask(visit: Visit) -> Response:
    """The page holds no grade of this transcript, so none can sway the label."""
    found, grader, last = visit.explanation(visit.id), visit.text("grader"), visit.text("last")
    transcript, earlier = found.transcript, []
    with suppress(AfterrunError):
        earlier = visit.store.find(last).grades if last and last != transcript.id else []
    return visit.page(
        "ask",
        transcript=transcript,
        outcome=found.outcome,
        history=arranged(transcript.history),
        conversation=arranged(transcript.messages),
        room=None if visit.text("whole") else room_for([transcript]),
        grader=grader,
        question=_question_of(visit, grader),
        last_label=next((g for g in earlier if g.grader == label_name(grader)), None),
        last_grade=next((g for g in earlier if g.grader == grader), None),
    )


def go_on(visit: Visit) -> Response:
    """The queue travels in the address, so any number of people can review at once."""
    grader, current = visit.text("grader"), visit.text("id")
    queue, skipped = visit.given.getlist("next"), visit.given.getlist("skipped")
    if current and visit.text("verdict"):
        _record(visit, current)
    elif current:
        skipped = [*skipped, current][-_MOST_SKIPPED:]
    if not queue:
        offered = visit.store.next_to_label(grader, len(skipped) + _AT_ONCE)
        queue = [one for one in offered if one not in skipped]
    if not queue:
        return redirect(url("/review", grader=grader, done=1))
    rest = {"grader": grader, "next": queue[1:], "skipped": skipped, "last": current}
    return redirect(url("/review", queue[0], **rest))


def label(visit: Visit) -> Response:
    _record(visit, visit.id)
    return redirect(f"{url('/transcripts', visit.id)}?{visit.request.url.query}".rstrip("?"))


def _record(visit: Visit, transcript: str) -> None:
    verdict = verdict_from(visit.text("verdict") or "")
    given = Label(transcript, verdict, visit.text("grader"), visit.text("note") or "")
    for problem in visit.store.label([given]).problems:
        raise AfterrunError(problem)


def _question_of(visit: Visit, name: str | None) -> str | None:
    """What a judge was asked, or what a grader in code says of itself and was given."""
    try:
        setup = visit.store.setup.last_good()
    except AfterrunError:
        return None
    grader = next((one for one in setup.graders if one.name == name), None)
    if grader is None:
        return None
    if isinstance(grader.check, Judge):
        return _assertion_of(grader.name, setup.config)
    about = [inspect.getdoc(grader.check)] if grader.own_root else []
    given = [f"{k}: {as_text(v)}" for k, v in grader.settings.items() if v not in (None, [])]
    return "\n".join(filter(None, [*about, *given]))


def _assertion_of(name: str, config: Config) -> str | None:
    for kind, given, options in map(split_entry, config.live):
        for entry in judge_entries(kind, given, options, config) if kind in JUDGE_KINDS else ():
            if name in ([entry.options.name] if entry.options.name else entry.default_names()):
                return str(entry.settings["assertion"])
    return None
