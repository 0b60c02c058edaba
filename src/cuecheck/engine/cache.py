"""Results on disk, keyed by everything that could change them, in a folder of limited size."""

import functools
import hashlib
import math
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter, ValidationError

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays, atomic, read_arrays, sweep
from cuecheck.core.hashing import fingerprint
from cuecheck.core.version import __version__
from cuecheck.plugins import installed, source_digest

_CHECKSUM = "_checksum"
_COMPRESSED_BYTES = 2**22  # anything larger is weights: slow to pack, and no smaller
_SLACK = 0.1  # of the limit: freed by a trim, so that the folder is seldom listed
_SPARE = 0.5  # of the limit: the most that a run fills with what it does not need to resume

DEFAULT_LIMIT = "20GB"

# CUECHECK_CACHE may name any folder, so an entry's name says whose it is.
_SUFFIX = ".cuecheck.npz"


@functools.cache
def code_fingerprint() -> str:
    """Hash the source of Cuecheck and its plug-ins, so that changed code meets no older result."""
    digest = hashlib.sha256(__version__.encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    for entry in installed():
        digest.update(source_digest(entry).encode())
    return digest.hexdigest()


class Cache:
    """Named arrays on disk. Losing an entry costs only time, so no fault here stops a run."""

    def __init__(
        self, folder: Path | None, warn: Callable[[str], None], keep_pixels: bool = False
    ) -> None:
        """With no folder, entries last only as long as this object."""
        self._folder, self._warn = folder, warn
        self.takes_pixels = keep_pixels or folder is None
        self._limit = size_limit() if folder else 0
        self._room = 0.0  # bytes that may be written before the folder is measured again
        self._spare_room = _SPARE * self._limit
        self._warned = False
        self._counting = threading.Lock()
        self._held: dict[str, Arrays] = {}

    def get(self, key: str) -> Arrays | None:
        if self._folder is None:
            return dict(self._held[key]) if key in self._held else None
        path = path_of(self._folder, key)
        try:
            arrays = read_arrays(path)
        except InputError:  # absent or damaged
            return None
        # The archive's own checksums miss a member lost from its index, and swapped files.
        if str(arrays.pop(_CHECKSUM, "")) != fingerprint(key, arrays):
            return None
        with suppress(OSError):
            os.utime(path)
        return arrays

    def keys(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`, which has two characters or more."""
        if self._folder is None:
            return sorted(key for key in self._held if key.startswith(prefix))
        try:
            names = [file.name for file in path_of(self._folder, prefix).parent.iterdir()]
        except OSError:
            return []
        ours = (name for name in names if name.startswith(prefix) and name.endswith(_SUFFIX))
        return sorted(name.removesuffix(_SUFFIX) for name in ours)

    def reserve_spare(self, size: int) -> bool:
        """Whether so many more bytes may be written without pushing out this run's own results."""
        self._spare_room -= size
        return self._spare_room >= 0

    def put(self, key: str, arrays: Arrays, compress: bool = True) -> None:
        if self._folder is None:
            self._held[key] = arrays
            return
        arrays = {name: np.asarray(values) for name, values in arrays.items()}
        if not self.takes_pixels and any(map(_are_pixels, arrays.values())):
            return
        small = sum(values.nbytes for values in arrays.values()) <= _COMPRESSED_BYTES
        save = np.savez_compressed if compress and small else np.savez
        checked = {**arrays, _CHECKSUM: np.array(fingerprint(key, arrays))}
        try:
            with atomic(private_path(self._folder, key)) as file:
                keep_private(Path(file.name), 0o600)
                save(file, allow_pickle=False, **checked)
                size = file.tell()
                if size > (1 - _SLACK) * self._limit:
                    raise _TooLargeError
        except OSError as error:
            self._cannot_resume(
                f"cannot be written ({error.strerror})", "Set CUECHECK_CACHE to a folder with room."
            )
        except _TooLargeError:  # it would push all else out, and then itself
            self._cannot_resume(
                f"has no room for an entry of {readable_size(size)}",
                "Raise CUECHECK_CACHE_LIMIT.",
            )
        else:
            self._make_room(self._folder, size)

    def drop(self, key: str) -> None:
        self._held.pop(key, None)
        if self._folder:
            with suppress(OSError):
                path_of(self._folder, key).unlink()

    def _make_room(self, folder: Path, written: int) -> None:
        with self._counting:
            self._room -= written
            if self._room < 0:
                held = trim(folder, self._limit, (1 - _SLACK) * self._limit)
                # Never all that is free, since other runs may be filling it too.
                self._room = min(self._limit - held, _SLACK * self._limit)

    def _cannot_resume(self, cause: str, mend: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"The cache in {self._folder} {cause}, so this run cannot be resumed. {mend}"
            )


def _are_pixels(values: np.ndarray) -> bool:
    """Whether an array holds pictures: bytes, with three channels first or last."""
    return values.dtype == np.uint8 and values.ndim >= 3 and 3 in values.shape[-3::2]


class _TooLargeError(Exception):
    pass


@dataclass(frozen=True, order=True)
class Entry:
    used: int  # when, in nanoseconds
    path: str
    size: int


def default_folder() -> Path:
    chosen = os.environ.get("CUECHECK_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("cuecheck")


def size_limit() -> float:
    """The cache's limit in bytes, from CUECHECK_CACHE_LIMIT. It is infinite for `none`."""
    text = os.environ.get("CUECHECK_CACHE_LIMIT", "").strip() or DEFAULT_LIMIT
    if text.casefold() == "none":
        return math.inf
    # A bare number is refused, because 50 meant as gigabytes would empty the cache.
    if re.fullmatch(r"\d+(\.\d+)? ?[kmgt](i?b)?", text, re.IGNORECASE | re.ASCII):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(text.upper().removesuffix("B") + "B"))
    raise InputError(
        f"CUECHECK_CACHE_LIMIT is '{text}', which is not a size. Write it as 500MB, 20GB or none."
    )


def readable_size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def path_of(folder: Path, key: str) -> Path:
    return folder / "v1" / key[:2] / f"{key}{_SUFFIX}"


def private_path(folder: Path, key: str) -> Path:
    """The entry's path, after making its folders ones that only their owner can open."""
    path = path_of(folder, key)
    folder.mkdir(0o700, parents=True, exist_ok=True)  # one that was there may hold other things
    for own in (path.parents[1], path.parent):
        own.mkdir(0o700, exist_ok=True)
        keep_private(own, 0o700)
    return path


def keep_private(path: Path, mode: int) -> None:
    if os.name == "posix" and path.stat().st_mode & 0o077:
        path.chmod(mode)


def entries(folder: Path) -> list[Entry]:
    """List Cuecheck's entries in `folder`, the least recently used first."""
    found = []
    for subfolder in _subfolders(folder):
        with suppress(OSError), os.scandir(subfolder) as files:
            for file in files:
                if file.name.endswith(_SUFFIX) and file.is_file(follow_symlinks=False):
                    with suppress(OSError):  # another run has just removed it
                        status = file.stat()
                        found.append(Entry(status.st_mtime_ns, file.path, status.st_size))
    return sorted(found)


def trim(folder: Path, limit: float, down_to: float) -> int:
    """Sweep up after killed runs, and make room if the entries pass `limit`. Returns their size."""
    for subfolder in _subfolders(folder):
        sweep(subfolder)
    held = entries(folder)
    total = sum(entry.size for entry in held)
    for entry in held if total > limit else ():
        if total <= down_to:
            break
        with suppress(OSError):
            Path(entry.path).unlink(missing_ok=True)
            total -= entry.size
    return total


def clear(folder: Path) -> None:
    trim(folder, -1, -1)


def _subfolders(folder: Path) -> list[Path]:
    try:
        return [path for path in (folder / "v1").iterdir() if len(path.name) == 2 and path.is_dir()]
    except OSError:
        return []
