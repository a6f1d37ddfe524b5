"""What commands can ask about runs. It is part of the Service."""

from afterrun.errors import AfterrunError
from afterrun.model.results import Run
from afterrun.replay.trials.comparison import RunComparison, compare
from afterrun.store import runs
from afterrun.store.database import Database
from afterrun.store.runs import RunListing


class RunOperations:
    database: Database

    def runs(self, limit: int) -> list[RunListing]:
        return runs.latest(self.database, limit)

    def run(self, name: str) -> Run:
        return runs.load(self.database, name)

    def compare(self, names: list[str]) -> RunComparison:
        """With fewer than two names, the latest runs fill in."""
        latest = [line.run_id for line in reversed(self.runs(2 - len(names)))]
        if len(names + latest) < 2:
            raise AfterrunError("there are not two runs to compare. Make them with `afterrun run`.")
        old, new = map(self.run, names + latest)
        if old.record.id == new.record.id:
            raise AfterrunError(f"both are the run {old.record.id}. `afterrun runs` lists others.")
        before, after = (runs.one_of_each_harness(self.database, r.record.id) for r in (old, new))
        return compare((old, new), (before, after))
