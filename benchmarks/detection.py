"""How often the frequency probe flags planted classes, and how often it flags the others.

Each seed trains a small network on images with stripes planted in some classes, and its twin on
the same images without them. Both are audited with 200 held-out images a class.
"""

import argparse
from collections import Counter

import numpy as np
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.frequency.probe import FrequencyProbe
from cuecheck.models.builtin import SmallCnn
from cuecheck.results.finding import judge
from cuecheck.synthetic.drawing import draw_shapes
from cuecheck.synthetic.planted import choose_gratings, plant
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common

AMPLITUDES = (0.04, 0.025, 0.015)
SEARCHES = ("gradient", "surrogate")


def image_sets(seed, size):
    if seed % 2:
        cifar = common.unpacked("cifar10")
        return cuecheck.load_images(cifar / "train"), cuecheck.load_images(cifar / "test")
    return draw_shapes(500, 2 * seed, size), draw_shapes(300, 2 * seed + 1, size)


def recalls(model, data, run):
    right = run.predict(model, data)["prediction"] == data.table["label"]
    return np.bincount(data.table["label"], right) / np.bincount(data.table["label"])


def audit_twins(seed, size):
    """A row for each class of the planted model and of its twin."""
    spec = InputSpec((size, size))
    train, test = image_sets(seed, size)
    names = train.class_names
    draw = np.random.default_rng(seed)
    chosen = draw.choice(len(names), 3, replace=False).tolist()
    stripes = choose_gratings(chosen, seed, size, int(draw.integers(1, 5)), AMPLITUDES[seed % 3])
    for twin, gratings in (("planted", stripes), ("clean", {})):
        run = common.fresh_run(seed)
        torch.manual_seed(seed)
        model = cuecheck.Classifier(SmallCnn(len(names)), names, size=size, mean=0.5, std=0.25)
        model = fit(model, Objective(), plant(train, gratings, spec, seed), Schedule(), run).model
        data = plant(test, gratings, spec, seed + 1)
        # The ground truth needs no search: does recall halve on the images without stripes?
        learned = recalls(model, plant(test, {}, spec, 0), run) <= recalls(model, data, run) / 2
        for search in SEARCHES:
            result = judge(FrequencyProbe(search=search).measure(model, data, run), names)
            for label, name in enumerate(names):
                kind = "unplanted" if twin == "planted" else "clean twin"
                if label in gratings:
                    kind = "planted, learned" if learned[label] else "planted, not learned"
                found = result.classes[name]
                values = {
                    key: found.estimates[key].value for key in ("core_j", "recall_lost", "tpr")
                }
                yield dict(
                    seed=seed, search=search, name=name, kind=kind, verdict=found.verdict, **values
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000, help="tuning used seeds below 10")
    parser.add_argument("--models", type=int, default=16)
    parser.add_argument("--size", type=int, default=32)
    options = parser.parse_args()
    rows = []
    for seed in range(options.first_seed, options.first_seed + options.models):
        rows += audit_twins(seed, options.size)
        print(f"seed {seed} done", flush=True)
    for search, kind in sorted({(row["search"], row["kind"]) for row in rows}):
        some = [row for row in rows if (row["search"], row["kind"]) == (search, kind)]
        verdicts = dict(Counter(row["verdict"] for row in some))
        strong = sum(row["tpr"] >= 0.6 for row in some)
        print(f"{search:10}{kind:22}{len(some):4} classes: {verdicts}; mask TPR ≥ 0.6: {strong}")
    common.save(f"detection-{options.size}", {"classes": rows})


if __name__ == "__main__":
    main()
