"""JSON Lines and Parquet, whose typed values become the text that a CSV file would hold."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import printable
from cuecheck.data import table_files
from cuecheck.data.table_files import check_size

Row = tuple[int, list[str]]  # its number in the file, and its cells

NESTED = "[…]"  # stands for a value that no cell can hold
_BATCH = 4096  # rows
_CORNERS = 4


def cell_of(value: object) -> str:
    """A column with a gap turns 1 into 1.0 and the gap into NaN, so both are turned back."""
    if isinstance(value, str):
        return printable(value).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple) and len(value) in (0, _CORNERS):
        numbers = all(isinstance(item, int | float) for item in value)
        return f"[{', '.join(map(str, value))}]" * bool(value) if numbers else NESTED
    return NESTED if isinstance(value, list | tuple | dict | bytes) else str(value)


def read_typed(path: Path) -> tuple[list[str], Iterator[Row]]:
    """The headings as they are written, and the rows."""
    if table_files.is_parquet(path):
        with _parquet(path) as file:
            _check_parquet(path, file)
            return file.schema_arrow.names, _parquet_rows(path)
    lines, names = table_files.count_lines(path), {}
    filled = (line for line in table_files.lines_of(path) if line.strip())
    table_files.check_rows(path, lines, filled)
    for _, fields in _objects(path):
        names.update(dict.fromkeys(fields))
        check_size(path, cells=lines * len(names))
    rows = ((line, [cell_of(fields.get(n)) for n in names]) for line, fields in _objects(path))
    return list(map(printable, names)), (row for row in rows if any(row[1]))


def typed_headings(path: Path, start: int) -> list[str]:
    """Without reading more than `start` characters."""
    if table_files.is_parquet(path):
        with _parquet(path) as file:
            return list(file.schema_arrow.names)
    with table_files.opened(path) as text:
        return list(_object(path, 1, text.read(start).strip().partition("\n")[0]))


def _objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = enumerate(table_files.lines_of(path), 1)
    return ((number, _object(path, number, line)) for number, line in lines if line.strip())


def _object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        if not isinstance(fields := json.loads(line), dict):
            raise ValueError(f"it is a {type(fields).__name__}")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {number}: not a JSON object ({getattr(error, 'msg', error)}). "
            'Write one on each line, as in {"path": "a.jpg", "label": "cat"}.'
        ) from error
    return fields


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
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
            about = parquet.read_metadata(source)
            # A value that the file holds once stays so, until its repeats have been counted.
            packed = {c.path_in_schema for c in _chunks(about) if "DELTA" in "".join(c.encodings)}
            shared = [n for n, column in enumerate(about.schema) if column.path not in packed]
            yield parquet.ParquetFile(source, metadata=about, read_dictionary=shared)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({brief(error)}). Write or fetch it again."
        ) from error


def _chunks(about: Any) -> list[Any]:
    groups = map(about.row_group, range(about.num_row_groups))
    return [group.column(place) for group in groups for place in range(group.num_columns)]


def _plain_columns(file: Any) -> list[str]:
    """Those of single values, or of boxes. Embeddings and pixels are never read."""
    import pyarrow

    values: dict[str, int] = {}
    for chunk in _chunks(file.metadata):
        name = chunk.path_in_schema.rpartition(".list.")[0]
        values[name] = values.get(name, 0) + chunk.num_values

    def is_box(name: str, kind: Any) -> bool:
        inner = getattr(kind, "value_type", pyarrow.null())
        numbers = pyarrow.types.is_integer(inner) or pyarrow.types.is_floating(inner)
        return numbers and 0 < values.get(name, 0) <= _CORNERS * file.metadata.num_rows

    return [
        field.name
        for field in file.schema_arrow
        if is_box(field.name, field.type)
        or not (pyarrow.types.is_nested(field.type) or hasattr(field.type, "storage_type"))
    ]


def _check_parquet(path: Path, file: Any) -> None:
    """By its footer, and then by the size that its repeated values would take."""
    from pyarrow import compute, types

    about, plain = file.metadata, _plain_columns(file)
    read = [c for c in _chunks(about) if c.path_in_schema.partition(".list.")[0] in plain]
    cells = about.num_rows * len(file.schema_arrow)
    check_size(path, about.num_rows, cells, sum(c.total_uncompressed_size for c in read))
    size = 0
    for batch in file.iter_batches(_BATCH, columns=plain, use_threads=False):
        for column in batch.columns:
            if types.is_dictionary(column.type):
                lengths = compute.binary_length(column.dictionary)
                size += compute.sum(lengths.take(column.indices)).as_py() or 0
            else:
                size += column.nbytes
        check_size(path, size=size)


def _parquet_rows(path: Path) -> Iterator[Row]:
    with _parquet(path) as file:
        names, plain, number = file.schema_arrow.names, _plain_columns(file), 0
        for batch in file.iter_batches(_BATCH, columns=plain, use_threads=False):
            read = dict(zip(batch.schema.names, batch.columns, strict=True))
            columns = [_cells(read[n]) if n in read else [NESTED] * len(batch) for n in names]
            for cells in zip(*columns, strict=True):
                number += 1
                if any(cells):
                    yield number, list(cells)


def _cells(column: Any) -> list[str]:
    if hasattr(column, "dictionary_decode"):
        column = column.dictionary_decode()
    if str(column.type).startswith(("time", "duration", "float")):
        # Python's types have no nanoseconds, and would spell a 32-bit 0.1 in seventeen digits.
        texts = column.cast("string").to_pylist()
        return ["" if text in (None, "nan") else text for text in texts]
    return [
        cell_of(value.decode("utf-8", "replace") if isinstance(value, bytes) else value)
        for value in column.to_pylist()
    ]
