"""Text for people: counts, durations, and users' text and paths made safe to show or pass on."""

import getpass
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path, PurePath

FILES = " Files: "  # what follows it in a note is left out of a report without images

_FORMULA = re.compile(r"[=@]|[-+](?![0-9]+(\.[0-9]+)?\Z)")

_HOMES = ("home", "users")
_SEPARATOR = r"[\\/]+"
_START = re.compile(
    r"(?:(?<![^\s'\"`(\[{=:,;“\u2018])|(?<=file://))(?:/(?![/\s])|\.\.[\\/]|[A-Za-z]:[\\/](?!/)|\\\\\w)"
)
_WORD = r"(?:[^\s\\/'\"`,;()\[\]{}<>“”\u2018\u2019]|(?<=\w)'(?=\w))+"
_WORDS = re.compile(rf"(?:{_WORD}|[\\/])*")
_SPACED_FOLDER = re.compile(rf"(?<![\\/.:])(?: {_WORD}){{1,2}}[\\/]")
_LONGEST = 1024


def harmless(text: str, encoding: str | None = "utf-8") -> str:
    """Spells out control characters in a user's text, and any that the terminal lacks."""
    spelled = "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in text
    )
    if not (encoding := encoding or "ascii").lower().startswith("utf"):
        spelled = spelled.replace("−", "-").replace("–", "-").replace("×", "x")
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def escape_formula(cell: str) -> str:
    """Puts a tab before a cell that a spreadsheet would run as a formula. Our reader strips it."""
    return f"\t{cell}" if _FORMULA.match(cell) else cell


def quote_formula(cell: str) -> str:
    """Puts an apostrophe there instead, which is clearer in a file that only people read."""
    return f"'{cell}" if _FORMULA.match(cell) or cell.startswith(("\t", "\r")) else cell


def shareable(text: str) -> str:
    """Makes each absolute path in `text` relative to the working folder, or else `.../NAME`."""
    if "/" not in text and "\\" not in text:
        return text
    parts, done = [], 0
    while found := _START.search(text, done):
        end = max(_end(text, found.start()), found.end())
        parts += [text[done : found.start()], _shown(text[found.start() : end])]
        done = end
    return "".join([*parts, text[done:]])


def names_user(path: str) -> bool:
    """Whether a path passes through a home folder, or one that is called after this user."""
    parts = re.split(_SEPARATOR, path.casefold())
    return any(part in _HOMES for part in parts[:-1]) or not _user_names().isdisjoint(parts)


def _user_names() -> set[str]:
    names = set()
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no entry
        names.add(Path.home().name.casefold())
        names.add(getpass.getuser().casefold())
    return names - {""}


def _end(text: str, start: int) -> int:
    """Finds where a path ends. A name may hold spaces and brackets, so the disk is asked."""
    end = start
    for mark in re.finditer(r"[\\/]|(?<![\\/.])(?=[.:]?(?:[\s'\",;)]|$))", text[start:][:_LONGEST]):
        if os.path.lexists(text[start : start + mark.end()]):
            end = start + mark.end()
    while True:
        end += len(words[0]) if (words := _WORDS.match(text, end)) else 0
        path = text[start:end].rstrip(".:")
        if os.path.lexists(path) or not (more := _SPACED_FOLDER.match(text, end)):
            return start + len(path)
        end = more.end()


def _shown(path: str) -> str:
    parts = [part for part in re.split(_SEPARATOR, path) if part]
    if path.startswith(".."):
        if not names_user(path):
            return path
    elif len(parts) < 2 or (len(parts) == 2 and len(parts[0]) == 1):  # a class such as /m/01g317
        return path
    elif os.path.isabs(path) and (relative := _within_working_folder(path)):  # noqa: PTH117
        return relative
    is_home = parts[-1].casefold() in _user_names() or parts[-2].casefold() in _HOMES
    return "~" if is_home else f".../{parts[-1]}"


def _within_working_folder(path: str) -> str | None:
    for spelling in (os.path.normpath, os.path.realpath):
        with suppress(ValueError, OSError):
            relative = PurePath(spelling(path)).relative_to(Path.cwd()).as_posix()
            return None if names_user(relative) else relative
    return None
