"""Chooses the wording for what a call did, and answers calls about the schema."""

import re
from dataclasses import replace

from sqlglot import exp

from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.sql.calls import SqlCall
from afterrun.replay.simulators.sql.catalog import catalog_key
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.rendering import Filling, labels_of
from afterrun.replay.simulators.sql.results import Result
from afterrun.replay.simulators.sql.session import Done, Session
from afterrun.replay.simulators.sql.settings import Seed, Settings, Situation
from afterrun.replay.simulators.sql.statements import WRITES

_VERBS = re.compile(r"insert|updat|delet|creat|remov|added|\$id", re.IGNORECASE)
_TAG = re.compile(r"(?:UPDATE|DELETE|INSERT 0) \$count(\s*)$")
_LIST_OF_TUPLES = {"$python": "$tuples"}


def answer_to(call: SqlCall, done: Done, session: Session, filling: Filling) -> Answer:
    """Return the reply to a call whose statements have run. Raise Unseen if it needs more."""
    main, written, result = call.main, done.written, done.result
    filling.words |= {"command": main.command, "name": call.table}
    is_guess = len(call.statements) > 1
    if written:
        filling.words["count"] = len(written.rows) or int(not written.is_whole)
        is_counted = written.is_whole and (written.changed_all or session.db.dialect != "mysql")
        filling.guessed |= set() if is_counted else {"count"}
        is_guess |= not written.is_sure
        if main.kind == "insert" and written.rows and session.db.last_id:
            filling.words["id"], is_unsure = session.db.last_id
            filling.guessed |= {"id"} if is_unsure or len(written.rows) > 1 else set()
        result = session.returned(done) if call.wants_rows else None
    if result is not None:
        _add_rows(call, result, filling)
    situation: Situation = "other"
    if written and result is None:
        situation = "insert" if isinstance(done.tree, exp.Insert) else "update"
        situation = "delete" if isinstance(done.tree, exp.Delete) else situation
    elif result is not None:
        situation = "returning" if written else "rows" if result.rows else "no_rows"
    template, was_seen = _template(call.settings, situation)
    is_guess |= situation == "returning" and not filling.words["count"]
    # A tool may have other words for a write that reaches nothing.
    is_wordy = bool(re.search(r"[a-z] [a-z]", as_text(template))) and "$count" not in as_text(
        template
    )
    is_guess |= bool(written and is_wordy and not (written.rows and written.is_whole))
    return filling.answer(template, is_guess or not was_seen)


def _add_rows(call: SqlCall, result: Result, filling: Filling) -> None:
    if call.limit is not None and len(result.rows) > call.limit:
        result = replace(result, rows=result.rows[: call.limit], is_guess=True, guessed=set())
    filling.result, filling.words["count"] = result, len(result.rows)
    filling.labels, is_sure = labels_of(result, call.text, call.main.tree, call.settings.dialect)
    filling.guessed |= set() if is_sure else {"columns"}
    if len(set(filling.labels)) < len(filling.labels) and "$tuples" in as_text(
        call.settings.replies
    ):
        result.is_guess = True  # LangChain keeps only one of the columns that share a name


def _template(settings: Settings, situation: Situation) -> tuple[Json, bool]:
    """Return the template for a situation, and whether the tool is known to use it then."""
    replies = settings.replies
    if situation in replies:
        return replies[situation], True
    rows = replies.get("rows", "$table" if settings.style else "$objects")
    nothing = replies.get("no_rows", "" if rows == _LIST_OF_TUPLES else None)
    if situation in ("rows", "returning"):
        return rows, False
    if situation == "no_rows":
        return rows if nothing is None else nothing, False
    tags = (_TAG.match(one) for one in replies.values() if isinstance(one, str))
    if situation in WRITES and (tag := next(filter(None, tags), None)):
        return f"$command{' 0' * (situation == 'insert')} $count{tag[1]}", True
    others = [one for kind, one in replies.items() if kind in WRITES]
    if neutral := [one for one in others if not _VERBS.search(as_text(one))]:
        return neutral[0], situation in WRITES
    if nothing == "" or situation not in WRITES:
        return "" if nothing == "" else "OK", False
    return "$count row$s affected" if settings.style else {"rows_affected": "$count"}, False


def shown_key(call: SqlCall) -> str:
    """Return the key in `shows` for the whole reply to a call about the schema."""
    return catalog_key(call.main) if call.statements else ", ".join(call.asked_tables)


def schema_answer(call: SqlCall, seed: Seed, session: Session, filling: Filling) -> Answer:
    """Return a recorded reply about the schema, or one that is put together from several."""
    settings, own = call.settings, seed.shows.get(call.call.name, {})
    shows, key = settings.shows | own, shown_key(call)
    names = [key] if key in shows or call.statements else call.asked_tables
    lacking = [name for name in names if name not in shows]
    if lacking and not call.statements and session.db.has_all_tables:
        absent = [name for name in lacking if name.lower() not in session.db.schema]
        if absent and "no_table" in settings.errors:
            filling.words["name"] = absent[0]
            return filling.answer(settings.errors["no_table"], len(absent) > 1, refused=True)
    if (
        lacking
        or not names
        or (len(names) > 1 and not all(isinstance(shows[n], str) for n in names))
    ):
        raise Unseen("the tool was never seen to answer this about the schema")
    written = {name for name, held in session.db.tables.items() if held.written}
    is_stale = any(
        bool(written) and (name.lower() in written or name.lower() not in session.db.schema)
        if name in own
        else settings.has_samples
        for name in names
    )
    reply = shows[names[0]] if len(names) == 1 else "\n\n".join(sorted(shows[n] for n in names))
    return Answer(reply, estimated=[""] * is_stale)
