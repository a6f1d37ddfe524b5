"""Finds all that the store holds of a user or a session."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from afterrun.collector import labels
from afterrun.collector.assembly import assemble
from afterrun.model.values import decoded
from afterrun.store import erasure
from afterrun.store.database import Database
from afterrun.store.spans import SpanStore

Subject = Literal["user", "session"]


@dataclass
class Holdings:
    ids: set[str] = field(default_factory=set)
    """Of traces and trials."""
    log_digests: set[str] = field(default_factory=set)
    sessions: set[str] = field(default_factory=set)


def find_holdings(
    database: Database, spans: SpanStore, subject: Subject, spellings: list[str]
) -> Holdings:
    found = Holdings()
    _add(found, database, subject, spellings)
    if subject == "user":
        found.sessions.update(_sessions_not_graded(database, spans, found.ids))
    # A user's id may stand on only one of a session's traces, and the others repeat its words.
    if subject == "user" and found.sessions:
        _add(found, database, "session", sorted(found.sessions), but_for=spellings)
    found.ids.update(spans.owners(list(found.ids)))
    found.ids.update(erasure.trials_made_from(database, list(found.ids)))
    found.ids.update(erasure.carriers_of_feedback(database, list(found.ids)))
    return found


def _sessions_not_graded(database: Database, spans: SpanStore, ids: set[str]) -> set[str]:
    """In a lake, a trace has no transcript to name its session until `grade` has run."""
    graded = {row[0] for row in erasure.transcripts_of(database, "id", list(ids))}
    sessions = set()
    for trace_id, trace in spans.load(spans.locate(list(ids - graded))).items():
        with suppress(Exception):  # one that cannot be read must still be forgotten
            if (transcript := assemble(trace_id, trace, {})) and transcript.session_id:
                sessions.add(transcript.session_id)
    return sessions


def _add(
    found: Holdings,
    database: Database,
    subject: Subject,
    spellings: list[str],
    but_for: list[str] | None = None,
) -> None:
    """With `but_for`, a trace that names another user is left alone: sessions can be shared."""
    others = set()
    for transcript_id, session, user in erasure.transcripts_of(
        database, f"{subject}_id", spellings
    ):
        if but_for and user and user not in but_for:
            others.add(transcript_id)
            continue
        found.ids.add(transcript_id)
        found.sessions.update([session] if session else [])
    # Traces with no model or tool call have no transcript, and may still hold the person's data.
    for trace_id, digest, places in erasure.records_mentioning(database, spellings):
        user = labels.user_in(places)
        label = user if subject == "user" else labels.session_in(places)
        if trace_id in others or (but_for and user and user not in but_for):
            continue
        if label in spellings or decoded(label) in spellings:
            (found.ids if trace_id else found.log_digests).add(trace_id or digest or "")
