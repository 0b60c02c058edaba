"""Results on disk, keyed by everything that could change them."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays, read_arrays, write_arrays
from cuecheck.core.version import __version__


def default_folder() -> Path:
    chosen = os.environ.get("CUECHECK_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("cuecheck")


@functools.cache
def code_fingerprint() -> str:
    """Of Cuecheck's own source, so that no change to it can meet an older result."""
    digest = hashlib.sha256(__version__.encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


class Cache:
    """Losing an entry costs time and nothing else, so no fault here stops a run."""

    def __init__(self, folder: Path | None, warn: Callable[[str], None]) -> None:
        """With no folder, entries last only as long as this object."""
        self._folder, self._warn = folder, warn
        self._writable = True
        self._held: dict[str, Arrays] = {}

    def get(self, key: str) -> Arrays | None:
        if self._folder is None:
            return dict(self._held[key]) if key in self._held else None
        try:
            return read_arrays(_entry(self._folder, key))
        except InputError:  # absent, or failing its checksum
            return None

    def put(self, key: str, arrays: Arrays) -> None:
        if self._folder is None:
            self._held[key] = arrays
            return
        if not self._writable:
            return
        try:
            write_arrays(_entry(self._folder, key), arrays)
        except OSError as error:
            self._writable = False
            self._warn(
                f"The cache in {self._folder} cannot be written ({error.strerror}), so this run "
                "cannot be resumed. Set CUECHECK_CACHE to a folder with room."
            )


def _entry(folder: Path, key: str) -> Path:
    return folder / "v1" / key[:2] / f"{key}.npz"
