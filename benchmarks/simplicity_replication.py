"""What a colour model's features follow on coloured MNIST, and how fragile it is under attack.

Digit 0 is set against digit 1. The colour model trains on the frr variant. For the colour-only
model the two ranges of colour do not overlap, and for the shape model colour says nothing. Features
are counted on the shifted test. Each model is attacked on test digits coloured as in its own
training, so that all start near 100%.
"""

import argparse
import itertools
import statistics

import torch

import cuecheck
from cuecheck.synthetic.coloured import Coloured
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common
import digits

OVERLAPS = {"colour": 0.1, "colour-only": 0.0, "shape": 1.0}
SGD = {"optimiser": "sgd", "shape": "constant", "learning_rate": 0.05, "weight_decay": 1e-4}
# Whether the network has batch normalisation, and how it is trained.
RECIPES = {
    "sgd-short": (False, Schedule(steps=100, **SGD)),
    "sgd": (False, Schedule(**SGD)),
    "adam-short": (False, Schedule(steps=60)),
    "adam": (False, Schedule()),
    "normalised-adam": (True, Schedule()),
    "normalised-adam-short": (True, Schedule(steps=60)),
    "normalised-sgd": (True, Schedule(**SGD)),
}


def painted(overlap, seed):
    """Training images, the shifted test, and the test digits in training's colours."""
    folder = common.OUTPUT / "data" / "mnist"
    parts = {part: cuecheck.load_images(digits.mnist(folder, part)) for part in digits.PARTS}
    recipe = Coloured(overlap=overlap, paintings=4)
    # Validation images get training's colours, so the test digits stand in for them.
    made = recipe.make_from({**parts, "val": parts["test"]}, seed).in_memory()
    return made.splits["train"], made.splits["test"], made.splits["val"]


def trained(images, recipe, seed):
    batch_norm, schedule = RECIPES[recipe]
    torch.manual_seed(seed)
    model = cuecheck.Classifier(digits.ThreeLayers(2, batch_norm), images.class_names, size=28)
    return fit(model, Objective(), images, schedule, common.fresh_run(seed)).model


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
    }, features.details["head_fix"]


def summary(rows):
    """Each figure's mean over the seeds that have it."""
    columns = {name: [row[name] for row in rows if row[name] is not None] for name in rows[0]}
    return {name: round(statistics.fmean(own), 3) for name, own in columns.items() if own}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--models", nargs="+", choices=OVERLAPS, default=list(OVERLAPS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    seeds, results = range(options.first_seed, options.first_seed + options.seeds), []
    sets = {
        (kind, seed): painted(OVERLAPS[kind], seed) for kind in options.models for seed in seeds
    }
    for recipe, kind in itertools.product(options.recipes, options.models):
        rows, fixes = [], []
        for seed in seeds:
            train, shifted, familiar = sets[kind, seed]
            row, fix = figures(trained(train, recipe, seed), shifted, familiar, seed)
            rows.append(row)
            fixes.append(fix)
        print(f"{recipe:22}{kind:12}{summary(rows)} {fixes}", flush=True)
        results.append({"model": kind, "recipe": recipe, "seeds": rows, "head_fix": fixes})
    common.save("simplicity_replication", {"results": results})


if __name__ == "__main__":
    main()
