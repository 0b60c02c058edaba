"""Remedies against plain training, by their accuracy on CIFAR-10 under corruptions and attacks."""

import argparse

import numpy as np

import cuecheck
from cuecheck.cues.robustness.corruptions import BENCHMARK

import common

SHARED = {
    "corruptions.names": BENCHMARK,
    "corruptions.images": 120,
    "attacks.images": 300,
}
# At 8/255, nothing withstands PGD without training under attack.
DFM_X = {"dfm-x.steps": 40, "attacks.epsilon": 1 / 255, "attacks.steps": 10}
SGD = {"train.optimiser": "sgd", "train.learning_rate": 0.01}  # as in the paper
TRAINED, UNTRAINED = (
    {"model": "builtin:resnet20", **common.RESNET20},
    {"model": "builtin:small-cnn"},
)
PARTS = {
    "dfm-x": (UNTRAINED, ["dfm-x"], DFM_X | {"train.steps": 1500, "train.seeds": 3}),
    "dfm-x-tuned": (TRAINED, ["dfm-x"], DFM_X | SGD | {"train.steps": 60, "train.seeds": 2}),
    "edges": (TRAINED, ["edge-deformation", "adversarial"], {"train.steps": 300}),
}


def accuracies(folder, seed):
    audit = cuecheck.load_audit(folder / f"seed-{seed}" if seed else folder)
    corrupted, attacked = (audit.results[name].estimates for name in ("corruptions", "attacks"))
    return {
        "clean": audit.accuracy.value,
        "corrupted": 1 - corrupted["mean_error"].value,
        **{name: attacked[f"{name}_accuracy"].value for name in ("fgsm", "pgd")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--tuning", action="store_true", help="test on 500 other images")
    parser.add_argument("--set", action="append", default=[])
    options, folder = parser.parse_args(), common.unpacked("cifar10")
    test = cuecheck.load_images(folder / "test")
    model, remedies, own = PARTS[options.part]
    settings = SHARED | own | dict(item.split("=") for item in options.set)
    comparison = cuecheck.mitigate(
        cuecheck.load_model(**model),
        folder / "train",
        test=test.select(np.arange(int(options.tuning), len(test), 6)),
        val=test.select(np.arange(2, len(test), 300)),  # nothing is chosen on these
        remedies=remedies,
        probes=["corruptions", "attacks"],
        settings=settings,
        out=(out := common.OUTPUT / options.part),
        overwrite=True,
        quiet=True,
    )
    rows = {
        name: [accuracies(out / "audits" / name, seed) for seed in range(row.seeds)]
        for name, row in comparison.rows.items()
    }
    print(rows)
    common.save(options.part, {"settings": settings, "rows": rows})


if __name__ == "__main__":
    main()
