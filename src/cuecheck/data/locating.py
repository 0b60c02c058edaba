"""Finding the file that a table's cell stands for, when the cell is no path here."""

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from cuecheck.core.errors import listing
from cuecheck.data.decode import IMAGE_SUFFIXES
from cuecheck.data.listing import names_under
from cuecheck.data.mask_files import in_mask_folder
from cuecheck.data.request import SPLIT_NAMES
from cuecheck.data.tables import Sheet


def posix(file: str) -> str:
    return file and posixpath.normpath(file.replace("\\", "/"))


def distinct(root: Path, files: Sequence[str]) -> Sequence[str]:
    """`files` without repeats in another letter case, as Kaggle's copy of HAM10000 has them."""
    if len(files) < 2:
        return files
    first: dict[tuple[str, int], str] = {}
    for file in files:
        size = path.stat().st_size if (path := root / file).exists() else 0
        first.setdefault((file.casefold(), size), file)
    return list(first.values())


class Locator:
    """Walks `root` once, and only if a cell needs it, so the time is linear in rows and files."""

    def __init__(self, root: Path, any_file: bool = False) -> None:
        self.root, self._any_file = root, any_file
        self._prefix = os.path.join(root, "")  # noqa: PTH118 - a Path for each row is far slower
        self._by_tail: dict[str, dict[str, list[str]]] = {}  # for each name that files share
        self.notes: list[str] = []

    def images(self, sheet: Sheet, heading: str) -> list[str]:
        """A path for each cell. One that matches nothing stays, and is reported when it is read."""
        found = self._matches(cells := list(map(posix, sheet.filled(heading, "path"))))
        # A folder called `mask` may be a class, unless it repeats the names of other folders.
        twins = (files for files in self._by_stem.values() if len(files) > 1) if found else ()
        if any(len({*map(in_mask_folder, files)}) > 1 for files in twins):
            for cell in itertools.filterfalse(in_mask_folder, found):
                found[cell] = [file for file in found[cell] if not in_mask_folder(file)]
        return self._chosen(sheet, heading, cells, found)

    def masks(self, sheet: Sheet, heading: str, images: Collection[str]) -> list[str]:
        """As `images`, but a missing mask never stands for the image of the same name."""
        cells, taken = list(map(posix, sheet.cells[heading])), set(images)
        found = {c: [f for f in fs if f not in taken] for c, fs in self._matches(cells).items()}
        return self._chosen(sheet, heading, cells, found)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for file in names_under(self.root, self._any_file):
            by_stem[posixpath.splitext(posixpath.basename(file))[0]].append(file)
        return dict(by_stem)

    @cached_property
    def _folders(self) -> Collection[str]:
        """Every ending of the path of a folder that holds images."""
        files = itertools.chain.from_iterable(self._by_stem.values())
        return _by_tail({posixpath.dirname(file) + "/" for file in files}).keys()

    def _matches(self, cells: Sequence[str]) -> dict[str, list[str]]:
        absent = (cell for cell in cells if cell and not self._is(os.path.isfile, cell))
        return {cell: self._named(cell) for cell in absent}

    def _is(self, kind: Callable[[str], bool], cell: str) -> bool:
        return kind(os.path.join(self._prefix, cell))  # noqa: PTH118

    def _named(self, cell: str) -> list[str]:
        """The files with the cell's name, and with as many of its innermost folders as any has."""
        folder, name = posixpath.split(cell)
        if not folder:
            return self._called(name)
        if (by_tail := self._by_tail.get(name)) is None:
            by_tail = _by_tail(files := self._called(name))
            if len(files) > 1:  # CheXpert calls most of its images view1_frontal.jpg
                self._by_tail[name] = by_tail
        parts = folder.split("/")
        if self._is(os.path.isdir, folder):  # the folder is here, so no other's file will do
            return [file for file in by_tail.get(folder, ()) if posixpath.dirname(file) == folder]
        for start in range(len(parts) + 1):
            files = by_tail.get("/".join(parts[start:]), [])
            if files := [file for file in files if not _in_other_split(file, folder)]:
                return files
            if "/".join(parts[start:]) in self._folders:  # its folder is here, without the file
                break
        return []

    def _called(self, name: str) -> list[str]:
        stem, suffix = posixpath.splitext(name)
        same_stem = self._by_stem.get(stem, [])
        files = [file for file in same_stem if posixpath.basename(file) == name]
        files = files or self._by_stem.get(name, [])
        converted = not files and suffix.lower() in IMAGE_SUFFIXES  # since the table was made
        return same_stem if converted else files

    def _chosen(
        self, sheet: Sheet, heading: str, cells: list[str], found: dict[str, list[str]]
    ) -> list[str]:
        chosen = {}
        for cell, files in found.items():
            if len(files := list(distinct(self.root, files))) > 1:
                raise sheet.error(
                    cells.index(cell),
                    f"{cell} could be any of {listing(files, 4)}. Write its path, or name the "
                    "folder that holds this table's images with --root.",
                )
            if files:
                chosen[cell] = files[0]
        if chosen:
            folders = listing(sorted({posixpath.dirname(f) or "." for f in chosen.values()}), 3)
            self.notes.append(f"The files of the column {heading} are found by name in {folders}.")
        return [chosen.get(cell, cell) for cell in cells]


def _by_tail(files: Iterable[str]) -> dict[str, list[str]]:
    """Indexes `a/b/c.png` under each ending of its folder's path: `a/b`, `b` and ``."""
    index = defaultdict(list)
    for file in files:
        parts = file.split("/")[:-1]
        for start in range(len(parts) + 1):
            index["/".join(parts[start:])].append(file)
    return dict(index)


def _in_other_split(file: str, folder: str) -> bool:
    ours, theirs = (
        {SPLIT_NAMES[word] for word in re.findall("[a-z]+", path.casefold()) if word in SPLIT_NAMES}
        for path in (posixpath.dirname(file), "/".join(folder.split("/")[-2:]))
    )
    return bool(ours and theirs and not ours & theirs)
