"""Decoding images on several threads, and checking that all of them can be decoded."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays, printable
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import joined
from cuecheck.core.text import counted
from cuecheck.data.decode import UnreadableError, survey
from cuecheck.data.imageset import FileImages, ImageSet
from cuecheck.data.kept import KeptPixels
from cuecheck.results.record import SkippedImage
from cuecheck.runtime.cache import Cache, code_fingerprint
from cuecheck.runtime.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_SURVEY_BLOCK = 256


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], *, ahead: bool
) -> Iterator[Result]:
    """`map` on threads, holding few results. `ahead` keeps them busy while the caller works.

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
    data: ImageSet, skip_unreadable: bool, cache: Cache, progress: Progress
) -> tuple[ImageSet, list[SkippedImage]]:
    """Decode every file once, so that a bad one stops the run before any computation."""
    if not isinstance(data, FileImages) or "digest" in data.table:
        return data, []
    files = [data.root / path for path in data.table["path"]]
    blocks = [files[start : start + _SURVEY_BLOCK] for start in range(0, len(files), _SURVEY_BLOCK)]
    parts = []
    with progress.task("Checking images", len(files)):
        for part in in_order(lambda block: _survey(block, cache), blocks, ahead=True):
            parts.append(part)
            progress.advance(len(part["problem"]))
    found = joined(parts)
    problems = found.pop("problem")
    bad = np.flatnonzero(problems != "")
    if len(bad) and (not skip_unreadable or len(bad) == len(files)):
        mend = (
            "Check the paths: those in a manifest are relative to its folder."
            if len(bad) == len(files)
            else "Replace or remove such files, or add --skip-unreadable to leave them out."
        )
        more = f" Nor can {counted(len(bad) - 1, 'other image')}." if len(bad) > 1 else ""
        raise InputError(f"{files[bad[0]]} cannot be read: {problems[bad[0]]}.{more} {mend}")
    skipped = [
        SkippedImage(
            path=printable(data.table["path"][row]),
            reason=str(problems[row]),
            label=data.class_names[data.table["label"][row]],
        )
        for row in bad
    ]
    checked = data.with_table(data.table.with_columns(**found).select(problems == ""))
    checked.kept = KeptPixels()
    return checked, skipped


def _survey(files: list[Path], cache: Cache) -> Arrays:
    key = fingerprint("survey", code_fingerprint(), [stamp(file) for file in files])
    if (known := cache.get(key)) is not None:
        return known
    rows = []
    for file in files:
        try:
            rows.append((*survey(file), ""))
        except UnreadableError as error:
            rows.append(("", 0, 0, printable(str(error))))
    columns = zip(("digest", "height", "width", "problem"), zip(*rows, strict=True), strict=True)
    found = {name: np.array(values) for name, values in columns}
    if not any(found["problem"]):  # a newer Pillow may read what this one cannot
        cache.put(key, found)
    return found


def stamp(file: Path) -> list[object]:
    """Changes whenever the file does, without reading it."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return [os.fspath(file)]
    return [os.fspath(file.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
