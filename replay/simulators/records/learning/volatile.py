"""Recognises times and fresh ids, which differ on every call, and keeps only their format."""

import re
from datetime import datetime, timedelta

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import placeholder
from afterrun.replay.simulators.records.learning.cases import Case
from afterrun.replay.simulators.records.learning.evidence import distinct, mostly


def volatile_template(cases: list[Case], name: str) -> str | None:
    formula = formula_of(cases, name)
    return placeholder(formula) if formula else None


def formula_of(cases: list[Case], name: str) -> str | None:
    values = [case.value for case in cases]
    if mostly(_is_now(case, name) for case in cases):
        return f"now({_time_format(values[0])!r})"
    is_new = mostly(case.use.brings(case.value) for case in cases)
    is_coded = all(isinstance(v, str) and naming.looks_like_id(v) for v in values)
    is_unique = distinct(values) == len(values) and not str(values[0]).isdecimal()
    if is_new and (
        (naming.is_id_name(name) and not is_personal(name))
        or (is_coded and is_unique and "@" not in values[0])
    ):
        return new_id(values)
    return None


def is_personal(name: str) -> bool:
    return bool({"email", "phone"} & set(naming.words(name)))


def new_id(values: list[Json]) -> str | None:
    if all(type(value) is int for value in values):
        return f"new_id({9 * 10 ** max(3, len(str(max(values))))})"
    if not all(isinstance(value, str) and 0 < len(value) < 100 for value in values):
        return None
    # Only the letters before a number or a mark are surely the same for every id.
    start = re.match(r"(\W*([^\W\d_]+[\W_]+)*([A-Z]{1,3}(?=\d+$))?)", values[0])
    prefix = start[0] if start and all(value.startswith(start[0]) for value in values) else ""
    rest = "".join(value[len(prefix) :] for value in values)
    if re.fullmatch(r"[\d\W_]*", rest):
        mark = "9"
    elif re.fullmatch(r"[\da-fA-F\W_]*", rest):
        mark = "F" if rest.isupper() else "f"
    else:
        mark = "A" if rest.isupper() else "a"
    return f"new_id({prefix!r}, {re.sub(r'[A-Za-z0-9]', mark, values[0][len(prefix) :])!r})"


def _is_now(case: Case, name: str) -> bool:
    value, now = case.value, case.use.conversation.setting.now
    if type(value) in (int, float):
        return naming.is_epoch(name, value)
    if not naming.is_date(value):
        return False
    if naming.is_time(value):
        return True
    try:
        return now is not None and abs(
            datetime.fromisoformat(value).date() - now.date()
        ) <= timedelta(1)
    except ValueError:
        return False


def _time_format(value: Json) -> str:
    if not isinstance(value, str):
        return "ms" if value > 1e11 else "seconds"
    zone = (
        "Z"
        if value.endswith("Z")
        else "+00:00"
        if re.search(r"[+-]\d\d:?\d\d$", value[11:])
        else ""
    )
    return f"%Y-%m-%d{value[10]}%H:%M:%S{zone}" if len(value) > 10 else "%Y-%m-%d"
