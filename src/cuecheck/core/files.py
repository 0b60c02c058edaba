"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, brief

Arrays = dict[str, NDArray[Any]]


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode("utf-8"))


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    with atomic(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> Arrays:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as an .npz file ({brief(error)}). "
            "Restore it, or repeat the command that wrote it."
        ) from error


def read_text(path: Path) -> str:
    """A user's UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (at byte {error.start}). "
            "Save it as UTF-8; Excel calls that 'CSV UTF-8'."
        ) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error


def printable(name: str | Path) -> str:
    """Escape the bytes of a file name that are not valid text."""
    return str(name).encode("utf-8", "backslashreplace").decode("utf-8")
