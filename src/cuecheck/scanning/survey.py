"""The one pass that reduces each image to small views, and what a scan is given and returns."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import joblib
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cuecheck.core.errors import brief
from cuecheck.core.files import Arrays, printable
from cuecheck.core.table import Table, joined
from cuecheck.data.checking import READ_TWICE, decode_all, skipped_images
from cuecheck.data.decoder import DecodedImage
from cuecheck.data.image_files import UnreadableError
from cuecheck.data.imageset import ListedImages
from cuecheck.data.pooling import Pool
from cuecheck.data.splitting import Index, chunks
from cuecheck.engine.progress import Progress
from cuecheck.results.record import ProbeResult, SkippedImage
from cuecheck.scanning import SIDE, Floats, copies

PLANES = ("brightness", "blueness", "redness")
_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)
_SEVERAL_PATCHES = 192  # the shorter side from which one patch would say too little
_JPEG_GRID = 16

_BLOCK = 64
_PORTRAIT = 96
_THREADED_FROM = 128**2  # pixels; smaller images decode faster than threads can take turns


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
    """The small views of one image, as RGB bytes."""

    digest: str
    header: Header
    thumbnail: bytes
    lattice: bytes
    patches: Sequence[bytes]


@dataclass(frozen=True)
class Views:
    """The views of a block of images. Pixels are [3, N, SIDE, SIDE], in `PLANES`, from 0 to 255."""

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

    def sketches(self) -> Arrays:
        """The perceptual hashes by which copies are found."""
        sides = np.array([min(view.header[:2]) for view in self.each])
        return copies.sketch(self.thumbnails, sides)

    def mean_of_patches(self, values: Floats) -> Floats:
        """Averages values of [patches, D] over each image's patches, to [N, D]."""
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
    """[N, side, side, 3]: the pictures, squeezed to squares for a gallery."""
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


@dataclass(frozen=True)
class Survey:
    """The images that a scan examines, once they have all been read.

    Their table adds `digest`, `pixels`, `copy` and `group`. `copy` is the first row of the image's
    set of copies. `group` joins those sets with the units, so images of different groups are
    independent.
    """

    pool: Pool
    seed: int
    allowed: Collection[str]
    pictured: bool

    @property
    def images(self) -> ListedImages:
        return self.pool.images

    def gallery(self, rows: Index) -> Arrays:
        table = self.images.table.select(rows)
        side = SIDE if table["pixels"].max() <= SIDE**2 else _PORTRAIT
        return {"images": portraits(map(self.images.picture, table["path"]), side)}


@dataclass(frozen=True)
class ScanFinding:
    """What a scan found. `audit` is the options of the audit that shows if a model uses it."""

    result: ProbeResult
    table: Table
    audit: Sequence[str]
    exhibits: Mapping[str, Arrays] = field(default_factory=dict)
    manifest: str | None = None  # one of its files, to audit in the place of the data


class Scan(Protocol):
    def describe(self, views: Views) -> Arrays:
        """Returns what the scan needs of a block of images. Blocks are joined end to end."""

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        """Raises `UnmetNeedError` if the data does not allow it."""


@dataclass(frozen=True)
class _Block:
    problems: list[str]
    facts: Arrays
    described: dict[str, Arrays | str]


def take_survey(
    pool: Pool, scans: Mapping[str, Scan], skip_unreadable: bool, progress: Progress
) -> tuple[Pool, dict[str, Arrays | str], list[SkippedImage]]:
    """Reads every image once for all the scans.

    Returns the readable images, each scan's descriptors or why it failed, and the images left out.
    """
    images = pool.images.select(np.lexsort((pool.images.table["id"], pool.images.table["label"])))
    if images.runs_users_code:  # refuses what is random on each read
        decode_all(images, images.table["path"][:READ_TWICE].tolist())
    blocks = []
    with progress.task("Reading images", len(images)):
        for block in _read_all(partial(_read, images, scans), len(images)):
            blocks.append(block)
            progress.advance(len(block.problems))
    problems = np.array([problem for block in blocks for problem in block.problems], dtype=object)
    skipped = skipped_images(images, problems, skip_unreadable)
    blocks = [block for block in blocks if block.facts]
    facts = joined([block.facts for block in blocks])
    table = images.table.select(problems == "")
    copy = copies.find_copies(facts["digest"], facts)
    first_of_unit = np.unique(table["unit"], return_index=True)[1][table.codes("unit")]
    group = copies.linked(copy, np.arange(table.row_count), first_of_unit)
    table = table.with_columns(
        digest=facts["digest"], pixels=facts["pixels"], copy=copy, group=group
    )
    described = {name: _gathered([block.described.pop(name) for block in blocks]) for name in scans}
    return replace(pool, images=images.with_table(table)), described, skipped


def _gathered(parts: Sequence[Arrays | str]) -> Arrays | str:
    failures = [part for part in parts if isinstance(part, str)]
    return failures[0] if failures else joined([p for p in parts if not isinstance(p, str)])


def _read_all(read: Callable[[Index], _Block], count: int) -> Iterator[_Block]:
    head, *rest = chunks(np.arange(count), _BLOCK)
    yield (first := read(head))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    workers = min(int(limit) if limit.isdecimal() else joblib.cpu_count(), 8)
    if workers < 2 or not first.facts or first.facts["pixels"].mean() < _THREADED_FROM:
        yield from map(read, rest)
        return
    threads = ThreadPoolExecutor(workers)
    try:
        yield from threads.map(read, rest)
    finally:
        threads.shutdown(cancel_futures=True)


def _read(images: ListedImages, scans: Mapping[str, Scan], rows: Index) -> _Block:
    each, problems = [], []
    for path in images.table["path"][rows]:
        try:
            each.append(view_of(images.picture(path)))
            problems.append("")
        except UnreadableError as error:
            problems.append(printable(str(error)))
    if not each:
        return _Block(problems, {}, {})
    views = Views(each, images.table["label"][rows][[not problem for problem in problems]])
    described: dict[str, Arrays | str] = {}
    for name, scan in scans.items():
        try:
            described[name] = scan.describe(views)
        except Exception as error:  # one scan's crash must not cost the others their results
            described[name] = printable(brief(error))
    facts = {
        "digest": np.array([view.digest for view in each], "S"),
        "pixels": np.array([view.header.width * view.header.height for view in each]),
    }
    return _Block(problems, facts | views.sketches(), described)
