"""FRR and adversarial heads against plain head retraining, on coloured MNIST with shifted colours.

Settings were chosen on other digits, as with `--digits 3 7`. Digits 0 and 1 only report.
"""

import argparse

import torch

import cuecheck
from cuecheck.synthetic.coloured import Coloured

import common
import digits

STEPS = 600
ROWS = {
    "erm": ("erm", {}),
    "plain head retraining": ("frr", {"frr.finetune": False, "frr.strength": 0}),
    "frr at λ = 0": ("frr", {"frr.strength": 0}),
    "frr": ("frr", {}),
    "adversarial-head": ("adversarial-head", {}),
}


def painted(classes, seed):
    folder = common.OUTPUT / "data" / "mnist"
    parts = {part: cuecheck.load_images(digits.mnist(folder, part)) for part in digits.PARTS}
    return Coloured(classes=tuple(classes), paintings=4).make_from(parts, seed).in_memory().splits


def shifted_accuracy(splits, remedy, settings, seed):
    torch.manual_seed(seed)
    model = cuecheck.Classifier(digits.ThreeLayers(), splits["train"].class_names)
    model.untrained = True
    comparison = cuecheck.mitigate(
        model,
        splits["train"],
        val=splits["val"],
        test=splits["test"],
        remedies=[remedy],
        probes=["groups"],
        settings={"train.steps": STEPS, "train.learning_rate": 5e-3, **settings},
        seed=seed,
        quiet=True,
    )
    return comparison.rows[remedy].accuracy.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--digits", nargs=2, default=["0", "1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    sets, rows = {seed: painted(options.digits, seed) for seed in options.seeds}, {}
    for title, (remedy, settings) in ROWS.items():
        rows[title] = [shifted_accuracy(sets[seed], remedy, settings, seed) for seed in sets]
        print(title, rows[title], flush=True)
    common.save("colours", {"steps": STEPS, "rows": rows})


if __name__ == "__main__":
    main()
