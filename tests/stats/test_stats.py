import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, mannwhitneyu, ttest_rel
from statsmodels.stats.proportion import confint_proportions_2indep

from cuecheck.core.table import Table
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Auroc, Contrast, MeanRise, RelativeDrop, Share, Spread, Worst
from cuecheck.stats.rules import Rule, overall

import helpers

FIRST, SECOND = Share(column="a", equals="yes"), Share(column="b", equals="yes")
DIFFERENCE = Contrast(plus=(FIRST,), minus=(SECOND,))
DROP = RelativeDrop(before=FIRST, after=SECOND)
counts = st.integers(1, 300).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))


def table(a, b=None, unit=None, **more):
    unit = np.arange(len(a)) if unit is None else unit
    return Table({"a": a, "b": a if b is None else b, "yes": np.ones(len(a)), "unit": unit, **more})


def paired(both, first, second, neither):
    cells = [both, first, second, neither]
    return table(np.repeat([1, 1, 0, 0], cells), np.repeat([1, 0, 1, 0], cells))


@given(counts, st.sampled_from([0.95, 0.9975]))
def test_a_share_has_scipys_wilson_interval(count, level):
    hits, size = count
    found = FIRST.estimate(table(np.arange(size) < hits), level)
    low, high = binomtest(hits, size).proportion_ci(level, "wilson")
    assert (found.value, found.low, found.high) == pytest.approx((hits / size, low, high), abs=1e-9)


@given(counts, counts)
def test_a_difference_of_separate_images_has_newcombes_interval(one, two):
    hits = np.concatenate([np.arange(one[1]) < one[0], np.arange(two[1]) < two[0]])
    rows = table(hits, side=np.repeat([0, 1], [one[1], two[1]]))
    plus, minus = (Share(column="a", equals="yes", among={"side": side}) for side in (0, 1))
    found = Contrast(plus=(plus,), minus=(minus,)).estimate(rows)
    expected = confint_proportions_2indep(*one, *two, method="newcomb")
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-9)


def test_a_paired_difference_matches_a_hand_worked_one():
    # 32/50 and 22/50 have Wilson limits .5014-.7586 and .3116-.5769, and the corrected
    # phi is (20*16 - 12*2 - 25) / sqrt(32*18*22*28) = .4550.
    found = DIFFERENCE.estimate(paired(20, 12, 2, 16))
    assert (found.value, found.low, found.high) == pytest.approx((0.2, 0.0562, 0.3292), abs=1e-4)


def test_columns_that_agree_everywhere_still_leave_doubt():
    found = DIFFERENCE.estimate(paired(10, 0, 0, 10))
    assert found.low < -0.05
    assert found.high > 0.05


def test_copies_of_an_image_add_no_certainty():
    hits = np.arange(60) < 40
    once = FIRST.estimate(table(hits))
    copied = FIRST.estimate(table(hits.repeat(5), unit=np.arange(60).repeat(5)))
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


def test_balance_weights_classes_equally():
    rows = table(np.array([1] * 9 + [0]), label=np.array([0] * 9 + [1]))
    assert Share(column="a", equals="yes", balance="label").estimate(rows).value == 0.5


@given(st.tuples(*[st.integers(0, 80)] * 4).filter(lambda cells: cells[0] + cells[1]))
def test_a_relative_drop_is_bounded_and_holds_its_value(cells):
    found = DROP.estimate(paired(*cells), 0.9975)
    assert found.value == pytest.approx(1 - (cells[0] + cells[2]) / (cells[0] + cells[1]))
    assert found.low <= found.value <= found.high <= 1


def test_undefined_measures_are_null():
    assert DROP.estimate(paired(0, 0, 3, 4)) == Estimate()
    assert Share(column="a", equals="yes", among={"yes": 2}).estimate(table([1])) == Estimate()


@pytest.mark.parametrize("images_per_unit", [1, 5])
@pytest.mark.parametrize("rate", [0.5, 0.9])
def test_intervals_cover_the_truth(images_per_unit, rate):
    random = np.random.default_rng(0)
    unit = np.arange(200) // images_per_unit
    truths = [(FIRST, rate), (DIFFERENCE, 0.4 * rate), (DROP, 0.4)]
    covered = np.zeros(3)
    for _ in range(1000):
        first = random.random(200) < random.beta(2 * rate, 2 * (1 - rate), 200)[unit]
        second = first & (random.random(200) < random.beta(1.2, 0.8, 200)[unit])
        found = [(measure.estimate(table(first, second, unit)), t) for measure, t in truths]
        covered += [estimate.low <= truth <= estimate.high for estimate, truth in found]
    assert (covered >= 930).all()
    assert (covered <= 975).all()


def around(value, half=0.1):
    return Estimate(value=value, low=value - half, high=value + half)


