"""Small images with photograph-like spectra, and manifests of them."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image


def photos(count, side=32, seed=0):
    draw = np.random.default_rng(seed)
    radii = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side, 1 / side)] * 2)) + 1
    fields = np.fft.ifft2(np.fft.fft2(draw.normal(size=(count, 3, side, side))) / radii**1.3).real
    fields = fields[:, :1] + 0.15 * fields
    levels = 128 + 40 * fields / fields.std((1, 2, 3), keepdims=True)
    return levels.clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)


def write(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return str(path)


def manifest(path, /, **columns):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return Path(path)


def leaky(folder):
    """Class b is saved coarsely and comes from one site. Two copies and a patient cross splits."""
    images, labels = photos(90), ["a", "b", "c"] * 30
    paths = [f"{row}.jpg" for row in range(92)]
    for path, pixels, label in zip(paths, images, labels, strict=False):
        write(folder / path, pixels, quality=70 if label == "b" else 95)
    write(folder / paths[90], Image.fromarray(images[0]).resize((64, 64)), quality=95)
    (folder / paths[91]).write_bytes((folder / paths[2]).read_bytes())
    labels += ["a", "a"]
    return manifest(
        folder / "all.csv",
        path=paths,
        label=labels,
        split=["train"] * 60 + ["test"] * 32,
        unit=["p1" if row in (5, 62) else "p2" if row in (6, 7) else "" for row in range(92)],
        site=["north" if label == "b" else "south" for label in labels],
        shift=["day", "night"] * 46,
    )
