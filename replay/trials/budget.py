"""What a run has spent on models, and whether it may start another trial."""

from dataclasses import dataclass

from afterrun.model.results import Run


@dataclass
class Budget:
    cap: float | None
    spent: float | None = 0
    """None once a trial has answered without showing what it cost."""
    unpriced: int = 0
    """Attempts that broke off without showing it. They may have made no model call."""
    _dearest: float | None = None

    def add(self, costs: list[float | None], is_whole: bool) -> None:
        known = sum(cost for cost in costs if cost is not None)
        if None not in costs:
            self._dearest = max(self._dearest or 0, known)
        elif is_whole:
            self.spent = None
        else:
            self.unpriced += 1
        if self.spent is not None:
            self.spent += known

    def carry_over(self, run: Run) -> None:
        self.spent, self.unpriced = run.record.cost_usd, run.record.unpriced
        self._dearest = max(
            (t.cost_usd for t in run.trials if t.cost_usd is not None), default=None
        )

    def allows(self, running: int) -> bool:
        """Each trial is expected to cost as much as the dearest so far, so the first runs alone."""
        if self.cap is None:
            return True
        if self.spent is None:
            return False
        if self._dearest is None:
            return self.spent < self.cap and not running
        return self.spent + (self.unpriced + running + 1) * self._dearest <= self.cap

    @property
    def cost(self) -> float | None:
        """Attempts that all broke off are not known to have been free."""
        return None if self.unpriced and not self.spent else self.spent

    @property
    def refusal(self) -> str:
        if self.spent is None:
            return (
                "--max-cost cannot be kept, since a trial's cost is not known. Have the agent "
                "send spans with its token counts, and add its model under `prices`."
            )
        spent = "at least " * bool(self.unpriced) + f"${self.spent:.4f} is spent"
        return f"{spent}, and another trial could pass --max-cost {self.cap:g}. Raise it."
