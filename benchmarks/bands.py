"""Which class of the synthetic bands a small network learns first (Wang et al., 2023)."""

import argparse

import numpy as np
import torch

import cuecheck
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.bands import CLASS_NAMES, SIZE, Bands
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common

EVERY = 5  # steps between looks at the test images
LEARNED = 0.9  # the F1 at which a class counts as learned
SCHEDULE = Schedule(  # the paper's optimiser
    steps=100, optimiser="sgd", learning_rate=0.01, weight_decay=1e-4, shape="constant"
)


class Watched(Objective):
    """Plain training that notes each class's F1 on a batch of other images as it goes."""

    def __init__(self, held_out):
        super().__init__()
        self.held_out, self.scores = held_out, []

    @torch.no_grad()
    def after_step(self, student, step, done, validation_loss):
        if done % EVERY:
            return
        answers, labels = student.eval()(self.held_out.images).argmax(1), self.held_out.labels
        student.train()
        hits, given, true = (
            values.bincount(minlength=len(CLASS_NAMES))
            for values in (labels[answers == labels], answers, labels)
        )
        self.scores.append((2 * hits / (given + true)).tolist())


def f1_curves(band, seed):
    """[looks, classes]"""
    splits = Bands(band=band, train=2000, test=200).make(seed).splits
    torch.manual_seed(seed)
    model = cuecheck.Classifier(SmallCnn(4), CLASS_NAMES, size=SIZE, mean=0.5, std=0.25)
    watched = Watched(splits["test"].load(np.arange(len(splits["test"])), model.spec))
    fit(model, watched, splits["train"], SCHEDULE, common.fresh_run(seed))
    return watched.scores


def step_learned(curve):
    return next((EVERY * look for look, f1 in enumerate(curve, 1) if f1 >= LEARNED), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="trials used 0")
    seeds, f1, learned, first = parser.parse_args().seeds, {}, {}, {}
    for band in (1, 2, 3, 4):
        curves = np.mean([f1_curves(band, seed) for seed in seeds], 0).T
        f1[band] = dict(zip(CLASS_NAMES, curves.round(3).tolist(), strict=True))
        learned[band] = steps = dict(zip(CLASS_NAMES, map(step_learned, curves), strict=True))
        earliest = min(filter(None, steps.values()), default=0)
        first[band] = [name for name, step in steps.items() if step == earliest]
        print(f"band {band}: {steps}")
    about = {"seeds": len(seeds), "every": EVERY, "steps": SCHEDULE.steps}
    common.save("bands", about | {"f1": f1, "learned": learned, "first": first})


if __name__ == "__main__":
    main()
