"""For each cue, an edit that redraws it, made from the training images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.core.text import FILES
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import chunks
from cuecheck.evidence.masks import regions_of, usable, with_centres, with_masks
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.overlay import read_stamp
from cuecheck.interventions.recompose import Bank, Recompose, RedrawFrequencies
from cuecheck.interventions.redraw import RandomColour, RandomStamp, RandomWatermark
from cuecheck.interventions.transplant import Mark, RedrawMarks
from cuecheck.learned.object_masks import DEFAULT_MODEL, load_masker, with_automatic_masks
from cuecheck.learned.style.copies import Stylise, StylisedCopies
from cuecheck.learned.style.settings import OutsideStyles
from cuecheck.learned.style.styles import styles_from
from cuecheck.models.classifier import Classifier
from cuecheck.training.context import Context

MaskKind = Literal["given", "automatic", "proxy"]

_PROXY_CENTRE = 0.75


@dataclass(frozen=True)
class Treatment:
    cue: str  # a probe's name, or a region's
    edit: Intervention
    chance: float  # the share of images to edit
    probe: str | None = None  # that makes this very edit
    train: ImageSet | None = None  # the training images with their masks, if the edit needs those


@dataclass(frozen=True)
class Stylising(OutsideStyles):
    """The settings of `stylize` that `lle` and `auto` share."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images stylised: 1 for all, 0.5 to mix.")
    ] = 0.85


@dataclass(frozen=True)
class Scenes:
    """The training images carrying their masks, and those that can lend."""

    train: ImageSet
    bank: Bank
    notes: tuple[str, ...]


def refuse_allowed(cue: str, context: Context) -> None:
    if cue in context.allowed:
        raise InputError(f"It would remove {cue}, which --allow keeps. Drop one of the two.")


def scenes(model: Classifier, context: Context, masks: MaskKind, objects: bool) -> Scenes:
    """With `objects`, every donor has an object mask. Images that lack one still train."""
    if objects and masks == "given" and OBJECT not in context.train.mask_names:
        raise UnmetNeedError(
            f"It needs object masks, and {context.train.source} has none. Give a manifest with a "
            "mask or box column, or set its masks to automatic or proxy."
        )
    found = context.once(
        ("scenes", masks, objects), lambda: _scenes(model, context, masks, objects)
    )
    context.record.notes += [note for note in found.notes if note not in context.record.notes]
    return found


def _scenes(model: Classifier, context: Context, masks: MaskKind, objects: bool) -> Scenes:
    train, spec, run = context.train, model.spec, context.run
    lending, notes = train, list[str]()
    if masks == "proxy":
        train = with_centres(train, _PROXY_CENTRE)
        notes.append("The centre of each image stood in for its object: a proxy.")
    elif masks == "automatic":
        with run.progress.task("Finding objects", len(train)):
            train, found = with_automatic_masks(load_masker(DEFAULT_MODEL, spec), train, run)
        lending = usable(train, OBJECT, found["coverage"]).data
        notes.append(f"Object masks were model-made, by {DEFAULT_MODEL}.")
    elif OBJECT in train.mask_names:
        if objects:
            masked = with_masks(train, OBJECT, spec, run)
            lending = masked.data
            notes += [
                n.partition(FILES)[0].replace("Left out", "Did not edit") for n in masked.notes
            ]
        train = with_masks(train, OBJECT, spec, run, optional=True).data
    for name in regions_of(train):
        if name != "background":
            train = with_masks(train, name, spec, run, optional=True).data
    donors = train.select(np.isin(train.table["id"], lending.table["id"]))
    return Scenes(train, Bank(donors, spec, run.seed_for("bank")), tuple(notes))


def _mask_kind(context: Context) -> MaskKind:
    kind: MaskKind = context.of_probe("background", "masks") or "given"
    return kind


def has_object(train: ImageSet, model: Classifier) -> NDArray[np.bool_]:
    blocks = chunks(np.arange(len(train)), 256)
    return np.concatenate(
        [train.masks(rows, model.spec, OBJECT).flatten(1).any(1).numpy() for rows in blocks]
    )


def background(model: Classifier, context: Context, masks: MaskKind | None = None) -> Treatment:
    found = scenes(model, context, masks or _mask_kind(context), objects=True)
    return Treatment("background", Recompose(found.bank, True), 1.0, "background", found.train)


