"""Walking folders, and telling which of their files are images."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from cuecheck.core.errors import InputError
from cuecheck.data import decode, dicom
from cuecheck.data.tables import is_table

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_NEVER_IMAGES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".md", ".db", ".ini", ".py")


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Sub-folders and files, without the litter of editors and operating systems."""
    folders, files = _names(folder)
    return [folder / name for name in folders], [folder / name for name in files]


def is_image(folder: Path, file: str, any_file: bool = False) -> bool:
    """By its suffix, or else by its content: scanners and scrapers often give no suffix."""
    if (suffix := posixpath.splitext(file)[1].lower()) in decode.IMAGE_SUFFIXES:
        return True
    path = folder / file
    if suffix in _NEVER_IMAGES or is_table(path) or path.name.upper() == "DICOMDIR":
        return False
    if any_file or dicom.is_dicom(path):
        return True
    try:
        return not suffix and bool(decode.opened(decode.content_of(path)))
    except decode.UnreadableError:
        return False


def names_under(
    folder: Path, any_file: bool = False, strict: bool = False, seen: set[Path] | None = None
) -> Iterator[str]:
    """The images at any depth, by their paths from `folder`.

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
