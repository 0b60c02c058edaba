"""Further image sets for a probe: finding them, matching their classes, and pairing donors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.core.text import FILES, counted
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import load_like, training_images
from cuecheck.data.splitting import Index, scramble
from cuecheck.edits.swap import Donors
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import match_classes
from cuecheck.probing import paired
from cuecheck.probing.masks import Masked

NO_OUTPUT = -1

NOBODY = -1


def training_set(named: Path | None, data: ImageSet) -> ImageSet | None:
    """The set that a setting names, else the one that plainly belongs with `data`."""
    if named:
        return load_like(named, data, "train")
    return training_images(data) if data.trained_on is None else data.trained_on


def checked(other: ImageSet, run: Run) -> tuple[ImageSet, list[str]]:
    """Decodes every image once. Returns the readable ones, and a note of any left out."""
    other, skipped = check_images(other, run.skip_unreadable, run.cache, run.progress)
    notes = [
        f"Left out {counted(len(skipped), 'unreadable image')} of {other.source}."
        f"{FILES}{listing(image.path for image in skipped)}."
    ]
    return other, notes if skipped else []


def by_name(other: ImageSet, data: ImageSet) -> ImageSet:
    """Gives `other` the labels of `data` by class name, and drops the classes that `data` lacks."""
    output = {name: index for index, name in enumerate(data.class_names)}
    outputs = np.array([output.get(name, NO_OUTPUT) for name in other.class_names])
    if (outputs[other.table["label"]] == NO_OUTPUT).all():
        raise InputError(
            f"{other.source} has the classes {listing(other.class_names)}, and {data.source} has "
            "none of them. Name the classes alike in both."
        )
    return relabelled(other, outputs, data.class_names)


def relabelled(other: ImageSet, outputs: Index, names: Sequence[str]) -> ImageSet:
    """Gives each class of `other` its place in `outputs`, and drops those with `NO_OUTPUT`."""
    labels = outputs[other.table["label"]]
    return other.with_table(other.table.with_columns(label=labels), names).select(labels >= 0)


def outputs_of(
    other: ImageSet, model: Classifier, data: ImageSet, renamed: Mapping[str, str]
) -> Index:
    """The output for each of `other`'s classes; `NO_OUTPUT` if it is outside a kept subset."""
    labels = [renamed.get(name, name) for name in other.class_names]
    found = {name: index for index, name in enumerate(data.class_names)}
    if unknown := sorted(set(labels) - found.keys()):
        whole = model.unrestricted()
        # Numbers are outputs only if the audited classes' numbers are.
        own = zip(data.class_names, model.module_outputs, strict=True)
        numbered = any(label.isdigit() for label in unknown)
        misnumbered = any(name.isdigit() and int(name) != output for name, output in own)
        # Sorted order says nothing about classes that the audited images do not have.
        if misnumbered if numbered else whole.vocabulary is None:
            raise InputError(
                f"{other.source} has classes that {data.source} does not: {listing(unknown)}. "
                f"{choices(unknown[0], data.class_names)} Say which class each stands for with "
                "shift.class_map=FILE."
            )
        try:
            matching = match_classes(unknown, whole.vocabulary, whole.outputs, other.source)
        except InputError as error:
            raise InputError(
                f"{error} For look-alike classes, give shift.class_map=FILE."
            ) from error
        kept = {output: index for index, output in enumerate(model.module_outputs)}
        found |= {n: kept.get(o, NO_OUTPUT) for n, o in zip(unknown, matching.outputs, strict=True)}
    return np.array([found[label] for label in labels])


@dataclass(frozen=True)
class DonorPool:
    """The images to borrow from, and notes on them for the report."""

    data: ImageSet | None  # None if the audited images must lend to each other
    notes: tuple[str, ...] = ()


