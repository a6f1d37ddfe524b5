"""What only the tasks together can show: too few of them, or all on one side."""

from collections.abc import Iterator

from afterrun.replay.validate.demands import Demands
from afterrun.replay.validate.findings import Finding

_TOO_FEW = 10
_NAMED = 3


def too_small(count: int) -> Iterator[Finding]:
    if count < _TOO_FEW:
        yield Finding(
            "warning",
            "suite",
            f"it has only {count} of the 20 to 50 tasks that make a useful start",
            "Add more with `afterrun promote --failures`, or write them from bug reports.",
        )


def one_sided(demands: dict[str, Demands]) -> Iterator[Finding]:
    for tool in sorted({tool for one in demands.values() for tool in one.should | one.should_not}):
        should = [task for task, one in demands.items() if tool in one.should]
        should_not = [task for task, one in demands.items() if tool in one.should_not]
        if should and should_not:
            continue
        tasks = should or should_not
        side, habit = ("should", "always") if should else ("should not", "never")
        named = ", ".join(tasks[:_NAMED]) + ", …" * (len(tasks) > _NAMED)
        yield Finding(
            "warning",
            "suite",
            f"it tests only that the agent {side} call {tool} ({named}), so an agent that "
            f"{habit} does would go unnoticed",
            f"Add the counter-case, by hand or with `afterrun twin {tasks[0]}`.",
        )
