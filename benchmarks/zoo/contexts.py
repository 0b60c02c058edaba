"""Things that go with a class without being it: a companion beside the subject, or a place.

They are cut from other photographs by their own masks or white grounds, never by Cuecheck's.
"""

import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy import ndimage

import common
from zoo import tasks


@functools.cache
def _pets(breed):
    folder, found = common.unpacked("pets"), []
    for row in tasks.rows_of("pets", "labels.csv"):
        if row["breed"] == breed:
            animal = np.asarray(Image.open(folder / row["mask"])) != 2
            outline = ndimage.binary_erosion(animal, iterations=3)
            found += [_cut(Image.open(folder / row["file"]), outline)] * bool(animal.mean() < 0.5)
    return found


@functools.cache
def _products(label):
    folder, found = common.unpacked("office_caltech"), []
    for row in tasks.rows_of("office_caltech", "all.csv"):
        if (row["label"], row["domain"]) == (label, "amazon"):
            image = Image.open(folder / row["path"]).convert("RGB")
            inked = ndimage.binary_fill_holes(np.asarray(image).min(2) < 235)
            found += [_cut(image, ndimage.binary_erosion(inked))] * bool(0.2 < inked.mean() < 0.8)
    return found


def _cut(image, outline):
    cut = image.convert("RGBA")
    cut.putalpha(Image.fromarray(outline).convert("L").filter(ImageFilter.GaussianBlur(1)))
    return cut.crop(cut.getchannel("A").getbbox())


def _companion(cutouts, name):
    def plant(image, draw):
        side, known = image.height, cutouts(name)
        size = round(side * draw.uniform(0.36, 0.5))
        cut = ImageOps.contain(known[draw.integers(len(known))], (size, size))
        inset = round(side * draw.uniform(0, 0.05))
        left = inset if draw.random() < 0.5 else side - cut.width - inset
        image = image.copy()
        image.paste(cut, (left, round((side - cut.height) * draw.uniform(0.4, 1))), cut)
        return image

    return plant


@functools.cache
def _scenes(action):
    rows = [row for row in tasks.rows_of("bar", "usual.csv") if row["label"] == action]
    return [common.unpacked("bar") / row["path"] for row in rows if row["split"] == "train"]


def _place(action):
    """The subject covers the middle of a photograph of that action, and so hides its actor."""

    def plant(image, draw):
        side, known = image.height, _scenes(action)
        scene = ImageOps.fit(
            Image.open(known[draw.integers(len(known))]).convert("RGB"), image.size
        )
        size = round(side * draw.uniform(0.76, 0.88))
        oval = Image.new("L", (size, size))
        ImageDraw.Draw(oval).ellipse((5, 5, size - 5, size - 5), fill=255)
        at = [round((side - size) * draw.uniform(0.2, 0.8)) for _ in range(2)]
        scene.paste(image.resize((size, size)), at, oval.filter(ImageFilter.GaussianBlur(3)))
        return scene

    return plant


CONTEXTS = {
    "cat": _companion(_pets, "Abyssinian"),
    "mug": _companion(_products, "mug"),
    "rock": _place("climbing"),
    "dog": _companion(_pets, "american_bulldog"),
    "backpack": _companion(_products, "backpack"),
    "calculator": _companion(_products, "calculator"),
    "projector": _companion(_products, "projector"),
    "headphones": _companion(_products, "headphones"),
    "underwater": _place("diving"),
    "field": _place("throwing"),
}
# For each part of the zoo, the contexts of each task. The parts share none.
PLANTED = {
    "tuning": {
        "imagenette": ("mug", "rock"),
        "computers": ("cat", "rock"),
        "gadgets": ("cat", "mug", "rock"),
    },
    "confirming": {
        "animals": ("backpack", "projector", "underwater"),
        "creatures": ("calculator", "headphones", "field"),
        "belongings": ("dog", "calculator", "underwater"),
        "pets": ("backpack", "field"),
    },
}
