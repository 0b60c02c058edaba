"""Noticing that a file has changed, and refusing files that cannot be read."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError
from cuecheck.core.files import printable
from cuecheck.core.text import counted
from cuecheck.data.imageset import FileImages
from cuecheck.results.record import SkippedImage


def stamp(file: Path) -> list[object]:
    """Changes whenever the file does, without reading it."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return [os.fspath(file)]
    return [os.fspath(file.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def left_out(data: FileImages, problems: NDArray[Any], skip_unreadable: bool) -> list[SkippedImage]:
    """The images with a problem, if they may be skipped. `problems` is "" for the others."""
    bad = np.flatnonzero(problems != "")
    if len(bad) and (not skip_unreadable or len(bad) == len(data)):
        mend = (
            "Check the paths: those in a manifest are relative to its folder."
            if len(bad) == len(data)
            else "Replace or remove such files, or add --skip-unreadable to leave them out."
        )
        more = f" Nor can {counted(len(bad) - 1, 'other image')}." if len(bad) > 1 else ""
        first = data.root / data.table["path"][bad[0]]
        raise InputError(f"{first} cannot be read: {problems[bad[0]]}.{more} {mend}")
    return [
        SkippedImage(
            path=printable(data.table["path"][row]),
            reason=str(problems[row]),
            label=data.class_names[data.table["label"][row]],
        )
        for row in bad
    ]
