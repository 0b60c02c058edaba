"""Which output is which class, where the model has no names and several orders are in use."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import bdtrc

from cuecheck.core.errors import InputError, listing
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, chunks
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Matching, Vocabulary, as_number

_SAMPLE, _AT_ONCE = 96, 8
_LEVEL = 0.01  # of the sign test between two orders


def settled(model: Classifier, data: ImageSet, usual: Matching) -> tuple[Matching, list[str]]:
    """The order that the model's answers plainly bear out, and a note of it.

    Failing that, `usual` stands, unless it is no likelier than another.
    """
    orders = {usual.outputs: usual}
    for other in _others(data.class_names, model.outputs, usual):
        orders.setdefault(other.outputs, other)
    if len(orders) == 1 or model.untrained:
        return usual, []
    labels, tried = data.table["label"], list(orders.values())
    outputs = np.array(list(orders))
    disputed = np.flatnonzero((outputs != outputs[0]).any(0)[labels])
    rows = balanced_sample(data.table, disputed, _SAMPLE, 0)
    right = outputs[:, labels[rows]] == _predictions(model, data, rows)
    best = int(right.sum(1).argmax())
    shares = [f"{hits.mean():.0%} by {one.method}" for one, hits in zip(tried, right, strict=True)]
    found = f"of {len(rows)} images, {' and '.join(shares)} are right" if len(rows) else ""
    if all(_beats(right[best], hits) for n, hits in enumerate(right) if n != best):
        return tried[best], [f"Its outputs are taken by {tried[best].method}: {found}."]
    if usual.method == "sorted name" and any(one.method == "number order" for one in tried):
        raise InputError(
            f"The classes of {data.source} sort one way as text "
            f"({listing(sorted(data.class_names), 4)}) and another by number, and the answers of "
            f"{model.source} bear out neither ({found}). List the model's classes in output "
            "order in a file, one a line, and pass it with --classes."
        )
    return usual, []


def _others(labels: Sequence[str], outputs: int, usual: Matching) -> list[Matching]:
    found, numbers = [], [as_number(label) for label in labels]
    if len(labels) == outputs:
        found += [_sorted(labels, str, "sorted name"), _sorted(labels, _by_number, "number order")]
        caseless = _sorted(labels, lambda name: _by_number(name.casefold()), "caseless name")
        # Two classes that trade places cannot be told from a model that is always wrong.
        if sum(a != b for a, b in zip(caseless.outputs, usual.outputs, strict=True)) > 2:
            found.append(caseless)
    elif usual.method == "index" and all(numbers) and len(labels) > 2:
        names = Vocabulary(tuple(str(output + 1) for output in range(outputs)))
        found.append(Matching(tuple(n - 1 for n in usual.outputs), "number from 1", names))
    return found


def _sorted(labels: Sequence[str], key: Callable[[str], Any], method: str) -> Matching:
    names = sorted(sorted(labels), key=key)
    place = {name: output for output, name in enumerate(names)}
    return Matching(tuple(place[label] for label in labels), method, Vocabulary(tuple(names)))


def _by_number(name: str) -> list[Any]:
    """`class2` comes before `class10`. A digit stands in for each number, to keep its place."""
    parts = re.findall(r"([0-9]{1,18})|(.)", name, re.DOTALL)
    return [("0", int(digits)) if digits else (letter, 0) for digits, letter in parts]


def _predictions(model: Classifier, data: ImageSet, rows: Index) -> Index:
    home, plain, found = model.fixed_input().device, data.without_masks(), []
    with torch.no_grad():
        for part in chunks(rows, _AT_ONCE):
            found += model(plain.load(part, model.spec).images.to(home)).argmax(1).tolist()
    return np.array(found, np.int64)


def _beats(one: Any, other: Any) -> bool:
    wins, losses = int((one & ~other).sum()), int((other & ~one).sum())
    return wins > 3 * losses and float(bdtrc(wins - 1, wins + losses, 0.5)) < _LEVEL
