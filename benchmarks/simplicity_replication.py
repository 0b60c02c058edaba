"""What a colour model's features follow on coloured MNIST, and how fragile it is under attack.

Digit 0 is set against digit 1. The colour model trains on the frr variant. For the colour-only
model the two ranges of colour do not overlap, and for the shape model colour says nothing. Features
are counted on the shifted test. Each model is attacked on test digits coloured as in its own
training, so that all start near 100%.
"""

import argparse

import torch

import cuecheck
from cuecheck.synthetic.coloured import Coloured
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common
import digits

OVERLAPS = {"colour": 0.1, "colour-only": 0.0, "shape": 1.0}
SGD = Schedule(optimiser="sgd", shape="constant", learning_rate=0.05, weight_decay=1e-4)


def painted(overlap, seed):
    """Training images, the shifted test, and the test digits in training's colours."""
    folder = common.OUTPUT / "data" / "mnist"
    parts = {part: cuecheck.load_images(digits.mnist(folder, part)) for part in digits.PARTS}
    recipe = Coloured(overlap=overlap, paintings=4)
    # Validation images get training's colours, so the test digits stand in for them.
    made = recipe.make_from({**parts, "val": parts["test"]}, seed).in_memory()
    return made.splits["train"], made.splits["test"], made.splits["val"]


def trained(images, seed):
    torch.manual_seed(seed)
    model = cuecheck.Classifier(digits.ThreeLayers(), images.class_names, size=28)
    return fit(model, Objective(), images, SGD, common.fresh_run(seed)).model


def audited(model, data, probe, seed, **settings):
    audit = cuecheck.audit(
        model, data, probes=[probe], settings={probe: settings}, seed=seed, quiet=True
    )
    return audit.results[probe]


def figures(model, shifted, familiar, seed):
    features = audited(model, shifted, "replication", seed)
    attacked = audited(model, familiar, "attacks", seed, epsilon=0.1, images=300)
    counts = features.details["counts"]
    groups = {"colour": counts["attributes"]["colour"], "shape": counts["label"]}
    return {
        **{f"{name}_features": group["features"] for name, group in groups.items()},
        **{f"{name}_output": group["output_correlation"] for name, group in groups.items()},
        "dead": counts["dead"]["features"],
        **{name: features.estimates[f"{name}_accuracy"].value for name in ("own", "refit")},
        **{name: attacked.estimates[f"{name}_accuracy"].value for name in ("clean", "robust")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    seeds, models = parser.parse_args().seeds, {kind: [] for kind in OVERLAPS}
    torch.set_flush_denormal(True)
    for kind, overlap in OVERLAPS.items():
        for seed in seeds:
            train, shifted, familiar = painted(overlap, seed)
            models[kind].append(figures(trained(train, seed), shifted, familiar, seed))
            print(kind, models[kind][-1], flush=True)
    common.save("replication", {"steps": SGD.steps, "models": models})


if __name__ == "__main__":
    main()
