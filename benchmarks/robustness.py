"""Remedies against plain training, under corruptions and attacks: ResNet-20 tuned on CIFAR-10."""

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
PARTS = {
    "dfm-x": (
        ["dfm-x"],
        {
            "train.steps": 60,
            "train.optimiser": "sgd",  # the paper's, at its rate
            "train.learning_rate": 0.01,
            "train.seeds": 2,
            "dfm-x.steps": 40,
            "attacks.epsilon": 1 / 255,  # at 8/255, nothing withstands PGD without training for it
            "attacks.steps": 10,
        },
    ),
    "edges": (["edge-deformation", "adversarial"], {"train.steps": 300}),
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
    remedies, own = PARTS[options.part]
    settings = SHARED | own | dict(item.split("=") for item in options.set)
    comparison = cuecheck.mitigate(
        cuecheck.load_model("builtin:resnet20", **common.RESNET20),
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
