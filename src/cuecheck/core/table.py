"""Named columns of equal length."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Rows = Sequence[int] | NDArray[Any]


def joined(parts: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    """The rows of `parts`, which share their columns, one after another."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Table(Mapping[str, NDArray[Any]]):
    def __init__(self, columns: Mapping[str, ArrayLike]) -> None:
        self._columns = {name: np.asarray(values) for name, values in columns.items()}
        lengths = {len(values) for values in self._columns.values()}
        if len(lengths) != 1:
            raise ValueError(f"columns must have one length, not {sorted(lengths)}")
        self.row_count = lengths.pop()
        self._codes: dict[str, NDArray[np.intp]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def select(self, rows: Rows) -> "Table":
        """Returns the rows at those positions, or where a boolean array is true."""
        index = rows if isinstance(rows, np.ndarray) else np.asarray(rows, dtype=np.int64)
        return Table({name: values[index] for name, values in self.items()})

    def with_columns(self, **columns: ArrayLike) -> "Table":
        wider = Table({**self._columns, **columns})
        wider._codes = {name: codes for name, codes in self._codes.items() if name not in columns}
        return wider

    def codes(self, name: str) -> NDArray[np.intp]:
        """A column's values, numbered from zero in sorted order."""
        if name not in self._codes:
            self._codes[name] = np.unique(self[name], return_inverse=True)[1]
        return self._codes[name]

    def split(self, name: str) -> dict[int, "Table"]:
        """Returns a table for each value of an integer column."""
        order = np.argsort(self[name], kind="stable")
        values, starts = np.unique(self[name][order], return_index=True)
        parts = np.split(order, starts[1:])
        return {int(value): self.select(rows) for value, rows in zip(values, parts, strict=False)}
