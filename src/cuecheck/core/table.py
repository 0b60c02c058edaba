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

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def select(self, rows: Rows) -> "Table":
        """Rows by position, or by a boolean array."""
        index = rows if isinstance(rows, np.ndarray) else np.asarray(rows, dtype=np.int64)
        return Table({name: values[index] for name, values in self.items()})

    def with_columns(self, **columns: ArrayLike) -> "Table":
        return Table({**self._columns, **columns})
