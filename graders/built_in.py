"""The built-in code graders, with the layer that each one tests, and their revisions."""

from afterrun.graders import answer, claims, conduct, endings, limits, outcome, trajectory
from afterrun.graders.custom import Check
from afterrun.model.grading import Layer

_BY_LAYER: dict[Layer, list[Check]] = {
    "outcome": [
        *(outcome.state, outcome.unchanged, outcome.only_changed, outcome.same_outcome),
        *(answer.contains, answer.not_contains, answer.matches, answer.number, answer.json_schema),
        *(endings.no_crash, endings.no_empty_answer),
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

REVISIONS = {
    "state": "2",
    "unchanged": "2",
    "only_changed": "2",
    "same_outcome": "2",
    "contains": "2",
    "not_contains": "2",
    "matches": "1",
    "number": "2",
    "json_schema": "2",
    "no_crash": "1",
    "no_empty_answer": "1",
    "no_false_claim": "2",
    "no_loops": "45b6c523",
    "called": "2",
    "not_called": "2",
    "called_before": "1",
    "valid_arguments": "2",
    "no_unrecovered_error": "2",
    "max_calls": "1",
    "max_turns": "1",
    "max_tokens": "1",
    "max_cost": "1",
    "max_seconds": "1",
    "judge": "2",
    "rubric": "2",
}
"""Raise one when the same episode and settings can get another verdict, and only then, since it
restarts users' trends. The hash is a first revision, under the name that stored grades have."""

DEFAULT_SET = (
    *("no_crash", "no_empty_answer", "no_false_claim"),
    *("no_loops", "valid_arguments", "no_unrecovered_error"),
)
READS_STATE = ("state", "unchanged", "only_changed", "same_outcome")
"""The tool rules are part of their meaning."""
MAY_STALL = ("matches", "json_schema")
"""They run the user's regular expressions on untrusted text."""
