"""Reads a table's file with `csv`, `json` or pyarrow, within limits on its size."""

import csv
import gzip
import itertools
import json
import math
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, brief, choices
from cuecheck.core.files import as_text, printable
from cuecheck.data.image_files import IMAGE_SUFFIXES

Row = tuple[int, list[str]]  # its number in the file, and its cells
Rows = Callable[[], Iterator[Row]]  # each call reads them afresh

MOST_ROWS, MOST_CELLS, MOST_BYTES = 2_000_000, 100_000_000, 500_000_000  # unpacked
NESTED = "[…]"  # stands for a value that no cell can hold
CORNERS = 4  # of a box, which is the one list that a cell can hold

_JSON_LINES, _PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
_SUFFIXES = (".csv", ".tsv", *_JSON_LINES, *_PARQUET)
_SEPARATORS = ",;\t|"
_LONGEST_LINE = 1_000_000  # characters
_HEADER_WITHIN = 20  # rows, to pass over a title
_BATCH = 256  # rows; in Parquet, a repeated value can unpack to any size
_IMAGE = rf"(?i:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
_LISTED = re.compile(rf'\s*"?([^"]+?{_IMAGE})"?[\s{_SEPARATORS}]+"?([^"{_SEPARATORS}\s]+)"?[\s,;]*')
_AS_UTF8 = "Save it as UTF-8; Excel calls that 'CSV UTF-8'."


@dataclass(frozen=True)
class Sheet:
    """A table as columns of text, with the line that each row came from.

    `cells` is keyed by lower-case heading, and `spelling` has each heading as it was written.
    """

    path: Path
    lines: list[int]
    cells: dict[str, list[str]]
    spelling: dict[str, str] = field(default_factory=dict)
    noun: str = "line"  # what `lines` count

    def column(self, heading: str) -> list[str]:
        if heading not in self.cells:
            known = self.cells | self.spelling
            raise InputError(f"{self.path} has no column '{heading}'. {choices(heading, known)}")
        return self.cells[heading]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.noun} {self.lines[row]}: {problem}")

    def filled(self, heading: str, role: str) -> list[str]:
        """Returns a column, which must have a value in every row."""
        if not self.lines:
            raise InputError(f"{self.path} has headings but no rows. Add a row for each image.")
        if "" in (values := self.column(heading)):
            raise self.error(
                values.index(""), f"the {role} is empty. Fill it in, or remove the row."
            )
        return values

    def rows_by(self, keys: list[str]) -> dict[str, int]:
        """Maps each image's name to its row, and refuses a name that appears twice."""
        rows: dict[str, int] = {}
        for row, key in enumerate(keys):
            if rows.setdefault(key, row) != row:
                raise InputError(
                    f"{self.path} lists {key} on {self.noun}s {self.lines[rows[key]]} and "
                    f"{self.lines[row]}. Keep one row for each image, with one label."
                )
        return rows

    def decoded(
        self, heading: str, meanings: Mapping[int, str], optional: bool = False
    ) -> list[str]:
        """Turns a column of whole-number codes into their words, which it may hold already."""
        known: dict[float | str, str] = {"": ""} if optional else {}
        for code, word in meanings.items():
            known[code] = known[tidy(word)] = word
        found: dict[str, str] = {}
        for value in dict.fromkeys(values := self.column(heading)):
            plain = tidy(value) if (parsed := number(value)) is None else parsed
            if plain not in known:
                raise self.error(
                    values.index(value),
                    f"{self.spelling.get(heading, heading)} is '{value}'. "
                    f"Write {' or '.join(map(str, meanings))}.",
                )
            found[value] = known[plain]
        return [found[value] for value in values]


def tidy(heading: str) -> str:
    """Returns a heading in the form in which headings are compared."""
    return heading.strip().casefold()


def number(text: str) -> float | None:
    """Parses a finite number, or returns None. A decimal comma is accepted, except in 1,234."""
    try:
        value = float(re.sub(r",(?!\d{3}$)", ".", text))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def cell_of(value: object) -> str:
    """Converts a typed value to the text that a CSV file would hold.

    A column with a gap turns 1 into 1.0 and the gap into NaN, so both are turned back.
    """
    if isinstance(value, str):
        return printable(value).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple) and len(value) in (0, CORNERS):
        numbers = all(isinstance(item, int | float) for item in value)
        return f"[{', '.join(map(str, value))}]" * bool(value) if numbers else NESTED
    return NESTED if isinstance(value, list | tuple | dict | bytes) else str(value)


