"""The files that hold manifests, and the limits on their size."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import as_text

MOST_ROWS = 2_000_000
MOST_BYTES = 500_000_000  # unpacked
MOST_CELLS = 100_000_000

_LONGEST_LINE = 1_000_000  # characters
_SEPARATED = (".csv", ".tsv", ".tab", ".txt")
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_AS_UTF8 = "Save it as UTF-8; Excel calls that 'CSV UTF-8'."
_SMALLER = "Use a sample of its rows, or fewer columns."


def is_table(path: Path) -> bool:
    """Whether a file is named like a table. HAM10000's is published without a suffix."""
    if not path.suffix:
        return bool(re.search("metadata|labels|annotations", path.name, re.IGNORECASE))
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


def lines_of(path: Path) -> Iterator[str]:
    """The lines of a text file, which is refused as soon as it passes a limit."""
    opener, size = gzip.open if path.suffix.lower() == ".gz" else open, 0
    try:
        check_size(path, size=path.stat().st_size)
        with opener(path, "rb") as file, as_text(file) as text:
            while line := text.readline(_LONGEST_LINE):
                if (size := size + len(line)) > MOST_BYTES:
                    check_size(path, size=size)
                if "\0" in line:
                    raise InputError(f"{path} is not UTF-8 text, but binary. {_AS_UTF8}")
                if len(line) == _LONGEST_LINE:
                    raise InputError(
                        f"{path} has a line of over {_LONGEST_LINE:,} characters. "
                        "Give each image a line of its own, without its pixels."
                    )
                yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. {_AS_UTF8}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not gzipped UTF-8 text ({brief(error)}). Unpack it, or fetch it again."
        ) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error
