"""Answers one call by its tool's rule, without changing the state."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, may_be_same, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.records import gaps
from afterrun.replay.simulators.records.expressions import (
    RECORD,
    Arguments,
    MissingValue,
    OmittedArgument,
    Partial,
    Scope,
    holds,
    path_expression,
    referenced,
    render,
)
from afterrun.replay.simulators.records.gaps import Gap, Mentions, are_neighbours, bare_key
from afterrun.replay.simulators.records.queries import Query
from afterrun.replay.simulators.records.recordings import Recordings
from afterrun.replay.simulators.records.results import given_arguments, key_parts
from afterrun.replay.simulators.records.rules import NO_RULE, Reply, Rule, Writing
from afterrun.replay.simulators.records.series import series_from
from afterrun.replay.simulators.records.state import (
    Edit,
    NoSuchRecord,
    State,
    corrected_by_reply,
)


@dataclass(frozen=True)
class Response:
    """An answer in the making: its values may be Estimated, and its edits are not yet made."""

    result: Json = None
    error: Json = None
    refused: bool = False
    edits: list[Edit] = field(default_factory=list)
    presumed: bool = False
    """Whether it refuses an id only because nobody mentioned it."""
    in_doubt: bool = False
    """Whether all of it is a guess, even that the tool accepts the call."""
    marked: list[str] = field(default_factory=list)
    """The keys of the records that get the rule's `marks`."""


