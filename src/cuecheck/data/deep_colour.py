"""Colour of 16 bits a channel, of which Pillow by itself keeps only the top eight."""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cuecheck.data import decode
from cuecheck.data.decode import UnreadableError, ValueRange
from cuecheck.data.guards import strictly

_WHITE = 65535
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_BITS, _PLANAR = 258, 284  # TIFF tags


def is_deep(image: Image.Image) -> bool:
    """False once it is loaded, since the lower bits are then gone."""
    if len(image.getbands()) < 2 or not getattr(image, "tile", None):
        return False
    bits = getattr(image, "tag_v2", {}).get(_BITS, (8,))
    return max(bits) > 8 or bool(re.search(";16[BLN]", _raw_mode(image))) or _most(image) > 255


def stated_depth(image: Image.Image, content: bytes) -> tuple[int, bool]:
    """The bits of a JPEG 2000 or AVIF file, which Pillow does not tell, and if they are signed."""
    if image.format == "AVIF":
        flags = content[content.find(b"av1C") + 6 :][:1] or b"\0"
        return {0x40: 10, 0x60: 12}.get(flags[0] & 0x60, 8), False
    size = content[content.find(b"\xff\x4f\xff\x51") + 42 :][:1] or b"\0"  # in the SIZ marker
    return (size[0] & 0x7F) + 1, size[0] > 0x7F


def planes_of(content: bytes, value_range: ValueRange | None, max_pixels: int) -> list[Image.Image]:
    """Red, green and blue, upright, as floats in [0, 1]."""
    image = decode.opened(content, max_pixels)
    white = _most(image) or _WHITE
    try:
        with strictly(max_pixels):
            values = _values(image, content, max_pixels).astype(np.float32)
    except UnreadableError:
        raise
    except Exception as error:  # decoders raise many kinds on damaged files
        raise decode.damaged(error, max_pixels) from error
    colour = decode.scaled(values[..., :3], *(value_range or (0, white)))
    if values.shape[2] == 4:
        alpha = values[..., 3:]  # which may be on the colours' scale, or fill its bits
        opaque = value_range[1] if value_range and alpha.max() <= value_range[1] else white
        colour = 1 + (colour - 1) * alpha / np.float32(opaque)
    return [Image.fromarray(np.ascontiguousarray(colour[..., plane])) for plane in range(3)]


def _arguments(image: Any) -> tuple[Any, ...]:
    """Those of its decoder, of which the first is usually the raw mode."""
    given = image.tile[0].args
    return given if isinstance(given, tuple) and given else (given,)


def _raw_mode(image: Image.Image) -> str:
    return str(_arguments(image)[0])


def _most(image: Any) -> int:
    """The white that a binary PPM states, if that is not 255."""
    return int(_arguments(image)[-1]) if image.tile[0].codec_name == "ppm" else 0


def _values(image: Any, content: bytes, max_pixels: int) -> NDArray[Any]:
    if _most(image):
        shape = image.height, image.width, 3
        count, offset = int(np.prod(shape)), image.tile[0].offset
        return np.frombuffer(content, ">u2", count, offset).reshape(shape)
    mode = _raw_mode(image)
    if mode == "LA;16B":  # its four bytes are read as they lie
        both = _read_as(image, "RGBA")
        return 256 * both[..., [0, 0, 0, 2]] + both[..., [1, 1, 1, 3]]
    apart = getattr(image, "tag_v2", {}).get(_PLANAR) == 2
    if apart or not re.fullmatch("RGB[AX]?;16[BLN]", mode):
        raise UnreadableError(
            "16-bit colour in separate planes, as CMYK or premultiplied, which needs your own "
            "decoder, given as --loader"
        )
    # In the other byte order, the bits that Pillow keeps are the lower eight.
    low = _read_as(decode.opened(content, max_pixels), mode[:-1] + _OTHER_ORDER[mode[-1]])
    return 256 * _read_as(image, mode) + low


def _read_as(image: Any, mode: str) -> NDArray[np.uint16]:
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in image.tile
    ]
    image.load()
    return np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
