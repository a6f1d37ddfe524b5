"""How often alerts are false, and how soon they catch a drop, in seeded simulation.

python benchmarks/alerts.py
"""

import argparse
import operator
import random
from itertools import accumulate
from statistics import median

from afterrun.stats.trends import HOURS_NEEDED, HourlyCounts, detect_incident

GRADERS, TRACES_AN_HOUR = 5, 100
USUAL, WANDER, FALLEN = 0.95, 0.02, 0.80
MONTH = 720


def alerts(chance, rates, quiet_hours=0):
    """Return the hours at which alerts go out, for one grader that is checked every minute."""
    graded, failed = [0] * (60 * HOURS_NEEDED), [0] * (60 * HOURS_NEEDED)
    for mean in rates:
        rate, start = chance.gauss(mean, WANDER), len(graded)
        graded += [0] * 60
        failed += [0] * 60
        for minute in chance.choices(range(start, start + 60), k=TRACES_AN_HOUR):
            graded[minute] += 1
            failed[minute] += chance.random() >= rate
    totals, incidents = [list(accumulate(side, initial=0)) for side in (graded, failed)], []
    for minute in range(60 * quiet_hours + 1, 60 * len(rates) + 1):
        edges = [side[minute : minute + 60 * HOURS_NEEDED + 1 : 60][::-1] for side in totals]
        hours = HourlyCounts(*(list(map(operator.sub, side, side[1:])) for side in edges))
        if incident := detect_incident(hours, minute * 60, incidents):
            incidents = [past for past in incidents if past.closed_at] + [incident]
    return [incident.opened_at / 3600 for incident in incidents]


def false_alerts(chance, hours):
    """Count the alerts of all graders at a steady pass rate, starting from an empty store."""
    return sum(len(alerts(chance, [USUAL] * hours)) for _ in range(GRADERS))


def hours_to_catch(chance, history, lasting=6):
    """Return how many hours after a drop each alert goes out, given the hours of history."""
    rates = [USUAL] * history + [FALLEN] * lasting
    return [at - history for at in alerts(chance, rates, quiet_hours=history)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=24)
    parser.add_argument("--drops", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    count = sum(false_alerts(chance, MONTH) for _ in range(options.months))
    print(f"{count} false alerts in {options.months} months, from {GRADERS} graders")
    for history in (168, 24, 6):
        delays = [
            found[0] for _ in range(options.drops) if (found := hours_to_catch(chance, history))
        ]
        print(
            f"with {history} hours of history: {len(delays) / options.drops:.1%} of "
            f"{options.drops} drops caught within 6 hours, after a median of {median(delays):.1f}"
        )


if __name__ == "__main__":
    main()
