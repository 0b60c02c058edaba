"""Reading users' text files, and writing ours so that a crash never leaves half of one."""

import io
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, brief

Arrays = dict[str, NDArray[Any]]

_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.cuecheck-partial")
_POSTPONED: ContextVar[tuple[ExitStack, list[tuple[Path, Path]]] | None] = ContextVar(
    "postponed", default=None
)


@contextmanager
def all_or_nothing() -> Iterator[tuple[ExitStack, list[tuple[Path, Path]]]]:
    """Files written inside take their names at the end, so a full disk replaces none of them."""
    if outer := _POSTPONED.get():
        yield outer
        return
    renames: list[tuple[Path, Path]] = []
    with ExitStack() as tidying:
        token = _POSTPONED.set((tidying, renames))
        try:
            yield tidying, renames
        finally:
            _POSTPONED.reset(token)
        for partial, path in renames:
            partial.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that is written beside `path`, and renamed to it once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with all_or_nothing() as (tidying, renames):
        partial, file = _claimed(path, tidying)
        with file:
            yield file
        renames.append((partial, path))


def _claimed(path: Path, tidying: ExitStack) -> tuple[Path, BinaryIO]:
    """Opens a new file beside `path`, locked against `sweep` until `tidying` closes."""
    while True:
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.cuecheck-partial")
        file = partial.open("wb")
        tidying.callback(partial.unlink, missing_ok=True)
        with suppress(OSError):  # a file system without locks is never swept
            _lock(file, tidying, wait=True)
        if partial.exists():
            return partial, file
        file.close()


def _lock(file: BinaryIO, holding: ExitStack, *, wait: bool) -> None:
    if sys.platform != "win32":  # which refuses by itself to delete an open file
        import fcntl

        holding.callback(os.close, copy := os.dup(file.fileno()))
        fcntl.flock(copy, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def partials_of(path: Path) -> Iterator[Path]:
    """The files that were written for `path`, and have not taken its name."""
    return path.parent.glob(f".{path.name}.*.cuecheck-partial")


def sweep(folder: Path) -> None:
    """Delete the half-written files that killed runs left in `folder`."""
    for path in folder.glob(".*.cuecheck-partial"):
        if _PARTIAL.fullmatch(path.name) and not path.is_symlink():
            with suppress(OSError), ExitStack() as holding:
                with path.open("r+b") as file:
                    _lock(file, holding, wait=False)
                path.unlink()


def write_text(path: Path, text: str) -> None:
    sweep(path.parent)
    with atomic(path) as file:
        file.write(text.encode("utf-8"))
        file.flush()
        os.fsync(file.fileno())  # a record that a power cut emptied would block its folder


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    sweep(path.parent)
    with atomic(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_arrays(path: Path, names: Iterable[str] | None = None) -> Arrays:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in (archive if names is None else names)}
    except Exception as error:  # damage shows as nearly any error of zipfile, zlib or NumPy
        raise InputError(
            f"{path} cannot be read as an .npz file ({brief(error)}). "
            "Restore it, or repeat the command that wrote it."
        ) from error


def as_text(file: Any) -> TextIO:
    """Decodes a buffered binary file as UTF-8, or as the UTF-16 of Excel and PowerShell."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))


def read_text(path: Path) -> str:
    """Reads a user's text file, with or without a byte-order mark."""
    try:
        with path.open("rb") as file, as_text(file) as text:
            return text.read()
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
