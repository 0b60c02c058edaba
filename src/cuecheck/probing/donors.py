"""Where a swap finds its donors, who lends to whom, and the measures of a swap."""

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
from cuecheck.stats.measures import Measure

NO_OUTPUT = -1

NOBODY = -1
_RESTLESS = 0.2  # a share of changed answers that a gap near zero does not explain


def training_set(named: Path | None, data: ImageSet) -> ImageSet | None:
    """The set that a setting names, else the one that plainly belongs with `data`."""
    if named:
        return load_like(named, data, "train")
    return training_images(data) if data.trained_on is None else data.trained_on


def checked(other: ImageSet, run: Run) -> tuple[ImageSet, list[str]]:
    other, skipped = check_images(other, run.skip_unreadable, run.cache, run.progress)
    notes = [
        f"Left out {counted(len(skipped), 'unreadable image')} of {other.source}."
        f"{FILES}{listing(image.path for image in skipped)}."
    ]
    return other, notes if skipped else []


def by_name(other: ImageSet, data: ImageSet) -> ImageSet:
    """`other` with `data`'s labels, less the images of classes that `data` has no name for."""
    output = {name: index for index, name in enumerate(data.class_names)}
    outputs = np.array([output.get(name, NO_OUTPUT) for name in other.class_names])
    if (outputs[other.table["label"]] == NO_OUTPUT).all():
        raise InputError(
            f"{other.source} has the classes {listing(other.class_names)}, and {data.source} has "
            "none of them. Name the classes alike in both."
        )
    return relabelled(other, outputs, data.class_names)


def relabelled(other: ImageSet, outputs: Index, names: Sequence[str]) -> ImageSet:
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
class Lenders:
    data: ImageSet | None  # None if the audited images must lend to each other
    notes: tuple[str, ...] = ()


def lenders(
    named: Path | None, data: ImageSet, run: Run, prepare: Callable[[ImageSet], Masked]
) -> Lenders:
    """Training images to borrow from, if there are any that `prepare` accepts.

    A test set is often balanced on purpose. Its same-class donors would then be as random as any
    other, and a swap among them would find no gap in any model.
    """
    try:
        if (train := training_set(named, data)) is None:
            return Lenders(None)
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
        return Lenders(None, (f"The training images cannot lend.{FILES}{error}",))
    lent = f"Donors are {counted(len(masked.data), 'training image')} from {train.source}."
    return Lenders(masked.data, (lent, *notes, *(f"Donors: {note}" for note in masked.notes)))


@dataclass(frozen=True)
class Pairing:
    """The images that found donors: one of their own class, and one of a random class."""

    data: ImageSet
    same: Donors
    random: Donors
    from_training: bool
    notes: tuple[str, ...]

    def recorded(self, table: Table) -> Table:
        """With each donor's unit, since images that share a donor are not independent."""
        lent = {"same_donor": self.same, "random_donor": self.random}
        return table.with_columns(**{name: by.units(table["id"]) for name, by in lent.items()})


def pair(data: ImageSet, pool: ImageSet | None, spec: InputSpec, run: Run) -> Pairing:
    """With no `pool`, the images lend to each other, though never within a unit."""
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
    """Each donor lends about once, so that no one donor sways many outcomes."""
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


def swap_measures(
    table: Table, others: tuple[str, ...], among: paired.Among = None
) -> dict[str, Measure]:
    """For the columns `clean`, `same`, `random` and `others`."""
    return {
        "gap": paired.gap("same", "random", among).model_copy(
            update={"lenders": ("same_donor", "random_donor")}
        ),
        "control_gap": paired.gap("clean", "same", among),
        "flip_rate": paired.flip_rate("same", "random", among),
        **paired.scores(table, ("clean", "same", "random", *others), among),
    }


def restless(
    table: Table, pairing: Pairing, tolerance: float, what: str, setting: str
) -> list[str]:
    """A warning if swaps change many answers but cost little accuracy."""
    flips = paired.flip_rate("same", "random").estimate(table).value or 0
    lost = paired.gap("same", "random").estimate(table).value or 0
    if pairing.from_training or flips < _RESTLESS or lost > 2 * tolerance:
        return []
    return [
        f"Another {what} changes {flips:.0%} of the answers, though it hardly matters which class "
        f"it comes from. If these images were balanced over it, the gap cannot show reliance: "
        f"borrow from the training images with --set {setting}=FILE."
    ]
