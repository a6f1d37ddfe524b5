"""The built-in code graders, with the layer that each one tests."""

from afterrun.graders import answer, claims, conduct, limits, outcome, trajectory
from afterrun.graders.custom import Check
from afterrun.model.grading import Layer

_BY_LAYER: dict[Layer, list[Check]] = {
    "outcome": [
        *(outcome.state, outcome.unchanged, outcome.only_changed, outcome.same_outcome),
        *(answer.contains, answer.not_contains, answer.matches, answer.number, answer.json_schema),
    ],
    "reasoning": [claims.no_false_claim, conduct.no_loops],
    "action": [
        *(trajectory.called, trajectory.not_called, trajectory.called_before),
        *(conduct.valid_arguments, conduct.no_unrecovered_error),
    ],
    "cost": [
        *(limits.max_calls, limits.max_turns, limits.max_tokens),
        *(limits.max_cost, limits.max_seconds),
    ],
}
BUILT_IN = {check.__name__: check for checks in _BY_LAYER.values() for check in checks}
LAYERS = {check.__name__: layer for layer, checks in _BY_LAYER.items() for check in checks}

DEFAULT_SET = ("no_false_claim", "no_loops", "valid_arguments", "no_unrecovered_error")
MAY_STALL = ("matches", "json_schema")
"""They run the user's regular expressions on untrusted text."""
