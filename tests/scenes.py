"""Scenes with every kind of annotation, and models that read one known part of them.

The object, the background and a tag in a corner are each dark or light. The object is the class.
"""

import csv
import itertools
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.models.builtin import SmallCnn

CLASSES = ("dark", "light")
OBJECT, TAG, BACKGROUND = np.s_[10:22, 10:22], np.s_[2:8, 24:30], np.s_[26:31, 2:30]
# Images of a class in which background and tag agree: both, one, the other, neither.
COUNTS = {"train": (81, 9, 9, 1), "test": (30, 30, 30, 30)}


class Reader(nn.Module):
    def __init__(self, part="object"):
        super().__init__()
        self.part = {"object": OBJECT, "tag": TAG, "background": BACKGROUND}[part]

    def forward(self, images):
        return 20 * (images[(..., *self.part)].mean((1, 2, 3)) - 0.5)


def reader(part):
    return cuecheck.Classifier(Reader(part), CLASSES, size=32)


def model(part):
    """As a MODEL and its options."""
    return [f"{Path(__file__).resolve()}:Reader", "--model-arg", f"part={part}"]


def write(folder, counts=COUNTS):
    random = np.random.default_rng(0)
    for name, part in (("object", OBJECT), ("tag", TAG)):
        mask = np.zeros((32, 32), np.uint8)
        mask[part] = 255
        Image.fromarray(mask).save(folder / f"{name}.png")
    Image.new("RGB", (8, 8), "white").save(folder / "stamp.png")
    for split, sizes in counts.items():
        rows = [["path", "label", "mask", "mask_tag", "ground", "tag", "texture_label"]]
        (folder / split).mkdir()
        patterns = zip(itertools.product((0, 1), repeat=2), sizes, strict=True)
        for label, ((odd_ground, odd_tag), size) in itertools.product((0, 1), patterns):
            ground, tag = label ^ odd_ground, label ^ odd_tag
            for _ in range(size):
                pixels = np.full((32, 32, 3), 0.3 + 0.4 * ground)
                pixels[OBJECT], pixels[TAG] = 0.2 + 0.6 * label, 0.1 + 0.8 * tag
                pixels += random.uniform(-0.05, 0.05, pixels.shape)
                path = f"{split}/{len(rows)}.png"
                Image.fromarray((pixels * 255).round().astype(np.uint8)).save(folder / path)
                kinds = [CLASSES[kind] for kind in (ground, tag, ground)]
                rows.append([path, CLASSES[label], "object.png", "tag.png", *kinds])
        save_rows(folder / f"{split}.csv", rows)
    return folder


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def save_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def settings(folder):
    """All that the probes need besides the manifest, and enough to keep them quick."""
    return {
        "overlay": {"image": folder / "stamp.png"},
        "shift": {"sets": [folder / "train.csv"]},
        "frequency": {"steps": 2, "other_images": 10},
        "corruptions": {"images": 4},
        "attacks": {"images": 10},
    }


def result(model, data, probe, allow=(), **given):
    audit = cuecheck.audit(
        model, data, probes=[probe], settings={probe: given}, allow=allow, quiet=True
    )
    assert audit.results[probe].status == "ok", audit.results[probe].reason
    return audit.results[probe]


def values(found):
    return {name: estimate.value for name, estimate in found.estimates.items()}


class Linear(nn.Module):
    """Class 1's logit is `weights` · pixels − `bias`."""

    def __init__(self, weights, bias):
        super().__init__()
        self.register_buffer("weights", torch.as_tensor(weights, dtype=torch.float32))
        self.bias = bias

    def forward(self, images):
        return (images * self.weights).sum((1, 2, 3)) - self.bias


def network():
    return SmallCnn(2, width=2)
