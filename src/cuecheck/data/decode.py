"""From an image file to pixels at the model's size."""

import hashlib
import io
import stat
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cuecheck.core.framing import levels as levels
from cuecheck.core.spec import InputSpec
from cuecheck.data.guards import strictly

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
_BITS, _PHOTOMETRIC = 258, 262  # TIFF tags

ValueRange = tuple[float, float]
Geometry = tuple[tuple[int, int], int]  # upright (width, height), and the EXIF turn to it


class UnreadableError(Exception):
    """Says why, in words that can follow a file's name."""


def survey(path: Path) -> tuple[str, int, int]:
    """Prove that the whole file decodes. Returns its hash, and its upright height and width."""
    image = opened(content := content_of(path))
    width, height = drafted(image)
    upright(image)
    return digest_of(content), height, width


def drafted(image: Image.Image) -> tuple[int, int]:
    """Returns the full size, upright. A reduced JPEG still reads every byte, far more cheaply."""
    size, _ = geometry_of(image)
    image.draft(None, (1, 1))
    return size


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def as_floats(levels: NDArray[Any]) -> NDArray[np.float32]:
    """[H, W, 3] in [0, 1]."""
    if levels.dtype == np.uint8:
        return np.asarray(np.divide(levels, 255, dtype=np.float32))
    values = levels.astype(np.float32).clip(0, 1)
    return np.repeat(values[..., None], 3, axis=2) if levels.ndim == 2 else values


def loaded(path: Path, max_pixels: int = MOST_PIXELS) -> Image.Image:
    """Decoded in its own mode, and, unless it is a TIFF, not yet turned."""
    image = opened(content_of(path, max_pixels), max_pixels)
    try:
        with strictly(max_pixels):
            image.load()
    except Exception as error:
        raise damaged(error, max_pixels) from error
    return image


def geometry(path: Path, max_pixels: int = MOST_PIXELS) -> Geometry:
    return geometry_of(opened(content_of(path, max_pixels), max_pixels))


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if isinstance(tag, int) else 1


def frame(image: Image.Image, spec: InputSpec) -> NDArray[np.float32]:
    return as_floats(levels(image, spec))


def size_of(path: Path) -> int:
    """In bytes, of a file that has some."""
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


def opened(content: bytes, max_pixels: int = MOST_PIXELS) -> Image.Image:
    """Only its header is read yet."""
    return _identified(io.BytesIO(content), max_pixels)


def _identified(file: BinaryIO, max_pixels: int) -> Image.Image:
    Image.init()
    try:
        with strictly(max_pixels):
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
        with strictly(0):
            turn = _orientation(image)
    except Exception as error:  # a PNG is read to its end in search of the tag
        raise damaged(error) from error
    # Pillow gives a TIFF's size upright already.
    sideways = image.format != "TIFF" and turn in (5, 6, 7, 8)
    return ((image.height, image.width) if sideways else image.size), turn


def upright(
    image: Image.Image, value_range: ValueRange | None = None, max_pixels: int = MOST_PIXELS
) -> Image.Image:
    """RGB, or float in [0, 1] for grey images deeper than 8 bits."""
    deep, tags = image.mode == "F" or image.mode.startswith("I"), getattr(image, "tag_v2", {})
    try:
        with strictly(max_pixels):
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
