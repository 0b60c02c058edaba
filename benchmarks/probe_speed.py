"""Edited images a second in the watermark, colour and texture probes, against a bare loop.

The probes' time is the whole of theirs: decoding, editing, the model, statistics and pictures.
The baseline is an eager loop over normalised images in memory, at its fastest batch size. The two
take turns, so that a drifting machine slows both.
"""

import argparse
import time

import torch

import cuecheck
from cuecheck import plugins
from cuecheck.results.finding import judge
from cuecheck.workflows import settings

import common

PROBES = ("watermark", "colour", "texture")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline-images", type=int, default=384, help="in each turn")
    options = parser.parse_args()
    model = cuecheck.load_model("timm:resnet18.a1_in1k", crop=1)
    folder = common.unpacked("imagenette_val") / "images"
    model, data = common.bound(model, folder)
    run = common.fresh_run()
    run.predict(model, data)
    module = model.module.eval()
    mean, std = torch.tensor([model.spec.mean, model.spec.std])[..., None, None]
    images = ((data.load(range(128), model.spec).images - mean) / std).contiguous()
    rates = {size: common.eager_rate(module, images, size, 128) for size in (2, 4, 8, 16, 32, 64)}
    best = max(rates, key=rates.get)
    print("eager, by batch size:", {size: round(rate, 1) for size, rate in rates.items()})

    data = common.bound(model, folder)[1]  # nothing decoded yet
    baseline = [common.eager_rate(module, images, best, options.baseline_images)]
    seconds = eager_seconds = 0.0
    for name in PROBES:
        probe = settings.build(plugins.plugins("probe")[name], {})
        began = time.perf_counter()
        with run.meter() as cost:
            judge(probe.measure(model, data, run), data.class_names)
        taken = time.perf_counter() - began
        baseline.append(common.eager_rate(module, images, best, options.baseline_images))
        eager = cost.forward_images / (sum(baseline[-2:]) / 2)
        seconds, eager_seconds = seconds + taken, eager_seconds + eager
        print(f"{name:10}{cost.forward_images:6} images in {taken:5.0f} s: {eager / taken:.2f}x")
    print(f"together: {eager_seconds / seconds:.2f}x; baseline {[round(r, 1) for r in baseline]}")


if __name__ == "__main__":
    main()
