"""Decoding images on several threads, and checking that all of them can be decoded."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, islice
from typing import TypeVar

import torch

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import joined
from cuecheck.data.batch import Batch, concatenated
from cuecheck.data.checking import (
    check_brightness,
    decode_all,
    file_stamp,
    skipped_images,
    unreadable_by_group,
)
from cuecheck.data.imageset import FileImages, ImageSet, ListedImages, PixelCache
from cuecheck.data.splitting import Index, chunks
from cuecheck.engine.cache import Cache, code_fingerprint
from cuecheck.engine.processes import ProcessGroup, torchrun_place
from cuecheck.engine.progress import Progress
from cuecheck.engine.threads import usable_cores
from cuecheck.results.record import SkippedImage

Item = TypeVar("Item")
Result = TypeVar("Result")

_SURVEY_BLOCK = 256
_MOST_THREADS = 16
_PIECE_PIXELS = 4 * 224 * 224  # of a GPU's batch, that one thread decodes


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], *, ahead: bool
) -> Iterator[Result]:
    """Map `work` over `items` on threads. With `ahead`, they go on while the caller works.

    That pays when the caller waits for a GPU. On a CPU it stalls the model's own threads.
    """
    return _threaded(work, items, (workers := _workers()), workers - 1 if ahead else 0)


def batches(
    data: ImageSet, spec: InputSpec, parts: Sequence[Index], device: torch.device
) -> Iterator[Batch]:
    """Load each part of the rows onto `device`.

    A GPU's batches are large, and a pass may have only one, so all threads share each batch. They
    decode the next while the GPU works on this one.
    """
    if device.type == "cpu":
        yield from in_order(lambda rows: data.load(rows, spec), parts, ahead=False)
        return
    pieces = [chunks(rows, max(_PIECE_PIXELS // math.prod(spec.shape), 1)) for rows in parts]
    workers = _workers()
    lead = max([workers, *map(len, pieces[:1])])
    loaded = _threaded(lambda rows: data.load(rows, spec), chain(*pieces), workers, lead)
    for own in pieces:
        yield concatenated([piece.to(device) for piece in islice(loaded, len(own))])


def _workers() -> int:
    """As many as torch has. torchrun gives it one, so there a process takes its share of cores."""
    place = torchrun_place()
    share = usable_cores() // place.local_size if place else 1
    return min(max(share, torch.get_num_threads()), _MOST_THREADS)


def _threaded(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, lead: int
) -> Iterator[Result]:
    """Up to `lead` items are under way while the caller has a result."""
    if workers == 1 and not lead:
        yield from map(work, items)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= max(workers, lead + 1):
                if not lead:
                    wait(pending)
                while len(pending) > lead:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def check_images(
    data: ImageSet,
    skip_unreadable: bool,
    cache: Cache,
    progress: Progress,
    world: ProcessGroup | None = None,
) -> tuple[ImageSet, list[SkippedImage]]:
    """Decode every file once, so that a bad one stops the run before any computation."""
    if not isinstance(data, ListedImages) or "digest" in data.table:
        return data, []
    files = data.table["path"].tolist()
    blocks = [files[start : start + _SURVEY_BLOCK] for start in range(0, len(files), _SURVEY_BLOCK)]

    def surveyed(numbers: range) -> list[Arrays]:
        parts = []
        for part in in_order(
            lambda number: _survey(data, blocks[number], cache), numbers, ahead=True
        ):
            parts.append(part)
            progress.advance(len(part["problem"]) * numbers.step)
        return parts

    # Every machine reads its own copy, so that one that differs changes the fingerprint.
    with progress.task("Checking images", len(files)):
        found = joined((world or ProcessGroup()).on_each_machine("survey", len(blocks), surveyed))
    problems, peaks = found.pop("problem"), found.pop("peak")
    skipped = skipped_images(data, problems, skip_unreadable)
    checked = data.with_table(data.table.with_columns(**found).select(problems == ""))
    checked.pixel_cache = PixelCache()
    checked.notes += check_brightness(data, peaks) + unreadable_by_group(data, problems != "")
    return checked, skipped


def _survey(data: ListedImages, paths: list[str], cache: Cache) -> Arrays:
    if data.runs_users_code or not isinstance(data, FileImages):
        return decode_all(data, paths)
    stamps, decoder = [file_stamp(data.root / path) for path in paths], data.decoder
    key = fingerprint("survey", code_fingerprint(), stamps, decoder.value_range, decoder.max_pixels)
    if (known := cache.get(key)) is not None:
        return known
    found = decode_all(data, paths)
    if not any(found["problem"]):  # a newer Pillow may read what this one cannot
        cache.put(key, found)
    return found
