"""An expected value for a field that holds a list, from what a person typed."""

from collections.abc import Iterator, Sequence

from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, decoded
from afterrun.replay.simulators.records.rules import Rules, Writing
from afterrun.replay.simulators.records.templates import EACH, whole_formula
from afterrun.replay.validate.writers import argument_copied

_LIST_FUNCTIONS = ("sorted(", "union(", "joined(", "without(")


def is_written_as_list(
    rules: Rules, table: str, field: str, calls: Sequence[ToolCall], tools: Sequence[ToolDefinition]
) -> bool:
    """Return whether a rule, a call or a tool's schema shows that the field gets a list."""
    for tool, writing in _writers(rules, table, field):
        template = writing.sets.get(field)
        if (
            field in writing.appends
            or isinstance(template, list)
            or (isinstance(template, dict) and EACH in template)
            or (whole_formula(template) or "").startswith(_LIST_FUNCTIONS)
        ):
            return True
        name = argument_copied(template)
        passed = [c.arguments for c in calls if c.name == tool and isinstance(c.arguments, dict)]
        schemas = [t.parameters for t in tools if t.name == tool and isinstance(t.parameters, dict)]
        match [schema.get("properties") for schema in schemas]:
            case [dict() as named] if isinstance(one := named.get(name), dict):
                if one.get("type") == "array":
                    return True
        if any(isinstance(arguments.get(name), list) for arguments in passed):
            return True
    return False


def only_grows(rules: Rules, table: str, field: str) -> bool:
    writings = [writing for _, writing in _writers(rules, table, field)]
    return bool(writings) and all(
        field in one.appends and field not in one.removes for one in writings
    )


def items_in(text: str) -> list[str]:
    """Split `a,b` and `[a, b]`. Words with a comma among them are one item."""
    is_bracketed = text.startswith("[") and text.endswith("]")
    parts = [
        part.strip().strip("'\"") for part in (text[1:-1] if is_bracketed else text).split(",")
    ]
    if isinstance(decoded(text), dict) or not (is_bracketed or all(" " not in p for p in parts)):
        return [text]
    return list(filter(None, parts))


def has_several_items(value: Json) -> bool:
    if isinstance(value, dict):
        return any(map(has_several_items, value.values()))
    return isinstance(value, list) and (len(value) > 1 or any(map(has_several_items, value)))


def _writers(rules: Rules, table: str, field: str) -> Iterator[tuple[str, Writing]]:
    for tool, rule in rules.tools.items():
        for writing in (rule, *rule.also):
            if writing.updates == table and field in writing.fields_written:
                yield tool, writing
