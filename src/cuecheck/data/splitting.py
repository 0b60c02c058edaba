"""Samples and splits rows by a seed and the images' ids, so that their order does not matter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.table import Table

Index = NDArray[np.int64]


def chunks(rows: Index, size: int) -> list[Index]:
    """Cuts `rows` into consecutive pieces of `size`."""
    return np.split(rows, range(size, len(rows), size))


def scramble(ids: NDArray[Any], seed: int) -> NDArray[np.uint64]:
    """Hashes each id with the seed into a pseudo-random number, by SplitMix64's finaliser."""
    mixed = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def turns(table: Table, rows: Index, seed: int) -> Index:
    """Returns each row's rank in a seeded shuffle of its own class."""
    draw, labels = scramble(table["id"][rows], seed), table["label"][rows]
    order, turn = np.lexsort((draw, labels)), np.empty(len(rows), np.int64)
    turn[order] = np.arange(len(rows)) - np.searchsorted(labels[order], labels[order])
    return turn


def balanced_sample(table: Table, rows: Index, count: int, seed: int) -> Index:
    """Samples up to `count` of `rows`, taking one from each class in turn."""
    keys = table["label"][rows], scramble(table["id"][rows], seed), turns(table, rows, seed)
    return rows[np.lexsort(keys)[:count]]


def split_by_unit(table: Table, quotas: dict[int, int], seed: int) -> tuple[Index, Index]:
    """Splits off about `quotas[label]` rows of each class, with no unit on both sides."""
    order = np.lexsort((table["id"], table["unit"], scramble(table["unit"], seed)))
    units = table["unit"][order]
    left = dict(quotas)
    labels, counts = np.unique(table["label"], return_counts=True)
    rest = dict(zip(labels.tolist(), counts.tolist(), strict=True))
    chosen = np.zeros(table.row_count, dtype=bool)
    for rows in np.split(order, np.flatnonzero(units[1:] != units[:-1]) + 1):
        held = table["label"][rows].tolist()
        wanted = any(left[label] > 0 for label in held)
        # Never take so much of a class that less than its quota would stay behind.
        if wanted and all(rest[label] - held.count(label) >= quotas[label] for label in set(held)):
            chosen[rows] = True
            for label in held:
                left[label] -= 1
                rest[label] -= 1
    return order[chosen[order]], order[~chosen[order]]
