"""What the published layouts share."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.data.listing import contents
from cuecheck.data.request import SPLIT_NAMES, split_role

SPLIT_CODES = {0: "train", 1: "val", 2: "test"}
_PART = re.compile(
    r"isic|ham10000|celeba|waterbird_complete|img|image|jpe?g|mask|segmentation|ground_?truth"
    r"|anno(tations?)?$|eval$|labels?$|meta(data)?$|\d{3}\.",
    re.IGNORECASE,
)


def is_part(folder: Path) -> bool:
    """Whether a folder is named like a part of a download, and so not after a class."""
    return bool(_PART.match(folder.name)) or folder.name.casefold() in SPLIT_NAMES


def look_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder that cannot be listed is passed over, since it may be none of the data's."""
    try:
        return contents(folder)
    except InputError:
        return [], []


def files_under(
    folder: Path, depth: int, enter: Callable[[Path], bool] = lambda _: True
) -> Iterator[Path]:
    folders, files = look_in(folder)
    yield from files
    if depth:
        for inner in filter(enter, folders):
            yield from files_under(inner, depth - 1, enter)


def above(folder: Path) -> Path:
    """The parent, even of `.` and `..`."""
    return folder.parent if folder.name not in ("", "..") else folder / ".."


def choose_table(folder: Path, tables: list[Path], split: str | None) -> Path:
    """Where each split has a table of its own, the file's name says which."""
    splits = sorted({name for table in tables if (name := split_of(table))})
    if len(splits) > 1:
        if split is None or split_role(split) == "all":
            raise InputError(
                f"{folder} holds the splits {listing(splits)}, in a table each. "
                "Choose one with --split NAME, or name its table."
            )
        tables = [table for table in tables if split_of(table) == split_role(split)]
        if not tables:
            raise InputError(f"{folder} has no table for --split {split}. {choices(split, splits)}")
    if len(tables) > 1:
        names = listing(table.relative_to(folder) for table in tables)
        raise InputError(f"{folder} holds the tables {names}. Name the one to use.")
    return tables[0]


def split_of(table: Path) -> str | None:
    words = re.findall("[a-z]+", table.name.casefold())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
