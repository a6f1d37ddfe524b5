"""Tells a webhook when a live pass rate drops, once for each incident."""

import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from pydantic import TypeAdapter

from afterrun.model.grading import is_label
from afterrun.pipeline.outgoing import post
from afterrun.project.settings import Alerts
from afterrun.stats.trends import HOUR, HOURS_NEEDED, HourlyCounts, Incident, detect_incident
from afterrun.store import summaries
from afterrun.store.database import Database, Row
from afterrun.store.metadata import read_metadata, write_metadata
from afterrun.store.summaries import shifts_between

WEBHOOK = "AFTERRUN_WEBHOOK"
_EXAMPLES = 3
_MARK = "incidents"


@dataclass
class _Watched:
    incidents: list[Incident]
    unsent: str | None = None


_STATE = TypeAdapter(dict[str, _Watched])


def check_for_drops(database: Database, settings: Alerts, server_url: str, now: float) -> None:
    """Raises NotDelivered. The message is kept, and sent at the next check."""
    if not (webhook := os.environ.get(WEBHOOK, "").strip() or settings.webhook):
        return
    stored = read_metadata(database, _MARK) or {}
    state, link = (
        _STATE.validate_python(stored),
        settings.link or f"{server_url}/transcripts/{{id}}",
    )
    for series in summaries.hourly_counts(database, datetime.fromtimestamp(now, UTC), HOURS_NEEDED):
        if is_label(series["grader"]):  # they are no sample of traffic
            continue
        key = json.dumps([series["service"], series["grader"]])
        watched = state.get(key, _Watched([]))
        if incident := detect_incident(_hours(series), now, watched.incidents):
            recent = now - HOURS_NEEDED * HOUR
            past = [one for one in watched.incidents if one.closed_at and one.closed_at > recent]
            is_new = incident.closed_at is None
            message = _message(database, series, incident, link) if is_new else watched.unsent
            state[key] = _Watched([*past, incident], message)

    def save() -> None:
        if (plain := _STATE.dump_python(state, mode="json")) != stored:
            write_metadata(database, _MARK, plain)

    save()
    for watched in state.values():
        if watched.unsent:
            body = {"text": watched.unsent, "unfurl_links": False}
            post(webhook, json.dumps(body).encode(), {"Content-Type": "application/json"})
            watched.unsent, stored = None, None
            save()


def _hours(series: Row) -> HourlyCounts:
    graded, failed = [0] * (HOURS_NEEDED + 1), [0] * (HOURS_NEEDED + 1)
    for age, count, failures in series["counts"]:
        graded[age], failed[age] = count, failures
    return HourlyCounts(graded, failed)


def _message(database: Database, series: Row, incident: Incident, link: str) -> str:
    """Only names, figures and ids: a grade's reason quotes the customer."""
    service, grader = series["service"], series["grader"]
    now, window = datetime.fromtimestamp(incident.opened_at, UTC), timedelta(hours=incident.hours)
    shifts = shifts_between(
        *summaries.harness_counts_around_drop(database, service, grader, now, window)
    )
    where = f" in {_code(service)}" if service else ""
    lines = [
        f"Afterrun: {_code(grader)} ({series['layer']}){where} passed {incident.rate:.0%} of "
        f"{incident.graded:,} runs in the {incident.hours} hours to {now:%Y-%m-%d %H:%M} UTC, "
        f"against {incident.usual_rate:.0%} before."
    ]
    if shifts:
        lines.append(f"Also changed: {', '.join(_code(str(shift)) for shift in shifts[:8])}.")
    failures = summaries.latest_failures(database, service, grader, _EXAMPLES)
    links = [link.replace("{id}", quote(one, safe="")) for one in failures]
    lines.append(
        "Failures: " + " ".join(f"<{_escaped(url)}|{n}>" for n, url in enumerate(links, 1))
    )
    return "\n".join(lines)


def _code(name: str) -> str:
    """Names come from traces. In a code span, Slack makes no mention or link of one."""
    return "`" + _escaped(re.sub(r"[`\s]+", " ", name)[:120]) + "`"


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
