"""Runs the GPU tests, then measures how busy the default audit and training keep the GPU.

Each rate is set against the model's own, which is that of a bare loop in the same precision over
images that are already on the device. The aim is 70%. Times are by the clock, from an empty cache.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import cuecheck
from cuecheck.data.imageset import PixelCache
from cuecheck.engine.devices import pick_device
from cuecheck.engine.run import Run
from cuecheck.training import feeds
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common

AIM = 0.7


def timed(work, device):
    backend = torch.get_device_module(device)
    backend.synchronize()
    began = time.perf_counter()
    result = work()
    backend.synchronize()
    return result, time.perf_counter() - began


def bare_rates(model, data, run, schedule):
    """Images a second: forward, forward and back to the pixels, and in training."""
    network = model.variant(module=copy.deepcopy(model.module))
    network.to(run.device, memory_format=torch.channels_last)
    mixed = nullcontext if run.precision == "fp32" else run.fabric.autocast
    scaler = torch.amp.GradScaler(run.device.type, enabled=run.precision == "fp16")
    optimiser = torch.optim.AdamW(network.parameters(), schedule.learning_rate)

    def loss(images, labels):
        with mixed():
            return functional.cross_entropy(network(images), labels)

    def gradient(images, labels):
        images = images.detach().requires_grad_()
        torch.autograd.grad(loss(images, labels), images)

    def learn(images, labels):
        optimiser.zero_grad()
        scaler.scale(loss(images, labels)).backward()
        scaler.step(optimiser)
        scaler.update()

    def rate(step, size):
        batch = data.load(np.arange(size) % len(data), model.spec).to(run.device)
        given = batch.images.contiguous(memory_format=torch.channels_last), batch.labels
        step(*given)  # the first chooses kernels
        _, seconds = timed(lambda: [step(*given) for _ in range(schedule.steps)], run.device)
        return size * schedule.steps / seconds

    network.eval().requires_grad_(False)
    size = run.batch_size(model.spec)
    rates = {"forward": rate(torch.no_grad()(loss), size), "gradient": rate(gradient, size)}
    network.train().requires_grad_(True)
    return rates | {"training": rate(learn, schedule.batch_size)}


def audit_rates(model, folder, run, bare):
    """The audit's images a second, and the bare model's on the same mix of work."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, CUECHECK_CACHE=cache):
        options = {"device": str(run.device), "precision": run.precision, "quiet": True}
        audit, seconds = timed(lambda: cuecheck.audit(model, folder, **options), run.device)
    costs = [result.cost for result in audit.results.values()]
    forward = len(cuecheck.load_images(folder)) + sum(cost.forward_images for cost in costs)
    backward = sum(cost.backward_images for cost in costs)  # each of which went forward too
    least = (forward - backward) / bare["forward"] + backward / bare["gradient"]
    return forward / seconds, forward / least


def training_rate(model, data, run, schedule, held):
    """With `held`, the images lie on the device. Without, every step decodes its own."""
    data = data.with_table(data.table)
    data.pixel_cache = PixelCache(0)
    with mock.patch.object(feeds, "_HELD_PIXELS", np.inf if held else 0):
        _, seconds = timed(lambda: fit(model, Objective(), data, schedule, run), run.device)
    return schedule.steps * min(schedule.batch_size, len(data)) / seconds


def measure(given, folder, run, schedule):
    model, data = common.bound(given, folder)
    bare = bare_rates(model, data, run, schedule)
    rates = {"default audit": audit_rates(given, folder, run, bare)}
    for name, held in {"training, images held": True, "training, decoding": False}.items():
        rates[name] = training_rate(model, data, run, schedule, held), bare["training"]
    print(f"{model.source} on {run.device} in {run.precision}, {len(data)} images")
    for name, (ours, own) in rates.items():
        verdict = "meets" if ours / own >= AIM else "misses"
        print(
            f"{name}: {ours:,.0f} images a second, which is {ours / own:.0%} of the model's "
            f"{own:,.0f} and {verdict} the aim of {AIM:.0%}"
        )
    return {"images": len(data), "bare": bare, "rates": rates}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu only tries the benchmarks out")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--size", type=int, help="default: the model's own")
    parser.add_argument("--images", help="default: Imagenette, from the reference data")
    parser.add_argument("--steps", type=int, default=300, help="of training, and of a bare loop")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if pick_device(options.device).type == "cpu" and options.device != "cpu":
        raise SystemExit(
            f"torch {torch.__version__} finds no GPU here, so nothing was run. This needs a CUDA "
            "or MPS device, and a build of torch for it. Unset CUECHECK_DEVICE if it says cpu."
        )
    run, failed = Run(device=options.device, cache=False, quiet=True), False
    folder = options.images or common.unpacked("imagenette_val") / "images"
    if not options.no_tests:
        words = [sys.executable, "-m", "pytest", "-n0", "tests/gpu"]
        environment = os.environ | {"CUECHECK_DEVICE": str(run.device)}
        failed = subprocess.run(words, cwd=common.ROOT, env=environment, check=False).returncode
    model = cuecheck.load_model(options.model, size=options.size)
    figures = measure(model, folder, run, Schedule(options.steps, learning_rate=1e-4))
    name = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else str(run.device)
    common.save("gpu", {"device": name, "precision": run.precision, **figures})
    if failed:
        raise SystemExit("Some GPU tests failed. Their output is above the rates.")


if __name__ == "__main__":
    try:
        main()
    except cuecheck.InputError as error:
        raise SystemExit(str(error)) from None
