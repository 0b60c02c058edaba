"""Opens and decodes image files with Pillow, at their full depth."""

import io
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from cuecheck.core.spec import InputSpec, framed_pixels

MOST_PIXELS = 178_956_970  # Pillow's own limit
_FORMATS = {"JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"}
_READABLE = "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm jp2 j2k jpx avif"
# Listed so that they are reported as unreadable, instead of being left out in silence.
_UNSUPPORTED = "heic heif dcm dicom svs ndpi mrxs nii jxl exr cr2 cr3 nef arw dng"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_READABLE} {_UNSUPPORTED}".split())
_OWN_DECODER = "which needs your own decoder, given as --loader"
_SIGNATURES = {  # by offset and bytes
    (128, b"DICM"): f"a DICOM file, {_OWN_DECODER}",
    (4, b"ftyphei"): f"a HEIC file, {_OWN_DECODER}",
    (4, b"ftypmif1"): f"a HEIC file, {_OWN_DECODER}",
    (1, b"NUMPY"): f"a NumPy array, {_OWN_DECODER}",
    (344, b"n+1\0"): "a NIfTI volume, where one picture is needed",
    (0, b"version https://git-lfs"): "a Git LFS pointer, whose image has not been pulled",
}
_HEADER_FIRST = 2**24  # bytes, above which a file must pass by its header before it is read
_BITS, _PHOTOMETRIC, _PLANAR = 258, 262, 284  # TIFF tags

ValueRange = tuple[float, float]
Geometry = tuple[tuple[int, int], int]  # upright (width, height), and the EXIF turn to it

_LOCK = threading.Lock()
_USERS: list[tuple[Any, bool]] = []  # the caller's own values, once for each decode under way

_WHITE = 65535
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnreadableError(Exception):
    """An image cannot be decoded. The message gives the cause, to follow the file's name."""


def reduce_to_draft(image: Image.Image) -> tuple[int, int]:
    """Makes a JPEG decode small, which still checks every byte. Returns its full, upright size."""
    size, _ = geometry_of(image)
    image.draft(None, (1, 1))
    return size


def as_floats(levels: NDArray[Any]) -> NDArray[np.float32]:
    """Converts bytes or grey floats to [H, W, 3] floats in [0, 1]."""
    if levels.dtype == np.uint8:
        return np.asarray(np.divide(levels, 255, dtype=np.float32))
    values = levels.astype(np.float32).clip(0, 1)
    return np.repeat(values[..., None], 3, axis=2) if levels.ndim == 2 else values


def load_image(path: Path, max_pixels: int = MOST_PIXELS) -> Image.Image:
    """Decodes a file in its own colour mode. EXIF orientation is applied only to a TIFF."""
    image = open_image(content_of(path, max_pixels), max_pixels)
    try:
        with strict_pillow(max_pixels):
            image.load()
    except Exception as error:
        raise damaged(error, max_pixels) from error
    return image


def geometry(path: Path, max_pixels: int = MOST_PIXELS) -> Geometry:
    return geometry_of(open_image(content_of(path, max_pixels), max_pixels))


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if isinstance(tag, int) else 1


def frame(image: Image.Image, spec: InputSpec) -> NDArray[np.float32]:
    return as_floats(framed_pixels(image, spec))


def size_of(path: Path) -> int:
    """Returns a file's size in bytes, and raises `UnreadableError` if it is missing or empty."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise _unopened(error) from error
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableError("not a file")
    if not status.st_size:
        raise UnreadableError("empty file")
    return status.st_size


def content_of(path: Path, max_pixels: int = MOST_PIXELS) -> bytes:
    large = size_of(path) > _HEADER_FIRST
    try:
        with path.open("rb") as file:
            if large:
                _identified(file, max_pixels)
                file.seek(0)
            return file.read()
    except OSError as error:
        raise _unopened(error) from error


def _unopened(error: Exception) -> UnreadableError:
    if isinstance(error, FileNotFoundError):
        return UnreadableError("no such file")
    return UnreadableError(str(getattr(error, "strerror", error)).lower())


def open_image(content: bytes, max_pixels: int = MOST_PIXELS) -> Image.Image:
    """Opens an image from its file's bytes, and reads only the header."""
    return _identified(io.BytesIO(content), max_pixels)


def _identified(file: BinaryIO, max_pixels: int) -> Image.Image:
    Image.init()
    try:
        with strict_pillow(max_pixels):
            image = Image.open(file, formats=sorted(_FORMATS & Image.OPEN.keys()))
            pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    except UnidentifiedImageError as error:
        file.seek(0)
        start = file.read(512)
        known = (what for (at, mark), what in _SIGNATURES.items() if start.startswith(mark, at))
        other = "not a JPEG, PNG, WebP, TIFF, BMP or GIF image of a kind that Pillow reads"
        raise UnreadableError(next(known, other)) from error
    except Exception as error:
        raise damaged(error, max_pixels) from error
    check_pixels(image.size, max_pixels)
    if pages > 1:
        raise UnreadableError(
            f"a stack of {pages} pages, where one picture is needed; volumes and whole slides "
            "are not supported"
        )
    return image


def check_pixels(size: tuple[int, int], max_pixels: int) -> None:
    if size[0] * size[1] > max_pixels:
        raise _too_large(f"{size[0] * size[1]:,} pixels,", max_pixels)


def _too_large(count: str, max_pixels: int) -> UnreadableError:
    return UnreadableError(f"{count} over the limit of {max_pixels:,}, which --max-pixels raises")


