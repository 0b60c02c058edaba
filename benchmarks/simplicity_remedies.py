"""FRR and adversarial heads against plain head retraining, on coloured MNIST with shifted colours.

Settings were chosen on other digits, as with `--digits 3 7`. Digits 0 and 1 only report.
"""

import argparse
import statistics

import torch

import cuecheck
from cuecheck.synthetic.coloured import Coloured

import common
import digits

STEPS = 600
_HEAD = {"frr.finetune": False}
ROWS = {
    "erm": ("erm", {}),
    "erm, twice as long": ("erm", {"train.steps": 2 * STEPS}),
    "plain head retraining": ("frr", {**_HEAD, "frr.strength": 0}),
    "frr, first stage": ("frr", _HEAD),
    "frr, both stages at λ = 0": ("frr", {"frr.strength": 0}),
    "frr, decoding logits": ("frr", {"frr.finetune_from": "logits"}),
    "frr": ("frr", {}),
    "adversarial-head": ("adversarial-head", {}),
    "adversarial-head, L∞ 0.1": (
        "adversarial-head",
        {"adversarial-head.norm": "linf", "adversarial-head.epsilon": 0.1},
    ),
}


def painted(classes, seed):
    folder = common.OUTPUT / "data" / "mnist"
    parts = {part: cuecheck.load_images(digits.mnist(folder, part)) for part in digits.PARTS}
    return Coloured(classes=tuple(classes), paintings=4).make_from(parts, seed).in_memory().splits


def trained(splits, remedy, settings, batch_norm, seed):
    """Accuracy on the shifted test, and the seconds of each stage."""
    torch.manual_seed(seed)
    model = cuecheck.Classifier(digits.ThreeLayers(2, batch_norm), splits["train"].class_names)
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
    row = comparison.rows[remedy]
    return row.accuracy.value, {stage.name: stage.seconds for stage in row.training.stages}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--digits", nargs=2, default=["0", "1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--batch-norm", action="store_true")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--set", action="append", default=[], metavar="REMEDY.SETTING=VALUE")
    options = parser.parse_args()
    given = dict(setting.split("=") for setting in options.set)
    sets, results = {seed: painted(options.digits, seed) for seed in options.seeds}, {}
    for title in options.rows:
        remedy, settings = ROWS[title]
        settings = {**{k: v for k, v in given.items() if k.startswith(f"{remedy}.")}, **settings}
        runs = [trained(sets[seed], remedy, settings, options.batch_norm, seed) for seed in sets]
        accuracies, stages = zip(*runs, strict=True)
        results[title] = {"accuracy": accuracies, "seconds": stages}
        each = ", ".join(f"{100 * value:.1f}" for value in accuracies)
        print(
            f"| {title} | {100 * statistics.fmean(accuracies):.1f} | {each} |", stages, flush=True
        )
    name = "-".join(["simplicity_remedies", *options.digits, *["batch-norm"] * options.batch_norm])
    common.save(name, results)


if __name__ == "__main__":
    main()
