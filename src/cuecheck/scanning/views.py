"""One decode of each image, reduced to the few small views that every scan shares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cuecheck.core.files import printable
from cuecheck.data.decoder import DecodedImage

Floats = NDArray[np.float32]

SIDE = 32
PLANES = ("brightness", "blueness", "redness")
_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)
_SEVERAL_PATCHES = 192  # the shorter side from which one patch would say too little
_JPEG_GRID = 16


class Header(NamedTuple):
    """How a file is stored."""

    width: int
    height: int
    format: str
    mode: str
    tables: tuple[tuple[int, ...], ...]  # a JPEG's quantisation tables
    sampling: str
    progressive: bool
    profile: bool
    camera: str


class View(NamedTuple):
    digest: str
    header: Header
    thumbnail: bytes
    lattice: bytes
    patches: Sequence[bytes]


@dataclass(frozen=True)
class Views:
    """Of a block of images. Pixels are [3, N, SIDE, SIDE], in `PLANES`, on a scale of 255."""

    each: Sequence[View]
    labels: NDArray[np.int64]

    @cached_property
    def thumbnails(self) -> Floats:
        """The whole image, squeezed to a square."""
        return self._planes([view.thumbnail for view in self.each])

    @cached_property
    def lattices(self) -> Floats:
        """Single pixels at even steps, the outermost included."""
        if self.are_thumbnails:
            return self.thumbnails
        return self._planes([view.lattice for view in self.each])

    @cached_property
    def patches(self) -> Floats:
        """One or more crops of each image at its own resolution, starting on the JPEG grid."""
        if self.are_thumbnails:
            return self.thumbnails
        return self._planes([patch for view in self.each for patch in view.patches])

    @cached_property
    def are_thumbnails(self) -> bool:
        """Whether every image has the views' size, which makes all its views the same."""
        return all(view.header[:2] == (SIDE, SIDE) for view in self.each)

    def mean_of_patches(self, values: Floats) -> Floats:
        """From [patches, D] to [N, D]."""
        if len(values) == len(self.each):
            return values
        counts = np.array([len(view.patches) for view in self.each])
        sums = np.add.reduceat(values, counts.cumsum() - counts)
        return np.asarray(sums / counts[:, None], np.float32)

    @staticmethod
    def _planes(pixels: Sequence[bytes]) -> Floats:
        levels = np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, 3).astype(np.float32)
        return (_YCBCR @ levels.T).reshape(3, -1, SIDE, SIDE)


def view_of(picture: DecodedImage) -> View:
    digest, image = picture.digest, picture.eight_bit()
    header = _header(picture.stored, image.size)
    if image.size == (SIDE, SIDE):
        pixels = image.tobytes()
        return View(digest, header, pixels, pixels, (pixels,))
    across, down = ((length - 1) / (SIDE - 1) for length in image.size)
    steps = (across, 0, 0.5 - across / 2, 0, down, 0.5 - down / 2)
    lattice = image.transform((SIDE, SIDE), Image.Transform.AFFINE, steps)
    return View(digest, header, _squeezed(image, SIDE), lattice.tobytes(), _patches(image))


def portraits(pictures: Iterable[DecodedImage], side: int) -> NDArray[np.uint8]:
    """[N, side, side, 3], for a gallery."""
    pixels = b"".join(_squeezed(picture.eight_bit(), side) for picture in pictures)
    return np.frombuffer(pixels, np.uint8).reshape(-1, side, side, 3)


def _squeezed(image: Image.Image, side: int) -> bytes:
    return image.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2.0).tobytes()


def _patches(image: Image.Image) -> list[bytes]:
    width, height = image.size
    if min(image.size) < SIDE:
        missing = (0, max(SIDE - height, 0)), (0, max(SIDE - width, 0)), (0, 0)
        return _patches(Image.fromarray(np.pad(np.asarray(image), missing, "symmetric")))
    centres = (0.25, 0.5, 0.75) if min(image.size) >= _SEVERAL_PATCHES else (0.5,)
    corners = [
        [int(share * length - SIDE / 2) // _JPEG_GRID * _JPEG_GRID for length in image.size]
        for share in centres
    ]
    return [image.crop((x, y, x + SIDE, y + SIDE)).tobytes() for x, y in corners]


def _header(stored: Any, size: tuple[int, int]) -> Header:
    tables = getattr(stored, "quantization", {})
    layers: Any = getattr(stored, "layer", ()) if tables else ()
    return Header(
        *size,
        format=stored.format or "",
        mode=stored.mode,
        tables=tuple(map(tuple, tables.values())),
        sampling=f"{layers[0][1]}×{layers[0][2]}" if len(layers) > 1 else "",
        progressive=bool(stored.info.get("progressive")),
        profile=bool(stored.info.get("icc_profile")),
        camera=_camera(stored),
    )


def _camera(stored: Image.Image) -> str:
    try:
        exif = stored.getexif()
        words = [exif.get(ExifTags.Base.Make), exif.get(ExifTags.Base.Model)] if exif else []
    except Exception:  # a damaged tag leaves the pixels usable
        return ""
    return printable(" ".join(str(word).strip("\0 ") for word in words if word)[:60])
