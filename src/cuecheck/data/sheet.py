"""A table as columns of text, with the line that each row came from."""

import csv
import io
import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.data import table_files
from cuecheck.data.table_files import HEADER_WITHIN, check_size, is_json_lines, is_parquet
from cuecheck.data.typed_tables import NESTED, Row, read_typed, typed_headings

_SEPARATORS = (",", ";", "\t", "|")
_PEEK = 65_536  # characters
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{1,4}\b")
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how exports stop Excel from dropping leading zeros


@dataclass(frozen=True)
class Sheet:
    """`cells` goes by tidied heading, and `spelling` has each heading as it was written."""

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
                    f"{self.path} lists {key} on {self.noun}s {self.lines[rows[key]]} and "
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


def peek(path: Path, hoped: Collection[str]) -> set[str]:
    """The row near the top with most of the `hoped` headings. A bad file has none."""
    try:
        if is_parquet(path) or is_json_lines(path):
            return set(map(tidy, typed_headings(path, _PEEK)))
        with table_files.opened(path, errors="replace") as file:
            start = file.read(_PEEK)
        return set(map(tidy, _best_header(path, lambda: io.StringIO(start), set(hoped))[0]))
    except InputError:
        return set()


def read_sheet(
    path: Path, required: Mapping[str, str], only: Collection[str] | None = None
) -> Sheet:
    """`required` maps roles to the headings that mark the header. `only` limits what is kept."""
    if is_parquet(path) or is_json_lines(path):
        written, rows = read_typed(path)
    else:
        lines = table_files.count_lines(path)
        find = partial(_best_header, path, lambda: table_files.lines_of(path), {*required.values()})
        table_files.check_rows(path, lines, find()[1])
        written, rows = find()
        check_size(path, cells=lines * sum(map(bool, written)))
    if not written:
        raise InputError(f"{path} is empty. It needs path and label columns, and a row an image.")
    header = [tidy(cell) for cell in written]
    for role, heading in required.items():
        if heading not in header:
            raise InputError(
                f"{path} has no column '{heading}'; it has {listing(filter(None, header), 16)}. "
                f"Say which one holds the {role} with --column {role}=NAME."
                + " If it holds the images, give it to Python as a dataset."
                * is_parquet(path)
            )
    sheet = sheet_of(path, written, rows, required.values(), only)
    for role, heading in required.items():
        if NESTED in (values := sheet.cells.get(heading, [])):
            mend = {
                "label": "Multi-label data is not supported.",
                "path": "Load a file that holds its images as a Hugging Face dataset.",
            }.get(role, "Give one.")
            raise sheet.error(values.index(NESTED), f"the {role} is not a single value. {mend}")
    return sheet


def sheet_of(
    path: Path,
    written: list[str],
    rows: Iterator[Row],
    single_line: Collection[str] = (),
    only: Collection[str] | None = None,
) -> Sheet:
    """The columns of `rows` under the headings `written`."""
    header = [tidy(cell) for cell in written]
    for heading, count in Counter(header).items():
        if heading and count > 1:
            raise InputError(f"{path} has two columns named '{heading}'. Rename one.")
    kept: dict[int, list[str]] = {
        place: [] for place, name in enumerate(header) if name and (only is None or name in only)
    }
    guarded = [place for place, name in enumerate(header) if name in single_line]
    width = max((place + 1 for place, name in enumerate(header) if name), default=0)
    noun = "row" if is_parquet(path) else "line"
    lines: list[int] = []
    for line, cells in rows:
        if cells == written:  # files joined end to end repeat their headings
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} headings. "
                "Put quotes around a value that holds the separator."
            )
        cells += [""] * (width - len(cells))
        if "\n" in "".join(cells) and (
            any("\n" in cells[place] for place in guarded) or _swallows_rows(path, cells, width)
        ):
            raise InputError(
                f"{path}, {noun} {line}: a value runs over several lines. "
                "Check for a quote that is never closed."
            )
        lines.append(line)
        for place, column in kept.items():
            column.append(sys.intern(cells[place]))  # most values repeat
    check_size(path, rows=len(lines))
    if not lines:
        raise InputError(f"{path} has headings but no rows. Add a row for each image.")
    columns = {header[place]: column for place, column in kept.items()}
    return Sheet(path, lines, columns, {tidy(name): name for name in written if name}, noun)


def _swallows_rows(path: Path, cells: list[str], width: int) -> bool:
    """A note may well have several lines, but not a row's worth of separators and a file name."""
    later = (cell.partition("\n")[2] for cell in cells)
    return not (is_parquet(path) or is_json_lines(path)) and any(
        _FILE_NAME.search(text) and max(map(text.count, _SEPARATORS)) >= width - 1 for text in later
    )


def _plain(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b")
    return text[1] if cell[:1] == "=" and (text := _EXCEL_TEXT.fullmatch(cell)) else cell


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = list(map(_plain, row))
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Check for a quote that is never closed."
        ) from error


def _best_header(
    path: Path, lines: Callable[[], Iterable[str]], wanted: set[str]
) -> tuple[list[str], Iterator[Row]]:
    """The separator is the one that reveals the wanted headings. Rows follow only if all show."""
    best: list[str] = []
    for separator in _SEPARATORS:
        rows = _rows(path, lines(), separator)
        for _, cells in itertools.islice(rows, HEADER_WITHIN):
            if wanted <= set(map(tidy, cells)):
                return cells, rows
            best = max(best, cells, key=lambda row: (len(wanted & set(map(tidy, row))), len(row)))
    return best, iter(())
