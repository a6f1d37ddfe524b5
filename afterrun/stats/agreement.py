"""A grader held against people's labels. A positive is a pass."""

import random
from collections.abc import Callable
from dataclasses import astuple, dataclass

from afterrun.stats.rates import Estimate, wilson

_DRAWS = 4000
Cells = tuple[float, float, float, float]


@dataclass(frozen=True)
class Confusion:
    both_pass: int = 0
    only_grader_passes: int = 0
    only_label_passes: int = 0
    both_fail: int = 0


@dataclass(frozen=True)
class Agreement:
    """None where the labels cannot tell."""

    agreement: Estimate | None
    kappa: Estimate | None
    true_positive_rate: Estimate | None
    true_negative_rate: Estimate | None
    corrected_pass_rate: Estimate | None


def agreement_of(seen: Confusion, passed: int, graded: int, by_verdict: bool) -> Agreement:
    """`passed` and `graded` are of live traffic.

    Labels that were picked `by_verdict` over-represent the rarer one, so each is weighted back to
    its live share. Others are taken as they come, and the rate is Rogan and Gladen's.
    """
    tp, fp, fn, tn = cells = astuple(seen)
    chance = random.Random(0)
    # The intervals that have no closed form are the middle 95% of draws under Jeffreys' prior.
    draws = [
        (
            tuple(chance.gammavariate(cell + 0.5, 1) for cell in cells),
            chance.betavariate(passed + 0.5, graded - passed + 0.5),
        )
        for _ in range(_DRAWS)
    ]

    def estimate(figure: Callable[[Cells, float], float], floor: float = 0) -> Estimate | None:
        def weighted(drawn: tuple[float, ...], live: float) -> float:
            a, b, c, d = drawn
            up, down = (live / (a + b), (1 - live) / (c + d)) if by_verdict else (1, 1)
            return min(1, max(floor, figure((a * up, b * up, c * down, d * down), live)))

        try:
            value = weighted(cells, passed / graded if graded else 0)
        except ZeroDivisionError:
            return None
        spread = sorted(weighted(*draw) for draw in draws)
        low, high = spread[_DRAWS // 40], spread[-1 - _DRAWS // 40]
        return Estimate(value, min(low, value), max(high, value))

    if by_verdict:
        return Agreement(
            estimate(lambda c, _: c[0] + c[3]),
            estimate(_kappa, -1),
            estimate(lambda c, _: c[0] / (c[0] + c[2])),
            estimate(lambda c, _: c[3] / (c[1] + c[3])),
            estimate(lambda c, _: c[0] + c[2]),
        )
    kappa = estimate(_kappa, -1)
    beats_chance = bool(graded and kappa and kappa.low > 0 and tp + fn and tn + fp)
    return Agreement(
        wilson(tp + tn, sum(cells)),
        kappa,
        wilson(tp, tp + fn),
        wilson(tn, tn + fp),
        estimate(_rogan_gladen) if beats_chance else None,
    )


def _kappa(cells: Cells, live: float) -> float:
    tp, fp, fn, tn = cells
    return 2 * (tp * tn - fp * fn) / ((tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))


def _rogan_gladen(cells: Cells, live: float) -> float:
    tp, fp, fn, tn = cells
    false_positive_rate = fp / (fp + tn)
    return (live - false_positive_rate) / (tp / (tp + fn) - false_positive_rate)


def verdicts_to_label(seen: Confusion, count: int) -> list[str]:
    """Which of the grader's verdicts each next label should be of: the one whose error it would
    pin down most."""
    wrong = {"fail": seen.only_label_passes, "pass": seen.only_grader_passes}
    sizes = {"fail": wrong["fail"] + seen.both_fail, "pass": wrong["pass"] + seen.both_pass}
    shares = {verdict: (wrong[verdict] + 1) / (sizes[verdict] + 2) for verdict in sizes}
    order = []
    for _ in range(count):
        order.append(max(sizes, key=lambda v: shares[v] * (1 - shares[v]) / (sizes[v] + 1) ** 2))
        sizes[order[-1]] += 1
    return order