@pytest.mark.parametrize(
    ("x", "y", "verdict"),
    [
        (around(0.7), around(0.9), "relies"),
        (around(0.9), around(0.3), "clear"),
        (around(0.55), around(0.9), "inconclusive"),
        (around(0.9), Estimate(), "inconclusive"),
        (around(0.1), Estimate(), "inconclusive"),
    ],
)
def test_a_verdict_needs_whole_intervals(x, y, verdict):
    assert Rule(above={"x": 0.5, "y": 0.5}).verdict({"x": x, "y": y}) == verdict


def test_the_correction_counts_classes_and_measures():
    assert Rule(above={"x": 0.5, "y": 0.5}).level(10) == pytest.approx(0.9975)
    assert overall(["clear", "relies", "inconclusive"]) == "relies"
    assert overall(["clear", "inconclusive"]) == "inconclusive"


def test_halving_an_interval_takes_four_times_the_images():
    rule = Rule(above={"x": 0.5})
    assert rule.images_needed({"x": around(0.625, 0.25)}, 100) == 300
    assert rule.images_needed({"x": around(0.5)}, 100) is None


def test_nothing_is_settled_between_two_bars():
    rule = Rule(above={"x": 0.25}, clear_below=0.03)
    found = [rule.verdict({"x": around(value, 0.01)}) for value in (0.01, 0.1, 0.3)]
    assert found == ["clear", "inconclusive", "relies"]
    assert rule.images_needed({"x": around(0.1, 0.01)}, 100) is None


def test_any_one_measure_can_flag_but_all_must_clear():
    rule = Rule(above={"gap:a": 0.5, "gap:b": 0.5}, takes="any")
    assert rule.verdict({"gap:a": around(0.7), "gap:b": Estimate()}) == "relies"
    assert rule.verdict({"gap:a": around(0.1), "gap:b": Estimate()}) == "inconclusive"
    assert rule.verdict({"gap:a": around(0.1), "gap:b": around(0.3)}) == "clear"
    assert rule.without(["a"]).above == {"gap:b": 0.5}
    assert rule.without(["a", "b"]) is None


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=20, max_size=60))
def test_auroc_is_mann_whitneys_statistic(rows):
    scores, label = np.array([*rows, (0, 0), (1, 0), (2, 1), (3, 1)]).T
    found = Auroc(column="a").estimate(table(scores, label=label))
    ones, zeros = scores[label == 1], scores[label == 0]
    assert found.value == pytest.approx(mannwhitneyu(ones, zeros)[0] / len(ones) / len(zeros))
    assert 0 <= found.low <= found.value <= found.high <= 1
    assert found.low < found.high


def test_a_mean_rise_has_students_interval():
    before, after = np.random.default_rng(0).random((2, 30))
    found = MeanRise(before="a", after="b").estimate(table(before, after))
    assert (found.low, found.high) == pytest.approx(ttest_rel(after, before).confidence_interval())


def grouped(*groups):
    hits = np.concatenate([np.arange(size) < right for right, size in groups])
    return table(hits, group=np.repeat(range(len(groups)), [size for _, size in groups]))


def test_a_plainly_worst_group_has_its_own_interval():
    found = Worst(share=FIRST, by="group").estimate(grouped((95, 100), (20, 100), (90, 100)))
    low, high = binomtest(20, 100).proportion_ci(0.95, "wilson")
    assert (found.value, found.low, found.high) == pytest.approx((0.2, low, high))


def test_one_of_one_is_not_certainty():
    assert Worst(share=FIRST, by="group").estimate(grouped((99, 100), (1, 1))).low < 0.25


def test_the_spread_of_two_groups_is_newcombes_difference():
    found = Spread(share=FIRST, by="group").estimate(grouped((20, 50), (70, 80)))
    expected = confint_proportions_2indep(70, 80, 20, 50, method="newcomb")
    assert (found.low, found.high) == pytest.approx(expected)
    assert Spread(share=FIRST, by="group").estimate(grouped((3, 5))) == Estimate()


@pytest.mark.parametrize("images_per_unit", [1, 5])
def test_every_kind_of_interval_covers_the_truth(images_per_unit, monkeypatch):
    monkeypatch.syspath_prepend(helpers.TESTS.parent / "benchmarks")
    script = runpy.run_path(str(helpers.TESTS.parent / "benchmarks" / "intervals.py"))
    # With 400 trials, a true 95% falls below 92% less than once in a hundred.
    assert min(script["coverage"](200, images_per_unit, 0.7, 400).values()) >= 0.92


@pytest.mark.parametrize("donors", [12, 40, 400])
def test_a_swaps_interval_covers_the_truth_however_few_lend(donors):
    random, covered = np.random.default_rng(0), 0
    gap = DIFFERENCE.model_copy(update={"lenders": ("first", "second")})
    for _ in range(300):
        helpful = random.beta(1, 1, donors)
        first, second = random.integers(donors // 2, size=(2, 400)) + np.array([[0], [donors // 2]])
        a, b = (random.random(400) < helpful[lender] for lender in (first, second))
        found = gap.estimate(table(a, b, first=first, second=second))
        covered += found.low <= 0 <= found.high
    assert 0.92 <= covered / 300 <= 0.99
