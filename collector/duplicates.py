"""A framework and the client library under it often both report the same call."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

from afterrun.collector.steps import ModelCall, Placed, Step, ToolRun, fill_in
from afterrun.model.values import dump_json


def once_each(steps: list[Placed]) -> list[Placed]:
    """From steps in the tree's order to steps in order of time, with what each repeat adds."""
    kept: list[Placed] = []
    by_mark: dict[Hashable, Placed] = {}
    inner_calls: dict[Placed, list[Placed]] = defaultdict(list)
    for placed in reversed(steps):  # children first
        inner = inner_calls.pop(placed, [])
        if len(inner) == 1:
            fill_in(inner[0].step, placed.step)
        if placed.within_model_call and isinstance(placed.step, ModelCall):
            inner_calls[placed.within_model_call] += inner[:2] or [placed]
        if inner:
            continue
        if placed.within_tool and _same_call(placed.step, placed.within_tool.step):
            fill_in(placed.within_tool.step, placed.step)
        else:
            kept.append(placed)

    kept.reverse()
    # The sort is stable, so the tree's order settles the ties that coarse clocks make.
    kept.sort(key=lambda placed: placed.span.start_ns)
    calls = [placed.span for placed in kept if isinstance(placed.step, (ModelCall, ToolRun))]
    if all(one.end_ns <= following.start_ns for one, following in pairwise(calls)):
        return kept  # twins overlap in time
    once = []
    for placed in kept:
        marks = _marks(placed.step)
        twins = [by_mark[mark] for mark in marks if _is_twin(by_mark.get(mark), placed, mark)]
        if twins:
            fill_in(twins[0].step, placed.step)
        else:
            once.append(placed)
            by_mark |= dict.fromkeys(marks, placed)
    return once


def _marks(step: Step) -> list[tuple[str, str]]:
    """What two reports of one call would have in common."""
    marks: dict[str, object] = {}
    if isinstance(step, ModelCall):
        reply = step.reply and [step.reply.text, *([c.name, c.arguments] for c in step.reply.calls)]
        marks = {"response": step.response_id, "reply": reply and any(reply) and dump_json(reply)}
    elif isinstance(step, ToolRun):
        arguments = dump_json([step.name, step.call_id, step.arguments])
        marks = {"request": step.request_id, "call": step.call_id and arguments}
    return [(kind, mark) for kind, mark in marks.items() if isinstance(mark, str) and mark]


def _is_twin(earlier: Placed | None, later: Placed, mark: tuple[str, str]) -> bool:
    """Local and scripted models give every reply the same id, so the times must overlap too."""
    if earlier is None or later.span.start_ns >= earlier.span.end_ns:
        return False
    # One instrumentation that reports two equal replies at once did make two calls.
    return mark[0] != "reply" or earlier.span.scope != later.span.scope


def _same_call(inner: Step, outer: Step) -> bool:
    """A framework may put its MCP server's name before the tool's."""
    if not isinstance(inner, ToolRun) or not isinstance(outer, ToolRun):
        return False
    if inner.name != outer.name and not (inner.request_id and outer.name.endswith(inner.name)):
        return False
    both_known = isinstance(inner.arguments, dict) and isinstance(outer.arguments, dict)
    return not both_known or bool(inner.request_id or inner.arguments == outer.arguments)