class RuleResponder:
    """Works out the response to one call from the tool's rule and the state."""

    def __init__(
        self, call: ToolCall, state: State, recordings: Recordings, mentions: Mentions
    ) -> None:
        self._call = call
        self._state = state
        self._recordings = recordings
        self._mentions = mentions
        self._rule = state.rule_for(call)
        self._table = state.rules.table(self._rule.table)
        self._scope: dict[str, Json] = state.scope(call) | {
            "made_up": lambda ids: any(one not in mentions for one in leaves(ids))
        }

    def respond(self, really_accepted: bool) -> Response:
        """Return the response, or raise Gap.

        `really_accepted` says that a recording shows the real tool accepting this very call.
        """
        rule = self._rule
        if not self._state.rules.understands(self._call):
            raise gaps.without_rule(self._call, rule)
        if not rule.table:
            return self._refusal(self._scope, really_accepted) or self._stateless()
        if problem := gaps.argument_mismatch(rule, self._call.arguments):
            raise problem
        try:
            if rule.written_table:
                return self._write(really_accepted)
            return self._read(really_accepted) if rule.reads else self._query(really_accepted)
        except NoSuchRecord as missing:
            return self._missing(missing.table, missing.key, missing.writing)
        except MissingValue as lacking:
            raise Gap(f"its rule needs a value that the call does not give: {lacking}") from None

    def _stateless(self) -> Response:
        """Return the reply of a tool that touches no table, if its rule gives one."""
        if self._rule.series:
            recorded = self._recordings.of(self._call.name)
            return Response(series_from(recorded, self._call, self._rule.series))
        if self._rule.has_reply:
            with suppress(OmittedArgument):
                if (result := render(self._rule.returns, self._scope)) != Estimated():
                    return Response(result)
        how = "runs for real only in a trial, and " * self._rule.real
        cause = (
            f"it {how}answers as recorded. No recording has these arguments and writes before it"
        )
        raise gaps.unrecorded(self._call, cause)

    def _read(self, really_accepted: bool) -> Response:
        if any(isinstance(part, (list, dict)) for part in key_parts(self._rule, self._scope)):
            raise gaps.unrecorded(self._call, "its rule reads one record, by a plain key")
        asked, known = self._rule.fields, self._table.fields
        if self._rule.field_argument and not (asked and {*asked} <= {*(known or asked)}):
            raise gaps.unrecorded(self._call, "it does not ask for a known field")
        [(key, record)] = self._state.target(self._rule, self._scope)
        refusal = self._refusal(self._scope | {"record": record}, really_accepted)
        return refusal or self._one_record(key, record)

    def _one_record(self, key: str, record: Record) -> Response:
        rule, table = self._rule, self._table
        needed = referenced(rule.reply, "record")
        if "*" in needed:
            needed |= {*(rule.fields or table.fields)}
        unseen = [name for name in [*table.fields, *sorted(needed)] if name not in record]
        unseen = [name for name in dict.fromkeys(unseen) if name in needed - {"*"}]
        if isinstance(record, Partial) and (unseen or needed == {"*"}):
            cause = "was seen only in part: complete it, and take it off `partial`"
            raise gaps.unseen_record(rule.table or "", key, table, cause, unseen)
        return Response(self._rendered(rule.reply, record))

    def _query(self, really_accepted: bool) -> Response:
        rule = self._rule
        if refusal := self._refusal(self._scope, really_accepted):
            return refusal
        hits = Query(self._call, self._state, self._recordings).run()
        rows = self._state.tables.get(rule.table or "", {})
        if rule.marks:
            return self._unmarked(hits.keys, hits.complete and not hits.cut)
        records = [rows[key] for key in hits.keys]
        if not records and not hits.complete:
            return self._missing(rule.table or "", None, rule)
        if not records and (rule.finds or rule.not_found):
            return self.not_found(rule)
        if rule.finds:
            found = self._one_record(hits.keys[0], records[0])
            is_sure = hits.complete or (len(records) == 1 and not rule.searches)
            return found if is_sure else Response(Estimated(found.result))
        shown = [self._rendered(rule.each, record) for record in records]
        listed = shown if hits.complete else Estimated(shown)
        result = render(rule.reply, self._scope | {"records": listed})
        if hits.complete and hits.cut and rule.has_reply:
            # The total, or whatever else the reply says of further pages, is not known.
            return Response(_estimate_envelope(result, shown))
        if not hits.complete:  # a count beside the list is a guess too, but it gets a value
            result = _with_guesses(result, render(rule.reply, self._scope | {"records": shown}))
        return Response(result)

    def _unmarked(self, keys: list[str], is_complete: bool) -> Response:
        """Answer a list that shows each record only once."""
        rule = self._rule
        rows = self._state.tables.get(rule.table or "", {})
        flags = {key: [rows[key].get(name) for name in rule.marks] for key in keys}
        if not is_complete or not all(type(one) is bool for one in leaves(flags)):
            raise gaps.unrecorded(self._call, "the task does not show which records are unmarked")
        keys = [key for key in keys if flags[key] != [*rule.marks.values()]]
        if not keys and rule.not_found:
            return self.not_found(rule)
        shown = [self._rendered(rule.each, type(rows[k])(rows[k] | rule.marks)) for k in keys]
        return Response(render(rule.reply, self._scope | {"records": shown}), marked=keys)

    def _write(self, really_accepted: bool) -> Response:
        rule, scope = self._rule, self._scope
        targets = [] if rule.creates else list(self._state.target(rule, scope))
        for table, argument in rule.lookups:
            key = as_text(scope["args"].get(argument))
            if argument in scope["args"] and self._state.get(table, key) is None:
                raise NoSuchRecord(
                    Writing.model_construct(updates=table, key=[argument]), table, key
                )
        for _, record in targets or [("", Partial())]:
            if refusal := self._refusal(scope | {"record": record}, really_accepted):
                return refusal
        if not really_accepted and any(
            self._recordings.may_refuse(self._call, key) for key, _ in targets
        ):
            raise gaps.unexplained_refusal(self._call)
        edits = self._state.plan(self._call)
        self._check_tested(edits)
        if rule.creates and edits[0].fresh_key:
            edits = self._with_recorded_id(edits)
        before = targets[0][1] if targets else None
        after = edits[0].after if edits and edits[0].after is not None else before
        result = self._rendered(rule.reply, after or Partial(), before)
        return Response(result, edits=edits, in_doubt=rule.may_refuse and not really_accepted)

    def _check_tested(self, edits: list[Edit]) -> None:
        """Raise a gap if the write is of a kind that the real tool was never seen to make."""
        rule, fields = self._rule, self._table.fields
        for name, known in rule.parts_known.items():
            value = self._scope["args"].get(name)
            if isinstance(value, dict) and (others := given_arguments(value).keys() - known):
                raise gaps.untested(self._call, f"it is given {name}.{min(others)}")
        for edit in edits[:1]:
            current = self._state.get(edit.table, edit.key)
            if edit.created and current is not None and not edit.fresh_key:
                raise gaps.untested(self._call, f"{edit.table}.{edit.key} exists already")
            named_by_call = edit.fields - rule.fields_written - {"*", *fields, *(current or {})}
            if rule.updates and fields and named_by_call:
                raise gaps.untested(self._call, f"it is asked to set {min(named_by_call)}")

    def _with_recorded_id(self, edits: list[Edit]) -> list[Edit]:
        """Give a created record the id that the real tool gave it, if that id is free."""
        shown = self._recordings.created(self._call, self._state.writes)
        ids = {name: shown[name] for name in self._table.key if name in shown}
        as_reply = Rule.model_construct(returns=RECORD, also=self._rule.also)
        made = corrected_by_reply(edits, as_reply, ids, self._table)
        if not ids or self._state.get(made[0].table, made[0].key) is not None:
            return edits
        after = made[0].after or {}
        guessed = {name: Estimated(resolve_estimates(after[name]), varies=True) for name in ids}
        return [replace(made[0], after=after | guessed), *made[1:]]

    def _refusal(self, scope: Scope, really_accepted: bool) -> Response | None:
        """Return the rule's refusal if one applies, or raise a gap if that cannot be told."""
        for refusal in self._rule.refuses:
            with suppress(OmittedArgument):
                if held := holds(refusal.when, scope):
                    return _render_refusal(refusal, scope)
                if held is None and not really_accepted:
                    raise Gap(
                        f"it refuses when {refusal.when}, and that is not known of this record: "
                        "complete the record in the task's seed"
                    )
        for condition in () if really_accepted else self._rule.untested:
            with suppress(OmittedArgument):
                if holds(condition, scope) and not self._may_be_in_a_gap(condition):
                    raise gaps.untested(self._call, condition)
        return None

    def _may_be_in_a_gap(self, condition: str) -> bool:
        """Return whether an id that the condition takes for made up may have been in a gap."""
        return self._mentions.is_incomplete and "made_up(" in condition

    def _missing(self, table: str, key: str | None, writing: Writing) -> Response:
        """Answer for a record that is not in the state.

        That is a refusal if the record does not exist, and a gap if it may just never have been
        seen.
        """
        spec = self._state.rules.table(table)
        if key is None:
            identifying = [v for v in self._scope["args"].values() if naming.looks_like_id(v)]
            made_up = any(value not in self._mentions for value in identifying)
            if made_up and self._rule.not_found and not self._rule.lists:
                return self.not_found(writing)
            cause = f"the task holds only some of {table}, and none of them fits"
            raise gaps.unrecorded(self._call, cause)
        for condition in (f"made_up({path_expression('args', [name])})" for name in writing.key):
            if condition in self._rule.untested:
                raise gaps.untested(self._call, condition)
        if self._is_near_known_key(table, key):
            cause = "was never seen, and is so near a known key that it may exist"
            raise gaps.unseen_record(table, key, spec, cause, spec.fields)
        if self.is_absent(table, key, writing):
            return replace(self.not_found(writing, key), presumed=not self._is_gone(table, key))
        raise gaps.unseen_record(table, key, spec, "was mentioned but never seen", spec.fields)

    def is_absent(self, table: str, key: str, writing: Writing = NO_RULE) -> bool:
        """Return whether a key that the state lacks is deleted, garbled or made up."""
        if self._is_gone(table, key):
            return True
        if bare_key(key) in map(bare_key, self._state.tables.get(table, {})):
            return True  # a known id, garbled
        parts = key_parts(writing, self._scope) if len(writing.key) > 1 else [key]
        ids = [
            part for name, part in zip(writing.key, parts, strict=False) if naming.is_id_name(name)
        ]
        return any(part not in self._mentions for part in ids or parts[:1])

    def _is_near_known_key(self, table: str, key: str) -> bool:
        """Return whether an unmentioned id is so near a counted one that it is likely to exist."""
        known = self._state.tables.get(table, {})
        return not (self._is_gone(table, key) or key in self._mentions) and any(
            are_neighbours(key, other) for other in known
        )

    def _is_gone(self, table: str, key: str) -> bool:
        effect = self._state.effects.get((table, key))
        return (
            bool(effect and effect.after is None and not effect.in_doubt)
            or (table, key) in self._recordings.absent
        )

    def not_found(self, writing: Writing, key: str = "") -> Response:
        """Return the not-found refusal, in the words of this tool or of another with such keys."""
        rule = self._rule
        table = rule.table if writing is rule else writing.written_table
        if rule.not_found and table == rule.table:
            scope = self._scope
            if writing is not rule and rule.key:  # the missing record is not the rule's own
                scope = scope | {"args": Arguments(scope["args"] | {rule.key[0]: key})}
            return _render_refusal(rule.not_found, scope)
        for other in self._state.rules.tools.values():
            words = other.not_found
            # A read may return nothing, which from a write would sound like success.
            if (
                key
                and other.key
                and other.table == table
                and words
                and (words.error or words.result)
            ):
                parts = key.split("/", len(other.key) - 1)
                named = Arguments(zip(other.key, parts, strict=False))
                return _render_refusal(words, self._scope | {"args": named})
        return Response(error=Estimated("not found"), refused=True)

    @cached_property
    def _implied(self) -> set[str]:
        rules = self._state.rules.tools.values()
        return {name for rule in rules if rule.table == self._rule.table for name in rule.implied}

    def _rendered(self, template: Json, record: Record, before: Record | None = None) -> Json:
        """Render a reply from a record, showing only the fields that this tool shows."""
        rule, table = self._rule, self._table
        implied = self._implied
        unseen = dict.fromkeys(table.fields if isinstance(record, Partial) else (), Estimated())
        shown = {
            name: value
            for name, value in (record | unseen | record).items()
            if (name in rule.fields if rule.fields else name in table.fields or name not in implied)
        }
        is_whole = template == RECORD or "*" in referenced(template, "record")
        scope = self._scope | {"record": shown if is_whole else record}
        try:
            return render(template, scope | ({"before": before} if before else {}))
        except OmittedArgument:
            return Estimated()


def _render_refusal(reply: Reply, scope: Scope) -> Response:
    try:
        error, result = render([reply.error, reply.result], scope)
    except OmittedArgument:
        error, result = Estimated("refused"), None
    if not isinstance(error, Estimated | None):
        error = as_text(error)
    return Response(result, error, refused=True)


def _estimate_envelope(envelope: Json, records: list[Json]) -> Json:
    """Mark all of a reply as an estimate, except for its list of records."""
    if isinstance(envelope, dict):
        return {name: _estimate_envelope(part, records) for name, part in envelope.items()}
    is_kept = isinstance(envelope, Estimated) or envelope == records
    return envelope if is_kept else Estimated(envelope)


def _with_guesses(value: Json, guesses: Json) -> Json:
    """Give each estimate in a value the guess that stands at the same place in `guesses`."""
    if isinstance(value, dict) and isinstance(guesses, dict) and may_be_same(value, guesses):
        return {key: _with_guesses(item, guesses[key]) for key, item in value.items()}
    return Estimated(guesses) if isinstance(value, Estimated) and not value.varies else value
