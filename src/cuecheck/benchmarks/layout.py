"""Where a benchmark's files go. No name comes from a label."""

import re
from collections.abc import Iterator, Sequence

from cuecheck.benchmarks.record import BenchmarkRecord
from cuecheck.data.batch import OBJECT

CLEAN, UNFINISHED = "clean", "unfinished.json"


def mask_column(name: str) -> str:
    return "mask" if name == OBJECT else f"mask_{name}"


def paths_of(split: str, row: int, masks: Sequence[str]) -> list[str]:
    """A row's image, then each of its masks."""
    # A user's name for a region may not be safe as a folder's.
    folders = [
        name if re.fullmatch(r"object|co_object(_\d)?", name) else f"region_{index}"
        for index, name in enumerate(masks)
    ]
    return [f"{top}/{split}/{row:06}.png" for top in ("images", *(f"masks/{f}" for f in folders))]


def files_of(record: BenchmarkRecord) -> Iterator[str]:
    """Every file that a record may own besides itself, with the manifests first."""
    roots = ("", f"{CLEAN}/") if record.clean else ("",)
    yield from (f"{root}{split}.csv" for root in roots for split in record.splits)
    yield from record.files
    for root in roots:
        for split, content in record.splits.items():
            for row in range(content.images):
                yield from (root + path for path in paths_of(split, row, content.masks))
