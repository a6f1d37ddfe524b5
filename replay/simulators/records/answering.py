"""Answers one call by its tool's rule, without changing the state.

Lists and searches take the most care, because the state holds only part of each table.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, may_be_same, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records import gaps
from afterrun.replay.simulators.records.expressions import (
    RECORD,
    Arguments,
    MissingValue,
    OmittedArgument,
    Partial,
    Scope,
    holds,
    names_under,
    path_expression,
    referenced,
    render,
    whole_formula,
)
from afterrun.replay.simulators.records.gaps import Gap, Mentions, are_neighbours, bare_key
from afterrun.replay.simulators.records.recordings import Recording, Recordings
from afterrun.replay.simulators.records.results import given_arguments, key_parts
from afterrun.replay.simulators.records.rules import NO_RULE, Reply, Rule, Writing
from afterrun.replay.simulators.records.state import (
    Edit,
    NoSuchRecord,
    State,
    corrected_by_reply,
    matches,
)

_DEFAULT_PASSAGES = 3
_STEM_LENGTH = 5
# Shorter words are mostly those that every sentence has.
_MIN_SIGNIFICANT_LENGTH = 4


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
        hits = _Query(self._call, self._state, self._recordings).run()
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


@dataclass(frozen=True)
class _QueryResult:
    keys: list[str]
    complete: bool
    """Whether it is certain that no unseen record belongs among them."""
    cut: bool = False
    """Whether more records fit than the tool gives at once."""


class _Query:
    """Finds the records that a call which lists, searches or finds would get."""

    def __init__(self, call: ToolCall, state: State, recordings: Recordings) -> None:
        self._state = state
        self._rule = rule = state.rules[call.name]
        self._rows = state.tables.get(rule.table or "", {})
        self._arguments = _filters(call.arguments, rule)
        self._scope = state.scope(call) | {"args": self._arguments}
        self._recorded = [r for r in recordings.of(call.name) if r.found is not None]
        self._conditions = rule.where + [
            f"{path_expression('record', [name])} == {whole_formula(template) or repr(template)}"
            for name, template in rule.implied.items()
        ]

    def run(self) -> _QueryResult:
        for recording in sorted(self._recorded, key=lambda r: not self._is_same(r)):
            if self._covers(recording) and (keys := self._narrowed(recording)) is not None:
                shown = self._sorted_and_limited(keys)
                # No rule ties a passage to the records that it may be made from.
                is_sure = (
                    bool(self._state.rules.table(self._rule.table).key) or not self._state.writes
                )
                return _QueryResult(shown, complete=is_sure, cut=len(shown) < len(keys))
        if self._rule.per_user and not self._conditions:
            # Nothing tells this user's records from those of others.
            return _QueryResult([], complete=False)
        keys = [key for key, row in self._rows.items() if self._matches(row)]
        if self._rule.searches:
            return _QueryResult(self._ranked(keys), complete=False)
        fresh = {key for (_, key), effect in self._state.effects.items() if effect.fresh_key}
        about_a_new_record = not fresh.isdisjoint(map(as_text, leaves(self._arguments)))
        return _QueryResult(self._sorted_and_limited(keys), about_a_new_record)

    def _matches(self, record: Record) -> bool | None:
        return matches(self._conditions, record, self._scope)

    def _is_same(self, recording: Recording) -> bool:
        return same(_filters(recording.call.arguments, self._rule), self._arguments)

    def _covers(self, recording: Recording) -> bool:
        """Return whether a recording shows every record that this call could get."""
        if self._is_same(recording):
            return True
        asked = _filters(recording.call.arguments, self._rule)
        limit = self._limit(asked)
        filters = {
            name for condition in self._rule.where for name in names_under(condition, "args")
        }
        free = {self._rule.limit_argument}
        return (
            (limit is None or len(recording.found or []) < limit)
            and not self._rule.searches
            and all(
                same(value, self._arguments.get(k)) for k, value in asked.items() if k not in free
            )
            and self._arguments.keys() - asked.keys() <= filters | free
        )

    def _narrowed(self, recording: Recording) -> list[str] | None:
        """Return the keys that this call gets, from a recording and the writes since the seed.

        Return None if it cannot be told whether some record belongs.
        """
        table, found = self._rule.table, recording.found or []
        written = [key for name, key in self._state.effects if name == table]
        if table in recording.tables_written:
            written += self._rows  # the recording is of another state than the seed's
        if written and self._rule.searches:
            written = [key for key in written if key in found]
        keys, is_same, changed = [], self._is_same(recording), {*written}
        for key in dict.fromkeys([*found, *written]):
            if key not in self._rows:
                continue
            as_recorded = key not in changed and is_same
            belongs = as_recorded or self._matches(self._rows[key])
            if belongs is None and not (is_same and key in found):
                return None
            if belongs and key in changed and self._may_be_hidden(key):
                return None
            keys += [key] * (belongs is not False)
        was_cut = len(found) >= (self._limit(self._arguments) or len(found) + 1)
        return None if was_cut and len(keys) < len(found) else keys

    def _may_be_hidden(self, key: str) -> bool:
        """Return whether a write marked a record as removed, in a field that the rule ignores."""
        effect = self._state.effects.get((self._rule.table or "", key))
        written = {name for touch in effect.touches for name in touch.fields} if effect else set()
        marks = {
            n
            for n in written
            if naming.marks_as_removed(n, resolve_estimates(self._rows[key].get(n)))
        }
        checked = {name for one in self._conditions for name in names_under(one, "record")}
        return bool(marks) and marks.isdisjoint(checked)

    def _limit(self, arguments: Arguments) -> int | None:
        asked = arguments.get(self._rule.limit_argument or "")
        return asked if type(asked) is int and asked > 0 else self._rule.limit

    def _sorted_and_limited(self, keys: list[str]) -> list[str]:
        if order := self._rule.sorted_by:
            name = order.removeprefix("-")
            with suppress(TypeError, KeyError):
                values = {key: _sort_key(self._rows[key][name]) for key in keys}
                keys = sorted(keys, key=values.__getitem__, reverse=name != order)
        return keys[: self._limit(self._arguments)]

    def _ranked(self, keys: list[str]) -> list[str]:
        """Return the best passages for a search.

        A passage also matches the words of the recorded queries that found it.
        """
        argument = self._rule.searches or ""
        if argument not in self._arguments:
            return self._sorted_and_limited(keys)
        texts = {
            key: " ".join(map(as_text, leaves(resolve_estimates(self._rows[key])))) for key in keys
        }
        for recording in self._recorded:
            for key in (key for key in recording.found or [] if key in texts):
                texts[key] += f" {as_text(recording.call.arguments.get(argument))}"
        usual = max((len(r.found or []) for r in self._recorded), default=0) or _DEFAULT_PASSAGES
        ranked = rank_passages(as_text(self._arguments[argument]), texts)
        return ranked[: self._limit(self._arguments) or usual]


def _sort_key(value: Json) -> tuple[bool, Json]:
    """Sort a fresh id or time after all others, whatever value stands in for it."""
    is_fresh = isinstance(value, Estimated) and value.varies
    return is_fresh, 0 if is_fresh else resolve_estimates(value)


def _filters(arguments: Json, rule: Rule) -> Arguments:
    """Return the arguments that narrow a query. Many models skip a filter with an empty text."""
    skipped = (None, "") if rule.lists else (None,)
    named = arguments.items() if isinstance(arguments, dict) else ()
    kept = {k: v for k, v in named if v not in skipped and k not in rule.ignores}
    return Arguments({k: v for k, v in kept.items() if not naming.is_first_page(k, v)})


def rank_passages(query: str, passages: Mapping[str, str]) -> list[str]:
    """Return the keys of the passages that share a significant word with a query, best first.

    Rare words count for more.
    """
    wanted, stems = _stems(query), {key: _stems(text) for key, text in passages.items()}
    spread = Counter(stem for found in stems.values() for stem in found & wanted)
    significant = {stem for stem in wanted if len(stem) >= _MIN_SIGNIFICANT_LENGTH} or wanted
    scores = {
        key: sum(math.log(1 + len(stems) / spread[stem]) * len(stem) for stem in found & wanted)
        for key, found in stems.items()
        if found & significant
    }
    return sorted(scores, key=lambda key: -round(scores[key], 9))


def _stems(text: str) -> set[str]:
    bare = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    # Scripts without spaces are split into pairs of characters, doubled to count as significant.
    pairs = {pair * 2 for pair in re.findall(r"(?=([\u3040-\u9fff]{2}))", bare)}
    return pairs | {word[:_STEM_LENGTH].removesuffix("s") for word in re.findall(r"[^\W_]+", bare)}
