"""A CSV or TSV file as columns of text, with the line that each row came from."""

import csv
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cuecheck.core.errors import InputError, brief, choices, listing
from cuecheck.core.files import read_text

_SUFFIXES = (".csv", ".tsv", ".txt")
_SEPARATORS = (",", ";", "\t", "|")
_HEADER_WITHIN = 20  # rows, to pass over a title
_PEEK = 65_536  # characters
_GZIP_ERRORS = (OSError, EOFError, zlib.error)

Row = tuple[int, list[str]]  # line number, cells


@dataclass(frozen=True)
class Sheet:
    """`cells` goes by tidied heading, and `spelling` has each heading as it was written."""

    path: Path
    lines: list[int]
    cells: dict[str, list[str]]
    spelling: dict[str, str] = field(default_factory=dict)

    def column(self, heading: str) -> list[str]:
        if heading not in self.cells:
            known = self.cells | self.spelling
            raise InputError(f"{self.path} has no column '{heading}'. {choices(heading, known)}")
        return self.cells[heading]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")

    def filled(self, heading: str, role: str) -> list[str]:
        if "" in (values := self.column(heading)):
            raise self.error(
                values.index(""), f"the {role} is empty. Fill it in, or remove the row."
            )
        return values

    def rows_by(self, keys: list[str]) -> dict[str, int]:
        """The row of each image's name, which may appear only once."""
        rows: dict[str, int] = {}
        for row, key in enumerate(keys):
            if rows.setdefault(key, row) != row:
                raise InputError(
                    f"{self.path} lists {key} on lines {self.lines[rows[key]]} and "
                    f"{self.lines[row]}. Keep one row for each image, with one label."
                )
        return rows

    def decoded(
        self, heading: str, meanings: Mapping[int, str], optional: bool = False
    ) -> list[str]:
        """A column of whole-number codes, in words. The words themselves are accepted too."""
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
    return heading.strip().casefold()


def number(text: str) -> float | None:
    """A decimal comma is accepted, except in 1,234, which could be read in two ways."""
    try:
        value = float(re.sub(r",(?!\d{3}$)", ".", text))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def table_text(path: Path) -> str:
    if path.suffix.lower() != ".gz":
        return read_text(path)
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except (*_GZIP_ERRORS, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not gzipped UTF-8 text ({brief(error)}). Unpack it, or fetch it again."
        ) from error


def peek(path: Path, hoped: Collection[str]) -> set[str]:
    """The row near the top with most of the `hoped` headings. A bad file has none."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            start = file.read(_PEEK)
        return {tidy(cell) for cell in _best_header(path, start, set(hoped))[0]}
    except (*_GZIP_ERRORS, InputError):
        return set()


def read_sheet(
    path: Path, required: Mapping[str, str], only: Collection[str] | None = None
) -> Sheet:
    """`required` maps roles to the headings that mark the header. `only` limits what is kept."""
    written, rows = _best_header(path, table_text(path), set(required.values()))
    if not written:
        raise InputError(f"{path} is empty. It needs path and label columns, and a row an image.")
    header = [tidy(cell) for cell in written]
    for role, heading in required.items():
        if heading not in header:
            raise InputError(
                f"{path} has no column '{heading}'; it has {listing(filter(None, header), 16)}. "
                f"Say which one holds the {role} with --column {role}=NAME."
            )
    return sheet_of(path, written, rows, required.values(), only)


def sheet_of(
    path: Path,
    written: list[str],
    rows: Iterator[Row],
    single_line: Collection[str] = (),
    only: Collection[str] | None = None,
) -> Sheet:
    """The columns of `rows` under the headings `written`."""
    header = [tidy(cell) for cell in written]
    for heading in header:
        if heading and header.count(heading) > 1:
            raise InputError(f"{path} has two columns named '{heading}'. Rename one.")
    kept: dict[int, list[str]] = {
        place: [] for place, name in enumerate(header) if name and (only is None or name in only)
    }
    guarded = [place for place, name in enumerate(header) if name in single_line]
    lines: list[int] = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} headings. "
                "Put quotes around a value that holds the separator."
            )
        cells += [""] * (len(header) - len(cells))
        if any("\n" in cells[place] for place in guarded):
            raise InputError(
                f"{path}, line {line}: a value runs over several lines. "
                "Check for a quote that is never closed."
            )
        lines.append(line)
        for place, column in kept.items():
            column.append(cells[place])
    if not lines:
        raise InputError(f"{path} has headings but no rows. Add a row for each image.")
    columns = {header[place]: column for place, column in kept.items()}
    return Sheet(path, lines, columns, {tidy(name): name for name in written if name})


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Check for a quote that is never closed."
        ) from error


def _best_header(path: Path, text: str, wanted: set[str]) -> tuple[list[str], Iterator[Row]]:
    """The separator is the one that reveals the wanted headings. Rows follow only if all show."""
    best: list[str] = []
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for _, cells in itertools.islice(rows, _HEADER_WITHIN):
            if wanted <= set(map(tidy, cells)):
                return cells, rows
            best = max(best, cells, key=lambda row: (len(wanted & set(map(tidy, row))), len(row)))
    return best, iter(())
