"""What a run has spent on models, and whether it may start another trial."""

from dataclasses import dataclass


@dataclass
class Budget:
    cap: float | None
    spent: float | None = 0
    """None once a trial has answered without showing what it cost."""
    _dearest: float | None = None

    def add(self, costs: list[float | None], is_whole: bool) -> None:
        """A trial that broke off may have had no model call to report."""
        known = sum(cost for cost in costs if cost is not None)
        if None not in costs:
            self._dearest = max(self._dearest or 0, known)
        is_lost = self.spent is None or (is_whole and None in costs)
        self.spent = None if is_lost else (self.spent or 0) + known

    def allows(self, running: int) -> bool:
        """Each trial is expected to cost as much as the dearest so far, so the first runs alone."""
        if self.cap is None:
            return True
        if self.spent is None or self._dearest is None:
            return self.spent is not None and self.spent < self.cap and not running
        return self.spent + (running + 1) * self._dearest <= self.cap

    @property
    def refusal(self) -> str:
        if self.spent is None:
            return (
                "--max-cost cannot be kept, since a trial's cost is not known. Have the agent "
                "send spans with its token counts, and add its model under `prices`."
            )
        return f"${self.spent:.4f} is spent, and another trial could pass --max-cost {self.cap:g}."
