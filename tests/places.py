"""Drawn scenes in which each thing has its own colour, and a helper model that goes by colour.

A disc is the object. Class `a` lies on water, and class `b` has a ball beside it.
"""

import csv

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

import cuecheck

SIDE, CLASSES = 84, ("a", "b", "c")
OBJECTS = ((230, 30, 30), (240, 230, 30), (245, 245, 245))
WATER, BALL = (30, 60, 220), (230, 40, 230)
GROUNDS = ((40, 150, 50), (110, 110, 110), (15, 15, 15))
PALETTE = torch.tensor([*OBJECTS, BALL, WATER, *GROUNDS]) / 255


def write(folder, per_class=50, share=0.94):
    draw, rows = np.random.default_rng(0), [("path", "label", "place", "ball")]
    folder.mkdir(exist_ok=True)
    for label, name in enumerate(CLASSES):
        for number in range(per_class):
            has = number < share * per_class
            water, ball = has and name == "a", has and name == "b"
            image = Image.new("RGB", (SIDE, SIDE), WATER if water else GROUNDS[number % 3])
            pen, (x, y) = ImageDraw.Draw(image), draw.integers(38, 47, 2)
            pen.ellipse((x - 19, y - 19, x + 19, y + 19), OBJECTS[label])
            if ball:
                left, top = draw.choice([0, 60]), draw.integers(45, 61)
                pen.rectangle((left, top, left + 23, top + 23), BALL)
            grain = draw.integers(-6, 7, (SIDE, SIDE, 3))
            path = f"{name}{number}.png"
            Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype("B")).save(
                folder / path
            )
            rows.append((path, name, water, ball))
    with (folder / "truth.txt").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    with (folder / "all.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row[:2] for row in rows)
    return folder / "all.csv"


def _likeness(images):
    """[N, colours, H, W]"""
    palette = PALETTE.to(images.device)
    return (-30 * (images[:, None] - palette[:, :, None, None]).square().sum(2)).exp()


class Reader(nn.Module):
    """It goes by the disc, and by as much of the water and the ball as it is told to."""

    def __init__(self, water=0.0, ball=0.0):
        super().__init__()
        self.head = nn.utils.skip_init(nn.Linear, 5, 3, bias=False)
        self.head.weight.data = 20 * functional.pad(torch.eye(3), (0, 2))
        self.head.weight.data[0, 4], self.head.weight.data[1, 3] = 20 * water, 20 * ball

    def forward(self, images):
        return self.head(_likeness(functional.avg_pool2d(images, 3))[:, :5].mean((2, 3)))


def reader(size=SIDE, **weights):
    return cuecheck.Classifier(Reader(**weights), CLASSES, size=size)


class ByColour(nn.Module):
    """In place of DINOv2: a patch's feature is its mix of colours, and things draw attention."""

    side, seen = 56, 0

    def __init__(self):
        super().__init__()
        draws = torch.Generator().manual_seed(0)
        self.basis = nn.Parameter(torch.linalg.qr(torch.randn(64, 8, generator=draws))[0], False)

    def forward(self, images):
        ByColour.seen += 0 if torch.compiler.is_exporting() else len(images)
        mix = functional.adaptive_avg_pool2d(_likeness(images) + 1e-4, 14).flatten(2).mT
        return mix @ self.basis.T, mix[..., :4].sum(2)
