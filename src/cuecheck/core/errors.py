"""The error that users are meant to read, and helpers for wording it."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """Bad input. The message names the file or setting, the cause and the mend."""


class NothingToTreatError(Exception):
    """A remedy found nothing to train against, and so made no model. The message says why."""

    def __init__(self, message: str, suggests: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.suggests = list(suggests)  # other remedies that may help


class UnmetNeedError(InputError):
    """A probe lacks something. Unless it was asked for, that is a recorded skip."""


class ProcessError(RuntimeError):
    """One of a run's processes crashed or was killed, which ends them all."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items and count the rest."""
    names = [f"'{item}'" for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def choices(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or else all of them."""
    if not (names := list(known)):
        return "There are none to choose from."
    near = difflib.get_close_matches(typed, names, n=1, cutoff=0.75)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from {listing(names, 16)}."


def brief(error: BaseException) -> str:
    """Puts another library's error on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__
