"""One run at a time in a folder. The system holds the lock, so it ends with a killed run."""

import errno
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

from cuecheck.core.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

LOCK_FILE = ".cuecheck-lock"
_HELD: ContextVar[frozenset[str]] = ContextVar("held", default=frozenset())
_OPEN: set[BinaryIO] = set()


@contextmanager
def locked(folder: Path | None) -> Iterator[None]:
    """Locks a folder, or refuses if another run has. One that stays empty is not left behind."""
    if folder is None or (real := os.path.realpath(folder)) in _HELD.get():
        yield
        return
    with ExitStack() as undo:
        try:
            for missing in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                undo.callback(_remove_if_empty, missing)
            _take(folder, undo)
        except FileExistsError as error:
            raise InputError(f"{error.filename} is a file. Name a folder.") from error
        except OSError as error:
            raise InputError(
                f"{folder} cannot be written: {error.strerror}. "
                "Check the path, its permissions and the free space, or choose another folder."
            ) from error
        undo.callback(_HELD.reset, _HELD.set(_HELD.get() | {real}))
        yield


def locks_out_folder(
    name: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a function lock the folder `out` of its argument `name` while it runs."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def called(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with locked(signature.bind(*args, **kwargs).arguments[name].out):
                return function(*args, **kwargs)

        return called

    return decorate


def _take(folder: Path, undo: ExitStack) -> None:
    path = folder / LOCK_FILE
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as attempt, suppress(FileNotFoundError):  # its holder has just tidied up
            file = attempt.enter_context(path.open("ab", buffering=0))
            if not _locked(file):
                raise InputError(
                    f"Another Cuecheck run is writing to {folder}. "
                    "Wait for it to end, or choose another folder."
                )
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                attempt.pop_all()
                _OPEN.add(file)
                undo.callback(_release, file, path)
                return


def _locked(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a file system without locks must not stop the run
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _release(file: BinaryIO, path: Path) -> None:
    _OPEN.discard(file)
    if sys.platform == "win32":  # which cannot delete an open file
        file.close()
    with file, suppress(OSError):
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _disown() -> None:
    """Closes a forked worker's copies of the locks, since it may outlive a killed run."""
    while _OPEN:
        _OPEN.pop().close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
