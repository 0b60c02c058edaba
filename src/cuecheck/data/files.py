"""Finds image files: all those under a folder, or the one that a table's cell names."""

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data import dicom, image_files
from cuecheck.data.image_files import IMAGE_SUFFIXES
from cuecheck.data.request import SPLIT_NAMES
from cuecheck.data.tables import Sheet, is_table

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_NEVER_IMAGES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".md", ".db", ".ini", ".py")
MASK_WORDS = r"(masks?|segs?|segmentations?|trimaps?|gt|ground[ _-]?truths?)"
MASK_FOLDER = re.compile(rf"(.*[ _-])?{MASK_WORDS}", re.IGNORECASE)


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Lists sub-folders and files, without the litter of editors and operating systems."""
    folders, files = _names(folder)
    return [folder / name for name in folders], [folder / name for name in files]


def is_image(folder: Path, file: str, any_file: bool = False) -> bool:
    """Tells an image by its suffix, or else by its content, since scanners often give no suffix."""
    if (suffix := posixpath.splitext(file)[1].lower()) in image_files.IMAGE_SUFFIXES:
        return True
    path = folder / file
    if suffix in _NEVER_IMAGES or is_table(path) or path.name.upper() == "DICOMDIR":
        return False
    if any_file or dicom.is_dicom(path):
        return True
    try:
        return not suffix and bool(image_files.open_image(image_files.content_of(path)))
    except image_files.UnreadableError:
        return False


def names_under(
    folder: Path, any_file: bool = False, strict: bool = False, seen: set[Path] | None = None
) -> Iterator[str]:
    """Yields the images at any depth, by their paths from `folder`.

    Unless `strict`, a folder that cannot be listed is passed over.
    """
    seen = set() if seen is None else seen
    if (real := folder.resolve()) in seen:  # a link back to a parent
        return
    seen.add(real)
    try:
        folders, files = _names(folder)
    except InputError:
        if strict:
            raise
        return
    yield from (name for name in files if is_image(folder, name, any_file))
    for inner in folders:
        yield from (f"{inner}/{n}" for n in names_under(folder / inner, any_file, strict, seen))


def _names(folder: Path) -> tuple[list[str], list[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = sorted(
                (entry.name, entry.is_dir())
                for entry in scan
                if not entry.name.startswith(".") and entry.name not in _LITTER
            )
    except OSError as error:
        raise InputError(
            f"{folder} cannot be listed: {error.strerror}. Check its permissions."
        ) from error
    return [name for name, inner in entries if inner], [n for n, inner in entries if not inner]


def contents_or_nothing(folder: Path) -> tuple[list[Path], list[Path]]:
    """As `contents`, but a folder that cannot be listed counts as empty."""
    try:
        return contents(folder)
    except InputError:
        return [], []


def files_under(
    folder: Path, depth: int, enter: Callable[[Path], bool] = lambda _: True
) -> Iterator[Path]:
    folders, files = contents_or_nothing(folder)
    yield from files
    if depth:
        for inner in filter(enter, folders):
            yield from files_under(inner, depth - 1, enter)


def parent_of(folder: Path) -> Path:
    """Returns a folder's parent, even for `.` and `..`."""
    return folder.parent if folder.name not in ("", "..") else folder / ".."


def in_mask_folder(file: str) -> bool:
    return any(map(MASK_FOLDER.fullmatch, file.split("/")[:-1]))


def posix(file: str) -> str:
    return file and posixpath.normpath(file.replace("\\", "/"))


def without_case_repeats(root: Path, files: Sequence[str]) -> Sequence[str]:
    """Drops files that repeat in another letter case, as in Kaggle's copy of HAM10000."""
    if len(files) < 2:
        return files
    first: dict[tuple[str, int], str] = {}
    for file in files:
        size = path.stat().st_size if (path := root / file).exists() else 0
        first.setdefault((file.casefold(), size), file)
    return list(first.values())


class Locator:
    """Finds the file for each cell that is no path, by name. It walks `root` at most once."""

    def __init__(self, root: Path, any_file: bool = False) -> None:
        self.root, self._any_file = root, any_file
        self._prefix = os.path.join(root, "")  # noqa: PTH118 - a Path for each row is far slower
        self._by_tail: dict[str, dict[str, list[str]]] = {}  # for each name that files share
        self.notes: list[str] = []

    def images(self, sheet: Sheet, heading: str) -> list[str]:
        """Returns a path for each cell. One that matches no file stays, and is reported later."""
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
            if len(files := list(without_case_repeats(self.root, files))) > 1:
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
