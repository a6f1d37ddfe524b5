"""Finding the points at which a pass rate changed."""

import random

import pytest

from afterrun.stats.trends import change_points


def counts(chance, rates, size):
    return [
        (sum(chance.random() < rate for _ in range(size)), size)
        for rate in (chance.gauss(mean, 0.02) for mean in rates)
    ]


@pytest.mark.parametrize(("periods", "size"), [(7, 30), (30, 100), (72, 100), (14, 1000)])
def test_wander_is_rarely_taken_for_a_change(periods, size):
    chance = random.Random(periods)
    assert sum(bool(change_points(counts(chance, [0.95] * periods, size))) for _ in range(100)) <= 8


def test_a_burst_is_no_change_unless_its_rate_is_far_off():
    quiet = [(3, 3)] * 6 + [(2, 3)]
    assert change_points([*quiet, (588, 600), *quiet, (550, 600), *quiet]) == []
    assert change_points([*quiet, (588, 600), *quiet, (400, 600)]) != []


def test_a_dip_is_found_with_its_start_and_its_end():
    chance, rates = random.Random(1), [0.95] * 30 + [0.75] * 6 + [0.95] * 20
    assert sum(change_points(counts(chance, rates, 100)) == [30, 36] for _ in range(50)) >= 40
