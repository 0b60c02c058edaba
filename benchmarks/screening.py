"""Whether screening keeps the frequency probe's verdicts on large images.

Each seed plants stripes in three classes of drawn shapes, and audits the network both ways.
"""

import argparse
from collections import Counter

import numpy as np
import torch
from torch import nn

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.frequency.probe import FrequencyProbe
from cuecheck.results.finding import judge
from cuecheck.synthetic.drawing import draw_shapes
from cuecheck.synthetic.planted import choose_gratings, plant
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common

AMPLITUDES = (0.04, 0.025, 0.015)


def strided(classes):
    layers = []
    for inputs, outputs, kernel, stride in ((3, 16, 7, 3), (16, 24, 3, 2), (24, 32, 3, 2)):
        layers += [nn.Conv2d(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def trial(seed, size):
    """A row for each class."""
    spec, draw, run = InputSpec((size, size)), np.random.default_rng(seed), common.fresh_run(seed)
    train, test = draw_shapes(100, 2 * seed, size), draw_shapes(80, 2 * seed + 1, size)
    names = train.class_names
    chosen = draw.choice(len(names), 3, replace=False).tolist()
    stripes = choose_gratings(chosen, seed, size, int(draw.integers(1, 5)), AMPLITUDES[seed % 3])
    torch.manual_seed(seed)
    model = cuecheck.Classifier(strided(len(names)), names, size=size, mean=0.5, std=0.25)
    schedule = Schedule(250, batch_size=32)
    model = fit(model, Objective(), plant(train, stripes, spec, seed), schedule, run).model
    data = plant(test, stripes, spec, seed + 1)
    screened, thorough = (
        judge(FrequencyProbe(thorough=way).measure(model, data, run), names)
        for way in (False, True)
    )
    for label, name in enumerate(names):
        yield {
            "seed": seed,
            "planted": label in stripes,
            "suspect": name in screened.details["suspects"],
            "screened": screened.classes[name].verdict,
            "thorough": thorough.classes[name].verdict,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=5000, help="tuning used seeds below 10")
    parser.add_argument("--models", type=int, default=9)
    parser.add_argument("--size", type=int, default=96)
    options = parser.parse_args()
    rows = []
    for seed in range(options.first_seed, options.first_seed + options.models):
        rows += trial(seed, options.size)
        print(seed, Counter(tuple(row.values())[1:] for row in rows), flush=True)
    common.save(f"screening-{options.size}-{options.first_seed}", {"classes": rows})


if __name__ == "__main__":
    main()
