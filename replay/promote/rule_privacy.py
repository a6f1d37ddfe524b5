"""Takes personal data out of learned rules, which go into git as tasks do.

A value that one customer's many conversations share looks like a constant to the learner.
"""

from afterrun.model.values import Json
from afterrun.replay.promote.personal import holds_personal_data
from afterrun.replay.simulators.records.rules import Rule
from afterrun.replay.simulators.records.rules_file import as_data, signature
from afterrun.replay.simulators.records.templates import UNKNOWN, Hole, pieces

_TEMPLATES = ("returns", "each", "sets", "appends", "edits", "also", "refuses", "not_found")
_NOT_TEMPLATES = ("when", "where", "key", "updates", "creates", "deletes", "reads", "fields")


def without_personal_data(rule: Rule) -> Rule:
    """Return the rule with `$unknown` for each personal value that it would give or set."""
    data = as_data(rule)
    cleaned = data | {name: _cleaned(data[name], "") for name in _TEMPLATES if name in data}
    if cleaned == data:
        return rule
    made = Rule.model_validate(cleaned)
    if rule.learned:
        made.learned = signature(made, rule.learned.calls, rule.learned.conversations)
    return made


def _cleaned(template: Json, name: str) -> Json:
    if isinstance(template, dict):
        return {
            key: item if key in _NOT_TEMPLATES else _cleaned(item, name if "$" in key else key)
            for key, item in template.items()
        }
    if isinstance(template, list):
        return [_cleaned(item, name) for item in template]
    own = template
    if isinstance(template, str):
        own = " ".join(piece for piece in pieces(template) if not isinstance(piece, Hole))
    return UNKNOWN if own and holds_personal_data({name: own}) else template
