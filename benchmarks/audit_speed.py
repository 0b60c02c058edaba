"""The default audit of ResNet-18 on Imagenette, in bare eager passes over its images.

Times are CPU seconds on one thread, so that other work on the machine matters less. The audit's
include loading the model, decoding, statistics and the report, from an empty cache.
"""

import argparse
import os
import tempfile
import time

import torch

import cuecheck

import common

MODEL = "timm:resnet18.a1_in1k"


def bare_pass(model, data):
    """At the fastest batch size, on images in memory."""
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


def measured(kind):
    torch.set_num_threads(1)
    folder = common.unpacked("imagenette_val") / "images"
    subject = cuecheck.load_model(MODEL, crop=1), cuecheck.load_images(folder)
    before = bare_pass(*subject)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CUECHECK_CACHE"] = cache
        began = time.process_time()
        audit = cuecheck.audit(
            cuecheck.load_model(MODEL, crop=1),
            folder,
            thorough=kind == "thorough",
            out=common.OUTPUT / f"audit-{kind}",
            overwrite=True,
            quiet=True,
        )
        seconds = time.process_time() - began
    bare = (before + bare_pass(*subject)) / 2
    probes = {
        name: {
            "verdict": result.verdict,
            "classes": {title: one.verdict for title, one in result.classes.items() if one.images},
            "forward_images": result.cost.forward_images,
            "backward_images": result.cost.backward_images,
        }
        for name, result in audit.results.items()
        if result.status == "ok"
    }
    return {
        "seconds": seconds,
        "bare_pass": bare,
        "passes": seconds / bare,
        "verdict": audit.verdict,
        "probes": probes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["default", "thorough"])
    kind = parser.parse_args().kind
    figures = measured(kind)
    print(f"{figures['passes']:.1f} bare passes of {figures['bare_pass']:.1f} s")
    for name, probe in figures["probes"].items():
        print(name, *probe.values())
    common.save(f"audit-speed-{kind}", figures)


if __name__ == "__main__":
    main()
