"""What attributes say of an image: its group (its class with their values), or a second label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, scramble

SLICE = "slice"  # the attribute that the slices probe exports, numbered within each class

TEXTURE_LABEL = "texture_label"

_NAME = re.compile(r"(([a-z]+)\d+)-([a-z]+)\d+")


def attributes_of(data: ImageSet, named: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the attributes that are `named`, or else all that have more than one value."""
    known = {name.casefold(): name for name in data.attribute_values}
    for name in named:
        if name.casefold() not in known:
            mend = choices(name, known.values()) if known else "Give a manifest with that column."
            raise InputError(f"{data.source} has no attribute '{name}'. {mend}")
    if named:
        return tuple(dict.fromkeys(known[name.casefold()] for name in named))
    varied = (name for name in known.values() if len(np.unique(data.table[ATTRIBUTE + name])) > 1)
    if not (names := tuple(name for name in varied if name != TEXTURE_LABEL)):
        raise UnmetNeedError(
            "It needs attributes, such as site or background: a manifest with further "
            "columns of 2 to 20 values each."
        )
    return names


def combinations(*columns: np.ndarray) -> Index:
    """Numbers the combinations of values that occur, from zero."""
    return np.unique(np.stack(columns, 1), axis=0, return_inverse=True)[1].ravel().astype(np.int64)


def domains_of(data: ImageSet, names: Sequence[str]) -> Index:
    """Numbers each image's combination of the attributes `names`."""
    return combinations(*(data.table[ATTRIBUTE + name] for name in names))


def groups_of(data: ImageSet, names: Sequence[str]) -> Index:
    """Numbers each image's combination of its class and the attributes `names`."""
    return combinations(data.table["label"], domains_of(data, names))


def complete(data: ImageSet, names: Sequence[str]) -> np.ndarray:
    """Marks the rows that have every attribute, so that blank cells do not form a group."""
    return np.asarray(np.all([data.table[ATTRIBUTE + name] >= 0 for name in names], 0))


def equal_weights(groups: Index, known: np.ndarray) -> np.ndarray:
    """Returns sampling weights that draw each group equally. Rows not `known` get the mean."""
    weights = known / np.bincount(groups)[groups]
    return np.where(known, weights, weights[known].mean() if known.any() else 1.0)


def equal_rows(data: ImageSet, groups: Index, known: np.ndarray, seed: int) -> Index:
    """Subsamples the `known` rows of each group to the size of the smallest group."""
    order = np.lexsort((scramble(data.table["id"], seed), groups))
    turn = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return np.sort(order[known[order] & (turn < np.bincount(groups)[groups[known]].min())])


@dataclass(frozen=True)
class SecondLabels:
    labels: list[str]  # each image's second class; "" where it is not given
    sources: list[str] | None  # the photograph that each image was made from, if file names tell


def label_in_name(path: str) -> str:
    """The first class in a file name like `dog10-bird2.png`, or "" for any other name."""
    match = _NAME.fullmatch(PurePosixPath(path).stem)
    return match[2] if match else ""


def second_labels(data: ImageSet) -> SecondLabels | None:
    """Reads second labels from the column `texture_label`, or from names like `dog10-bird2.png`."""
    if TEXTURE_LABEL in data.attribute_values:
        names = (*data.attribute_values[TEXTURE_LABEL], "")
        return SecondLabels([names[code] for code in data.table[ATTRIBUTE + TEXTURE_LABEL]], None)
    if "path" not in data.table:
        return None
    labels, sources = [], []
    for path, label in zip(data.table["path"], data.table["label"], strict=True):
        match = _NAME.fullmatch(PurePosixPath(path).stem)
        if not match or match[2] != data.class_names[label]:
            return None
        labels.append(match[3])
        sources.append(match[1])
    # 'cat1-img2' fits the pattern too, but names no class.
    others = len(set(labels) & set(data.class_names))
    return SecondLabels(labels, sources) if others else None
