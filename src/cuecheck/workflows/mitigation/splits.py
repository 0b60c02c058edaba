"""Training, validation, test and production images, and what they have in common."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import printable
from cuecheck.core.text import FILES, counted
from cuecheck.data.datasets import splits_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.joining import JoinedImages
from cuecheck.data.loading import Source, load_images, load_like
from cuecheck.data.production import by_content, load_labelled, load_unlabelled
from cuecheck.data.request import find_split
from cuecheck.data.splitting import split_by_unit
from cuecheck.data.tables import table_named
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.models.labels import check_class_count

_FEW_TO_CHOOSE_BY = 100
_HELD_OUT = 0.15


@dataclass(frozen=True)
class Splits:
    train: ImageSet
    val: ImageSet | None
    test: ImageSet
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unlabelled: ImageSet | None = None  # from production; every label is 0
    labelled: ImageSet | None = None  # from production, in the classes of `train`
    left_blank: ImageSet | None = None  # in the labelled file; `checked` makes them unlabelled

    @property
    def sets(self) -> list[ImageSet | None]:
        """Every set that results depend on."""
        production = [self.unlabelled, self.labelled]
        return [self.train, self.val, self.test, *(production if any(production) else ())]


def find_splits(
    train: Source,
    test: Source | None,
    val: Source | None,
    unlabelled: Source | None = None,
    labelled: Source | None = None,
    **reading: Any,
) -> Splits:
    """Lists the sets. A source with splits of its own supplies those that are not given.

    `reading` holds options of `load_images`.
    """
    given = {name: other for name, other in {"val": val, "test": test}.items() if other is not None}
    own = {"train": train} if isinstance(train, ImageSet) else _own_splits(train, reading, given)
    train = own["train"]
    own |= {split: load_like(other, train, split) for split, other in given.items()}
    if "test" not in own:
        raise InputError(
            f"{train.source} has no test split. Name the test images with --test DATA."
        )
    known, blank = (None, None) if labelled is None else load_labelled(labelled, train)
    return Splits(
        train,
        own.get("val"),
        own["test"],
        unlabelled=None if unlabelled is None else load_unlabelled(unlabelled, train),
        labelled=known,
        left_blank=blank,
    )


def _own_splits(
    source: Any, reading: Mapping[str, Any], given: Collection[str]
) -> dict[str, ImageSet]:
    own = {}
    for split in (name for name in ("train", "val", "test") if name not in given):
        if not isinstance(source, str | os.PathLike):
            if find_split(split, map(str, splits_of(source))):
                own[split] = load_images(source, split=split, **reading)
        elif file := table_named(Path(source).expanduser(), split):  # as `make` writes them
            own[split] = load_images(file, **reading)
        else:
            with suppress(InputError):
                own[split] = load_images(source, split=split, **reading)
    return own if "train" in own else {"train": load_images(source, **reading)}


def checked(splits: Splits, run: Run) -> Splits:
    """Reads every file once, removes overlaps, and sets validation images aside if need be."""
    sets = {"training": splits.train, "validation": splits.val, "test": splits.test}
    ready, warnings, notes = {}, [], list(splits.train.notes)
    for name, data in sets.items():
        if data is not None:
            ready[name], left_out = readable(data, f"{name} ", run)
            warnings += left_out
    train, val, test = ready["training"], ready.get("validation"), ready["test"]
    if np.isin(train.table["digest"], test.table["digest"]).all():
        raise InputError(
            f"Every training image of {train.source} is also a test image, which would flatter "
            "every figure. Give --test images that are not trained on, or a manifest with a "
            "split column."
        )
    if val is not None:
        val, removed = _apart(val, "validation", test, "test")
        warnings += removed
        if len(np.unique(val.table["label"])) < min(len(np.unique(test.table["label"])), 2):
            val = None
    for name, other in (("test", test), ("validation", val)):
        if other is not None:
            train, removed = _apart(before := train, "training", other, name)
            _check_no_class_lost(before, train, name)
            warnings += removed
    if val is None:
        labels, counts = np.unique(train.table["label"], return_counts=True)
        quotas = dict(zip(labels.tolist(), (_HELD_OUT * counts).astype(int).tolist(), strict=True))
        held, rest = split_by_unit(train.table, quotas, run.seed_for("validation"))
        if len(np.unique(train.table["label"][held])) > 1:
            train, val = train.select(np.sort(rest)), train.select(np.sort(held))
            notes.append(f"With no --val, {len(val):,} training images are set aside, by unit.")
            if len(val) < _FEW_TO_CHOOSE_BY:
                notes.append("On so few, only a large gain can show. Give more with --val.")
        else:
            notes.append("There are too few images to set any aside, so nothing is recommended.")
    return _with_production(Splits(train, val, test, tuple(warnings), tuple(notes)), splits, run)


def _with_production(splits: Splits, given: Splits, run: Run) -> Splits:
    """Adds the production images of `given`, each once, and none that is in another set."""
    warnings, notes = list(splits.warnings), list(splits.notes)

    def ready(data: ImageSet | None, kind: str, known: ImageSet | None) -> ImageSet | None:
        if data is None:
            return None
        data, left_out = readable(data, f"{kind} ", run)
        _refuse_overlap(data, splits.test)
        warnings.extend(left_out)
        if splits.val is not None:
            data, removed = _apart(data, kind, splits.val, "validation")
            warnings.extend(removed)
        for other in filter(None, (splits.train, known)):
            copies = np.isin(data.table["digest"], other.table["digest"])
            if copies.any() and other is splits.train:
                count = counted(int(copies.sum()), "image")
                warnings.append(f"The {kind} set leaves out {count} that the training set has.")
            data = data.select(~copies)
        return by_content(data) if len(data) else None

    labelled = ready(given.labelled, "labelled", None)
    unlabelled = ready(given.unlabelled, "unlabelled", labelled)
    if blank := ready(given.left_blank, "unlabelled", labelled):
        unlabelled = _together(unlabelled, blank) if unlabelled else blank
    if labelled or unlabelled:
        counts = len(labelled or ()), len(unlabelled or ())
        notes.append("From production, {:,} with labels and {:,} without.".format(*counts))
    return Splits(
        splits.train, splits.val, splits.test, tuple(warnings), tuple(notes), unlabelled, labelled
    )


def _together(one: ImageSet, other: ImageSet) -> ImageSet:
    more = other.select(~np.isin(other.table["digest"], one.table["digest"]))
    return by_content(JoinedImages(one, more)) if len(more) else one


def _refuse_overlap(data: ImageSet, test: ImageSet) -> None:
    copies, related = _shared(data, test)
    if not (either := copies | related).any():
        return
    paths = data.table["path"][either] if "path" in data.table else ()
    files = f": {listing(map(printable, paths), 3)}" if len(paths) else ""
    what = "an image or a unit" if (related & ~copies).any() else "images"
    raise InputError(
        f"{data.source} shares {what} with the test set, {test.source}, in "
        f"{int(either.sum()):,} of its {counted(len(data), 'image')}{files}. Learning from them "
        "would flatter every figure. Take them out of one of the two."
    )


def readable(data: ImageSet, kind: str, run: Run) -> tuple[ImageSet, list[str]]:
    """Returns the readable images, and a warning of any others. `kind` goes before "image"."""
    check_class_count(len(data.class_names), data.source)
    data, skipped = check_images(data, run.skip_unreadable, run.cache, run.progress, run.world)
    count, files = counted(len(skipped), f"unreadable {kind}image"), (i.path for i in skipped)
    return data, [f"Left out {count}.{FILES}{listing(files)}."] if skipped else []


def _shared(one: ImageSet, other: ImageSet) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Marks the images of `one` that `other` has too, and those whose unit it has."""
    # An image without a unit is its own, and may merely share a file name.
    units = np.intersect1d(
        *(d.table["unit"][d.table["unit"] != d.table["id"]] for d in (one, other))
    )
    return np.isin(one.table["digest"], other.table["digest"]), np.isin(one.table["unit"], units)


