"""Turns a file, a PIL image, an array or a tensor into upright pixels on one scale."""

import hashlib
import math
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cuecheck.core.errors import InputError, brief
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec, framed_pixels
from cuecheck.data import dicom, image_files
from cuecheck.data.image_files import MOST_PIXELS, UnreadableError, ValueRange

Loader = Callable[[str], Any]

_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_RANGE = re.compile(rf"[\[( ]*{_NUMBER}(?: *[,:] *|-| +){_NUMBER}[\]) ]*")

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3  # of the range, which resizing in floats can overshoot by


@dataclass(frozen=True)
class DecodedImage:
    """One image. Its upright `planes` are one RGB image, or one or three of floats in [0, 1]."""

    stored: Image.Image  # as the file has it
    planes: Sequence[Image.Image]
    size: tuple[int, int]  # upright width and height, even of a draft
    content: bytes | None = None  # of the file, where that alone decides the pixels
    value_range: ValueRange | None = None
    filled: float | None = None  # of its scale, where the planes do not show it; NaN if it is known

    @property
    def peak(self) -> float:
        """The brightest value of a deep image whose white is only assumed, and otherwise NaN."""
        if self.filled is not None:
            return self.filled
        return float(max(np.asarray(p).max() for p in self.planes)) if self.deep else math.nan

    @property
    def deep(self) -> bool:
        return self.planes[0].mode == "F"

    @cached_property
    def digest(self) -> str:
        """Hashes the file's bytes, or the pixels if the user's code made them."""
        if self.content is None:
            return fingerprint([np.asarray(plane) for plane in self.planes])
        digest = hashlib.sha256(self.content).hexdigest()[:32]
        return fingerprint(digest, self.value_range) if self.deep and self.value_range else digest

    def levels(self, spec: InputSpec) -> NDArray[Any]:
        """Resizes and crops for the model: [H, W, 3] bytes, or [H, W] or [H, W, 3] floats."""
        framed = [framed_pixels(plane, spec) for plane in self.planes]
        return framed[0] if len(framed) == 1 else np.stack(framed, 2)

    def eight_bit(self) -> Image.Image:
        if not self.deep:
            return self.planes[0]
        grey = [plane.point(lambda x: x * 255 + 0.5).convert("L") for plane in self.planes]
        return Image.merge("RGB", grey * (3 // len(grey)))


@dataclass(frozen=True)
class Decoder:
    """How one set's images are decoded: the range of values, the pixel limit and the loader."""

    value_range: ValueRange | None = None  # black and white, in images deeper than 8 bits
    max_pixels: int = MOST_PIXELS
    loader: Loader | None = None
    loader_name: str = ""

    @classmethod
    def of(
        cls,
        value_range: str | Sequence[float] | None,
        max_pixels: int | None,
        loader: Loader | str | None,
    ) -> Self:
        if max_pixels is not None and not (isinstance(max_pixels, Integral) and max_pixels > 0):
            raise InputError(f"--max-pixels cannot be {max_pixels!r}. Give a count above zero.")
        name = "" if loader is None else getattr(loader, "__name__", type(loader).__name__)
        if not (loader is None or callable(loader)):
            loader = _named_loader(name := str(loader))
        return cls(_parse_range(value_range), int(max_pixels or MOST_PIXELS), loader, name)

    def options(self) -> list[str]:
        """Returns the command-line options that give this decoder."""
        given = {
            "--value-range": self.value_range and "{:g},{:g}".format(*self.value_range),
            "--max-pixels": self.max_pixels != MOST_PIXELS and str(self.max_pixels),
            "--loader": self.loader_name,
        }
        return [f"{flag}={value}" for flag, value in given.items() if value]

    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.loader:
            notes.append(f"Decoded by the loader {self.loader_name}.")
        if self.value_range:
            low, high = self.value_range
            notes.append(f"In images deeper than 8 bits, {low:g} is black and {high:g} is white.")
        return tuple(notes)

    def read(self, path: Path, draft: bool = False) -> DecodedImage:
        """Decodes a file. A `draft` only proves that it decodes, and may hold fewer pixels."""
        if self.loader is None and dicom.is_dicom(path):
            return self._dicom(path)
        if self.loader is None:
            return self.take(image_files.content_of(path, self.max_pixels), draft)
        image_files.size_of(path)
        try:
            item = self.loader(str(path))
        except Exception as error:
            raise UnreadableError(f"the loader raised {brief(error)}") from error
        return self.take(item)

    def take(self, item: object, draft: bool = False) -> DecodedImage:
        """Decodes a file's bytes, a PIL image, an array or a tensor."""
        content = item if isinstance(item, bytes) else None
        stored = item if content is None else image_files.open_image(content, self.max_pixels)
        if not isinstance(stored, Image.Image):
            values = as_array(stored)
            image_files.check_pixels((values.shape[1], values.shape[0]), self.max_pixels)
            planes = _array_planes(values, self.value_range)
            return DecodedImage(planes[0], planes, planes[0].size)
        image_files.check_pixels(stored.size, self.max_pixels)
        if image_files.is_deep_colour(stored):
            planes = image_files.deep_colour_planes(
                content or _file_of(stored), self.value_range, self.max_pixels
            )
            if content is None:
                stored.load()  # which closes its file
            return DecodedImage(stored, planes, planes[0].size, content, self.value_range)
        if stored.format in ("JPEG2000", "AVIF") and (content or getattr(stored, "fp", None)):
            bits, signed = image_files.stated_depth(stored, content or _file_of(stored))
            if bits > 8:
                return self._rescaled(stored, content, bits, signed)
        size = image_files.reduce_to_draft(stored) if draft and content is not None else None
        image = image_files.upright(stored, self.value_range, self.max_pixels)
        return DecodedImage(stored, [image], size or image.size, content, self.value_range)

    def geometry(self, path: Path) -> image_files.Geometry:
        if self.loader is None and not dicom.is_dicom(path):
            return image_files.geometry(path, self.max_pixels)
        picture = self.read(path)
        return picture.size, image_files.geometry_of(picture.stored)[1]

    def _rescaled(
        self, stored: Image.Image, content: bytes | None, bits: int, signed: bool
    ) -> DecodedImage:
        """Reads a deep JPEG 2000 or AVIF, which Pillow rescales from its own bits to 16 or to 8."""
        if stored.mode.startswith("I"):
            offset, step = signed * 2 ** (bits - 1), 2.0 ** (16 - bits)
            low, high = self.value_range or (-offset, 2**bits - 1 - offset)
            whole = image_files.upright(stored, (0, 65535), self.max_pixels)
            values = np.rint(np.asarray(whole) * 65535 / step) - offset
            image = Image.fromarray(image_files.scaled(values.astype(np.float32), low, high))
            return DecodedImage(stored, [image], image.size, content, self.value_range)
        # In a JPEG 2000, Pillow's rounding to 8 bits turns white into black.
        if stored.format == "JPEG2000" or self.value_range not in (None, (0, 2**bits - 1)):
            how = "wrongly" if stored.format == "JPEG2000" else f"only from 0 to {2**bits - 1}"
            raise UnreadableError(
                f"{stored.format} of {bits} bits, which Pillow reads {how}, so it needs your own "
                "decoder, given as --loader"
            )
        image = image_files.upright(stored, None, self.max_pixels)
        # Its brightest value is rounded down, so that 10 bits in 12 stay under a quarter.
        filled = max(int(np.asarray(image).max()) - 1, 0) / 255
        return DecodedImage(stored, [image], image.size, content, self.value_range, filled)

    def _dicom(self, path: Path) -> DecodedImage:
        values, filled = dicom.read_pixels(path, self.value_range, self.max_pixels)
        planes = _array_planes(values, None)
        return DecodedImage(planes[0], planes, planes[0].size, filled=filled)


def _file_of(image: Any) -> bytes:
    """Returns the bytes of a file that Pillow has opened but not yet decoded."""
    image.fp.seek(0)
    return bytes(image.fp.read())


def _parse_range(given: str | Sequence[float] | None) -> ValueRange | None:
    if given is None:
        return None
    try:
        found = _RANGE.fullmatch(given) if isinstance(given, str) else None
        low, high = map(float, found.groups() if found else () if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high):
        raise InputError(
            f"--value-range cannot be {given!r}. Give the values of black and of white, "
            "as in 0,4095 for 12 bits."
        )
    return low, high


def _named_loader(name: str) -> Loader:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"--loader {name} names no function. Write it as FILE.py:FUNCTION.")
    script = Path(file).expanduser()
    if script.is_file() and (folder := str(script.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # as for a script, so that it finds the files beside it
    try:
        loader: Loader | None = runpy.run_path(str(script)).get(function)
    except Exception as error:
        raise InputError(f"{file} cannot be run ({brief(error)}). Mend it.") from error
    if not callable(loader):
        raise InputError(f"{file} has no function '{function}'. Check the name after the colon.")
    return loader


class ScaleError(Exception):
    """Values lie outside the expected range. This affects the whole set, so it is never skipped."""


def as_array(item: object) -> NDArray[Any]:
    """Converts an array or tensor in either layout to [H, W], or [H, W, C] with 3 or 4 channels."""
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


def _array_planes(values: NDArray[Any], value_range: ValueRange | None) -> list[Image.Image]:
    """Returns one RGB image where 8 bits are exact, or else one or three planes of floats."""
    if values.dtype.kind == "b" or values.dtype == np.uint8:
        return [image_files.upright(Image.fromarray(np.ascontiguousarray(values)))]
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
        return _array_planes(
            levels.astype(np.uint8), None
        )  # then it is resized as its file would be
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
