"""Splitting every domain 80/20, and holding one out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.data.domains import Domains
from cuecheck.data.groups import groups_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import split_by_unit
from cuecheck.workflows.mitigation.splits import Splits

_SMALL_PART = 0.2


@dataclass(frozen=True)
class Fold:
    """`splits` has the training domains' 80% and 20%, and the held-out domain's 80%."""

    splits: Splits
    oracle: ImageSet  # the held-out domain's 20%


def held_out(domains: Domains, named: Sequence[str]) -> dict[int, str]:
    """The domains that are named, or else all, by code."""
    known = domains.names
    for name in named:
        if name not in known.values():
            raise InputError(
                f"domains.hold_out names '{name}', which is no domain of {domains.images.source}. "
                f"{choices(name, known.values())}"
            )
    return {code: name for code, name in known.items() if name in named or not named}


def small_parts(domains: Domains, seed: int) -> np.ndarray:
    """Which rows are in their domain's 20%. A unit is on one side, even across domains."""
    images, labels = domains.images, domains.images.table["label"]
    groups = groups_of(images, [domains.attribute])
    quotas = dict(enumerate(np.rint(_SMALL_PART * np.bincount(groups)).astype(int).tolist()))
    rows, _ = split_by_unit(images.table.with_columns(label=groups), quotas, seed)
    small = np.isin(np.arange(len(images)), rows)
    for code, name in domains.names.items():
        own = domains.codes == code
        if not (own & small).any() or len(np.setdiff1d(labels, labels[own & ~small])):
            units = len(np.unique(images.table["unit"][own]))
            raise InputError(
                f"The domain '{name}' of {images.source} is too small to split 80/20 by unit "
                f"(images: {own.sum():,}, units: {units:,}). Give it about five units of each "
                "class, or remove it."
            )
    return small


def leaking(domains: Domains, code: int) -> np.ndarray:
    """The rows of other domains that share a unit or a file's content with this one."""
    table, own = domains.images.table, domains.codes == code
    shared = [np.isin(table[column], table[column][own]) for column in ("unit", "digest")]
    return np.asarray(np.any(shared, 0) & ~own)


def fold(domains: Domains, code: int, small: np.ndarray) -> Fold:
    images, names, own = domains.images, domains.names, domains.codes == code
    usable, labels = ~own & ~leaking(domains, code), images.table["label"]
    for other in sorted(names.keys() - {code}):
        left = usable & (domains.codes == other)
        lacking = np.setdiff1d(labels, labels[left & ~small])
        if len(lacking) or not (left & small).any():
            what = listing(images.class_names[label] for label in lacking)
            raise InputError(
                f"Without the units and images that it shares with '{names[code]}', the domain "
                f"'{names[other]}' of {images.source} has "
                f"{f'no image of {what} to train on' if what else 'none left to choose by'}. Give "
                "the domains units of their own, or name others in domains.hold_out."
            )
    parts = (usable & ~small, usable & small, own & ~small, own & small)
    train, val, test, oracle = map(images.select, parts)
    return Fold(Splits(train, val, test), oracle)
