"""Chooses the searches of other traces that a task's changed agent is likely to need.

Only tools whose rule says `shared` count, since all conversations get the same answers from those.
The choice goes by what the user said, as a changed agent may search quite unlike the recorded one.
"""

import re
from collections.abc import Iterable

from afterrun.model import naming
from afterrun.model.outcome import Effects, Record
from afterrun.model.tool_status import is_accepted, says_not_found
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.promote.anonymise.fields import is_about_people
from afterrun.replay.simulators.records.expressions import Partial
from afterrun.replay.simulators.records.filters import Filters
from afterrun.replay.simulators.records.results import given_arguments
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.series import Stretch
from afterrun.replay.simulators.records.state import Seed

Rows = dict[str, Record]


class SearchChooser:
    """Judges other traces' searches for one task."""

    def __init__(self, rules: Rules, said: str, calls: list[ToolCall]) -> None:
        self._rules = rules
        self._said = _words(said)
        self._used = {rules[call.name].table or call.name for call in calls}

    def rank(self, call: ToolCall, found: Rows) -> tuple[int, int] | None:
        """Return a key that sorts the most useful searches first, or None for one of no use."""
        rule = self._rules[call.name]
        if not rule.shared or not (is_accepted(call) or (rule.lists and says_not_found(call))):
            return None
        is_used = (rule.table or call.name) in self._used
        terms = self._terms(call)
        named = sum(_words(term) <= self._said for term in terms)
        if rule.series:
            is_meant = is_used or not self._said.isdisjoint(_words(naming.tool_subject(call.name)))
            is_open = all(_words(t) <= self._said or naming.is_enum_value(t) for t in terms)
            return (-named, -len(call.result)) if is_meant and is_open and call.result else None
        table = rule.table or ""
        if not found:  # it shows nobody's record, so part of a name is reason enough
            is_near = all(_words(term) & self._said for term in terms)
            return (-len(terms), 0) if is_near and (terms or is_used) else None
        # Strangers are not borrowed, and records that name people only for an agent that uses them.
        has_people = is_about_people(table, self._rules.table(table).fields)
        if named < len(terms) or is_about_people(table, []):
            return None
        return (-named, len(found)) if is_used or (named and not has_people) else None

    def _terms(self, call: ToolCall) -> list[Json]:
        """Return the values that a call searches for, as opposed to its dates and its limit."""
        rule = self._rules[call.name]
        free = {*Filters(rule, {}).bounds(), rule.limit_argument, *rule.ignores}
        if rule.series:
            free |= {rule.series.start, rule.series.end}
        given = given_arguments(call.arguments)
        asked = (value for name, value in given.items() if name not in free)
        return [value for value in asked if value != "" and not naming.is_date(value)]

    def adds_to(self, call: ToolCall, held: Iterable[ToolCall]) -> bool:
        """Return whether a search shows something new, and for a series, nothing that conflicts."""
        rule = self._rules[call.name]
        others = [one for one in held if one.name == call.name]
        if not rule.series:
            asked = Filters(rule, call.arguments)
            return not any(
                asked.is_same(wider := Filters(rule, one.arguments))
                or (asked.is_within(wider) and one.result == [])
                for one in others
            )
        own = Stretch.read(call, rule.series)
        known = list(filter(None, (Stretch.read(one, rule.series) for one in others)))
        return own is not None and not any(
            one.holds(own) or one.agrees_with(own) is False for one in known
        )

    def fits_seed(self, call: ToolCall, found: Rows, seed: Seed, effects: Effects) -> bool:
        """Return whether a list may have been made in the seed's state of its table.

        A later trace may show what the task's own conversation wrote.
        """
        rule = self._rules[call.name]
        table, filters = rule.table or "", Filters(rule, call.arguments)
        rows = seed.tables.get(table, {})
        written = {key: effect for (name, key), effect in effects.items() if name == table}
        for key, effect in written.items():
            if key in found if effect.before is None else key not in rows:
                return False
            if key in found and not {f for t in effect.touches for f in t.fields} <= {*rows[key]}:
                return False
        for key, row in rows.items():
            if key in found:
                if not all(same(row.get(name, v), v) for name, v in found[key].items()):
                    return False
            elif key in written:
                if filters.matches(Partial(row)) is not False:
                    return False
            elif not filters.may_be_cut(len(found)) and filters.matches(Partial(row)):
                return False
        return True


def _words(value: Json) -> set[str]:
    text = " ".join(map(as_text, leaves(value))).casefold()
    return {word.removesuffix("s") or word for word in re.findall(r"[^\W_]+", text)}
