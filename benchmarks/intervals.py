"""How often each kind of 95% interval holds the truth, with one image a patient and with five."""

import argparse

import numpy as np
from scipy.special import ndtr

from cuecheck.core.table import Table
from cuecheck.stats.measures import Auroc, Contrast, MeanRise, Ratio, Share, Spread, Weighted, Worst

import common

FIRST, SECOND = (Share(column=column, equals="yes") for column in ("first", "second"))
SIDES = [FIRST.model_copy(update={"among": {"label": label}}) for label in (0, 1)]
GROUPED = Share(column="grouped", equals="yes")
CASES = ((100, 0.7), (200, 0.3), (200, 0.5), (200, 0.95), (1000, 0.7))
GROUP_FACTORS = np.array([1.0, 1.0, 0.9, 0.6])


def truths(rate):
    return {
        "rate": (FIRST, rate),
        "balanced rate": (FIRST.model_copy(update={"balance": "label"}), rate),
        "paired gap": (Contrast(plus=(FIRST,), minus=(SECOND,)), 0.4 * rate),
        "ratio": (Ratio(before=FIRST, after=SECOND), 0.6),
        "weighted sum": (Weighted(shares=SIDES, factors=(0.9, -1)), -0.1 * rate),
        "worst group": (Worst(share=GROUPED, by="group"), 0.6 * rate),
        "worst of equals": (Worst(share=FIRST, by="group"), rate),
        "spread of two": (Spread(share=GROUPED, by="half"), 0.25 * rate),
        "spread of four": (Spread(share=GROUPED, by="group"), 0.4 * rate),
        "spread of equals": (Spread(share=FIRST, by="group"), 0.0),
        "AUROC": (Auroc(column="margin"), float(ndtr(2 * rate / 2))),
        "mean rise": (MeanRise(before="label", after="margin"), (2 * rate - 1) * 0.3),
    }


def drawn(random, images, per_unit, rate):
    """A patient's images share a label, a group and a difficulty."""
    unit = np.arange(images) // per_unit

    def hits(mean):
        return random.random(images) < random.beta(2 * mean, 2 * (1 - mean), images)[unit]

    label, group = (random.random(images) < 0.3)[unit], random.integers(4, size=images)[unit]
    first = hits(rate)
    return Table(
        {
            "unit": unit,
            "yes": np.ones(images),
            "label": label.astype(int),
            "group": group,
            "half": group // 2,
            "first": first,
            "second": first & hits(0.6),
            "grouped": first & (random.random(images) < GROUP_FACTORS[group]),
            "margin": 2 * rate * label
            + random.normal(size=images)[unit]
            + random.normal(size=images),
        }
    )


def coverage(images, per_unit, rate, trials):
    random, known = np.random.default_rng([images, per_unit, round(100 * rate)]), truths(rate)
    covered = dict.fromkeys(known, 0)
    for _ in range(trials):
        table = drawn(random, images, per_unit, rate)
        for name, (measure, truth) in known.items():
            found = measure.estimate(table)
            covered[name] += found.value is None or found.low <= truth <= found.high
    return {name: count / trials for name, count in covered.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    rows = [
        {"images": images, "per_unit": per_unit, "rate": rate, "measure": name, "covered": covered}
        for images, rate in CASES
        for per_unit in (1, 5)
        for name, covered in coverage(images, per_unit, rate, trials).items()
    ]
    print("Lowest:", min(rows, key=lambda row: row["covered"]))
    common.save("intervals", {"trials": trials, "cases": rows})


if __name__ == "__main__":
    main()
