"""From an image file to pixels at the model's size."""

import hashlib
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cuecheck.core.spec import InputSpec

_FORMATS = {"JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"}
_READABLE = "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif"
# Listed so that they are reported as unreadable, instead of being left out in silence.
_UNSUPPORTED = "heic heif dcm dicom svs ndpi nii jxl exr cr2 nef dng"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_READABLE} {_UNSUPPORTED}".split())


class UnreadableError(Exception):
    """Says why, in words that can follow a file's name."""


def read_levels(path: Path, spec: InputSpec) -> NDArray[Any]:
    """As compact as is exact: [H, W, 3] bytes, or [H, W] floats for deep grey."""
    return _levels(upright(_open(_content(path))), spec)


def as_floats(levels: NDArray[Any]) -> NDArray[np.float32]:
    """[H, W, 3] in [0, 1]."""
    if levels.ndim == 2:
        return np.repeat(levels.astype(np.float32).clip(0, 1)[..., None], 3, axis=2)
    return np.asarray(np.divide(levels, 255, dtype=np.float32))


def loaded(path: Path) -> Image.Image:
    """Decoded in its own mode, and, unless it is a TIFF, not yet turned."""
    image = _open(_content(path))
    try:
        image.load()
    except Exception as error:
        raise _damaged(error) from error
    return image


def decoded(path: Path) -> tuple[str, Image.Image, Image.Image]:
    """The file's hash, the image as it is stored, and the image as `upright` gives it."""
    content = _content(path)
    stored = _open(content)
    return _digest(content), stored, upright(stored)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def geometry(path: Path) -> tuple[tuple[int, int], int]:
    """The upright (width, height), and the EXIF orientation that makes it so."""
    return _geometry(_open(_content(path)))


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if isinstance(tag, int) else 1


def survey(path: Path) -> tuple[str, int, int]:
    """Prove that the whole file decodes. Returns its hash, and its upright height and width."""
    content = _content(path)
    image = _open(content)
    (width, height), _ = _geometry(image)
    # A reduced JPEG still reads every byte, at a fraction of the cost.
    image.draft(None, (1, 1))
    upright(image)
    return _digest(content), height, width


def frame(image: Image.Image, spec: InputSpec) -> NDArray[np.float32]:
    return as_floats(_levels(image, spec))


def _levels(image: Image.Image, spec: InputSpec) -> NDArray[Any]:
    return resized(image, spec, Image.Resampling[spec.interpolation.upper()])


def resized(image: Image.Image, spec: InputSpec, resampling: Image.Resampling) -> NDArray[Any]:
    """Resize and crop, rounding as timm and torchvision do."""
    height, width = spec.shape
    tall, wide = math.floor(height / spec.crop), math.floor(width / spec.crop)
    if not spec.squash:
        if image.height * wide > image.width * tall:
            tall = int(wide * image.height / image.width)
        else:
            wide = int(tall * image.width / image.height)
    if (wide, tall) != image.size:
        image = image.resize((wide, tall), resampling)
    top, left = round((tall - height) / 2), round((wide - width) / 2)
    return np.asarray(image)[top : top + height, left : left + width]


def _content(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except FileNotFoundError as error:
        raise UnreadableError("no such file") from error
    except (OSError, ValueError) as error:
        raise UnreadableError(str(getattr(error, "strerror", error)).lower()) from error
    if not content:
        raise UnreadableError("empty file")
    return content


def _open(content: bytes) -> Image.Image:
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=sorted(_FORMATS & Image.OPEN.keys()))
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    except UnidentifiedImageError as error:
        raise UnreadableError("not a JPEG, PNG, WebP, TIFF, BMP or GIF image") from error
    except Exception as error:
        raise _damaged(error) from error
    if pages > 1:
        raise UnreadableError(f"a stack of {pages} pages, where one picture is needed")
    return image


def _geometry(image: Image.Image) -> tuple[tuple[int, int], int]:
    try:
        turn = _orientation(image)
    except Exception as error:  # a PNG is read to its end in search of the tag
        raise _damaged(error) from error
    # Pillow gives a TIFF's size upright already.
    sideways = image.format != "TIFF" and turn in (5, 6, 7, 8)
    return ((image.height, image.width) if sideways else image.size), turn


def upright(image: Image.Image) -> Image.Image:
    """RGB, or float in [0, 1] for grey images deeper than 8 bits."""
    try:
        image.load()
        if _orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
    except Exception as error:  # decoders raise many kinds on damaged files
        raise _damaged(error) from error
    if image.mode == "F" or image.mode.startswith("I"):
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image).astype(np.float32)
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableError(
                f"values from {values.min():g} to {values.max():g}, outside 0 to {white}"
            )
        return Image.fromarray(values / white)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    try:
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError as error:
        raise UnreadableError(f"colour mode {image.mode} is not supported") from error


def _damaged(error: Exception) -> UnreadableError:
    if isinstance(error, Image.DecompressionBombError):
        return UnreadableError("more pixels than Pillow's limit")
    if "truncated" in str(error).lower():
        return UnreadableError("truncated file")
    return UnreadableError(f"damaged file: {error}")
