"""A query's result as a chart. The first column runs along it, and other text splits the rows."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pyarrow

from afterrun.api.results import table_cell
from afterrun.model.values import Json
from afterrun.server.web.charts import Axis, Chart, Dot, number_axis, short_number, time_axis

MOST_LINES = 8
MOST_BARS = 50
_LARGEST = 1e300


@dataclass
class Drawn:
    """Lines over times or numbers, or else bars."""

    measure: str | None
    choices: list[str]
    chart: Chart | None = None
    legend: list[str] = field(default_factory=list)
    bars: list[tuple[str, float]] = field(default_factory=list)
    scale: Axis | None = None
    left_out: int = 0


def is_number(column: pyarrow.Field) -> bool:
    kinds = (pyarrow.types.is_integer, pyarrow.types.is_floating, pyarrow.types.is_decimal)
    return any(is_kind(column.type) for is_kind in kinds)


def chart_of(
    schema: pyarrow.Schema, rows: list[dict[str, Json]], numbers: list[str], wanted: str | None
) -> Drawn:
    first, *others = rows[0] if rows else [""]
    choices = [name for name in others if name in numbers]
    usual = next((name for name in choices if name.endswith("rate")), next(iter(choices), None))
    drawn = Drawn(wanted if wanted in choices else usual, choices)
    measure, labels = drawn.measure or "", [name for name in others if name not in numbers]
    rows = [row for row in rows if _is_plottable(row.get(measure))]
    if not rows:
        return drawn
    is_time = pyarrow.types.is_timestamp(schema[0].type) or pyarrow.types.is_date(schema[0].type)
    if not is_time and first not in numbers:
        drawn.bars = [(_name(row, [first, *labels]), row[measure]) for row in rows[:MOST_BARS]]
        drawn.scale = _from_zero([value for _, value in drawn.bars])
        drawn.left_out = len(rows[MOST_BARS:])
        return drawn
    lines = defaultdict(list)
    for row in rows:
        if _is_plottable(x := _seconds(row[first]) if is_time else row[first]):
            title = f"{_name(row, [first, *labels])}: {table_cell(row[measure])}"
            lines[_name(row, labels)].append(Dot(x, row[measure], title=title))
    drawn.legend, drawn.left_out = list(lines)[:MOST_LINES], len(list(lines)[MOST_LINES:])
    shown = [sorted(lines[name], key=lambda dot: dot.x) for name in drawn.legend]
    if dots := [dot for line in shown for dot in line]:
        x_axis = _along([dot.x for dot in dots], is_time)
        drawn.chart = Chart(f"{measure} by {first}", x_axis, _from_zero([d.y for d in dots]), shown)
    return drawn


def _is_plottable(value: Json) -> bool:
    return isinstance(value, int | float) and (not value or 1 / _LARGEST < abs(value) < _LARGEST)


def _seconds(text: str | None) -> Json:
    try:
        time = datetime.fromisoformat(text or "")
    except ValueError:  # NULL, or 'infinity'
        return None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _name(row: dict[str, Json], columns: list[str]) -> str:
    return " · ".join(table_cell(row[name]) for name in columns)


def _from_zero(values: list[float]) -> Axis:
    return number_axis(min(0, *values), max(0, *values), short_number)


def _along(places: list[float], is_time: bool) -> Axis:
    if not is_time:
        return number_axis(min(places), max(places), short_number)
    return time_axis(*(datetime.fromtimestamp(pick(places), UTC) for pick in (min, max)))
