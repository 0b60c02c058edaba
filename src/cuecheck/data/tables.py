"""Reading a table's file into a sheet, through `csv`, `json` or pyarrow."""

import csv
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import printable
from cuecheck.data.decode import IMAGE_SUFFIXES
from cuecheck.data.sheet import CORNERS, NESTED, Sheet, cell_of, tidy
from cuecheck.data.table_files import check_size, is_json_lines, is_parquet, lines_of

Row = tuple[int, list[str]]  # its number in the file, and its cells
Rows = Callable[[], Iterator[Row]]  # each call reads them afresh

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows, to pass over a title
_BATCH = 256  # rows; in Parquet, a repeated value can unpack to any size
_IMAGE = rf"(?i:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
_LISTED = re.compile(rf'\s*"?([^"]+?{_IMAGE})"?[\s{_SEPARATORS}]+"?([^"{_SEPARATORS}\s]+)"?[\s,;]*')
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how exports stop Excel from dropping leading zeros
_OPEN_QUOTE = "Check for a quote that is never closed."


def peek(path: Path, hoped: Collection[str]) -> set[str]:
    """The headings of the row near the top that has most of `hoped`. A bad file has none."""
    try:
        return set(map(tidy, _opened(path, hoped, _HEADER_WITHIN)[0]))
    except InputError:
        return set()


def read_sheet(path: Path, hoped: Collection[str], only: Collection[str] | None = None) -> Sheet:
    """The table under the row that has most of the `hoped` headings. `only` limits its columns."""
    written, rows = _opened(path, hoped)
    if not written:
        raise InputError(f"{path} is empty. It needs path and label columns, and a row an image.")
    return sheet_of(path, written, rows, only)


def sheet_of(
    path: Path, written: list[str], rows: Rows, only: Collection[str] | None = None
) -> Sheet:
    """The columns of `rows` under the headings `written`."""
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
    noun = "row" if is_parquet(path) else "line"
    sheet = Sheet(path, [], {name: [] for name in kept.values()}, spelling, noun)
    for line, cells in rows():
        if cells == written:  # files joined end to end repeat their headings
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


def _opened(path: Path, hoped: Collection[str], most: int | None = None) -> tuple[list[str], Rows]:
    """The headings as they are written, and the rows below. `most` lines are searched for keys."""
    if is_parquet(path):
        return next(_parquet(path))[1], lambda: itertools.islice(_parquet(path), 1, None)
    if is_json_lines(path):
        keys: dict[str, object] = {}
        for count, (_, fields) in enumerate(itertools.islice(_objects(path), most), 1):
            keys |= fields
            check_size(path, count, count * len(keys))
        rows = partial(_json_rows, path, list(keys))
        return list(map(printable, keys)), rows
    top = list(itertools.islice(filter(str.strip, lines_of(path)), _HEADER_WITHIN))
    tried = [(sep, cells) for sep in _SEPARATORS for line in top for cells in _cells([line], sep)]
    separator, header = max(
        tried,
        key=lambda one: (len({*hoped} & {*map(tidy, one[1])}), len(one[1])),
        default=(",", []),
    )
    if top and _LISTED.fullmatch(top[0]) and len({*hoped} & {*map(tidy, header)}) < 2:
        return ["path", "label"], partial(_listed, path)
    return header, partial(_separated, path, separator, header)


def _cells(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            yield [_plain(cell) for cell in row]
    except csv.Error:  # a cell too long to be a heading
        return


def _plain(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b")
    return text[1] if cell[:1] == "=" and (text := _EXCEL_TEXT.fullmatch(cell)) else cell


def _separated(path: Path, separator: str, header: list[str]) -> Iterator[Row]:
    """The rows below `header`. What stands above it is a title, unless it names an image."""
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
        raise InputError(f"{path}, line {reader.line_num}: {error}. {_OPEN_QUOTE}") from error


def _listed(path: Path) -> Iterator[Row]:
    """Lines of a path and a label, without headings, as DomainNet and Caffe have them."""
    for number, line in enumerate(lines_of(path), 1):
        if found := _LISTED.fullmatch(line):
            yield number, [found[1], found[2]]
        elif line.strip().strip(_SEPARATORS):
            raise InputError(
                f"{path}, line {number}: not an image's path and one label, as the first line is. "
                "Mend it, or give the columns headings such as path,label."
            )


def _objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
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


def _json_rows(path: Path, keys: list[str]) -> Iterator[Row]:
    rows = ((line, [cell_of(fields.get(key)) for key in keys]) for line, fields in _objects(path))
    return (row for row in rows if any(row[1]))


def _parquet(path: Path) -> Iterator[Row]:
    """The headings, and then the rows. Embeddings and pixels are never read."""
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
                rows = zip(map(list, zip(*columns, strict=True)), numbers, strict=False)
                yield from ((number, cells) for cells, number in rows if any(cells))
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
