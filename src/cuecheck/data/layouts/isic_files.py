"""Finding ISIC's images, masks and metadata, which unpack into folders of their own."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data import dicom
from cuecheck.data.layouts.common import above, files_under, is_part, look_in
from cuecheck.data.locating import distinct
from cuecheck.data.tables import Sheet, is_table

_DEPTH = 4
_MASK = "_segmentation"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", *dicom.SUFFIXES)
_OF_MASKS = re.compile("ground_?truth|segmentation|mask", re.IGNORECASE)
_OF_METADATA = re.compile("metadata|lesiongroupings", re.IGNORECASE)


@dataclass
class Found:
    home: Path
    by_stem: dict[str, list[Path]] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)

    def add(self, files: Iterable[Path]) -> None:
        """A stem that an earlier call found nearer to the table keeps that file."""
        by_stem = defaultdict(list)
        for file in files:
            if file.suffix.lower() in _SUFFIXES:
                by_stem[file.stem].append(file)
            elif is_table(file) and _OF_METADATA.search(file.name):
                self.tables.append(file)
        self.by_stem = by_stem | self.by_stem

    def images(self, sheet: Sheet, stems: list[str]) -> list[str]:
        paths = [self._only(stem) for stem in stems]
        if "" in paths:
            row = paths.index("")
            raise sheet.error(
                row,
                f"no image named {stems[row]} is in the table's folder or the ISIC folders beside "
                f"it ({paths.count(''):,} of {len(paths):,} are missing). "
                "Unpack the images there, or remove their rows.",
            )
        return paths

    def masks(self, stems: list[str]) -> list[str]:
        return [self._only(stem + _MASK) for stem in stems]

    def _only(self, stem: str) -> str:
        found = [os.path.relpath(file, self.home) for file in self.by_stem.get(stem, [])]
        # The images of 2020 come a second time as DICOM.
        files = distinct(self.home, [f for f in found if not dicom.may_be_dicom(f)] or found)
        if len(files) > 1:
            raise InputError(
                f"{stem} could be any of {listing(files)}. Keep one, and move the others away."
            )
        return Path(files[0]).as_posix() if files else ""


def find_files(folder: Path, stems: list[str]) -> Found:
    """Look under the table's folder, and then in neighbours named like parts of the download."""
    # Resolved, because `..` from inside a link leads to the parent of its target.
    found = Found(home := folder.resolve())
    found.add(files_under(home, _DEPTH))
    folders, files = look_in(above(home))
    neighbours = [folder for folder in folders if folder != home and is_part(folder)]
    if all(stem in found.by_stem for stem in stems):
        # The neighbours may be other years, which repeat some images.
        neighbours, files = [folder for folder in neighbours if _OF_MASKS.search(folder.name)], []
    found.add([*files, *(file for folder in neighbours for file in files_under(folder, _DEPTH))])
    return found
