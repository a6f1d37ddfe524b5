"""Plays a recorded conversation against rules, and holds each answer against the real one."""

from collections.abc import Iterator
from contextlib import closing

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, same
from afterrun.replay.environment.environment import Answer, Environment
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.state import Seed


def rehearsed(
    calls: list[ToolCall],
    seed: Seed,
    rules: Rules,
    setting: CallContext,
    said: Json,
    borrowed: list[ToolCall],
) -> Iterator[tuple[ToolCall, Answer]]:
    """Yield each call with the answer that a trial would get if that call had not been recorded.

    The environment holds the recordings of the calls before it, and the borrowed ones. A poll is
    left out, since a trial gets the answers to those in their recorded order.
    """
    runs = [[], *([Recording(call)] for call in borrowed)]
    with closing(Environment(seed, rules, setting, said, runs)) as environment:
        last = None
        for call in calls:
            if call.answered and isinstance(call.arguments, dict):
                answer = environment._rehearse(call)
                if not (last and _is_poll(last, call, rules)):
                    yield call, answer
                last = call


def _is_poll(last: ToolCall, call: ToolCall, rules: Rules) -> bool:
    is_repeat = last.name == call.name and same(last.arguments, call.arguments)
    return is_repeat and not rules.may_write(call) and not same(last.result, call.result)
