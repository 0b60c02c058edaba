"""Changes between models: hand-worked values, and coverage and power by simulation."""

import numpy as np
import pytest
from scipy import stats

from cuecheck.core.table import Table
from cuecheck.report.comparison.matrix import BELOW_ZERO, COLLAPSED, TOLERATED, judge_change
from cuecheck.stats.changes import (
    changes,
    error_consistency,
    mean_rate,
    over_images,
    read,
    verdict_of,
)
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Share

ERROR = Share(column="wrong", equals="yes")
CONTROL = (0.2, 0.05)  # a gap, and its standard deviation between seeds
STEADY = (0.02, 0.005)


def reading(wrong, units=None):
    units = np.arange(len(wrong)) if units is None else units
    return read(ERROR, Table({"wrong": wrong, "yes": np.ones(len(wrong), bool), "unit": units}))


def around(value, reach=0.01):
    return Estimate(value=value, low=value - reach, high=value + reach)


def simulate(before, after, seeds=3, trials=100, images=1000):
    """Each measure's (gap, SD) in two rows. Gives the share of trials in which all intervals
    cover the truth, the first measure is called amplified, and any measure is."""
    random = np.random.default_rng(0)

    def trained(gap, deviation, hardness):
        # Models share half of what makes an image hard.
        gaps = np.clip(random.normal(gap, deviation, seeds), 0, 1)
        draws = (hardness + random.normal(size=(seeds, images))) / np.sqrt(2)
        return [reading(wrong) for wrong in draws < stats.norm.ppf(gaps)[:, None]]

    outcomes = []
    for _ in range(trials):
        pairs = {}
        for key, (old, new) in enumerate(zip(before, after, strict=True)):
            hardness = random.normal(size=images)
            pairs[key] = trained(*new, hardness), trained(*old, hardness)
        found = changes(pairs, 1 - 0.05 / len(pairs))
        covered = all(e.low <= after[k][0] - before[k][0] <= e.high for k, e in found.items())
        amplified = [verdict_of(change) == "amplified" for change in found.values()]
        outcomes.append((covered, amplified[0], any(amplified)))
    return np.mean(outcomes, 0)


def test_kappa_matches_a_hand_worked_value():
    first, second = (np.array(list(text)) == "1" for text in ("1111111100", "1111100010"))
    # They agree on 6 of 10, where 0.8 × 0.6 + 0.2 × 0.4 = 0.56 is expected.
    assert error_consistency(first, second) == pytest.approx((0.6 - 0.56) / 0.44)
    assert error_consistency(first, first) == error_consistency(first | True, first | True) == 1
    assert error_consistency(first | True, first & False) == 0


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (around(0.035), "amplified"),
        (around(-0.035), "reduced"),
        (around(0.025), "unchanged"),
        (around(0, 0.06), "inconclusive"),
        (Estimate(), "inconclusive"),
    ],
)
def test_verdicts(change, verdict):
    assert verdict_of(change) == verdict


@pytest.mark.parametrize(
    ("before", "after", "skill_kept", "expected"),
    [
        (0.0, -0.2, 1, ("inconclusive", BELOW_ZERO)),
        (-0.1, 0.0, 1, ("inconclusive", BELOW_ZERO)),
        (-0.1, 0.2, 1, ("amplified", None)),
        (0.3, -0.05, 1, ("reduced", None)),
        (0.4, 0.2, 0.5, ("inconclusive", COLLAPSED)),
        (0.4, 0.0, 0.75, ("reduced", None)),
        (0.2, 0.4, 0.5, ("amplified", None)),
    ],
)
def test_what_a_change_must_not_be_credited_with(before, after, skill_kept, expected):
    assert judge_change(around(after - before), before, after, skill_kept) == expected


def test_a_worst_class_counts_only_beyond_the_probes_tolerance():
    assert judge_change(around(0.2), 0.1, 0.3, 1, tolerance=0.5) == ("inconclusive", TOLERATED)
    assert judge_change(around(0.5), 0.1, 0.6, 1, tolerance=0.5) == ("amplified", None)
    assert judge_change(around(-0.5), 0.6, 0.1, 1, tolerance=0.5) == ("reduced", None)


def test_changes_are_paired_by_unit():
    order = np.arange(1000)
    before, after = order < 300, order < 340

    def width(new, old):
        found = over_images([new], [old], 0.95)
        return found.high - found.low

    paired = width(reading(after), reading(before))
    assert paired == pytest.approx(2 * 1.96 * np.sqrt(0.04 * 0.96 / 1000), rel=0.1)
    assert width(reading(after), reading(before, order + 1000)) > 3 * paired
    assert width(reading(after, order // 5), reading(before, order // 5)) > 2 * paired
    assert width(reading(after[10:], order[10:]), reading(before)) < 1.3 * paired


def test_a_lone_measure_gets_students_interval():
    sides = (0.5, 0.6, 0.4), (0.2, 0.25, 0.1)
    pair = tuple([reading(np.arange(50_000) < 50_000 * gap) for gap in side] for side in sides)
    found = changes({"gap": pair}, 0.95)["gap"]
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_ind(*sides).confidence_interval(), abs=1e-3
    )


def test_an_accuracy_over_seeds_includes_their_spread():
    assert mean_rate([around(0.9)]).low == pytest.approx(0.89)
    found = mean_rate([around(value, 0) for value in (0.8, 0.9, 1.0)])
    assert (found.low, found.high) == pytest.approx((0.9 - 4.303 * 0.1 / 3**0.5, 1), abs=1e-3)
    assert mean_rate([around(0.9), Estimate()]) == Estimate()


def test_three_seeds_catch_an_amplification():
    before = [CONTROL] * 3 + [STEADY] * 3
    covered, caught, _ = simulate(before, [(0.5, 0.05), *before[1:]])
    assert covered >= 0.93
    assert caught >= 0.9


def test_a_retrained_control_is_not_called_amplified():
    before = [CONTROL] * 3 + [STEADY] * 3
    covered, _, accused = simulate(before, before)
    assert covered >= 0.93
    assert accused <= 0.025
    # This is what the report warns of.
    assert simulate(before, before, seeds=1, trials=30)[2] > 0.1