def _apart(one: ImageSet, first: str, other: ImageSet, second: str) -> tuple[ImageSet, list[str]]:
    """Takes the images and the units of `other` out of `one`, with warnings that count them."""
    copies, related = _shared(one, other)
    units = np.unique(one.table["unit"][related])
    warnings, between = [], f"shared between the {first} and {second} sets"
    if copies.any():
        paths = one.table["path"][copies] if "path" in one.table else ()
        files = f"{FILES}{listing(map(printable, paths), 3)}." if len(paths) else ""
        count = counted(int(copies.sum()), "image")
        warnings.append(f"The {first} set leaves out {count} {between}.{files}")
    if len(units):
        warnings.append(
            f"The {first} set leaves out the {counted(int(related.sum()), 'image')} of "
            f"{counted(len(units), 'patient or other unit')} {between}."
        )
    return (one.select(~(copies | related)) if warnings else one), warnings


def _check_no_class_lost(before: ImageSet, after: ImageSet, second: str) -> None:
    if len(lost := np.setdiff1d(before.table["label"], after.table["label"])):
        raise InputError(
            f"In {before.source}, every training image of "
            f"{listing(before.class_names[label] for label in lost)} is also in the {second} set, "
            "or is of a patient or other unit that is. Split the images so that each unit is in "
            "one set."
        )