def region_names(context: Context, named: Sequence[str] = ()) -> list[str]:
    """Those named, or else all that are not allowed."""
    known = [name for name in regions_of(context.train) if name != "background"]
    if not known:
        raise UnmetNeedError(
            f"It needs masks of a region besides the object, and {context.train.source} has none. "
            "Give a manifest with a mask_NAME column."
        )
    names = [name.casefold().removeprefix("mask_") for name in named]
    for name in names:
        if name not in known:
            raise InputError(
                f"{context.train.source} has no column mask_{name}. {choices(name, known)}"
            )
        refuse_allowed(name, context)
    if not (names := names or [name for name in known if name not in context.allowed]):
        refuse_allowed(known[0], context)
    return names


def region(model: Classifier, context: Context, name: str) -> Treatment:
    context.once(("region", name), lambda: with_masks(context.train, name, model.spec, context.run))
    found = scenes(model, context, _mask_kind(context), objects=False)
    return Treatment(name, Recompose(found.bank, False, (name,)), 1.0, "region", found.train)


def watermark(model: Classifier, context: Context, font: Path | None = None) -> Treatment:
    font = font or context.of_probe("watermark", "font")
    edit = context.once(("watermark", font), lambda: RandomWatermark.drawn(model.spec.shape, font))
    return Treatment("watermark", edit, 0.5)


def overlay(
    model: Classifier, context: Context, image: Path | None = None, scale: float | None = None
) -> Treatment:
    scale = scale or context.of_probe("overlay", "scale")
    if (image := image or context.of_probe("overlay", "image")) is None:
        raise UnmetNeedError("It needs a picture of the stamp: --set overlay.image=FILE.")
    edit = RandomStamp.of(read_stamp(image), model.spec.shape, scale)
    return Treatment("overlay", edit, 0.8, "overlay")


def colour(strength: float = 0.4, hue: bool = True) -> Treatment:
    return Treatment("colour", RandomColour(strength, hue), 1.0)


def texture(model: Classifier, context: Context, style: Stylising | None = None) -> Treatment:
    """By default with the settings of `stylize`, so that styles are named once."""
    chosen: Stylising = style or context.probes.get("stylize") or Stylising()
    train, spec, run = context.train, model.spec, context.run

    def copies() -> StylisedCopies:
        styles = styles_from(chosen.styles, spec.shape, "training", context.digests, run)
        return StylisedCopies(
            train, spec, chosen.transfer("stylize", train, spec, run), styles, run
        )

    edit = Stylise(context.once(("texture", chosen), copies), context.schedule.copies)
    context.record.style_method = chosen.method
    return Treatment("texture", edit, chosen.chance)


def frequencies(model: Classifier, context: Context, mask: NDArray[np.bool_]) -> Treatment:
    bank = context.once(
        "bank", lambda: Bank(context.train, model.spec, context.run.seed_for("bank"))
    )
    return Treatment("frequency", RedrawFrequencies(bank, mask), 1.0)


def artefacts(marks: Sequence[Mark]) -> Treatment:
    return Treatment("artefacts", RedrawMarks(tuple(marks)), 1.0, "artefacts")


def treatable(context: Context) -> list[str]:
    """The cues that the inputs allow an edit for, less those to be left alone."""
    train = context.train
    cues = [
        name
        for name in regions_of(train)
        if name != "background" and "region" not in context.allowed
    ]
    if OBJECT in train.mask_names or _mask_kind(context) != "given":
        cues.insert(0, "background")
    if context.of_probe("overlay", "image"):
        cues.append("overlay")
    return [cue for cue in (*cues, "colour", "watermark") if cue not in context.allowed]


def treatment_for(cue: str, model: Classifier, context: Context) -> Treatment:
    makers: dict[str, Callable[[], Treatment]] = {
        **{name: partial(region, model, context, name) for name in regions_of(context.train)},
        "background": partial(background, model, context),
        "watermark": partial(watermark, model, context),
        "overlay": partial(overlay, model, context),
        "colour": colour,
        "texture": partial(texture, model, context),
    }
    if cue not in makers:
        raise InputError(f"There is no edit for '{cue}'. {choices(cue, makers)}")
    return makers[cue]()


def contrary(treatment: Treatment) -> Intervention:
    """The edit, with any donor taken from another class, so that it always shows."""
    edit = treatment.edit
    return replace(edit, other_class=True) if isinstance(edit, Recompose) else edit


def training_images(treatments: Sequence[Treatment], context: Context) -> ImageSet:
    """Records the treatments, and returns the images that they need."""
    record = context.record
    record.edits = sorted({*record.edits, *(treatment.cue for treatment in treatments)})
    record.probe_edits = sorted({*record.probe_edits, *(t.probe for t in treatments if t.probe)})
    backgrounds_first = sorted(treatments, key=lambda treatment: treatment.cue != "background")
    return next((t.train for t in backgrounds_first if t.train is not None), context.train)
