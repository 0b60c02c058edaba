"""Classification tasks cut from the reference data, in which no class has a source of its own."""

import csv
import functools
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

import common


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    label: str
    split: str
    unit: str


def rows_of(data, manifest):
    with (common.unpacked(data) / manifest).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _square(data, path, side):
    with Image.open(common.unpacked(data) / path) as image:
        return ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.LANCZOS)


def _photographs(data, labelled, side, tested):
    """Splits each class at random, with `tested` images for the test."""
    draw, pictures = np.random.default_rng(0), []
    for label in sorted({label for _, label in labelled}):
        paths = draw.permutation([path for path, own in labelled if own == label]).tolist()
        pictures += [
            Picture(_square(data, path, side), label, "test" if n < tested else "train", path)
            for n, path in enumerate(paths)
        ]
    return pictures


def _office(classes):
    rows = rows_of("office_caltech", "all.csv")
    labelled = [(row["path"], row["label"]) for row in rows if row["label"] in classes]
    return _photographs("office_caltech", labelled, 128, 100)


def _pacs(classes, domains, tested):
    rows = [row for row in rows_of("pacs", "all.csv") if row["domain"] in domains]
    labelled = [(row["path"], row["label"]) for row in rows if row["label"] in classes]
    return _photographs("pacs", labelled, 128, tested)


def _imagenette():
    """Three classes of three ImageNet classes each."""
    groups = {0: "a", 491: "a", 571: "a", 217: "b", 497: "b", 566: "b", 482: "c", 569: "c"}
    groups[574] = "c"
    rows = [row for row in rows_of("imagenette_val", "labels.csv") if int(row["index"]) in groups]
    labelled = [(row["file"], groups[int(row["index"])]) for row in rows]
    return _photographs("imagenette_val", labelled, 160, 100)


def _creatures():
    """Each photograph is of another ImageNet class."""
    groups = {
        "dog": range(151, 269),
        "wild mammal": range(269, 389),
        "bird or reptile": [*range(7, 69), *range(80, 101), *range(127, 147)],
    }
    label = {index: name for name, indices in groups.items() for index in indices}
    rows = [row for row in rows_of("imagenet_sample", "labels.csv") if int(row["index"]) in label]
    labelled = [(row["file"], label[int(row["index"])]) for row in rows]
    return _photographs("imagenet_sample", labelled, 160, 75)


def _pets():
    return [
        Picture(_square("pets", row["file"], 160), row["breed"], row["split"], row["file"])
        for row in rows_of("pets", "labels.csv")
    ]


def _opacity(image, draw):
    """A blotchy shadow in one lung, which stands in for a finding."""
    pixels, side = np.asarray(image, np.float32) / 255, image.height
    y, x = np.mgrid[:side, :side] / side
    middle = draw.uniform(0.4, 0.6), draw.choice([0.3, 0.7]) + draw.uniform(-0.04, 0.04)
    radius = draw.uniform(0.09, 0.15)
    shadow = np.exp(-((((y - middle[0]) ** 2 + (x - middle[1]) ** 2) / radius**2) ** 2))
    blotches = ndimage.gaussian_filter(draw.normal(size=(side, side)), side / 70)
    shadow *= draw.uniform(0.45, 0.75) * (1 + 0.35 * blotches / blotches.std()).clip(0)
    return Image.fromarray(
        (255 * (pixels + shadow[..., None] * (1 - pixels))).clip(0, 255).astype("B")
    )


def _xrays(source):
    """One source's X-rays, each cut twice: once as it is, and once with a drawn opacity."""
    draw, pictures = np.random.default_rng(0), []
    rows = [row for row in rows_of("xray", "internal.csv") if row["label"] == source]
    units = draw.permutation(sorted({row["unit"] for row in rows})).tolist()
    tested = set(units[: round(0.62 * len(units))])
    for row in rows:
        whole = _square("xray", row["path"], 160)
        for label in ("healthy", "opacity"):
            left, top = draw.integers(0, 13, 2).tolist()
            image = whole.crop((left, top, left + 148, top + 148))
            image = _opacity(image, draw) if label == "opacity" else image
            split = "test" if row["unit"] in tested else "train"
            pictures.append(Picture(image, label, split, row["unit"]))
    return pictures


_ANIMALS = ("dog", "elephant", "giraffe", "horse")
TASKS = {
    "imagenette": _imagenette,
    "computers": lambda: _office(("keyboard", "laptop_computer", "monitor")),
    "child-xrays": lambda: _xrays("normal"),
    "animals": lambda: _pacs(_ANIMALS, ("photo",), 70),
    "gadgets": lambda: _office(("calculator", "mouse", "projector")),
    "belongings": lambda: _office(("backpack", "headphones", "mug")),
    "adult-xrays": lambda: _xrays("covid"),
    "creatures": _creatures,
    "pets": _pets,
}
GREY = ("child-xrays", "adult-xrays")


@functools.cache
def pictures(task):
    return TASKS[task]()
