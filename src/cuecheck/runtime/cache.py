"""Results on disk, keyed by everything that could change them."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from cuecheck.core import entry_points
from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays, atomic, read_arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.version import __version__
from cuecheck.runtime import cache_folder

_CHECKSUM = "_checksum"
_COMPRESSED_BYTES = 2**22  # anything larger is weights or features: slow to pack, and no smaller
_SLACK = 0.1  # of the limit: freed by a trim, so that the folder is seldom listed


@functools.cache
def code_fingerprint() -> str:
    """Of Cuecheck's source and its plug-ins', so that no change can meet an older result."""
    digest = hashlib.sha256(__version__.encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    for entry in entry_points.installed():
        digest.update(entry_points.source_digest(entry).encode())
    return digest.hexdigest()


class Cache:
    """Losing an entry costs time and nothing else, so no fault here stops a run."""

    def __init__(
        self, folder: Path | None, warn: Callable[[str], None], keep_pixels: bool = False
    ) -> None:
        """With no folder, entries last only as long as this object."""
        self._folder, self._warn = folder, warn
        self.takes_pixels = keep_pixels or folder is None
        self._limit = cache_folder.size_limit() if folder else 0
        self._room = 0.0  # bytes that may be written before the folder is measured again
        self._warned = False
        self._counting = threading.Lock()
        self._held: dict[str, Arrays] = {}

    def get(self, key: str) -> Arrays | None:
        if self._folder is None:
            return dict(self._held[key]) if key in self._held else None
        path = cache_folder.path_of(self._folder, key)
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

    def put(self, key: str, arrays: Arrays) -> None:
        if self._folder is None:
            self._held[key] = arrays
            return
        arrays = {name: np.asarray(values) for name, values in arrays.items()}
        if not self.takes_pixels and any(map(_are_pixels, arrays.values())):
            return
        small = sum(values.nbytes for values in arrays.values()) <= _COMPRESSED_BYTES
        save = np.savez_compressed if small else np.savez
        checked = {**arrays, _CHECKSUM: np.array(fingerprint(key, arrays))}
        try:
            with atomic(cache_folder.private_path(self._folder, key)) as file:
                cache_folder.keep_private(Path(file.name), 0o600)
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
                f"has no room for an entry of {cache_folder.readable_size(size)}",
                "Raise CUECHECK_CACHE_LIMIT.",
            )
        else:
            self._make_room(self._folder, size)

    def drop(self, key: str) -> None:
        self._held.pop(key, None)
        if self._folder:
            with suppress(OSError):
                cache_folder.path_of(self._folder, key).unlink()

    def _make_room(self, folder: Path, written: int) -> None:
        with self._counting:
            self._room -= written
            if self._room < 0:
                held = cache_folder.trim(folder, self._limit, (1 - _SLACK) * self._limit)
                # Never all that is free, since other runs may be filling it too.
                self._room = min(self._limit - held, _SLACK * self._limit)

    def _cannot_resume(self, cause: str, mend: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"The cache in {self._folder} {cause}, so this run cannot be resumed. {mend}"
            )


def _are_pixels(values: np.ndarray) -> bool:
    """Whoever keeps pictures keeps them as bytes, with their three channels first or last."""
    return values.dtype == np.uint8 and values.ndim >= 3 and 3 in values.shape[-3::2]


class _TooLargeError(Exception):
    pass
