"""The one pass over the images, and what a scan is given and returns."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from cuecheck.core.errors import brief
from cuecheck.core.files import Arrays, printable
from cuecheck.core.table import Table, joined
from cuecheck.data.checking import READ_TWICE, decode_all, skipped_images
from cuecheck.data.image_files import UnreadableError
from cuecheck.data.imageset import ListedImages
from cuecheck.data.pooling import Pool
from cuecheck.data.splitting import chunks
from cuecheck.engine.progress import Progress
from cuecheck.results.record import ProbeResult, SkippedImage
from cuecheck.scanning import copies
from cuecheck.scanning.copies import Index
from cuecheck.scanning.views import SIDE, Views, portraits, view_of

_BLOCK = 64
_PORTRAIT = 96
_THREADED_FROM = 128**2  # pixels; smaller images decode faster than threads can take turns


@dataclass(frozen=True)
class Survey:
    """The table of `images` adds `digest`, `pixels`, `copy` and `group`.

    `copy` is the first row of the image's set of copies. `group` joins those sets with the units,
    so images of different groups are independent.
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
class Offer:
    """What a scan found. `audit` is the options of the audit that shows if a model uses it."""

    result: ProbeResult
    table: Table
    audit: Sequence[str]
    exhibits: Mapping[str, Arrays] = field(default_factory=dict)
    manifest: str | None = None  # one of its files, to audit in the place of the data


class Scan(Protocol):
    def describe(self, views: Views) -> Arrays:
        """What it needs of a block of images. The blocks' arrays are joined end to end."""

    def examine(self, survey: Survey, described: Arrays) -> Offer:
        """Raises `UnmetNeedError` if the data does not allow it."""


@dataclass(frozen=True)
class _Block:
    problems: list[str]
    facts: Arrays
    described: dict[str, Arrays | str]


def take_survey(
    pool: Pool, scans: Mapping[str, Scan], skip_unreadable: bool, progress: Progress
) -> tuple[Pool, dict[str, Arrays | str], list[SkippedImage]]:
    """The readable images, what each scan made of them or why it failed, and those left out."""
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
    workers = min(int(limit) if limit.isdecimal() else os.cpu_count() or 1, 8)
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
    return _Block(problems, facts | copies.sketch(views), described)
