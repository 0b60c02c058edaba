"""The searches for frequency masks, by quality and by pace: ResNet-20 on CIFAR-10."""

import argparse
import itertools
import time
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import cuecheck
from cuecheck.cues.frequency import outcomes
from cuecheck.cues.frequency.hfss import draw_candidates, hfss_search
from cuecheck.cues.frequency.searching import FrequencySettings, mask_searches
from cuecheck.cues.frequency.task import SearchTask
from cuecheck.data.splitting import balanced_sample, split_by_unit

import common

SEARCHES = {
    "gradient": {},
    "gradient, on the paper's objective": {"steps": 25, "objective": "tpr"},
    "surrogate": {"search": "surrogate"},
    "single": {"search": "single"},
    "hfss, CF-2.10": {"search": "hfss", "budget": "CF-2.10"},
    "hfss, CF-2.3": {"search": "hfss", "budget": "CF-2.3"},
}
HELD_OUT = 200  # of each class
CANDIDATES = 8  # in one turn of a timed loop
TURNS = 5


def new_task(model, images):
    """Tuned and with an empty cache, so that timing a search times the search alone."""
    run = common.fresh_run()
    run.prepare(model)
    return SearchTask(model, images, np.unique(images.table["label"]).tolist(), run)


def rates(task, held_out, masks):
    """TPR, FPR and J, as means over classes."""
    table = outcomes.pairings(task, held_out, dict.fromkeys(task.classes, HELD_OUT))
    table = outcomes.predict_filtered(task, held_out, table, {"mask": outcomes.Filter(masks)})
    return {name: rate.estimate(table).value for name, rate in outcomes.rates("mask", "").items()}


def quality(model, images, held_out):
    task = new_task(model, images)
    low_pass = task.grid.low_pass(task.grid.paper_coverage)
    yield "low-pass", scored(task, held_out, low_pass, 0, 0)
    for name, settings in SEARCHES.items():
        (search,) = mask_searches(FrequencySettings(**settings).settled(model), task)
        began = time.process_time()
        with task.run.meter() as cost:
            masks = search.find().masks
        evaluations = cost.forward_images + 2 * cost.backward_images
        yield name, scored(task, held_out, masks, evaluations, time.process_time() - began)


def scored(task, held_out, masks, evaluations, seconds):
    costs = {"evaluations": evaluations, "seconds": seconds, "kept": masks.float().mean().item()}
    return costs | rates(task, held_out, masks)


@torch.inference_mode()
def bare_loop(module, pixels, batch_size):
    for batch in pixels.split(batch_size):
        module(batch)
    return len(pixels)


@torch.no_grad()
def authors_loop(module, files, masks):
    """Scores candidates as the authors do: each decodes and filters every image anew."""
    for mask in masks:
        losses = torch.zeros(len(files.dataset.classes))
        for images, labels in DataLoader(files, batch_size=128):
            spectra = torch.fft.fftshift(torch.fft.fft2(images), dim=(-2, -1)) * mask
            logits = module(torch.fft.ifft2(torch.fft.ifftshift(spectra, dim=(-2, -1))).real)
            for label in range(len(losses)):
                losses[label] += functional.cross_entropy(
                    logits * (labels == label)[:, None], labels
                )
    return len(masks) * len(files)


def our_loop(task, trials):
    """Each trial draws other candidates, so the cache holds none of them."""
    with task.run.meter() as cost:
        hfss_search(task, [CANDIDATES], next(trials))
    return cost.forward_images


def images_a_second(loop):
    began = time.process_time()
    return loop() / (time.process_time() - began)


def paces(model, images, folder):
    """Images a CPU-second. The loops take turns, since a shared machine's pace drifts."""
    module = cuecheck.load_model("builtin:resnet20", **common.RESNET20).module.eval()
    task, spec = new_task(model, images), model.spec
    steps = [transforms.Resize(spec.shape), transforms.ToTensor()]
    files = ImageFolder(
        folder, transforms.Compose([*steps, transforms.Normalize(spec.mean, spec.std)])
    )
    files = Subset(files, range(0, len(files), len(files) // len(images)))
    whole = torch.ones(1, task.grid.pairs, dtype=torch.bool)
    masks = task.grid.mask(draw_candidates(task.grid, 4, whole, CANDIDATES, task.run.generator()))
    pixels = torch.randn(640, 3, *spec.shape)
    bare = {size: partial(bare_loop, module, pixels, size) for size in (32, 64, 128)}
    loops = {f"bare, {size}": loop for size, loop in bare.items()}
    loops["authors"] = partial(authors_loop, module, files, masks)
    loops["ours"] = partial(our_loop, task, itertools.count())
    turns = [{name: images_a_second(loop) for name, loop in loops.items()} for _ in range(TURNS)]
    medians = {name: float(np.median([turn[name] for turn in turns])) for name in turns[0]}
    fastest = max(medians.pop(f"bare, {size}") for size in bare)
    return {"bare": fastest, **medians}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=15, help="of each class, to search on")
    each = parser.parse_args().images
    folder = common.unpacked("cifar10") / "test"
    model, data = common.bound(cuecheck.load_model("builtin:resnet20", **common.RESNET20), folder)
    classes = range(len(data.class_names))
    rows, rest = split_by_unit(data.table, dict.fromkeys(classes, each), 0)
    held_out = data.select(balanced_sample(data.table, rest, HELD_OUT * len(classes), 0))
    figures = {"images": each, "paces": paces(model, data.select(rows), folder), "searches": {}}
    print(figures["paces"])
    for name, row in quality(model, data.select(rows), held_out):
        figures["searches"][name] = row
        print(name, row)
    common.save("searches", figures)


if __name__ == "__main__":
    main()
