"""How an environment's answer compares with the real tool's."""

from collections.abc import Iterator
from typing import Literal

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, same
from afterrun.replay.environment.environment import Answer

Fidelity = Literal["exact", "estimated", "gap", "wrong"]
FIDELITIES: tuple[Fidelity, ...] = ("exact", "estimated", "gap", "wrong")
MOST_ESTIMATED = 0.25


def fidelity(answer: Answer, real: ToolCall) -> Fidelity:
    """Wrong is different outside the estimated fields. With too many of those, it is a gap."""
    if answer.source == "gap":
        return "gap"
    if differences(answer, real):
        return "wrong"
    if not answer.estimated:
        return "exact"
    fields = list(_leaf_paths(_told(answer.result, answer.error), ""))
    guessed = sum(_is_within(path, answer.estimated) for path in fields)
    return "gap" if guessed > MOST_ESTIMATED * len(fields) else "estimated"


def differences(answer: Answer, real: ToolCall) -> list[tuple[str, Json, Json]]:
    """Each path outside the estimated ones, with the answer's value and the real one."""
    ours, theirs = _told(answer.result, answer.error), _told(real.result, real.error)
    if _is_wholly_estimated(answer) and type(ours) is type(theirs):
        return []
    return [one for one in _differing(ours, theirs, "") if not _is_within(one[0], answer.estimated)]


def is_equal(answer: Answer, real: ToolCall) -> bool:
    return same(_told(answer.result, answer.error), _told(real.result, real.error))


def _is_wholly_estimated(answer: Answer) -> bool:
    return isinstance(answer.result, list) and 0 < len(answer.result) == len(
        [p for p in answer.estimated if "." not in p]
    )


def _told(result: Json, error: str | None) -> Json:
    return result if error is None else error


def _is_within(path: str, estimated: list[str]) -> bool:
    return any(not one or path == one or path.startswith(f"{one}.") for one in estimated)


def _differing(ours: Json, theirs: Json, path: str) -> Iterator[tuple[str, Json, Json]]:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        yield from () if same(ours, theirs) else [(path, ours, theirs)]
        return
    for key in ours | theirs:
        inner = f"{path}.{key}" if path else str(key)
        if key in ours and key in theirs:
            yield from _differing(ours[key], theirs[key], inner)
        else:
            yield inner, ours.get(key, "(absent)"), theirs.get(key, "(absent)")


def _leaf_paths(value: Json, path: str) -> Iterator[str]:
    if not value or not isinstance(value, dict | list):
        yield path
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaf_paths(item, f"{path}.{key}" if path else str(key))
