"""Finds all that the store holds of a user or a session."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from afterrun.collector import timeline
from afterrun.collector.assembly import assemble
from afterrun.errors import AfterrunError
from afterrun.model.values import decoded
from afterrun.store import retention
from afterrun.store.database import Database
from afterrun.store.spans import SpanStore

Subject = Literal["user", "session"]


@dataclass
class ForgetScope:
    user: str | None = None
    """Of a session, only this user's part."""
    everyone: bool = False
    """All of a session, even if several users share it."""
    origins: list[str] = field(default_factory=list)
    """More of their transcripts, which only task files still name."""


@dataclass
class PersonalData:
    ids: set[str] = field(default_factory=set)
    """Of traces and trials."""
    absent: set[str] = field(default_factory=set)
    """Those of the ids that are no longer stored, but lead to others."""
    log_digests: set[str] = field(default_factory=set)
    sessions: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)
    """Other people's transcripts under the same session ids."""


def find_personal_data(
    database: Database,
    spans: SpanStore,
    subject: Subject,
    spellings: list[str],
    users: list[str] | None,
    origins: list[str],
) -> PersonalData:
    """With `users`, the spellings of one user's id, it takes only that user's part of a session."""
    found = PersonalData()
    _add(found, database, subject, spellings, users)
    if subject == "user":
        found.sessions.update(_sessions_not_graded(database, spans, found.ids))
    # A user's id may stand on only one of a session's traces, and the others repeat its words.
    if subject == "user" and found.sessions:
        _add(found, database, "session", sorted(found.sessions), spellings)
    if named := [one for one in origins if not spans.locate([one])]:
        found.ids.update(named)
        found.absent.update(named)
    found.ids.update(spans.loose_log_owners(list(found.ids)))
    found.ids.update(retention.trials_made_from(database, list(found.ids)))
    found.ids.update(retention.feedback_traces(database, list(found.ids)))
    return found


def refuse_shared_session(database: Database, spellings: list[str]) -> None:
    owners = retention.transcripts_of(database, "session_id", spellings)
    if (count := len({one.user_id for one in owners if one.user_id and one.recorded})) > 1:
        raise AfterrunError(
            f"{count:,} users share this session id, so nothing was deleted. Add --user for one "
            "of them, or --all."
        )


def _sessions_not_graded(database: Database, spans: SpanStore, ids: set[str]) -> set[str]:
    """In a lake, a trace has no transcript to name its session until `grade` has run."""
    graded = {one.id for one in retention.transcripts_of(database, "id", list(ids))}
    sessions = set()
    for trace_id, trace in spans.load(spans.locate(list(ids - graded))).items():
        with suppress(Exception):  # one that cannot be read must still be forgotten
            if (transcript := assemble(trace_id, trace, {})) and transcript.session_id:
                sessions.add(transcript.session_id)
    return sessions


def _add(
    found: PersonalData,
    database: Database,
    subject: Subject,
    spellings: list[str],
    users: list[str] | None,
) -> None:
    """With `users`, what is another user's is left alone."""
    owners = retention.transcripts_of(database, f"{subject}_id", spellings)
    others = _of_others(owners, users) if users else set()
    for one in owners:
        if one.id not in others:
            found.ids.add(one.id)
            found.absent.update([one.id] * one.is_expired)
            found.sessions.update([one.session_id] if one.session_id else [])
        elif one.recorded and not one.is_expired:
            found.others.add(one.id)
    # Traces with no model or tool call have no transcript, and may still hold the person's data.
    for trace_id, digest, places in retention.records_mentioning(database, spellings):
        user = timeline.user_in(places)
        label = user if subject == "user" else timeline.session_in(places)
        if trace_id in others or (users and user and user not in users):
            continue
        if label in spellings or decoded(label) in spellings:
            (found.ids if trace_id else found.log_digests).add(trace_id or digest or "")


def _of_others(owners: list[retention.TranscriptOwner], users: list[str]) -> set[str]:
    """A turn that names nobody is another user's if only others are named in its conversation."""
    theirs = {(one.service, one.session_id) for one in owners if one.user_id in users}
    foreign = {(one.service, one.session_id) for one in owners if one.user_id} - theirs
    return {
        one.id
        for one in owners
        if (one.user_id not in users if one.user_id else (one.service, one.session_id) in foreign)
    }
