"""What the default audit of a second head costs, once a first has cached their backbone's features.

Times are CPU seconds on one thread, from an empty cache. The two searches adapt to the head, so
they are timed apart. An audit of a tiny model goes first, so that neither head pays for imports.
"""

import argparse
import dataclasses
import os
import tempfile
import time
from collections import Counter

import torch

import cuecheck
from cuecheck import plugins

import common
import zoo

SEARCHES = ("frequency", "artefacts")
# The two heads were fitted to different images. Both are audited on the first one's test images.
PAIRS = {
    "imagenette": (
        zoo.Case("imagenette", "resnet18", "head"),
        zoo.Case("imagenette", "resnet18", "head", "vignette"),
    ),
    "computers": (
        zoo.Case("computers", "resnet18", "head"),
        zoo.Case("computers", "resnet18", "head", "frame"),
    ),
}
SEARCHED = Counter()


def timed(function):
    def call(*arguments):
        began = time.process_time()
        try:
            return function(*arguments)
        finally:
            SEARCHED["seconds"] += time.process_time() - began

    return call


def time_the_searches():
    for name in SEARCHES:
        probe = plugins.plugins("probe")[name].build

        def plan(*arguments, planned=timed(probe.plan)):  # noqa: B008
            job = planned(*arguments)
            return dataclasses.replace(job, measure=timed(job.measure))

        probe.plan = plan


def audited(model, images, probes=None):
    SEARCHED.clear()
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        audit = cuecheck.audit(model, images, probes=probes, out=out, quiet=True)
        seconds = time.process_time() - began
    return audit, {"searches": SEARCHED["seconds"], "rest": seconds - SEARCHED["seconds"]}


def measured(cases, probes=None):
    images, models = cases[0].manifest(), [case.model() for case in cases]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CUECHECK_CACHE"] = cache
        tiny = cuecheck.load_model(
            "builtin:small-cnn", size=32, arguments={"width": 2, "num_classes": models[0].outputs}
        )
        few = cuecheck.load_images(images)
        audited(tiny, few.select(range(0, len(few), 8)), probes)
        (one, first), (other, second) = (audited(model, images, probes) for model in models)
    answers = [audit.arrays[audit.table]["prediction"] for audit in (one, other)]
    weights = [model.module.get_classifier().weight.detach() for model in models]
    return {
        "images": len(answers[0]),
        "answers_differ": float((answers[0] != answers[1]).mean()),
        "weights_differ": float((weights[0] - weights[1]).norm() / weights[0].norm()),
        "first": first,
        "second": second,
        "ratio": second["rest"] / first["rest"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(PAIRS))
    task = parser.parse_args().task
    torch.set_num_threads(1)
    time_the_searches()
    print(figures := measured(PAIRS[task]))
    common.save(task, figures)


if __name__ == "__main__":
    main()
