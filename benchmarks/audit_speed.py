"""What an audit and a head-only `mitigate` cost, in bare eager passes over their images.

Times are CPU seconds on one thread, so that other work on the machine matters less. They include
loading the model, decoding, statistics and the report, from an empty cache.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch

import cuecheck
from cuecheck.engine.progress import Progress

import common
from scoring import store

MODEL = "timm:resnet18.a1_in1k"


def bare_pass(model, data):
    """In fp32 and at the fastest batch size, on images in memory."""
    images = data.load(range(32), model.spec).images.contiguous()
    seconds = []
    with torch.inference_mode():
        model.module(images[:2])
        for size in (4, 8, 32):
            began = time.process_time()
            for batch in images.split(size):
                model.module(batch)
            seconds.append((time.process_time() - began) * len(data) / len(images))
    return min(seconds)


def in_passes(work, model, data):
    """What `work()` returns, and the cost of it and of the first finding that it prints."""
    before, said, say = bare_pass(model, data), [], Progress.say

    def noting(progress, message, style=""):
        said.append((time.process_time(), message))
        say(progress, message, style)

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, CUECHECK_CACHE=cache),
        mock.patch.object(Progress, "say", noting),
    ):
        began = time.process_time()
        result = work()
        seconds = time.process_time() - began
    bare = (before + bare_pass(model, data)) / 2
    found = [[(at - began) / bare, line[11:]] for at, line in said if line.startswith("Found")]
    figures = {"images": len(data), "seconds": seconds, "bare_pass": bare, "findings": found}
    return result, figures | {"passes": seconds / bare}


def audited(load, folder):
    audit, figures = in_passes(
        lambda: cuecheck.audit(load(), folder, out=common.OUTPUT / "audit", overwrite=True),
        load(),
        cuecheck.load_images(folder),
    )
    probes = {
        name: {
            "verdict": result.verdict,
            "forward_images": result.cost.forward_images,
            "backward_images": result.cost.backward_images,
        }
        for name, result in audit.results.items()
        if result.status == "ok"
    }
    precision = audit.environment.precision
    return figures | {"verdict": audit.verdict, "precision": precision, "probes": probes}


def tutorial():
    """The photographs and the flawed model of the tutorial, made by its own two scripts once."""
    home = store.OUTPUT / "ruler-model"
    if not (home / "pets.pt").exists():
        home.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (home / "pets").symlink_to(common.unpacked("pets"))
        page = (common.ROOT / "docs" / "tutorial.md").read_text("utf-8")
        for script in re.findall(r"^```python\n(# \w+\.py.*?)^```$", page, re.M | re.S):
            subprocess.run([sys.executable, "-c", script], cwd=home, check=True)
    return lambda: cuecheck.load_model(MODEL, weights=home / "pets.pt", crop=1), home / "photos"


def imagenette():
    folder = common.unpacked("imagenette_val") / "images"
    return audited(lambda: cuecheck.load_model(MODEL, crop=1), folder)


def ruler():
    load, photos = tutorial()
    return audited(load, photos / "test")


def mitigate():
    load, photos = tutorial()
    given = [cuecheck.load_images(photos / split) for split in ("train", "test")]
    comparison, figures = in_passes(
        lambda: cuecheck.mitigate(load(), photos, out=common.OUTPUT / "fixes", overwrite=True),
        load(),
        given[0].select([row % len(given[0]) for row in range(sum(map(len, given)))]),
    )
    return figures | {"recommended": comparison.recommended}


def main():
    parts = {part.__name__: part for part in (imagenette, ruler, mitigate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args().part
    torch.set_num_threads(1)
    print(figures := parts[part]())
    common.save(part, figures)


if __name__ == "__main__":
    main()
