"""Image sets besides the audited one: training images, other test sets, stimuli."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.text import FILES, counted
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import load_like, training_images
from cuecheck.data.splitting import Index
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import match_classes
from cuecheck.runtime.loading import check_images
from cuecheck.runtime.run import Run

NO_OUTPUT = -1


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