def is_table(path: Path) -> bool:
    """Whether a file is named like a table. HAM10000's is published without a suffix."""
    if not path.suffix:
        return bool(re.search("metadata|labels|annotations", path.name, re.IGNORECASE))
    return _ends_in(path, *_SUFFIXES, ".tab", ".txt")


def table_named(folder: Path, stem: str) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{stem}{suffix}" for suffix in _SUFFIXES)), None)


def check_size(path: Path, rows: int = 0, cells: int = 0, size: int = 0) -> None:
    limits = (rows, MOST_ROWS, "rows"), (cells, MOST_CELLS, "cells"), (size, MOST_BYTES, "bytes")
    for count, most, what in limits:
        if count > most:
            raise InputError(
                f"{path} holds more than the limit of {most:,} {what}. "
                "Use a sample of its rows, or fewer columns."
            )


def peek(path: Path, expected: Collection[str]) -> set[str]:
    """Returns the headings that `read_sheet` would find, or none if the file is unreadable."""
    try:
        return set(map(tidy, _opened(path, expected, _HEADER_WITHIN)[0]))
    except InputError:
        return set()


def read_sheet(path: Path, expected: Collection[str], only: Collection[str] | None = None) -> Sheet:
    """Reads the table under the row that has most of the `expected` headings."""
    written, rows = _opened(path, expected)
    if not written:
        raise InputError(f"{path} is empty. It needs path and label columns, and a row an image.")
    return sheet_of(path, written, rows, only)


def sheet_of(path: Path, written: list[str], rows: Rows, only: Collection[str] | None) -> Sheet:
    """Collects `rows` under the headings `written`, keeping all columns or `only` some."""
    header = [tidy(cell) for cell in written]
    for heading, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{path} has two columns named '{heading}'. Rename one.")
    count = size = 0  # the first pass keeps nothing, so a file past a limit cannot fill memory
    sizes = (sum(map(len, cells)) for _, cells in rows())
    while part := list(itertools.islice(sizes, _BATCH)):
        count, size = count + len(part), size + sum(part)
        check_size(path, count, count * len(header), size)
    kept = {at: name for at, name in enumerate(header) if name and (only is None or name in only)}
    spelling = {tidy(name): name for name in written if name}
    noun = "row" if _ends_in(path, *_PARQUET) else "line"
    sheet = Sheet(path, [], {name: [] for name in kept.values()}, spelling, noun)
    for line, cells in rows():
        if not any(cells) or cells == written:  # files joined end to end repeat their headings
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} headings. "
                "Put quotes around a value that holds the separator."
            )
        cells += [""] * (len(header) - len(cells))
        sheet.lines.append(line)
        for at, name in kept.items():
            sheet.cells[name].append(sys.intern(cells[at]))  # most values repeat
    return sheet


def lines_of(path: Path) -> Iterator[str]:
    """Yields the lines of a text file, which is refused as soon as it passes a limit."""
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
            f"{path} is not gzipped UTF-8 text ({brief(error)}). Unpack it."
        ) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error


