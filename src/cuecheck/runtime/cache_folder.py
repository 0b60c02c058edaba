"""The cache's folder: where it is, which files in it are ours, and how much they may take."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter, ValidationError

from cuecheck.core.errors import InputError
from cuecheck.core.files import sweep

DEFAULT_LIMIT = "20GB"

# CUECHECK_CACHE may name any folder, so an entry's name says whose it is.
_SUFFIX = ".cuecheck.npz"
_OF_EARLIER_RELEASES = re.compile(r"[0-9a-f]{32}\.npz|\.[0-9a-f]{32}\.npz\.[0-9a-f]{8}\.partial")


@dataclass(frozen=True, order=True)
class Entry:
    used: int  # when, in nanoseconds
    path: str
    size: int


def default_folder() -> Path:
    chosen = os.environ.get("CUECHECK_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("cuecheck")


def size_limit() -> float:
    """In bytes; infinite for none."""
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
    """`path_of`, in folders that only their owner can open, with whatever they held before."""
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
    """Least recently used first."""
    ours_alone = folder == user_cache_path("cuecheck")
    found = []
    for shelf in _shelves(folder):
        with suppress(OSError), os.scandir(shelf) as files:
            for file in files:
                earlier = ours_alone and _OF_EARLIER_RELEASES.fullmatch(file.name)
                if (earlier or file.name.endswith(_SUFFIX)) and file.is_file(follow_symlinks=False):
                    with suppress(OSError):  # another run has just removed it
                        status = file.stat()
                        found.append(Entry(status.st_mtime_ns, file.path, status.st_size))
    return sorted(found)


def trim(folder: Path, limit: float, down_to: float) -> int:
    """Sweep up after killed runs, and make room if the entries pass `limit`. Returns their size."""
    for shelf in _shelves(folder):
        sweep(shelf)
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


def _shelves(folder: Path) -> list[Path]:
    try:
        return [path for path in (folder / "v1").iterdir() if len(path.name) == 2 and path.is_dir()]
    except OSError:
        return []
