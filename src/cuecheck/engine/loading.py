"""Decoding images on several threads, and checking that all of them can be decoded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import joined
from cuecheck.data.checking import (
    check_brightness,
    decode_all,
    file_stamp,
    skipped_images,
    unreadable_by_group,
)
from cuecheck.data.imageset import FileImages, ImageSet, ListedImages, PixelCache
from cuecheck.engine.cache import Cache, code_fingerprint
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.progress import Progress
from cuecheck.results.record import SkippedImage

Item = TypeVar("Item")
Result = TypeVar("Result")

_SURVEY_BLOCK = 256


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], *, ahead: bool
) -> Iterator[Result]:
    """Map `work` over `items` on threads. With `ahead`, they go on while the caller works.

    That pays when the caller waits for a GPU. On a CPU it stalls the model's own threads.
    """
    workers = min(torch.get_num_threads(), 16)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= workers:
                if not ahead:
                    wait(pending)
                while len(pending) > (workers - 1 if ahead else 0):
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
