"""Images a CPU-second of `fit`, against a bare loop over data in memory. They take turns.

`fit`'s time includes its set-up. The donors' bank, which all runs share, is timed apart.
"""

import argparse
import statistics
import time

import torch
from torch.nn import functional

import cuecheck
from cuecheck.cues.scene.remedies import Recompose
from cuecheck.edits.swap import Bank
from cuecheck.models.builtin import SmallCnn
from cuecheck.probing.masks import with_masks
from cuecheck.remedies.baselines import LogitPenalty
from cuecheck.synthetic.two_cues import TwoCues
from cuecheck.training.augmentation import Edited
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common


def bare(images, labels, steps):
    module = SmallCnn(2)
    optimiser = torch.optim.AdamW(module.parameters(), 5e-3)
    for _ in range(steps):
        rows = torch.randint(len(labels), (64,))
        optimiser.zero_grad()
        functional.cross_entropy(module(images[rows]), labels[rows]).backward()
        optimiser.step()


def timed(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def heads():
    """Two remedies on ResNet-18's head, of which the first computes the features."""
    model = cuecheck.load_model("timm:resnet18.a1_in1k", crop=1)
    model, data = common.bound(model, common.unpacked("imagenet_sample") / "images")
    schedule, run = Schedule(steps=300, learning_rate=1e-3, layers="head"), common.fresh_run()
    first, second = (
        timed(fit, model, objective, data, schedule, run)
        for objective in (Objective(), LogitPenalty(1e-4))
    )
    print(f"head only: {first:.1f} s, then {second:.1f} s: {second / first:.3f} of the first")
    return second / first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--turns", type=int, default=3)
    options, run = parser.parse_args(), common.fresh_run()
    data = TwoCues(val=8, test=8).make(0).in_memory().splits["train"]
    model = cuecheck.Classifier(SmallCnn(2), size=32, mean=0.5, std=0.25)
    batch, masked = data.load(range(len(data)), model.spec), data
    images = ((batch.images - 0.5) / 0.25).contiguous()
    for name in data.mask_names:
        masked = with_masks(masked, name, model.spec, run).data
    bank = Bank(masked, model.spec, 0)
    print(f"bank: {timed(lambda: bank.backgrounds):.1f} s")
    cases = {
        "plain": (Objective(), data),
        "background and region swaps": (Edited(Recompose(bank, True, ("co_object",))), masked),
        "region swap": (Edited(Recompose(bank, False, ("co_object",))), masked),
    }
    bare(images, batch.labels, 5)
    ratios = {name: [] for name in cases}
    for _ in range(options.turns):
        baseline = timed(bare, images, batch.labels, options.steps)
        for name, (objective, train) in cases.items():
            taken = timed(fit, model, objective, train, Schedule(options.steps), run)
            ratios[name].append(baseline / taken)
    for name, found in ratios.items():
        print(
            f"{name}: {statistics.median(found):.2f}x ({min(found):.2f} to {max(found):.2f})",
            flush=True,
        )
    common.save("training_speed", {"ratios": ratios, "second_head": heads()})


if __name__ == "__main__":
    main()
