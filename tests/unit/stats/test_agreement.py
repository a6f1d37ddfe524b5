"""A grader's pass rate, corrected by its agreement with labels."""

import random

import pytest

from afterrun.stats.agreement import Confusion, Stratum, plain_agreement, weighted_agreement


@pytest.mark.parametrize("by_verdict", [False, True])
def test_the_corrected_rates_interval_covers_the_truth(by_verdict):
    chance, covered = random.Random(3), 0
    for _ in range(40):
        truths = [chance.random() < 0.7 for _ in range(2000)]
        runs = [(chance.random() < (0.95 if good else 0.35), good) for good in truths]
        picked = sorted(runs, key=lambda run: run[0]) if by_verdict else runs
        picked = picked[:60] + picked[-60:]
        seen = Confusion(*(picked.count((a, b)) for a in (True, False) for b in (True, False)))
        passed = sum(verdict for verdict, _ in runs)
        strata = [
            Stratum(True, passed, seen.both_pass, seen.only_grader_passes),
            Stratum(False, len(runs) - passed, seen.only_label_passes, seen.both_fail),
        ]
        found = weighted_agreement(strata) if by_verdict else plain_agreement(seen, passed, 2000)
        rate = found.corrected_pass_rate
        covered += rate.low <= 0.7 <= rate.high
        assert rate.high - rate.low < 0.4
    assert covered >= 35


def test_a_grader_no_better_than_chance_gives_no_corrected_rate():
    assert plain_agreement(Confusion(20, 20, 5, 5), 80, 100).corrected_pass_rate is None
    one_sided = plain_agreement(Confusion(20, 0, 0, 0), 80, 100)
    assert (one_sided.kappa, one_sided.true_negative_rate) == (None, None)
