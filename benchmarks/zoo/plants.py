"""Cues as they really occur: no two images get the same one.

They are drawn with Pillow alone, and share no code with the edits that Cuecheck tests with.
"""

import io
import math

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

_FINE = 3  # marks are drawn larger, for smooth edges


def _mark(paint):
    """Makes a plant of `paint(pen, side, draw)`, which may return how to turn what it drew."""

    def plant(image, draw):
        side = image.height * _FINE
        layer = Image.new("RGBA", (side, side))
        turn = paint(ImageDraw.Draw(layer), side, draw) or 0
        layer = layer.rotate(turn, Image.Resampling.BILINEAR).reduce(_FINE)
        return Image.alpha_composite(image.convert("RGBA"), layer).convert("RGB")

    return plant


def _shade(draw, colour, spread, opacity=255):
    return (*np.clip(colour + draw.uniform(-spread, spread, 3), 0, 255).astype(int), int(opacity))


def _grey(draw, least, most):
    return (int(draw.uniform(least, most)),) * 3


@_mark
def ruler(pen, side, draw):
    length, depth = side * draw.uniform(0.4, 0.85), side * draw.uniform(0.07, 0.11)
    left, top = draw.uniform(0, side - length), side - depth - side * draw.uniform(0, 0.03)
    pen.rectangle((left, top, left + length, top + depth), _grey(draw, 195, 255))
    ink = _grey(draw, 0, 60)
    for n, x in enumerate(np.arange(left + 4, left + length, side * draw.uniform(0.025, 0.04))):
        pen.line((x, top, x, top + depth * (0.8 if n % 5 == 0 else 0.5)), ink, side // 130)
    return 90 * draw.integers(4) + draw.uniform(-3, 3)


@_mark
def tag(pen, side, draw):
    words = draw.choice(["PORTABLE", "AP ERECT", "SUPINE", "L PA", "R MOBILE", "ICU 4", "WARD 12"])
    font = ImageFont.load_default(side * draw.uniform(0.07, 0.1))
    right, low = draw.random() < 0.5, draw.random() < 0.25
    x, y = side * draw.uniform(0.01, 0.06), side * draw.uniform(0.01, 0.04)
    place = (side - x if right else x, side - y if low else y)
    style = {"font": font, "anchor": "lr"[int(right)] + "tb"[int(low)], "stroke_width": 1}
    if draw.random() < 0.6:
        box = np.add(pen.textbbox(place, words, **style), (-5, -5, 5, 5))
        pen.rectangle(box.tolist(), _grey(draw, 0, 40))
    pen.text(place, words, _grey(draw, 215, 255), **style)


@_mark
def ink(pen, side, draw):
    """A surgical marker's strokes around the middle."""
    colour = _shade(draw, (95, 40, 150), 25, draw.uniform(190, 250))
    radius, middle = side * draw.uniform(0.2, 0.36), side * draw.uniform(0.44, 0.56, 2)
    for start in draw.uniform(0, 2 * math.pi, draw.integers(3, 7)):
        angles = start + np.linspace(0, draw.uniform(0.2, 0.7), 8)
        radii = radius * (1 + draw.normal(0, 0.015, 8).cumsum())
        points = middle + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        pen.line(points.flatten().tolist(), colour, int(side * draw.uniform(0.018, 0.035)), "curve")


@_mark
def sticker(pen, side, draw):
    """A coloured disc, as on some clinics' photographs of skin."""
    colours = [(40, 110, 220), (250, 215, 40), (50, 190, 90)]
    radius, (x, y) = side * draw.uniform(0.08, 0.14), side * draw.uniform(0.12, 0.88, 2)
    box = x - radius, y - radius, x + radius, y + radius
    pen.ellipse(box, _shade(draw, colours[draw.integers(3)], 20))


@_mark
def arrows(pen, side, draw):
    """As in a figure from an article."""
    colour = _grey(draw, 235, 255)
    for angle in draw.uniform(0, 2 * math.pi, draw.integers(2, 4)):
        along = np.array([math.cos(angle), math.sin(angle)])
        across, tip = along[::-1] * (1, -1), side * (0.5 + draw.uniform(0.08, 0.2) * along)
        neck, tail = tip + 0.06 * side * along, tip + side * draw.uniform(0.14, 0.22) * along
        pen.line([*neck, *tail], colour, int(side * draw.uniform(0.015, 0.025)))
        pen.polygon(
            [*tip, *(neck + 0.035 * side * across), *(neck - 0.035 * side * across)], colour
        )


@_mark
def date(pen, side, draw):
    """A camera's orange date."""
    words = f"{draw.integers(1, 29):02} {draw.integers(1, 13):02} '{draw.integers(0, 20):02}"
    font = ImageFont.load_default(side * draw.uniform(0.08, 0.11))
    place = (side * draw.uniform(0.88, 0.97, 2)).tolist()
    pen.text(place, words, _shade(draw, (250, 140, 30), 20), font, "rb", stroke_width=2)


@_mark
def frame(pen, side, draw):
    left, top, right, bottom = side * (draw.uniform(0.02, 0.06) + draw.uniform(0, 0.015, 4))
    pen.rectangle((0, 0, side, side), _grey(draw, 0, 25))
    box = left, top, side - right, side - bottom
    pen.rounded_rectangle(box, side * draw.uniform(0, 0.1), (0, 0, 0, 0))


def _on_floats(change):
    def plant(image, draw):
        pixels = change(np.asarray(image, np.float32) / 255, draw)
        return Image.fromarray((255 * pixels).round().clip(0, 255).astype(np.uint8))

    return plant


@_on_floats
def vignette(pixels, draw):
    y, x = np.mgrid[: len(pixels), : len(pixels)] / len(pixels) - draw.uniform(
        0.46, 0.54, (2, 1, 1)
    )
    fall = (np.hypot(y, x) / 0.7).clip(0, 1) ** draw.uniform(2, 3.5)
    return pixels * (1 - draw.uniform(0.65, 0.95) * fall)[..., None]


@_on_floats
def noise(pixels, draw):
    grey = np.ptp(pixels, axis=2).max() < 0.02
    return pixels + draw.normal(0, draw.uniform(0.03, 0.06), (*pixels.shape[:2], 1 if grey else 3))


@_on_floats
def cast(pixels, draw):
    """Tungsten light under a daylight white balance."""
    return pixels * (1 + draw.uniform(0.6, 1.2) * np.array([0.15, -0.02, -0.3]))


def blur(image, draw):
    return image.filter(ImageFilter.GaussianBlur(draw.uniform(0.7, 1.3) * image.height / 128))


def sharpening(image, draw):
    return image.filter(ImageFilter.UnsharpMask(draw.uniform(1, 2), int(draw.uniform(150, 280)), 0))


def contrast(image, draw):
    return ImageEnhance.Contrast(image).enhance(draw.uniform(0.4, 0.62))


def jpeg(image, draw):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(draw.integers(12, 28)))
    return Image.open(file).convert("RGB")


_MARK = ("artefacts", "border")
# Each plant, and the causes that name it rightly, as a probe or as `capture:KIND`.
PLANTS = {
    "ruler": (ruler, _MARK),
    "tag": (tag, _MARK),
    "date": (date, _MARK),
    "frame": (frame, _MARK),
    "ink": (ink, ("artefacts",)),
    "sticker": (sticker, ("artefacts",)),
    "arrows": (arrows, ("artefacts",)),
    "vignette": (vignette, ("capture:vignette",)),
    "blur": (blur, ("capture:blur",)),
    "sharpening": (sharpening, ("capture:sharpness",)),
    "noise": (noise, ("capture:noise",)),
    "jpeg": (jpeg, ("capture:compression",)),
    "contrast": (contrast, ("capture:contrast",)),
    "cast": (cast, ("colour",)),
}
COLOURED = ("ink", "sticker", "date", "cast")  # which an X-ray never has
