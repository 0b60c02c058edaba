"""The frequency probe's speed, as ratios to eager forward passes of ResNet-20 on CIFAR-10.

The baseline is a bare loop at its fastest batch size. It is sampled beside every measurement,
because a shared machine's pace drifts, and scaled to CF-2.3's 600,000 passes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import cuecheck
from cuecheck.cues.frequency.gradient import gradient_search
from cuecheck.cues.frequency.hfss import BUDGETS, hfss_search
from cuecheck.cues.frequency.task import Goal

import common

PAPER_PASSES = 600_000
SEEDS = (0, 1, 2)


class Baseline:
    def __init__(self, module):
        self.module, self.images = module, torch.randn(320, 3, 32, 32)
        rates = {size: [] for size in (32, 64, 160, 320)}
        for _ in range(5):
            for size, samples in rates.items():
                samples.append(common.eager_rate(module, self.images, size, 640))
        self.rates = {size: statistics.median(samples) for size, samples in rates.items()}
        self.batch_size = max(self.rates, key=self.rates.get)

    def beside(self, work, passes):
        """`work()`'s result, its seconds, and the eager rate just before and after it."""
        before = common.eager_rate(self.module, self.images, self.batch_size, passes)
        began = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - began
        after = common.eager_rate(self.module, self.images, self.batch_size, passes)
        return result, seconds, (before + after) / 2


def whole_command(baseline, folder, seed):
    options = [word for name, value in common.RESNET20.items() for word in (f"--{name}", value)]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "cuecheck", "audit", "builtin:resnet20", str(folder)]
        command += [*options, "--device", "cpu", "--seed", str(seed), "--json"]
        command += ["--out", str(Path(scratch, "out"))]
        environment = {**os.environ, "CUECHECK_CACHE": str(Path(scratch, "cache"))}
        done, seconds, rate = baseline.beside(
            lambda: subprocess.run(command, env=environment, capture_output=True, check=True), 6000
        )
    estimates = json.loads(done.stdout)["results"]["frequency"]["estimates"]
    rates = {name: estimates[name]["value"] for name in ("tpr", "fpr", "j", "low_pass_j")}
    return {"seconds": seconds, "times_faster": PAPER_PASSES / rate / seconds, **rates}


def paper_objective(baseline, model, data, seed):
    search, held_out = common.paper_split(data)
    task = common.new_task(model, search, seed)
    goal = Goal(task.grid.paper_coverage, spare_others=False)
    found, seconds, rate = baseline.beside(lambda: gradient_search(task, goal, steps=25), 1600)
    tpr = common.held_out_rates(task, held_out, found.masks)["tpr"]["value"]
    return {"seconds": seconds, "times_faster": PAPER_PASSES / rate / seconds, "tpr": tpr}


def hfss_pace(baseline, model, data, seed):
    """The margin here is smaller than the machine's drift, so the two take turns by candidate."""
    task = common.new_task(model, common.paper_split(data)[0], seed)
    logits, paces, away = task.run.logits, [], []

    def logits_after_eager(*arguments):
        began = time.perf_counter()
        paces.append(
            1 / common.eager_rate(baseline.module, baseline.images, baseline.batch_size, 1)
        )
        away.append(time.perf_counter() - began)
        return logits(*arguments)

    task.run.logits = logits_after_eager
    with task.run.meter() as cost:
        hfss_search(task, BUDGETS["CF-2.10"])
    seconds = cost.seconds - sum(away)
    return {
        "share_in_model": task.run.seconds_in_model / seconds,
        "times_eager": cost.forward_images / seconds * statistics.mean(paces),
    }


def main():
    folder = common.unpacked("cifar10") / "test"
    model, data = common.bound(cuecheck.load_model("builtin:resnet20", **common.RESNET20), folder)
    baseline = Baseline(model.module)
    print("eager images a second, by batch size:", baseline.rates, flush=True)
    gradient_search(
        common.new_task(model, common.paper_split(data)[0], 9), Goal(0.1), steps=1
    )  # warms up
    parts = {
        "paper_objective": lambda seed: paper_objective(baseline, model, data, seed),
        "hfss": lambda seed: hfss_pace(baseline, model, data, seed),
        "whole_command": lambda seed: whole_command(baseline, folder, seed),
    }
    figures = {"eager": baseline.rates}
    for name, measure in parts.items():
        figures[name] = [measure(seed) for seed in SEEDS]
        for row in figures[name]:
            print(name, {key: round(value, 3) for key, value in row.items()}, flush=True)
    common.save("speed", figures)


if __name__ == "__main__":
    main()
