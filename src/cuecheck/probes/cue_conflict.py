"""The `cue-conflict` probe."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import load_like
from cuecheck.data.stimuli import TEXTURE_LABEL, Conflicts, conflicts
from cuecheck.evidence import further, paired
from cuecheck.evidence.flattery import same_generator, style_method_of
from cuecheck.evidence.pictures import examples
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import SIXTEEN, with_sixteen_categories
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Share

_RECOGNISED = f"files named like Geirhos' dog10-bird2.png, or a {TEXTURE_LABEL} column"


@register("cue-conflict", revision=1)
@dataclass(frozen=True)
class CueConflictProbe(Planned):
    """Shows images with one class's shape and another's texture, and counts which wins.

    Among the answers that name either class, the share that name the shape's class is the shape
    bias. Images whose shape and texture agree are the control: they show whether the model can read
    such pictures at all.
    """

    images: Annotated[
        Path | None, Field(description="The stimuli, if they are not the audited images.")
    ] = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        stimuli, notes = data, list[str]()
        if self.images:
            stimuli, notes = further.checked(load_like(self.images, data, "test"), run)
        if (found := conflicts(stimuli)) is None:
            if self.images:
                raise InputError(f"{self.images} names no textures. It needs {_RECOGNISED}.")
            raise UnmetNeedError(
                f"It needs images whose shape and texture conflict: {_RECOGNISED}. "
                "Name them with --set cue-conflict.images=FOLDER."
            )
        if self.images:
            model, stimuli = _fitted(model, data, stimuli, found)
        output = {name: index for index, name in enumerate(stimuli.class_names)}
        if unknown := sorted(set(found.textures) - {""} - output.keys()):
            raise UnmetNeedError(
                f"{stimuli.source} has textures that are not the model's classes: "
                f"{listing(unknown)}. {choices(unknown[0], output)}"
            )
        textures = np.array([output.get(name, -1) for name in found.textures])
        if not ((textures >= 0) & (textures != stimuli.table["label"])).any():
            raise UnmetNeedError(f"No image of {stimuli.source} has another class's texture.")
        if blank := int((textures < 0).sum()):
            notes.append(f"Left out {counted(blank, 'image')} with no {TEXTURE_LABEL}.")
        return Job(
            self,
            Cost(forward_images=len(stimuli) if self.images else 0),
            partial(_find, model, stimuli, run, textures, found),
            inputs={"images": fingerprint(stimuli, textures)},
            notes=notes,
        )


def _fitted(
    model: Classifier, data: ImageSet, stimuli: ImageSet, found: Conflicts
) -> tuple[Classifier, ImageSet]:
    """The model and the stimuli with the same classes."""
    names, classes = data.class_names, set(stimuli.class_names)
    if classes <= SIXTEEN.keys() and (coarse := with_sixteen_categories(model)):
        model, names = coarse, coarse.class_names
    if unknown := sorted(classes - set(names)):
        raise InputError(
            f"{stimuli.source} has shapes that are not the model's classes: {listing(unknown)}. "
            "Geirhos' stimuli need an ImageNet model; for another, use images of its own classes."
        )
    if found.shape_sources and not model.crop_is_stated:  # the protocol shows the whole stimulus
        model = model.variant(spec=model.spec.cropping(1.0, squash=True))
    outputs = np.array([names.index(name) for name in stimuli.class_names])
    return model, further.relabelled(stimuli, outputs, names)


def _find(
    model: Classifier, stimuli: ImageSet, run: Run, textures: np.ndarray, found: Conflicts
) -> Finding:
    with run.progress.task("Cue conflict", len(stimuli)):
        table = paired.clean_table(model, stimuli, run)
    answer, shape = table["clean"], table["label"]
    conflict = textures != shape
    table = table.with_columns(
        texture=textures,
        conflict=conflict,
        decided=conflict & ((answer == shape) | (answer == textures)),
    )
    if found.shape_sources:  # stimuli made from one photograph are not independent
        table = table.with_columns(unit=[derive_seed(source) for source in found.shape_sources])
    table = table.select(textures >= 0)
    flattered = same_generator(model, style_method_of(stimuli))
    share = partial(Share, column="clean", equals="label")
    return Finding(
        cue="shape",
        table=table,
        measures={
            "shape_bias": share(among={"decided": 1}, worse="lower"),
            "shape_rate": share(among={"conflict": 1}, worse="lower"),
            "texture_rate": share(equals="texture", among={"conflict": 1}),
            "control_accuracy": share(among={"conflict": 0}, worse="lower"),
        },
        rule=None,
        warnings=flattered,
        class_column="label",
        class_names=stimuli.class_names,
        exhibits=examples(
            model, stimuli.select(conflict & (textures >= 0)), run, {"clean": None}, 6
        ),
        details={
            **_counts(table),
            "geirhos": _is_geirhos(stimuli, found),
            "same_generator": bool(flattered),
        },
    )


def _counts(table: Table) -> dict[str, int]:
    shapes = int((table["decided"] & (table["clean"] == table["label"])).sum())
    return {
        "conflicts": int(table["conflict"].sum()),
        "shape_answers": shapes,
        "texture_answers": int(table["decided"].sum()) - shapes,
    }


def _is_geirhos(stimuli: ImageSet, found: Conflicts) -> bool:
    """Whether the published figures are for the same task."""
    return bool(found.shape_sources) and set(stimuli.class_names) == SIXTEEN.keys()
