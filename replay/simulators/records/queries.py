"""Finds the records that a list or a search gets, and tells whether those are all of them.

The state holds only part of each table, so a result is complete only if recordings show that it is.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from afterrun.model import naming
from afterrun.model.outcome import Estimated, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.records.expressions import names_under, path_expression
from afterrun.replay.simulators.records.filters import (
    FIRST,
    LAST,
    Filters,
    Position,
    arguments_in,
    bound_in,
    form_of,
    value_of,
)
from afterrun.replay.simulators.records.recordings import Recordings
from afterrun.replay.simulators.records.state import State

_DEFAULT_PASSAGES = 3
_STEM_LENGTH = 5
# Shorter words are mostly those that every sentence has.
_MIN_SIGNIFICANT_LENGTH = 4


@dataclass(frozen=True)
class QueryResult:
    keys: list[str]
    complete: bool
    """Whether it is certain that no unseen record belongs among them."""
    cut: bool = False
    """Whether more records may fit than the tool gives at once."""


@dataclass(frozen=True)
class _Listing:
    """A recorded call of the tool, and the keys of the records that it got."""

    filters: Filters
    found: list[str]
    after_writes: bool
    """Whether it was made in another state of the table than the seed's."""

    @property
    def may_be_cut(self) -> bool:
        return self.filters.may_be_cut(len(self.found))


