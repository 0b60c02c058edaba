"""The frequency probe's cost against the number of classes, and a projection to ImageNet.

The small model is untrained and the images are noise: neither changes the work done.
"""

import time

import numpy as np
import torch

import cuecheck
from cuecheck.cues.frequency.probe import FrequencyProbe
from cuecheck.data.imageset import TensorImages
from cuecheck.models.builtin import SmallCnn
from cuecheck.results.finding import judge

import common

PER_CLASS = 50  # as in ImageNet's validation set


def noise(classes, size):
    labels = torch.arange(classes).repeat_interleave(PER_CLASS)
    return TensorImages(
        torch.rand(len(labels), 3, size, size), labels, list(map(str, range(classes)))
    )


def measure(classes):
    data, run = noise(classes, 32), common.fresh_run()
    model = cuecheck.Classifier(SmallCnn(classes).eval(), size=32)
    run.prepare(model)
    with run.meter() as cost:
        judge(FrequencyProbe().measure(model, data, run), data.class_names)
    return cost.model_dump()


def project_imagenet():
    """The probe's own count of its work for 1,000 classes, at ResNet-18's measured pace."""
    model, run = cuecheck.load_model("timm:resnet18.a1_in1k"), common.fresh_run()
    data = noise(1000, 1)  # counting needs no pixels
    work = FrequencyProbe().plan(model, data, run).workload
    images = torch.rand(64, 3, 224, 224)

    def pace(step):
        samples = []
        for _ in range(3):
            began = time.perf_counter()
            step()
            samples.append((time.perf_counter() - began) / len(images))
        return float(np.median(samples))

    forward = pace(lambda: run.logits(model, images))
    both = pace(lambda: run.gradient(model, images, lambda logits, _: logits[:, 0]))
    seconds = (work.forward_images - work.backward_images) * forward + work.backward_images * both
    paper = 5500 * 64_058  # its candidates, each scored on 5% of the training set
    evaluations = work.forward_images + 2 * work.backward_images
    return {**work.model_dump(), "seconds": seconds, "paper_over_ours": paper / evaluations}


def main():
    torch.manual_seed(0)
    measure(2)  # warms up
    before, many, after = measure(10), measure(100), measure(10)
    figures = {
        "10 classes": [before, after],
        "100 classes": many,
        "time_ratio": 2 * many["seconds"] / (before["seconds"] + after["seconds"]),
        "image_ratio": many["forward_images"] / before["forward_images"],
        "imagenet": project_imagenet(),
    }
    for name, value in figures.items():
        print(name, value)
    common.save("scaling", figures)


if __name__ == "__main__":
    main()
