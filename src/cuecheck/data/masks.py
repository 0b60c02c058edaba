"""From a mask file or a box to the pixels that it marks at the model's size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cuecheck.core.errors import InputError, listing
from cuecheck.core.spec import InputSpec, resized
from cuecheck.data import image_files
from cuecheck.data.decoder import Decoder
from cuecheck.data.image_files import UnreadableError

MaskArray = NDArray[np.bool_]

_PLAIN = Decoder()
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_mask(
    path: Path,
    image: Path,
    spec: InputSpec,
    values: Sequence[int],
    is_object: bool = True,
    decoder: Decoder = _PLAIN,
) -> MaskArray:
    """Reads a mask as [H, W], framed as `image` is. `values` are those of --mask-values."""
    stored = image_files.load_image(path, decoder.max_pixels)
    own_turn = image_files.geometry(path, decoder.max_pixels)[1]
    return fitted_mask(path, stored, own_turn, decoder.geometry(image), spec, values, is_object)


def fitted_mask(
    name: object,
    stored: Image.Image,
    own_turn: int,
    image: image_files.Geometry,
    spec: InputSpec,
    values: Sequence[int],
    is_object: bool,
) -> MaskArray:
    mask = Image.fromarray(_marked(name, stored, values, is_object))
    size, turn = image
    if own_turn in _TURNS:
        if stored.format != "TIFF":  # which Pillow turns as it loads
            mask = mask.transpose(_TURNS[own_turn])
    elif turn in _TURNS:
        # A mask without a tag lies as the image's pixels do, unless only upright does it fit.
        turned = mask.transpose(_TURNS[turn])
        mask = turned if _fits(turned.size, size) else mask
    if not _fits(mask.size, size):
        raise UnreadableError(
            f"{mask.height}x{mask.width} pixels, for an image of {size[1]}x{size[0]}"
        )
    return _framed(mask, spec)


def box_mask(
    box: Sequence[float], image: Path, spec: InputSpec, decoder: Decoder = _PLAIN
) -> MaskArray:
    """Draws the box x0, y0, x1, y1, in the upright image's pixels, at the model's size."""
    (width, height), _ = decoder.geometry(image)
    left, top, right, bottom = box
    # Annotators overshoot an edge a little. A box far outside was drawn on another size.
    if right > 1.1 * width + 1 or bottom > 1.1 * height + 1:
        raise UnreadableError(
            f"its box reaches x={right:g}, y={bottom:g}, in an image {width} wide and {height} high"
        )
    marked = np.zeros((height, width), dtype=bool)
    marked[max(round(top), 0) : round(bottom), max(round(left), 0) : round(right)] = True
    return _framed(Image.fromarray(marked), spec)


def _framed(mask: Image.Image, spec: InputSpec) -> MaskArray:
    return resized(mask.convert("L"), spec, Image.Resampling.NEAREST) > 0


def _fits(mask: tuple[int, int], image: tuple[int, int]) -> bool:
    """Whether two sizes have the same aspect ratio, to within the rounding of a resize."""
    return abs(mask[0] * image[1] - mask[1] * image[0]) <= max(*image, *mask)


def _marked(name: object, stored: Image.Image, values: Sequence[int], is_object: bool) -> MaskArray:
    if stored.format == "JPEG":
        bright = np.asarray(np.asarray(stored.convert("RGB")).max(2) >= 128)
        return ~bright if is_object and 0 in values and 255 not in values else bright
    levels = _levels(stored)
    found = np.unique(levels).tolist()
    binary = found in ([0], [1], [255], [65535]) or (len(found) == 2 and found[0] == 0)
    if values and (is_object or not binary):
        return np.isin(levels, values)
    if not binary:
        raise InputError(
            f"{name} has the values {listing(found, 5)}, so which are the object is not known. "
            "Name them with --mask-values: 1,3 for a trimap with its border, or 128-255 for a "
            "mask with soft edges."
        )
    return np.asarray(levels != 0)


def _levels(stored: Image.Image) -> NDArray[Any]:
    """One number a pixel: its grey, its palette index, or its opacity in a cut-out."""
    if stored.mode in ("RGBA", "LA"):
        alpha = np.asarray(stored.getchannel("A"))
        if alpha.min() < 255:
            return alpha
    if len(stored.getbands()) == 1:
        return np.asarray(stored.convert("L") if stored.mode == "1" else stored)
    colours = np.asarray(stored.convert("RGB")).astype(np.int32)
    grey = (colours == colours[..., :1]).all()
    return colours[..., 0] if grey else colours @ np.array([65536, 256, 1])
