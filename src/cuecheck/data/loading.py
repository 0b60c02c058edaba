"""DATA, as users name it."""

import os
from collections.abc import Mapping
from pathlib import Path

from cuecheck.core.errors import InputError
from cuecheck.data.folders import read_folders
from cuecheck.data.imageset import ImageSet
from cuecheck.data.manifest import read_manifest


def load_images(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> ImageSet:
    """List the images in a folder of class folders, or in a CSV manifest. Nothing is decoded.

    `split` picks the rows of a manifest's split column, or a folder of that name. `columns`
    says which heading plays a role, as in `{"path": "file", "label": "breed"}`.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Give the path of a folder or a manifest, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.is_dir():
        if columns:
            raise InputError(f"{path} is a folder, so --column has no meaning. Name the CSV file.")
        return read_folders(path, split)
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a folder of class folders, or a CSV manifest."
        )
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"{path} is neither a folder nor a CSV or TSV manifest. "
            "Unpack an archive first, and save a spreadsheet as CSV."
        )
    return read_manifest(path, columns, split)
