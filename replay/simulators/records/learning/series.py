"""Learns a tool that gives a value for each day of a range."""

from itertools import combinations, permutations

from afterrun.replay.simulators.records.learning.evidence import (
    RuleParts,
    ToolUse,
    arguments_of,
    mostly,
)
from afterrun.replay.simulators.records.rules import Series, as_data
from afterrun.replay.simulators.records.series import Stretch, is_day

_MIN_OVERLAPS = 2
_MAX_CALLS = 100
_MAX_DATE_ARGUMENTS = 4


def learn_series(uses: list[ToolUse]) -> RuleParts | None:
    """Return the rule, if calls for different ranges agree on the days that they share.

    A running total, or a value for each week, fails that test.
    """
    uses = uses[:_MAX_CALLS]
    if not all(isinstance(u.result, dict) and [*u.result] == sorted(u.result) for u in uses):
        return None
    if not any(use.result for use in uses) or not all(is_day(k) for u in uses for k in u.result):
        return None
    days = [n for n in arguments_of(uses) if mostly((is_day(u.args.get(n)) for u in uses), 0.5)]
    for start, end in permutations(days[:_MAX_DATE_ARGUMENTS], 2):
        series = Series(start=start, end=end)
        if (includes_end := _includes_end(uses, series)) is not None:
            series.includes_end = includes_end
        found = [(use, one) for use in uses if (one := Stretch.read(use.call, series))]
        if any(one.between(one.start, one.stop) != one.values for _, one in found):
            continue
        overlaps = [
            (use.conversation.user == other_use.conversation.user, agrees)
            for (use, one), (other_use, other) in combinations(found, 2)
            if use.args != other_use.args and one.values and other.values
            if (agrees := one.agrees_with(other)) is not None
        ]
        across = [agrees for is_one_user, agrees in overlaps if not is_one_user]
        within = [agrees for is_one_user, agrees in overlaps if is_one_user]
        is_shared = len(across) >= _MIN_OVERLAPS and mostly(across)
        if is_shared or (len(within) >= _MIN_OVERLAPS and mostly(within)):
            parts = {"touches": "nothing", "series": as_data(series), "shared": is_shared}
            return parts | {"per_user": not is_shared}
    return None


def _includes_end(uses: list[ToolUse], series: Series) -> bool | None:
    """Return whether calls got the day that ends their range, or None if none could have."""
    found = list(filter(None, (Stretch.read(use.call, series) for use in uses)))
    if any(one.stop in one.values for one in found):
        return True
    with_values = {(one.of, day) for one in found for day in one.values}
    return False if any((one.of, one.stop) in with_values for one in found) else None
