"""UrbanCars' measures (Li et al., 2023), for any number of attributes, values and classes.

An attribute *conflicts* with the class unless it has the value most common for that class in
training. A *pattern* says which attributes conflict, one bit for each.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index
from cuecheck.stats.measures import Measure, Share, Weighted

_NEGLIGIBLE = 0.05  # of the training images
_UNKNOWN = -1  # the pattern of a row with a missing value


@dataclass(frozen=True)
class Training:
    """What the training frequencies add to the test table."""

    images: int
    columns: Arrays
    measures: dict[str, Measure]
    patterns: list[dict[str, Any]]
    notes: list[str]
    fingerprint: str


def read_training(train: ImageSet, test: ImageSet, names: tuple[str, ...]) -> Training:
    """Both sets have the same labels."""
    classes = np.unique(test.table["label"])
    train = train.select(np.isin(train.table["label"], classes))
    seen, shown = _values(train, names), _values(test, names)
    usual = np.full((len(test.class_names), len(names)), "", dtype=object)
    for label in classes:
        for place, name in enumerate(names):
            counts = Counter(seen[train.table["label"] == label, place].tolist())
            del counts[""]
            if not counts:
                raise InputError(
                    f"{train.source} gives no {name} for the class '{test.class_names[label]}'. "
                    "Give the manifest that the model was trained on."
                )
            usual[label, place] = max(sorted(counts), key=counts.__getitem__)
    for place, name in enumerate(names):
        if not (set(seen[:, place]) & set(shown[:, place])) - {""}:
            raise InputError(
                f"{train.source} has the {name} values {listing(sorted(set(seen[:, place])))}, and "
                f"{test.source} has none of them. Spell them alike, or leave {name} out of "
                "groups.attributes."
            )

    trained, tested = (
        _patterns(v, usual[s.table["label"]]) for v, s in ((seen, train), (shown, test))
    )
    known = trained[trained != _UNKNOWN]
    if not len(known):
        raise InputError(f"No row of {train.source} has all of {listing(names)}. Fill them in.")
    frequency = {
        int(p): n / len(known) for p, n in zip(*np.unique(known, return_counts=True), strict=True)
    }

    covered = {
        pattern: share
        for pattern, share in frequency.items()
        if len(np.unique(test.table["label"][tested == pattern])) == len(classes)
    }
    usable, notes = frequency, []
    if len(covered) < len(frequency) and (lost := 1 - sum(covered.values())) <= _NEGLIGIBLE:
        usable = {pattern: share / (1 - lost) for pattern, share in covered.items()}
        notes.append(
            "I.D. accuracy leaves out patterns that some class has no test image of, which are "
            f"{lost:.1%} of training."
        )

    def accuracy(pattern: int) -> Share:
        return Share(
            column="clean",
            equals="label",
            among={"pattern": pattern},
            balance="label",
            balance_count=len(classes),
            worse="lower",
        )

    def weighted(factors: dict[int, float], **options: Any) -> Weighted:
        return Weighted(
            shares=tuple(map(accuracy, factors)), factors=tuple(factors.values()), **options
        )

    def title(pattern: int) -> str:
        return "+".join(name for bit, name in enumerate(names) if pattern >> bit & 1)

    measures: dict[str, Measure] = {"id_accuracy": weighted(usable, worse="lower")}
    shown_patterns = list(
        dict.fromkeys([0, *(1 << bit for bit in range(len(names))), 2 ** len(names) - 1])
    )
    for pattern in shown_patterns:
        measures[f"accuracy:{title(pattern)}" if pattern else "matching_accuracy"] = accuracy(
            pattern
        )
        if pattern:
            measures[f"gap:{title(pattern)}"] = weighted(
                {**usable, pattern: usable.get(pattern, 0) - 1}
            )

    weights, unseen = _group_weights(train, seen, test, shown)
    if unseen:
        notes.append(f"{unseen:.1%} of the training images are in groups that have no test image.")
    else:
        measures["weighted_accuracy"] = Share(
            column="clean", equals="label", weight="weight", worse="lower"
        )
    return Training(
        images=len(train),
        columns={"pattern": tested, "weight": weights},
        measures=measures,
        patterns=[
            {
                "conflicting": title(pattern),
                "training_share": frequency.get(pattern, 0.0),
                "images": int((tested == pattern).sum()),
            }
            for pattern in shown_patterns
        ],
        notes=notes,
        fingerprint=fingerprint(train.table["label"], seen.tolist()),
    )


def _values(data: ImageSet, names: tuple[str, ...]) -> np.ndarray:
    """[rows, attributes] as text, since two files number their values apart."""
    if lacking := [name for name in names if name not in data.attribute_values]:
        raise InputError(
            f"{data.source} has no attribute {listing(lacking)}. Add that column, or leave it out "
            "of groups.attributes."
        )
    texts = [
        np.array([*data.attribute_values[n], ""], object)[data.table[ATTRIBUTE + n]] for n in names
    ]
    return np.stack(texts, 1)


def _patterns(values: np.ndarray, usual: np.ndarray) -> Index:
    bits = (values != usual).astype(np.int64) @ (1 << np.arange(values.shape[1]))
    return np.where((values == "").any(1), _UNKNOWN, bits)


def _group_weights(
    train: ImageSet, seen: np.ndarray, test: ImageSet, shown: np.ndarray
) -> tuple[np.ndarray, float]:
    """Weights that give each group its training size, and the training share left without any."""
    trained, tested = (
        [
            (label, *row)
            for label, row in zip(data.table["label"].tolist(), values.tolist(), strict=True)
        ]
        for data, values in ((train, seen), (test, shown))
    )
    sizes, held = Counter(trained), Counter(tested)
    unseen = sum(size for group, size in sizes.items() if group not in held) / len(trained)
    return np.array([sizes[group] / held[group] for group in tested]), unseen