class Query:
    """Finds the records that a call which lists, searches or finds would get."""

    def __init__(self, call: ToolCall, state: State, recordings: Recordings) -> None:
        self._state = state
        tool = state.rules[call.name].counts or call.name
        self._is_count = tool != call.name
        self._rule = rule = state.rules[tool]
        self._keeps_first = rule.limit_keeps == "first"
        self._rows = state.tables.get(rule.table or "", {})
        self._written = [key for name, key in state.effects if name == rule.table]
        scope = state.scope(call)
        self._filters = Filters(rule, call.arguments, scope)
        self._listings = [
            _Listing(
                Filters(rule, r.call.arguments, scope), r.found, rule.table in r.tables_written
            )
            for r in recordings.of(tool)
            if r.found is not None
        ]

    def run(self) -> QueryResult:
        filters = self._filters
        if known := self._from_same_call() or self._from_wider_calls():
            # No rule ties a passage to the records that it may be made from.
            is_sure = bool(self._state.rules.table(self._rule.table).key) or not self._state.writes
            is_sure &= not (self._is_count and filters.may_be_cut(len(known.keys)))
            return QueryResult(known.keys, is_sure, known.cut)
        if self._rule.per_user and not filters.conditions:
            # Nothing tells this user's records from those of others.
            return QueryResult([], complete=False)
        keys = [key for key, row in self._rows.items() if filters.matches(row)]
        unfiltered = Filters(self._rule, {})
        keys = keys or [k for k, row in self._rows.items() if filters.is_unsure_of(row, unfiltered)]
        if self._rule.searches:
            return QueryResult(self._ranked(keys), complete=False)
        fresh = {key for (_, key), effect in self._state.effects.items() if effect.fresh_key}
        about_a_new_record = not fresh.isdisjoint(map(as_text, leaves(filters.given)))
        return QueryResult(self._result(keys).keys, about_a_new_record)

    def _from_same_call(self) -> QueryResult | None:
        for listing in (one for one in self._listings if self._filters.is_same(one.filters)):
            keys, size = self._narrowed([listing]), len(listing.found)
            if keys is not None and not len(keys) < size >= (self._filters.limit or size + 1):
                return self._result(keys)
        return None

    def _from_wider_calls(self) -> QueryResult | None:
        """Return the result if other calls have shown all of it, alone or between them."""
        if self._rule.searches or not self._is_comparable() or self._rule_fails_recordings():
            return None
        found = next(filter(None, map(self._from_wider_call, self._listings)), None)
        order = (self._rule.sorted_by or "").removeprefix("-")
        fields = [path_expression("record", [order])] if order and self._keeps_first else []
        for field in dict.fromkeys([*fields, *(b.field for b in self._filters.bounds().values())]):
            with suppress(TypeError):  # values of several kinds have no order
                found = found or self._along(field, is_sorted=field in fields)
        may_stop = self._rule.unsure.limit if self._filters.limit is None else None
        return None if found and may_stop and len(found.keys) > may_stop else found

    def _from_wider_call(self, listing: _Listing) -> QueryResult | None:
        if not self._filters.is_within(listing.filters):
            return None
        # A cut result still shows the first records in the tool's order, whatever that is.
        has_moved = listing.after_writes or self._written
        if (listing.may_be_cut and has_moved) or (keys := self._narrowed([listing])) is None:
            return None
        if listing.may_be_cut:
            is_full = len(keys) >= (self._filters.limit or math.inf)
            return self._result(keys, cut=True) if is_full else None
        return None if self._others_that_fit(keys) else self._result(keys)

    def _along(self, field: str, is_sorted: bool) -> QueryResult | None:
        """Return the result if recordings cover the call's range of a field without a hole.

        With a limit, they need only cover the start of the range, in the tool's order.
        """
        filters = self._filters
        own = frozenset(name for name, bound in filters.bounds().items() if bound.field == field)
        is_falling = is_sorted and (self._rule.sorted_by or "").startswith("-")
        spans = [
            (self._span(one, field, is_falling), one)
            for one in self._listings
            if filters.is_within(one.filters, besides=own)
            and not (one.may_be_cut and (one.after_writes or not is_sorted))
        ]
        low, high = filters.span(field, filters)
        reach, used = _cover(low, high, spans, is_falling)
        if not used or (keys := self._narrowed(used)) is None:
            return None
        shown = {key for one in used for key in one.found} - {*self._written}
        (low, high), is_whole = (reach, high) if is_falling else (low, reach), reach in (low, high)

        def is_reached(key: str) -> bool:
            value = value_of(field, self._rows[key])
            before, after = (1, value, 0), (1, value, 1)
            # Of the records that tie where a result was cut, those that it showed come first.
            is_at_cut = key in shown and reach == (after if is_falling else before)
            return is_at_cut or (low <= before and after <= high)

        if any(map(is_reached, self._others_that_fit(keys))):
            return None
        if is_whole:
            has_order = self._rule.sorted_by or len(keys) < 2
            return self._result(keys) if has_order else None
        keys = list(filter(is_reached, keys))
        is_full = is_sorted and len(keys) >= (filters.limit or math.inf)
        return self._result(keys, cut=True) if is_full else None

    def _span(self, listing: _Listing, field: str, is_falling: bool) -> tuple[Position, Position]:
        """Return the part of a field's values in which a recording showed every record."""
        low, high = listing.filters.span(field, self._filters)
        if not listing.may_be_cut:
            return low, high
        last = listing.found[-1]
        if last in self._written or last not in self._rows:
            return LAST, FIRST
        value = value_of(field, self._rows[last])
        return ((1, value, 1), high) if is_falling else (low, (1, value, 0))

    def _is_comparable(self) -> bool:
        """Return whether each bound is written as the field's values are, or as a recorded one."""
        for condition in self._rule.where:
            bound, given = bound_in(condition), self._filters.given
            for name in arguments_in(condition) & given.keys() if bound else ():
                assert bound
                held = [value_of(bound.field, row) for row in self._rows.values()]
                known = [as_text(value)[:10] if bound.by_day else value for value in held]
                known += [one.filters.given.get(name) for one in self._listings]
                if form_of(given[name]) not in map(form_of, known):
                    return False
        return True

    def _rule_fails_recordings(self) -> bool:
        """Return whether a recorded search found a record that its text does not match.

        That happens when a name got a stand-in in the record, and not in the search.
        """
        searches = any("contains(" in one or "has_phrase(" in one for one in self._rule.where)
        return searches and any(
            one.filters.matches(self._rows[key]) is False
            for one in self._listings
            if not one.after_writes
            for key in one.found
            if key in self._rows and key not in self._written
        )

    def _others_that_fit(self, keys: list[str]) -> list[str]:
        """Return the other known records that fit. Recordings that lack one are not the whole."""
        others = () if self._rule.unsure.selection else self._rows.keys() - keys
        return [key for key in others if self._filters.matches(self._rows[key])]

    def _narrowed(self, listings: list[_Listing]) -> list[str] | None:
        """Return the keys that this call gets, from recordings and the writes since the seed.

        Return None if it cannot be told whether some record belongs.
        """
        filters = self._filters
        shown_by = {key: one.filters for one in listings for key in one.found}
        written = [*self._written, *(self._rows if any(o.after_writes for o in listings) else ())]
        if self._rule.searches:
            written = [key for key in written if key in shown_by]
        keys, changed = [], {*written}
        for key in dict.fromkeys([*shown_by, *written]):
            if key not in self._rows:
                continue
            is_same = key in shown_by and filters.is_same(shown_by[key])
            belongs = (is_same and key not in changed) or filters.matches(self._rows[key])
            if belongs is None and not is_same:
                return None
            if belongs and key in changed and self._may_be_hidden(key):
                return None
            if belongs and self._rule.unsure.selection and key not in shown_by:
                if key in self._written:
                    return None
                continue
            if filters.is_unsure_of(self._rows[key], shown_by.get(key, listings[0].filters)):
                return None
            keys += [key] * (belongs is not False)
        return keys

    def _may_be_hidden(self, key: str) -> bool:
        """Return whether a write marked a record as removed, in a field that the rule ignores."""
        effect = self._state.effects.get((self._rule.table or "", key))
        written = {name for touch in effect.touches for name in touch.fields} if effect else set()
        marks = {
            n
            for n in written
            if naming.marks_as_removed(n, resolve_estimates(self._rows[key].get(n)))
        }
        checked = {name for one in self._filters.conditions for name in names_under(one, "record")}
        return bool(marks) and marks.isdisjoint(checked)

    def _result(self, keys: list[str], cut: bool = False) -> QueryResult:
        """Return these records as a complete result, sorted and limited."""
        if order := self._rule.sorted_by:
            name = order.removeprefix("-")
            with suppress(TypeError, KeyError):
                values = {key: _sort_key(self._rows[key][name]) for key in keys}
                keys = sorted(keys, key=values.__getitem__, reverse=name != order)
        size = self._filters.limit or len(keys)
        shown = keys[:size] if self._keeps_first else keys[-size:]
        return QueryResult(shown, True, cut or len(shown) < len(keys))

    def _ranked(self, keys: list[str]) -> list[str]:
        """Return the best passages for a search.

        A passage also matches the words of the recorded queries that found it.
        """
        argument, given = self._rule.searches or "", self._filters.given
        if argument not in given:
            return self._result(keys).keys
        texts = {
            key: " ".join(map(as_text, leaves(resolve_estimates(self._rows[key])))) for key in keys
        }
        for listing in self._listings:
            for key in (key for key in listing.found if key in texts):
                texts[key] += f" {as_text(listing.filters.given.get(argument))}"
        usual = max((len(one.found) for one in self._listings), default=0) or _DEFAULT_PASSAGES
        return rank_passages(as_text(given[argument]), texts)[: self._filters.limit or usual]


def _cover(
    low: Position,
    high: Position,
    spans: list[tuple[tuple[Position, Position], _Listing]],
    is_falling: bool,
) -> tuple[Position, list[_Listing]]:
    """Return how far the spans cover a range from its start, and the recordings that do so."""
    reach, used = high if is_falling else low, []
    while low < reach if is_falling else reach < high:
        if is_falling:
            further = [(max(a, low), one) for (a, b), one in spans if a < reach <= b]
        else:
            further = [(min(b, high), one) for (a, b), one in spans if a <= reach < b]
        if not further:
            break
        reach, listing = (min if is_falling else max)(further, key=lambda found: found[0])
        used.append(listing)
    return reach, used


def _sort_key(value: Json) -> tuple[bool, Json]:
    """Sort a fresh id or time after all others, whatever value stands in for it."""
    is_fresh = isinstance(value, Estimated) and value.varies
    return is_fresh, 0 if is_fresh else resolve_estimates(value)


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
