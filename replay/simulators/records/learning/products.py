"""Learns a tool that makes a thing, such as a chart, and names it after all of its arguments."""

from afterrun.model import naming
from afterrun.replay.simulators.records.expressions import (
    literal,
    path_expression,
    placeholder,
    referenced,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Case,
    RuleParts,
    ToolUse,
    arguments_of,
    count_distinct,
    count_misses,
    usual_keys,
)
from afterrun.replay.simulators.records.learning.tables import Tables
from afterrun.replay.simulators.records.learning.templates import text_template


def learn_product(tool: str, uses: list[ToolUse], tables: Tables) -> RuleParts | None:
    """Return a rule that keeps the arguments as a record. The name is no fresh id."""
    names = arguments_of(uses)
    is_varied = len(names) > 1 and count_distinct(use.args for use in uses) > 2
    if not (naming.suggests_create(tool) and is_varied) or any(map(naming.is_id_name, names)):
        return None
    cases = [Case(use, use.scope, use.result) for use in uses]
    fields = usual_keys([use.result for use in uses if isinstance(use.result, dict)], 0)
    if len(fields) == 1:
        cases = [case.part(fields[0]) for case in cases]
    if not all(isinstance(case.value, str) for case in cases):
        return None
    name = text_template(cases)
    if not isinstance(name, str) or " " in name or "unknown" in name:
        return None
    if referenced(name, "args") != {*names} or count_misses(name, cases) != 0:
        return None
    return {
        "creates": tables.add(tool, [], []).name,
        "sets": {literal(one): placeholder(path_expression("args", [one])) for one in names},
        "returns": {literal(fields[0]): name} if fields else name,
    }
