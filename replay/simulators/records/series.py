"""Answers a tool that gives a value for each day of a range, by piecing its recordings together."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

from afterrun.model.outcome import Estimated
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, dump_json
from afterrun.replay.simulators.records import gaps
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.results import given_arguments
from afterrun.replay.simulators.records.rules import Series


@dataclass(frozen=True)
class Stretch:
    """The days from `start` up to but not including `stop` that one call asked for."""

    of: str
    """The call's other arguments, which say what is measured."""
    start: str
    stop: str
    values: dict[str, Json]
    """What the call got. A day without data has no entry."""

    @classmethod
    def read(cls, call: ToolCall, series: Series) -> "Stretch | None":
        """Return None unless the call gives two days in order, and any result is a mapping."""
        others = dict(given_arguments(call.arguments))
        ends = [others.pop(name, None) for name in (series.start, series.end)]
        is_usable = not call.answered or (isinstance(call.result, dict) and is_accepted(call))
        if not is_usable or not all(map(is_day, ends)) or ends[0] > ends[1]:
            return None
        stop = str(date.fromisoformat(ends[1]) + timedelta(bool(series.includes_end)))
        return cls(dump_json(sorted(others.items())), ends[0], stop, call.result or {})

    def holds(self, other: "Stretch") -> bool:
        return self.of == other.of and self.start <= other.start and other.stop <= self.stop

    def between(self, start: str, stop: str) -> dict[str, Json]:
        return {day: value for day, value in self.values.items() if start <= day < stop}

    def agrees_with(self, other: "Stretch") -> bool | None:
        """Return whether both got the same for the days that they share, or None if none."""
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        if self.of != other.of or start >= stop:
            return None
        return self.between(start, stop) == other.between(start, stop)


def is_day(value: Json) -> bool:
    with suppress(TypeError, ValueError):
        return date.max > date.fromisoformat(value) and str(date.fromisoformat(value)) == str(value)
    return False


def series_from(recordings: list[Recording], call: ToolCall, series: Series) -> Json:
    """Return the values for a call's days, or raise Gap if no recording covers one of them."""
    asked = Stretch.read(call, series)
    if asked is None:
        raise gaps.unrecorded(call, "its rule needs a first and a last day, as in 2025-01-31")
    known = [
        (stretch, one.writes)
        for one in sorted(recordings, key=lambda one: one.writes)
        if one.call.answered and (stretch := Stretch.read(one.call, series))
        if stretch.of == asked.of
    ]
    values: dict[str, Json] = {}
    day, is_sure = asked.start, True
    if series.includes_end is None:  # it makes no difference if that day has no value
        ends = [one for one, _ in known if one.start <= asked.stop <= one.stop]
        is_sure = bool(ends) and not any(asked.stop in one.values for one in ends)
    while day < asked.stop:
        found = next(((one, writes) for one, writes in known if one.start <= day < one.stop), None)
        if found is None:
            raise gaps.unrecorded(call, f"no recording of it covers {day}")
        values |= found[0].between(day, asked.stop)
        day, is_sure = found[0].stop, is_sure and not found[1]
    return values if is_sure else Estimated(values)
