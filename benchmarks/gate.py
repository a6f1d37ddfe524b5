"""How often the gate fails, and how many trials it spends, in seeded simulation.

python benchmarks/gate.py
"""

import argparse
import random

from afterrun.model.results import Run, RunRecord, TaskRecord, TrialReport
from afterrun.replay.trials.gate import gate_verdict, next_trials

TASKS = 30
AGENTS = {
    "unchanged, at 95%": [0.95] * TASKS,
    "one task falls to 30%": [0.3] + [0.95] * (TASKS - 1),
    "all fall to 80%": [0.8] * TASKS,
}


def play(chance, rates):
    """Simulate one run, and return whether the gate failed and how many trials it took."""
    run = Run(RunRecord("simulated", {str(at): TaskRecord() for at in range(len(rates))}), [])
    while slots := next_trials(run):
        for slot in slots:
            status = "pass" if chance.random() < rates[int(slot.task)] else "fail"
            unknown = dict.fromkeys(("score", "reason", "cost_usd", "model", "harness"))
            run.trials.append(
                TrialReport(
                    slot.task, slot.number, "", status, grades=[], extra=slot.extra, **unknown
                )
            )
    run.record.finished = True
    return gate_verdict(run).gate == "failed", len(run.trials)


def measure(chance, rates, runs):
    failed, trials = zip(*(play(chance, rates) for _ in range(runs)), strict=True)
    return sum(failed) / runs, sum(trials) / runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    for name, rates in AGENTS.items():
        failed, trials = measure(chance, rates, options.runs)
        print(
            f"{name}: the gate fails in {failed:.1%} of runs, after {trials:.0f} trials on average"
        )


if __name__ == "__main__":
    main()
