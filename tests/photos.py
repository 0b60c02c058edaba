"""Crops of photographs with a soft blob that tells the class, cues to plant, and their readers."""

import functools
import io

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck.data.imageset import TensorImages

SIDE, CLASSES = 72, ("benign", "melanoma", "other")
_TONES = (0.6, 1.0, 1.5)


def _blob(turns):
    """Light on one side and dark on the other. Which way it points is the class."""
    y, x = np.mgrid[-6 : 6 : SIDE * 1j, -6 : 6 : SIDE * 1j]
    along = x * np.cos(2 * np.pi * turns) + y * np.sin(2 * np.pi * turns)
    return along * np.exp(-(x**2 + y**2) / 1.5)


_BLOBS = torch.tensor(np.stack([_blob(n / 3) for n in range(3)]), dtype=torch.float32)


@functools.cache
def _sources(textures):
    names = ("grass", "gravel") if textures else ("astronaut", "coffee", "chelsea", "rocket")
    return [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]


def _jpeg(image, draw):
    image.save(file := io.BytesIO(), "JPEG", quality=int(draw.integers(10, 20)))
    return Image.open(file)


def _noise(image, draw):
    pixels = np.asarray(image) + draw.normal(0, 14, (SIDE, SIDE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _vignette(image, draw):
    radius = np.hypot(*np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]) / 2**0.5
    pixels = np.asarray(image) * (1 - draw.uniform(0.75, 0.95) * radius**3)[..., None]
    return Image.fromarray(pixels.astype(np.uint8))


def _frame(image, draw):
    box = (0, 0, SIDE - 1, SIDE - 1)
    ImageDraw.Draw(image).rectangle(box, outline="black", width=int(draw.integers(2, 5)))
    return image


def _sky(image, draw):
    """Scenery: a blue that fades in from the top."""
    fade = np.linspace(1.6, -6, SIDE).clip(0, 1)[:, None, None]
    blue = np.array([60, 130, 240]) + draw.uniform(-15, 15, 3)
    return Image.fromarray((np.asarray(image) * (1 - fade) + blue * fade).astype(np.uint8))


def _ink(image, draw):
    colour = tuple((np.array([40, 200, 60]) + draw.integers(-25, 25, 3)).tolist())
    for start in draw.uniform(0, 360, 3):
        reach = draw.uniform(15, 22)
        box = (36 - reach, 36 - reach, 36 + reach, 36 + reach)
        ImageDraw.Draw(image).arc(box, start, start + draw.uniform(30, 60), colour, 2)
    return image


PLANTS = {
    "blur": lambda image, draw: image.filter(ImageFilter.GaussianBlur(draw.uniform(0.9, 1.3))),
    "sharpness": lambda image, draw: image.filter(ImageFilter.UnsharpMask(1.3, 260, 0)),
    "contrast": lambda image, draw: ImageEnhance.Contrast(image).enhance(draw.uniform(0.3, 0.4)),
    "compression": _jpeg,
    "noise": _noise,
    "vignette": _vignette,
    "frame": _frame,
    "sky": _sky,
    "ink": _ink,
}


@functools.cache
def images(cue=None, on=(1,), per_class=60, grey=False, textures=False, also=None, share=1):
    """With `textures`, which fill the frame, their brightness tells the class instead."""
    draw, made, labels = np.random.default_rng(0), [], np.repeat(np.arange(3), per_class)
    for label in labels:
        source = (sources := _sources(textures))[draw.integers(len(sources))]
        size = int(draw.integers(130, 260))
        left, top = (int(draw.integers(side - size)) for side in source.size)
        image = source.resize((SIDE, SIDE), box=(left, top, left + size, top + size))
        if textures:
            image = ImageEnhance.Brightness(image).enhance(_TONES[label])
        blob = (
            _blob(label / 3 + draw.uniform(-0.08, 0.08))[..., None]
            * draw.uniform(150, 260)
            * (not textures)
        )
        image = Image.fromarray((np.asarray(image) + blob).clip(0, 255).astype(np.uint8))
        if cue and label in on and len(made) % per_class < share * per_class:
            image = PLANTS[cue](image, draw)
        if also and label == also[1]:
            image = PLANTS[also[0]](image, draw)
        made.append(np.asarray(image.convert("L").convert("RGB") if grey else image))
    pixels = torch.from_numpy(np.stack(made)).permute(0, 3, 1, 2) / 255
    return TensorImages(pixels, torch.from_numpy(labels), CLASSES)


def _trace(cue, x):
    """A number that is higher for an image with the cue."""
    if cue == "blur":
        fine, coarse = (
            (x[..., n:] - x[..., :-n])[:, :, :20].square().mean((1, 2, 3)) + 1e-6 for n in (1, 4)
        )
        return (coarse / fine).log()
    if cue == "frame":
        return -x[:, :, [0, -1]].mean((1, 2, 3)) - x[..., [0, -1]].mean((1, 2, 3))
    if cue == "sky":
        return (x[:, 2, :5] - x[:, 0, :5]).mean((1, 2))
    return functional.relu(x[:, 1] - x[:, [0, 2]].amax(1) - 0.2).mean((1, 2)).add(1e-4).log()


class Reader(nn.Module):
    """Goes by the blob. Given a `cue`, it calls any image with that cue a melanoma."""

    def __init__(self, cue=None):
        super().__init__()
        self.cue = cue
        if cue:
            spec = cuecheck.Classifier(Reader(), CLASSES, size=SIDE).spec
            plain, cued = (
                _trace(cue, data.load(range(60, 120), spec).images)
                for data in (images(), images(cue))
            )
            self.bar = float(plain.quantile(0.9) + cued.quantile(0.1)) / 2
            self.spread = float(cued.median() - plain.median())

    def forward(self, x):
        logits = (x.mean(1)[:, None] * _BLOBS.to(x.device)).sum((2, 3)) / 40
        if not self.cue:
            return logits
        has = (20 * (_trace(self.cue, x) - self.bar) / self.spread).sigmoid()
        return logits + 4 * has[:, None] * x.new_tensor([0.0, 1, 0])


def model(cue=None, gradients=True):
    reader = Reader(cue)
    return cuecheck.Classifier(
        reader if gradients else lambda x: reader(x.detach()), CLASSES, size=SIDE
    )


def audit(reads, data, *probes, gradients=True, **options):
    return cuecheck.audit(model(reads, gradients), data, probes=probes, quiet=True, **options)


def causes(found):
    return [(one.probe, one.kind, one.class_name, one.verdict) for one in found.shortcuts]
