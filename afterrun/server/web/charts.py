"""Where a chart's marks go, in percent of its plot, so that it fits any width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from math import ceil, floor, log10

_MOST_TICKS = 5
_SIGN_WIDTH = 8


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    title: str = ""


@dataclass(frozen=True)
class Column:
    """A period: what it says when pointed at, where it leads, and its bar if it has one."""

    start: float
    end: float
    title: str
    link: str
    bar: float = 0
    failed: float = 0


@dataclass
class Chart:
    label: str
    x: Axis
    y: Axis
    lines: list[list[Dot]] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    marks: list[tuple[float, str, str]] = field(default_factory=list)
    """Each with its place, its sign and its meaning."""

    def crowds(self) -> list[list[tuple[float, str, str]]]:
        """Marks whose signs would cover each other share one."""
        crowds: list[list[tuple[float, str, str]]] = []
        for mark in self.marks:
            if not crowds or self.x.at(mark[0]) - self.x.at(crowds[-1][0][0]) >= _SIGN_WIDTH:
                crowds.append([])
            crowds[-1].append(mark)
        return crowds

    def path(self, line: Sequence[Dot]) -> str:
        return self._points([(dot.x, dot.y) for dot in line])

    def band(self, line: Sequence[Dot]) -> str:
        edge = [(d.x, d.high) for d in line] + [(d.x, d.low) for d in reversed(line)]
        return self._points([(x, y) for x, y in edge if y is not None])

    def down(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)

    def _points(self, points: list[tuple[float, float]]) -> str:
        return " ".join(f"{self.x.at(x)},{self.down(y)}" for x, y in points)


def number_axis(low: float, high: float, write: Callable[[float], str]) -> Axis:
    """Widened to round numbers."""
    least = ((high - low) or abs(high) or 1) / (_MOST_TICKS - 1)
    unit = 10 ** floor(log10(least))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= least * 0.999)
    first = floor(low / step + 1e-9)
    ticks = [n * step for n in range(first, max(ceil(high / step - 1e-9), first + 1) + 1)]
    return Axis(ticks[0], ticks[-1], {tick: write(tick) for tick in ticks})


def time_axis(start: datetime, end: datetime) -> Axis:
    low, high = start.timestamp(), max(end.timestamp(), start.timestamp() + 1)
    hour, day = timedelta(hours=1).total_seconds(), timedelta(days=1).total_seconds()
    least = (high - low) / _MOST_TICKS
    steps = (1, 10, 60, 300, 900, hour, 3 * hour, 6 * hour, 12 * hour)
    step = next((s for s in steps if s >= least), ceil(least / day) * day)

    def write(tick: float) -> str:
        time = datetime.fromtimestamp(0, UTC) + timedelta(seconds=tick)
        if tick % day:
            return f"{time:%H:%M:%S}" if step < 60 else f"{time:%H:%M}"
        return f"{time:%b %Y}" if step > 60 * day else f"{time:%b} {time.day}"

    ticks = [n * step for n in range(ceil(low / step), floor(high / step) + 1)]
    return Axis(low, high, {tick: write(tick) for tick in ticks})


def short_number(value: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"
