"""ImageNet-W's watermark (Li et al., 2023), at any size."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from cuecheck.core.errors import InputError, brief
from cuecheck.data.batch import Batch
from cuecheck.interventions.base import generators

Ink = NDArray[np.float32]  # [H, W] opacity of white

TEXT = "捷径捷径捷径"
STAND_IN = "stand-in strokes"
HOW_TO_GET_THE_FONT = (
    "Install Noto Serif CJK (on Debian or Ubuntu: apt install fonts-noto-cjk), or name a font "
    "with Chinese glyphs: --set watermark.font=FILE."
)

_TEXTS_A_SIZE = 32
_OPACITY = 128 / 255
_FONT_SIZES = {224: 36, 384: 62, 512: 82, 518: 84}
# Regular, whatever else is installed, so that two machines draw the same ink.
_FONT_FILES = (
    "NotoSerifCJK-Regular.ttc",
    "NotoSerifCJKsc-Regular.otf",
    "NotoSerifSC-Regular.otf",
    "NotoSerifCJK.ttc",
)
_FONT_FOLDERS = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.local/share/fonts",
    "~/.fonts",
    "/Library/Fonts",
    "~/Library/Fonts",
    "$WINDIR/Fonts",
    "$LOCALAPPDATA/Microsoft/Windows/Fonts",
)


def system_font() -> Path | None:
    folders = [Path(os.path.expandvars(folder)).expanduser() for folder in _FONT_FOLDERS]
    found = (file for name in _FONT_FILES for f in folders for file in sorted(f.rglob(name)))
    return next(found, None)


def watermark_ink(shape: tuple[int, int], font: Path | None = None) -> tuple[Ink, str]:
    """The ink, and the name of the font that drew it, or `STAND_IN`."""
    height, width = shape
    side = min(height, width)
    size = _FONT_SIZES.get(side, int(side / 6.22))
    origin = 0.01 * width, 0.4 * height
    file = font or system_font()
    if file is None:
        layer, name = _strokes(shape, size, origin, [0, 1] * 3), STAND_IN
    else:
        face = _face(file, size)
        layer, name = Image.new("L", (width, height)), " ".join(filter(None, face.getname()))
        ImageDraw.Draw(layer).text(origin, TEXT, fill=255, font=face)
    return np.asarray(layer, dtype=np.float32) * np.float32(_OPACITY / 255), name


def random_texts(shape: tuple[int, int], font: Path | None = None) -> NDArray[np.uint8]:
    """[texts, h, W]: lines of eight random characters, at sizes of 32 to 52 for 224 px."""
    draw, file = np.random.default_rng(0), font or system_font()
    sizes = [max(round(size * min(shape) / 224), 1) for size in range(32, 53, 4)]
    strip = round(1.5 * max(sizes)), shape[1]
    face = file and _face(file, sizes[0])
    texts = []
    for size in sizes:
        sized = face and face.font_variant(size=size)
        for _ in range(_TEXTS_A_SIZE):
            codes = draw.integers(0x4E00, 0xA000, 8).tolist()
            layer = Image.new("L", strip[::-1]) if sized else _strokes(strip, size, (0, 0), codes)
            if sized:
                ImageDraw.Draw(layer).text((0, 0), "".join(map(chr, codes)), fill=255, font=sized)
            texts.append(np.asarray(layer))
    return np.stack(texts)


def _face(file: Path, size: int) -> ImageFont.FreeTypeFont:
    """A collection's Simplified Chinese face, else its first."""
    try:
        faces = list(_faces(file, size))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file} cannot be read as a font ({brief(error)}). {HOW_TO_GET_THE_FONT}"
        ) from error
    chinese = [face for face in faces if (face.getname()[0] or "").endswith(" SC")]
    face = min(chinese or faces, key=lambda face: face.getname()[1] != "Regular")
    large = face.font_variant(size=32)
    # A font draws every character that it lacks alike.
    if len({_drawn(large, character) for character in "捷径\uffff"}) < 3:
        raise InputError(f"{file} has no glyphs for {TEXT[:2]}. {HOW_TO_GET_THE_FONT}")
    return face


def _faces(file: Path, size: int) -> Iterator[ImageFont.FreeTypeFont]:
    with file.open("rb") as opened:  # Pillow would look for a missing file's name elsewhere
        header = opened.read(12)
    count = int.from_bytes(header[8:]) if header.startswith(b"ttcf") else 1
    for index in range(min(max(count, 1), 64)):
        yield ImageFont.FreeTypeFont(file, size, index)


def _drawn(face: ImageFont.FreeTypeFont, character: str) -> bytes:
    sheet = Image.new("L", (64, 64))
    ImageDraw.Draw(sheet).text((0, 0), character, fill=255, font=face)
    return sheet.tobytes()


def _strokes(
    shape: tuple[int, int], size: int, origin: tuple[float, float], codes: list[int]
) -> Image.Image:
    """A made-up character for each code, where the font's would stand."""
    fine = max(4, 96 // size)  # drawn larger, for smooth edges
    layer = Image.new("L", (shape[1] * fine, shape[0] * fine))
    pen, em = ImageDraw.Draw(layer), size * fine
    for place, code in enumerate(codes):
        corner = np.array([origin[0] * fine + place * em, origin[1] * fine + 0.27 * em])
        for start, end, weight in _glyph(np.random.default_rng(code)):
            ends = [tuple((corner + em * np.array(point)).tolist()) for point in (start, end)]
            pen.line(ends, fill=255, width=round(weight * em))
    return layer.resize((shape[1], shape[0]), Image.Resampling.BOX)


Stroke = tuple[tuple[float, float], tuple[float, float], float]


def _glyph(draw: np.random.Generator) -> Iterator[Stroke]:
    """A narrow radical beside a wider body: thin bars, thicker stems, and a few slants."""
    for left, right, bars in ((0.04, 0.34, (0.3, 0.6)), (0.4, 0.96, (0.15, 0.32, 0.5, 0.68, 0.85))):
        for y in bars:
            yield (left + draw.uniform(0, 0.1), y), (right - draw.uniform(0, 0.1), y), 0.035
        x = (left + right) / 2 + draw.uniform(-0.05, 0.05)
        yield (x, 0.04), (x, 0.95), 0.065
        y = draw.uniform(0.1, 0.6)
        yield (x, y), (left, y + 0.3), 0.05
        yield (x, y + 0.1), (right, y + 0.35), 0.05


@dataclass(frozen=True)
class Watermark:
    """`shuffled` scatters the ink within each of its rows, anew for every image."""

    cue: ClassVar[str] = "watermark"
    ink: Ink
    shuffled: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = np.flatnonzero(self.ink.any(1))
        band = slice(rows[0], rows[-1] + 1)
        ink = self.ink[None, band]
        if self.shuffled:
            ink = np.stack([draw.permuted(ink[0], axis=1) for draw in generators(seeds)])
        images = batch.images.clone()
        images[:, :, band].lerp_(images.new_ones(()), torch.from_numpy(ink)[:, None].to(images))
        return batch.with_images(images)