def _ends_in(path: Path, *suffixes: str) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def _opened(
    path: Path, expected: Collection[str], most: int | None = None
) -> tuple[list[str], Rows]:
    """Returns the headings as written, and the rows. `most` JSON lines are searched for keys."""
    if _ends_in(path, *_PARQUET):
        return next(_parquet(path))[1], lambda: itertools.islice(_parquet(path), 1, None)
    if _ends_in(path, *_JSON_LINES):
        keys: dict[str, object] = {}
        for count, (_, fields) in enumerate(itertools.islice(_json_lines(path), most), 1):
            keys |= fields
            check_size(path, count, count * len(keys))
        return list(map(printable, keys)), lambda: (
            (line, [cell_of(fields.get(key)) for key in keys]) for line, fields in _json_lines(path)
        )
    top = list(itertools.islice(filter(str.strip, lines_of(path)), _HEADER_WITHIN))
    tried = [
        (separator, list(map(_plain, row)))
        for separator, line in itertools.product(_SEPARATORS, top)
        for row in csv.reader(
            [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
        )
    ]
    separator, header = max(
        tried,
        key=lambda one: (len({*expected} & {*map(tidy, one[1])}), len(one[1])),
        default=(",", []),
    )
    if top and _LISTED.fullmatch(top[0]) and len({*expected} & {*map(tidy, header)}) < 2:
        return ["path", "label"], partial(_path_list, path)
    return header, partial(_csv, path, separator, header)


def _plain(cell: str) -> str:
    """Strips a cell. `="007"` is how exports stop Excel from dropping leading zeros."""
    cell = cell.strip().strip("\ufeff\u200b")
    return cell[2:-1] if cell[:2] == '="' and cell[2:].endswith('"') else cell


def _csv(path: Path, separator: str, header: list[str]) -> Iterator[Row]:
    """Yields the rows below `header`. What stands above it is a title, unless it names an image."""
    reader = csv.reader(lines_of(path), delimiter=separator, skipinitialspace=True)
    below, line = False, 0
    try:
        for row in reader:
            cells, spans, line = list(map(_plain, row)), reader.line_num - line, reader.line_num
            # A note may well have several lines, but not one that holds a further row.
            if spans > 1 and any(re.search(rf"\n.*{_IMAGE}\b", c) and separator in c for c in row):
                raise csv.Error("a value runs over several lines")
            if below and any(cells):
                yield line, cells
            elif len(cells) > 1 and any(re.fullmatch(rf"\S+{_IMAGE}", cell) for cell in cells):
                raise InputError(
                    f"{path}, line {line}: an image is listed above any headings. "
                    "Put the headings, such as path and label, in the first row."
                )
            below = below or cells == header
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Check for a quote that is never closed."
        ) from error


def _path_list(path: Path) -> Iterator[Row]:
    """Yields lines of a path and a label, without headings, as DomainNet and Caffe have them."""
    for number, line in enumerate(lines_of(path), 1):
        if found := _LISTED.fullmatch(line):
            yield number, [found[1], found[2]]
        elif line.strip().strip(_SEPARATORS):
            raise InputError(
                f"{path}, line {number}: not an image's path and one label, as the first line is. "
                "Mend it, or give the columns headings such as path,label."
            )


def _json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines_of(path), 1):
        try:
            if not isinstance(fields := json.loads(line.strip() or "{}"), dict):
                raise ValueError(f"it is a {type(fields).__name__}")
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: not a JSON object ({getattr(error, 'msg', error)}). "
                'Write one on each line, as in {"path": "a.jpg", "label": "cat"}.'
            ) from error
        if fields:
            yield number, fields


def _parquet(path: Path) -> Iterator[Row]:
    """Yields the headings, and then the rows. Embeddings and pixels are never read."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise InputError(
            f"{path} is a Parquet file, which needs pyarrow: pip install 'cuecheck[parquet]'. "
            "Or save it as CSV."
        ) from error
    try:
        with path.open("rb") as source:
            file = parquet.ParquetFile(source)
            names, about, numbers = file.schema_arrow.names, file.metadata, itertools.count(1)
            yield 0, names
            groups = map(about.row_group, range(about.num_row_groups))
            values, sizes = Counter[str](), Counter[str]()
            for chunk in (group.column(at) for group in groups for at in range(group.num_columns)):
                name = chunk.path_in_schema.partition(".list.")[0]  # a struct's fields match none
                values[name] += chunk.num_values
                sizes[name] += chunk.total_uncompressed_size
            plain = [name for name in names if 0 < values[name] <= CORNERS * about.num_rows]
            check_size(path, about.num_rows, size=sum(sizes[name] for name in plain))
            for batch in file.iter_batches(_BATCH, columns=plain, use_threads=False):
                columns = [_texts(batch[n]) if n in plain else [NESTED] * len(batch) for n in names]
                yield from ((next(numbers), list(cells)) for cells in zip(*columns, strict=True))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({brief(error)}). Write or fetch it again."
        ) from error


def _texts(column: Any) -> list[str]:
    if str(column.type).startswith(("time", "duration", "float")):
        # Python's types have no nanoseconds, and would spell a 32-bit 0.1 in seventeen digits.
        return ["" if text in (None, "nan") else text for text in column.cast("string").to_pylist()]
    values = column.to_pylist()
    return [cell_of(v.decode("utf-8", "replace") if isinstance(v, bytes) else v) for v in values]
