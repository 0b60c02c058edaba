"""Pictures that can be embedded in a page, and the geometry of its line charts."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from cuecheck.core.files import Arrays
from cuecheck.report.numbers import Titles

_DROPPED, _KEPT = (22, 32, 48), (255, 214, 102)
_MORE, _LESS = (255, 226, 90), (10, 35, 120)  # light and dark, so that they differ in grey too
_LARGEST = 256

LEFT, RIGHT, TOP, BOTTOM = 44, 308, 10, 150
_MOST_POINTS = 300


def numbered(arrays: dict[str, NDArray[Any]], number: object) -> dict[str, NDArray[Any]]:
    """The arrays of one item, from an exhibit whose keys are `NUMBER:NAME`."""
    prefix = f"{number}:"
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def picture(pixels: NDArray[np.uint8], quality: int = 88) -> str:
    """Encodes [H, W, 3] as a data URI: exactly when small, and otherwise as a JPEG."""
    image = Image.fromarray(pixels)
    if max(image.size) <= 64:
        return _uri(image, "png")
    image.thumbnail((_LARGEST, _LARGEST))
    return _uri(image, "jpeg", quality=quality)


def mask_picture(mask: NDArray[np.bool_]) -> str:
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([*_DROPPED, *_KEPT])
    return _uri(image, "png")


def heat_picture(pixels: NDArray[np.uint8], heat: NDArray[Any], patch: int, step: int) -> str:
    """A grey copy of the image, tinted at each patch's centre by its `heat`, from -1 to 1."""
    cells, start = heat.repeat(step, 0).repeat(step, 1), (patch - step + 1) // 2
    spread = np.zeros((*pixels.shape[:2], 1))
    spread[start : start + cells.shape[0], start : start + cells.shape[1], 0] = cells
    return _tinted(95 + 0.3 * pixels.mean(2, keepdims=True), 0.9 * spread)


def signed_picture(values: NDArray[Any]) -> str:
    """Draws values [H, W] from -1 to 1, as dark blue to yellow."""
    return _tinted(np.array(135.0), values[..., None])


def _tinted(grey: NDArray[Any], values: NDArray[Any]) -> str:
    tinted = grey + np.abs(values) * (np.where(values > 0, _MORE, _LESS) - grey)
    return picture(tinted.round().astype(np.uint8))


def boxed_picture(pixels: NDArray[np.uint8], place: Sequence[int], size: Sequence[int]) -> str:
    """Draws an image with a box outlined in black and yellow, which shows on any colour."""
    zoom = max(128 // max(pixels.shape), 1)
    image = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    (top, left), (height, width) = np.multiply(place, zoom), np.multiply(size, zoom)
    line = max(max(image.size) // 100, 1)
    for out, colour in ((2 * line, _DROPPED), (line, _KEPT)):
        corners = left - out, top - out, left + width - 1 + out, top + height - 1 + out
        ImageDraw.Draw(image).rectangle([int(at) for at in corners], outline=colour, width=line)
    return picture(np.asarray(image))


def stamp_picture(rgba: NDArray[np.uint8]) -> str:
    """Draws a stamp [h, w, 4] in the middle of a chequered square."""
    side = max(rgba.shape[:2]) + 2
    zoom = max(128 // side, 1)
    squares = np.indices((side * zoom,) * 2) // max(side * zoom // 16, 1)
    page = Image.fromarray(np.where(squares.sum(0) % 2, 170, 200).astype(np.uint8)).convert("RGB")
    stamp = Image.fromarray(rgba.repeat(zoom, 0).repeat(zoom, 1))
    page.paste(stamp, ((page.width - stamp.width) // 2, (page.height - stamp.height) // 2), stamp)
    return picture(np.asarray(page))


def density_picture(density: NDArray[Any]) -> str:
    """Draws a density, white where it is zero and darkest at its highest."""
    share = density[..., None] / max(density.max(), 1e-12)
    return picture((255 + share * (np.array(_DROPPED) - 255)).round().astype(np.uint8))


def _uri(image: Image.Image, kind: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    line: str
    band: str  # mean ± one standard deviation over trials; empty for one trial
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    breaks: list[float]


def line_chart(
    title: str, x_label: str, trials: NDArray[Any], breaks: list[int] | None = None
) -> Chart:
    """Lays out the mean of `trials` [trials, steps]. `breaks` are the steps where stages end."""
    count = trials.shape[1]
    steps = np.unique(np.linspace(0, count - 1, _MOST_POINTS).round().astype(int))
    mean = trials.mean(0)[steps]
    spread = trials.std(0, ddof=1)[steps] if len(trials) > 1 else np.zeros_like(mean)
    levels = _ticks(max(float((mean + spread).max()), 1e-6))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / int(count), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * max(value, 0) / levels[-1], 1)

    def points(values: NDArray[Any]) -> list[str]:
        return [f"{x(int(s) + 1)},{y(float(v))}" for s, v in zip(steps, values, strict=True)]

    band = points(mean + spread) + points(mean - spread)[::-1] if len(trials) > 1 else []
    return Chart(
        title=title,
        x_label=x_label,
        line=" ".join(points(mean)),
        band=" ".join(band),
        x_ticks=[(x(t), f"{t:,.0f}") for t in _ticks(count) if t <= count and t == int(t)],
        y_ticks=[(y(level), f"{level:.3g}") for level in levels],
        breaks=[x(step) for step in breaks or ()],
    )


def _ticks(top: float) -> list[float]:
    """Round numbers from zero to at least `top`."""
    decade = 10.0 ** math.floor(math.log10(top / 4))
    step = next(size * decade for size in (1, 2, 5, 10) if size * decade * 5 >= top)
    return [index * step for index in range(math.ceil(top / step) + 1)]


def example_cells(shown: Arrays, titles: Titles) -> list[list[dict[str, Any]]]:
    """For a gallery: a row for each image, with its picture and answer under each edit."""
    return [
        [
            {
                "condition": condition,
                "picture": picture(shown["images"][column, row]),
                "label": titles[label],
                "answer": titles[answer := str(shown["answers"][column, row])],
                "right": answer == label,
                "origin": str(shown["origins"][row]) if "origins" in shown else "",
            }
            for column, condition in enumerate(shown["conditions"].tolist())
        ]
        for row, label in enumerate(shown["labels"].tolist())
    ]
