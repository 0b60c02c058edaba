"""The files that hold manifests, and the limits on their size."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import as_text

MOST_ROWS = 2_000_000
MOST_BYTES = 500_000_000  # unpacked
MOST_CELLS = 100_000_000
HEADER_WITHIN = 20  # rows, to pass over a title

_LONGEST_LINE = 1_000_000  # characters
_SEPARATED = (".csv", ".tsv", ".tab", ".txt")
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_FORMULA = re.compile(r"[=@]|[-+](?![0-9]+(\.[0-9]+)?\Z)")
_EMPTY_LINES = re.compile(r"\n\n+")
_AS_UTF8 = "Save it as UTF-8; Excel calls that 'CSV UTF-8'."
_SMALLER = "Use a sample of its rows, or fewer columns."


def neutral(cell: str) -> str:
    """A spreadsheet takes nothing after a tab for a formula, and our reader strips the tab."""
    return f"\t{cell}" if _FORMULA.match(cell) else cell


def is_table(path: Path) -> bool:
    return _unpacked_name(path).endswith(_SEPARATED) or is_json_lines(path) or is_parquet(path)


def is_json_lines(path: Path) -> bool:
    return _unpacked_name(path).endswith(_JSON_LINES)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET


def table_named(folder: Path, stem: str) -> Path | None:
    suffixes = (".csv", ".tsv", *_JSON_LINES, *_PARQUET)
    return next(filter(Path.is_file, (folder / f"{stem}{suffix}" for suffix in suffixes)), None)


def _unpacked_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def check_size(path: Path, rows: int = 0, cells: int = 0, size: int = 0) -> None:
    for count, most, what in (
        (rows, MOST_ROWS, "rows"),
        (cells, MOST_CELLS, "cells"),
        (size, MOST_BYTES, "bytes"),
    ):
        if count > most:
            raise InputError(f"{path} holds more than the limit of {most:,} {what}. {_SMALLER}")


@contextmanager
def opened(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file, as_text(file, errors) as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. {_AS_UTF8}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not gzipped UTF-8 text ({brief(error)}). Unpack it, or fetch it again."
        ) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error


def count_lines(path: Path) -> int:
    """Holds a little of the file at a time, so one that is past a limit is refused cheaply."""
    lines = size = 0
    with opened(path) as file:
        check_size(path, size=path.stat().st_size)
        while part := file.read(_LONGEST_LINE):
            ends = _EMPTY_LINES.sub("\n", part).count("\n")
            lines, size = lines + ends, size + len(part.encode())
            check_size(path, rows=lines - HEADER_WITHIN, size=size)
            if "\0" in part:
                raise InputError(f"{path} is not UTF-8 text, but binary. {_AS_UTF8}")
            if not ends and len(part) == _LONGEST_LINE:
                raise InputError(
                    f"{path} has a line of over {_LONGEST_LINE:,} characters. "
                    "Give each image a line of its own, without its pixels."
                )
    return lines


def check_rows(path: Path, lines: int, rows: Iterable[object]) -> None:
    """So near the limit, only a count of the rows themselves tells. None of them is kept."""
    if lines >= MOST_ROWS:
        check_size(path, rows=sum(1 for _ in rows))


def lines_of(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from file