def donor_pool(
    named: Path | None, data: ImageSet, run: Run, prepare: Callable[[ImageSet], Masked]
) -> DonorPool:
    """Training images to borrow from, if there are any that `prepare` accepts.

    A test set is often balanced on purpose. Its same-class donors would then be as random as any
    other, and a swap among them would find no gap in any model.
    """
    try:
        if (train := training_set(named, data)) is None:
            return DonorPool(None)
        train = by_name(train, data)
        train = train.select(np.isin(train.table["label"], data.table["label"]))
        if not len(train) or np.setdiff1d(data.table["label"], train.table["label"]).size:
            raise InputError(f"{train.source} lacks a class of {data.source}. Give donors of each.")
        train = train.select(paired.sampled(train, len(data), run, "donors"))
        with run.skipping_unreadable(not named):  # files that nobody named should stop nothing
            train, notes = checked(train, run)
            masked = prepare(train)
    except InputError as error:
        if named:
            raise InputError(str(error)) from error
        return DonorPool(None, (f"The training images cannot lend.{FILES}{error}",))
    lent = f"Donors are {counted(len(masked.data), 'training image')} from {train.source}."
    return DonorPool(masked.data, (lent, *notes, *(f"Donors: {note}" for note in masked.notes)))


@dataclass(frozen=True)
class Pairing:
    """The images that found donors: one of their own class, and one of a random class."""

    data: ImageSet
    same: Donors
    random: Donors
    from_training: bool
    notes: tuple[str, ...]

    def recorded(self, table: Table) -> Table:
        """Adds each donor's unit to `table`, since images that share one are not independent."""
        lent = {"same_donor": self.same, "random_donor": self.random}
        return table.with_columns(**{name: by.units(table["id"]) for name, by in lent.items()})


def pair(data: ImageSet, pool: ImageSet | None, spec: InputSpec, run: Run) -> Pairing:
    """Gives each image a donor of its own class, and one of a random class.

    With no `pool`, the images lend to each other, though never within a unit.
    """
    lending = data if pool is None else pool
    classes, ids = np.unique(lending.table["label"]), data.table["id"]
    if len(classes) < 2:
        raise UnmetNeedError(
            f"{data.source} has usable images of one class only, and a swap needs another."
        )
    # Each class's images take the donor classes in turn: random, but evenly so.
    order = np.lexsort((scramble(ids, run.seed_for("donor class")), data.table["label"]))
    wanted = np.empty_like(ids)
    shuffled = classes[np.argsort(scramble(classes, run.seed_for("donor order")))]
    wanted[order] = np.resize(shuffled, len(ids))
    same, random = (
        assign(data.table, lending.table, labels, pool is None, run.seed_for("donors", purpose))
        for purpose, labels in (("same", data.table["label"]), ("random", wanted))
    )
    kept = (same != NOBODY) & (random != NOBODY)
    if not kept.any():
        raise UnmetNeedError(
            f"No class of {data.source} has usable images of two units, so nothing can be swapped "
            "within a class. Add images."
        )
    lone = int((~kept).sum())
    notes = (f"Left out {counted(lone, 'image')} with no other unit of its class to borrow from.",)
    same_donors, random_donors = (
        Donors(lending, spec, ids[kept], rows[kept]) for rows in (same, random)
    )
    return Pairing(
        data.select(kept), same_donors, random_donors, pool is not None, notes if lone else ()
    )


def assign(takers: Table, givers: Table, wanted: Index, shared: bool, seed: int) -> Index:
    """For each taker, the row of a giver of the class `wanted`, or `NOBODY` if there is none.

    Each giver lends about once, so that none sways many outcomes. If takers and givers are
    `shared`, no unit lends to itself.
    """
    chosen = np.full(takers.row_count, NOBODY)
    turn, place = scramble(takers["id"], seed), scramble(givers["id"], seed + 1)
    for label in np.unique(wanted):
        queue = np.flatnonzero(givers["label"] == label)
        queue, asking = queue[np.argsort(place[queue])], np.flatnonzero(wanted == label)
        asking = asking[np.argsort(turn[asking])]
        places = np.arange(len(asking))
        for step in range(len(queue)):
            offered = queue[(places + step) % len(queue)]
            fine = (givers["unit"][offered] != takers["unit"][asking]) | (not shared)
            chosen[asking[fine]] = offered[fine]
            if not len(asking := asking[~fine]):
                break
            places = places[~fine]
    return chosen