def geometry_of(image: Image.Image) -> Geometry:
    try:
        with strict_pillow(0):
            turn = _orientation(image)
    except Exception as error:  # a PNG is read to its end in search of the tag
        raise damaged(error) from error
    # Pillow gives a TIFF's size upright already.
    sideways = image.format != "TIFF" and turn in (5, 6, 7, 8)
    return ((image.height, image.width) if sideways else image.size), turn


def upright(
    image: Image.Image, value_range: ValueRange | None = None, max_pixels: int = MOST_PIXELS
) -> Image.Image:
    """Applies EXIF orientation. Returns RGB, or floats in [0, 1] for grey deeper than 8 bits."""
    deep, tags = image.mode == "F" or image.mode.startswith("I"), getattr(image, "tag_v2", {})
    try:
        with strict_pillow(max_pixels):
            image.load()
            if _orientation(image) != 1:
                image = ImageOps.exif_transpose(image)
    except Exception as error:  # decoders raise many kinds on damaged files
        raise damaged(error, max_pixels) from error
    if deep:
        white = 1 if image.mode == "F" else 4095 if tags.get(_BITS) == (12,) else 65535
        grey = scaled(np.asarray(image).astype(np.float32), *(value_range or (0, white)))
        # Pillow inverts only the shallow TIFFs in which zero is white.
        return Image.fromarray(1 - grey if tags.get(_PHOTOMETRIC) == 0 else grey)
    try:
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError as error:
        raise UnreadableError(f"colour mode {image.mode} is not supported") from error


def scaled(values: NDArray[np.float32], black: float, white: float) -> NDArray[np.float32]:
    if not np.isfinite(values).all():
        raise UnreadableError("NaN or infinite values")
    if values.min() < black or values.max() > white:
        raise UnreadableError(
            f"values from {values.min():g} to {values.max():g}, outside {black:g} to {white:g}; "
            "--value-range states black and white"
        )
    return (values - np.float32(black)) / np.float32(white - black)


def damaged(error: Exception, max_pixels: int = MOST_PIXELS) -> UnreadableError:
    if isinstance(error, Image.DecompressionBombError):
        return _too_large("its pixels are far", max_pixels)
    if "truncated" in str(error).lower():
        return UnreadableError("truncated file")
    return UnreadableError(f"damaged file: {error}")


@contextmanager
def strict_pillow(max_pixels: int) -> Iterator[None]:
    """Makes Pillow refuse truncated files while we decode, whatever the caller has set."""
    with _LOCK:
        theirs = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        _USERS.append(_USERS[0] if _USERS else theirs)
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        with _LOCK:
            theirs = _USERS.pop()
            if not _USERS:
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = theirs


def is_deep_colour(image: Image.Image) -> bool:
    """Whether an image has colour deeper than 8 bits. Ask before Pillow loads it and drops them."""
    if len(image.getbands()) < 2 or not getattr(image, "tile", None):
        return False
    bits = getattr(image, "tag_v2", {}).get(_BITS, (8,))
    return max(bits) > 8 or bool(re.search(";16[BLN]", _raw_mode(image))) or _ppm_white(image) > 255


def stated_depth(image: Image.Image, content: bytes) -> tuple[int, bool]:
    """Reads from a JPEG 2000 or AVIF header how many bits it has, and whether they are signed."""
    if image.format == "AVIF":
        flags = content[content.find(b"av1C") + 6 :][:1] or b"\0"
        return {0x40: 10, 0x60: 12}.get(flags[0] & 0x60, 8), False
    size = content[content.find(b"\xff\x4f\xff\x51") + 42 :][:1] or b"\0"  # in the SIZ marker
    return (size[0] & 0x7F) + 1, size[0] > 0x7F


def deep_colour_planes(
    content: bytes, value_range: ValueRange | None, max_pixels: int
) -> list[Image.Image]:
    """Decodes 16-bit colour into upright red, green and blue planes of floats in [0, 1]."""
    image = open_image(content, max_pixels)
    white = _ppm_white(image) or _WHITE
    try:
        with strict_pillow(max_pixels):
            values = _deep_values(image, content, max_pixels).astype(np.float32)
    except UnreadableError:
        raise
    except Exception as error:  # decoders raise many kinds on damaged files
        raise damaged(error, max_pixels) from error
    colour = scaled(values[..., :3], *(value_range or (0, white)))
    if values.shape[2] == 4:
        alpha = values[..., 3:]  # which may be on the colours' scale, or fill its bits
        opaque = value_range[1] if value_range and alpha.max() <= value_range[1] else white
        colour = 1 + (colour - 1) * alpha / np.float32(opaque)
    return [Image.fromarray(np.ascontiguousarray(colour[..., plane])) for plane in range(3)]


def _decoder_arguments(image: Any) -> tuple[Any, ...]:
    """Returns the arguments of Pillow's decoder, of which the first is usually the raw mode."""
    given = image.tile[0].args
    return given if isinstance(given, tuple) and given else (given,)


def _raw_mode(image: Image.Image) -> str:
    return str(_decoder_arguments(image)[0])


def _ppm_white(image: Any) -> int:
    """Returns the white that a binary PPM states if that is not 255, and otherwise 0."""
    return int(_decoder_arguments(image)[-1]) if image.tile[0].codec_name == "ppm" else 0


def _deep_values(image: Any, content: bytes, max_pixels: int) -> NDArray[Any]:
    if _ppm_white(image):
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
    low = _read_as(open_image(content, max_pixels), mode[:-1] + _OTHER_ORDER[mode[-1]])
    return 256 * _read_as(image, mode) + low


def _read_as(image: Any, mode: str) -> NDArray[np.uint16]:
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in image.tile
    ]
    image.load()
    return np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
