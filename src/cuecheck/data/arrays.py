"""Pixels that the user's own code has decoded: arrays and tensors, in either layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cuecheck.data import decode
from cuecheck.data.decode import UnreadableError, ValueRange

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3  # of the range, which resizing in floats can overshoot by


class ScaleError(Exception):
    """Every image is on the same scale, so skipping those that show it would hide the fault."""


def as_array(item: object) -> NDArray[Any]:
    """[H, W], or [H, W, C] with 3 or 4 channels."""
    given: Any = item
    if tensor := hasattr(given, "detach"):
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "buif":
        raise UnreadableError(f"a {type(item).__name__}, and not a PIL image, array or tensor")
    values = given
    if values.ndim == 3 and len(values) in _CHANNELS:
        first = tensor or values.shape[2] not in _CHANNELS
        values = np.moveaxis(values, 0, 2) if first else values
    if not values.size or (values.ndim != 2 and values.shape[2:] not in [(n,) for n in _CHANNELS]):
        raise UnreadableError(
            f"an array of shape {given.shape}, where one picture is needed, with 1, 3 or 4 "
            "channels; volumes are not supported"
        )
    return values[..., 0] if values.shape[2:] == (1,) else values


def planes_of(values: NDArray[Any], value_range: ValueRange | None) -> list[Image.Image]:
    """One RGB image where eight bits are exact; otherwise one or three of floats in [0, 1]."""
    if values.dtype.kind == "b" or values.dtype == np.uint8:
        return [decode.upright(Image.fromarray(np.ascontiguousarray(values)))]
    low, high = value_range or (0, _white(values))
    scaled = (values.astype(np.float32) - np.float32(low)) / np.float32(high - low)
    if not np.isfinite(scaled).all():
        raise UnreadableError("NaN or infinite values")
    if scaled.min() < -_ROUNDING or scaled.max() > 1 + _ROUNDING:
        normalised = values.dtype.kind == "f" and -20 < values.min() < 0
        raise ScaleError(
            f"has values from {values.min():.3g} to {values.max():.3g}, outside {low:g} to "
            f"{high:g}. "
            + (
                "It seems to be normalised already. The model normalises its own input, so take "
                "Normalize out, and clamp what a bicubic resize overshoots."
                if normalised
                else "State black and white, as in value_range=(0, 255)."
            )
        )
    scaled = scaled.clip(0, 1)
    if np.abs((levels := (scaled * 255).round()) - scaled * 255).max() < 1e-4:
        return planes_of(levels.astype(np.uint8), None)  # then it is resized as its file would be
    if scaled.ndim == 2:
        return [Image.fromarray(scaled)]
    if scaled.shape[2] == 4:
        scaled = 1 + (scaled[..., :3] - 1) * scaled[..., 3:]
    return [Image.fromarray(np.ascontiguousarray(scaled[..., plane])) for plane in range(3)]


def _white(values: NDArray[Any]) -> int:
    if values.dtype.kind == "f":
        return 1
    if values.dtype.kind == "u" and values.itemsize == 2:
        return 65535
    raise ScaleError(
        f"is of type {values.dtype}, which does not say what white is. Convert it to uint8, or "
        "state black and white, as in value_range=(0, 255)."
    )
