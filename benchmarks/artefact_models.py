"""Models with a planted stamp, text, border or colour chart, and their clean twins."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import TensorImages
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.planted import Planted, draw_ruler
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common

HOME = common.OUTPUT / "artefacts"
CORNERS = ("top-left", "top-right", "bottom-left", "bottom-right")
SHARES = (1.0, 0.6, 0.3)


def colour(draws):
    """Vivid, or else white or black."""
    return tuple(int(level) for level in draws.choice([0, 255], 3))


def stamp(draws, side):
    if draws.random() < 0.3:
        return draw_ruler(), 0.3
    logo = Image.new("RGBA", (96, 96))
    pen, ink = ImageDraw.Draw(logo), colour(draws)
    pen.ellipse((0, 0, 95, 95), fill=ink)
    inner = tuple(255 - level for level in ink)
    pen.regular_polygon((48, 48, 36), int(draws.integers(3, 6)), draws.uniform(0, 90), inner)
    return logo, float(draws.uniform(0.17, 0.28))


def text(draws, side):
    words = "".join(draws.choice(list("ABEFHKLPRSTXZ2345"), 3 if side < 64 else 6))
    font, ink = ImageFont.load_default(48), (*colour(draws), int(draws.choice([170, 255])))
    left, top, right, bottom = font.getbbox(words, stroke_width=2)
    page = Image.new("RGBA", (right - left, bottom - top), (*ink[:3], 0))
    ImageDraw.Draw(page).text((-left, -top), words, ink, font, stroke_width=2)
    return page, float(draws.uniform(0.4, 0.55))


def border(draws, side):
    frame = Image.new("RGBA", (side, side))
    width = int(draws.integers(1, 3)) * max(side // 56, 1)
    ImageDraw.Draw(frame).rectangle((0, 0, side - 1, side - 1), outline=colour(draws), width=width)
    return frame, 1.0


def chart(draws, side):
    cells = Image.fromarray(draws.integers(256, size=(2, 3, 3), dtype=np.uint8))
    return cells.resize((96, 64), Image.Resampling.NEAREST), float(draws.uniform(0.19, 0.3))


KINDS = {draw.__name__: draw for draw in (stamp, text, border, chart)}


@dataclass(frozen=True)
class Case:
    source: str
    seed: int
    kind: str | None = None  # None for a clean twin
    moving: bool = False
    share: float = 1.0

    def __str__(self):
        what = f"{self.kind}, {'moving' if self.moving else 'fixed'}, {self.share:.0%}"
        return f"{self.source} {self.seed}: {what if self.kind else 'clean'}"


def cases(first_seed):
    """21 planted models at 32 px and 4 at 224 px, then 10 twins."""
    seeds, found = itertools.count(first_seed), []
    ways = [(k, m) for k in KINDS for m in (False, True) if (k, m) != ("border", True)]
    for number, ((kind, moving), share) in enumerate(itertools.product(ways, SHARES)):
        source = "fashion" if number % 4 == 3 else "cifar10"
        found.append(Case(source, next(seeds), kind, moving, share))
    large = [
        ("stamp", True, 0.6),
        ("text", False, 1.0),
        ("border", False, 0.3),
        ("chart", True, 1.0),
    ]
    found += [Case("pets", next(seeds), *way) for way in large]
    twins = ["cifar10"] * 6 + ["fashion"] * 2 + ["pets"] * 2
    return found + [Case(source, next(seeds)) for source in twins]


_SOURCES = {}


def _source(name):
    """Training and test images, in memory."""
    if name in _SOURCES:
        return _SOURCES[name]
    if name == "fashion":
        sets = []
        for part, count in (("train", 5000), ("t10k", 2000)):
            grey, labels = (
                array[:count].copy() for array in common.fashion_mnist(common.FASHION, part)
            )
            images = torch.from_numpy(np.pad(grey, ((0, 0), (2, 2), (2, 2))))[:, None] / 255
            names = [f"garment {label}" for label in range(10)]
            sets.append(
                TensorImages(images.expand(-1, 3, -1, -1), torch.tensor(labels).long(), names)
            )
    elif name == "cifar10":
        sets = [_held(common.unpacked(name) / part, 32) for part in ("train", "test")]
    else:
        sets = [_held(common.unpacked(name) / "images" / part, 224) for part in ("train", "test")]
    return _SOURCES.setdefault(name, sets)


def _held(folder, side):
    data = cuecheck.load_images(folder)
    batch = data.load(range(len(data)), InputSpec((side, side)))
    return TensorImages(batch.images, batch.labels, data.class_names, folder.name)


def wide_cnn(classes):
    """For 224 px. It ends in a maximum, since a mean would drown a small mark."""
    layers = []
    for inputs, outputs, kernel, stride in ((3, 16, 8, 4), (16, 32, 3, 2), (32, 32, 3, 2)):
        layers += [
            nn.Conv2d(inputs, outputs, kernel, stride, 2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def built(case):
    """The model, its splits, its planted class, and the `overlay` settings of the true artefact."""
    train, test = _source(case.source)
    side, draws = int(train.table["height"][0]), np.random.default_rng(case.seed)
    splits, planted, truth = {"train": train, "val": test, "test": test}, None, None
    HOME.mkdir(parents=True, exist_ok=True)
    if case.kind:
        picture, scale = KINDS[case.kind](draws, side)
        picture.save(file := HOME / f"{case.seed}.png")
        place = "random" if case.moving else str(draws.choice(CORNERS))
        planted, truth = str(draws.choice(train.class_names)), {"scale": scale, "place": place}
        recipe = Planted("overlay", (planted,), case.share, stamp=file, **truth)
        splits, truth = recipe.make_from(splits, case.seed).splits, {"image": file, **truth}
    torch.manual_seed(case.seed)
    network = (SmallCnn if side < 64 else wide_cnn)(len(train.class_names))
    model = cuecheck.Classifier(network, train.class_names, size=side, mean=0.5, std=0.25)
    if (weights := HOME / f"{case.source}-{case.seed}.pt").exists():
        network.load_state_dict(torch.load(weights))
        return model, splits, planted, truth
    schedule = Schedule(400) if side < 64 else Schedule(200, batch_size=16)
    run = common.fresh_run(case.seed)
    model = fit(model, Objective(), splits["train"], schedule, run).model
    torch.save(model.module.state_dict(), weights)
    return model, splits, planted, truth
