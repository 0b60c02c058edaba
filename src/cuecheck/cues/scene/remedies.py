"""Training with backgrounds and regions swapped: `background-swap`, `region-swap` and `cf-f`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.core.text import FILES
from cuecheck.cues.scene.probes import RegionNames
from cuecheck.cues.scene.view import MaskKind
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import chunks
from cuecheck.edits.base import generators, quick_uniform
from cuecheck.edits.swap import Bank, box_around, erased, union
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.probing.backbone import load_backbone
from cuecheck.probing.masks import regions_of, usable, with_centres, with_masks
from cuecheck.probing.object_masks import with_automatic_masks
from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord
from cuecheck.training.augmentation import (
    Augmentation,
    AugmentingRemedy,
    Chance,
    refuse_allowed,
    training_images,
)
from cuecheck.training.context import Context
from cuecheck.training.findings import Lead
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.repair import Repair

Masks = Annotated[
    MaskKind | None,
    Field(description="Tells object from background. Default: background.masks, else given."),
]

_PROXY_CENTRE = 0.75

_NOISE = 0.2


@dataclass(frozen=True)
class Scenes:
    """The training images with their masks, and the bank of those that can be donors."""

    train: ImageSet
    bank: Bank
    notes: tuple[str, ...]


def scenes(model: Classifier, context: Context, masks: MaskKind, objects: bool) -> Scenes:
    """Loads the training images' masks once. With `objects`, every donor has an object mask."""
    if kept := sorted(cue for cue in context.allowed if objects and cue.startswith("concepts:")):
        raise UnmetNeedError(
            f"It would remove {kept[0]}, which --allow keeps. Drop one of the two."
        )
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
        helper = context.of_probe("background", "mask_model")
        backbone = load_backbone(helper, "--set background.mask_model", run)
        train, found = with_automatic_masks(backbone, train)
        lending = usable(train, OBJECT, found["coverage"]).data
        notes.append(f"Object masks were model-made, by {helper}.")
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


def background(model: Classifier, context: Context, masks: MaskKind | None = None) -> Augmentation:
    found = scenes(model, context, masks or _mask_kind(context), objects=True)
    edit = Recompose(found.bank, background=True)
    return Augmentation("background", edit, 1.0, "background", found.train, order=-20)


def region_names(context: Context, named: Sequence[str] = ()) -> list[str]:
    """The regions to swap: those `named`, or else all that the user has not allowed."""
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


def region(model: Classifier, context: Context, name: str) -> Augmentation:
    context.once(("region", name), lambda: with_masks(context.train, name, model.spec, context.run))
    found = scenes(model, context, _mask_kind(context), objects=False)
    edit = Recompose(found.bank, background=False, regions=(name,))
    return Augmentation(name, edit, 1.0, "region", found.train, order=-10)


@register("background-swap", revision=1)
@dataclass(frozen=True)
class BackgroundSwap(AugmentingRemedy):
    """Puts each object on the background of a random training image."""

    chance: Chance = 1.0
    masks: Masks = None

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [replace(background(model, context, self.masks), chance=self.chance)]


@register("region-swap", revision=1)
@dataclass(frozen=True)
class RegionSwap(AugmentingRemedy):
    """Takes a named region, such as a co-occurring object, from a random training image."""

    chance: Chance = 1.0
    names: RegionNames = ()

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        names = region_names(context, self.names)
        return [replace(region(model, context, name), chance=self.chance) for name in names]


@dataclass(frozen=True)
class Factual:
    """Replaces all but the object's box with coloured noise (Chang et al., 2021)."""

    cue: ClassVar[str] = "background"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        shape = batch.images.shape[1:]
        fills = [
            draw.random((3, 1, 1), np.float32) + _NOISE * draw.standard_normal(shape, np.float32)
            for draw in generators(seeds)
        ]
        fill = torch.from_numpy(np.stack(fills)).to(batch.images).clamp_(0, 1)
        return batch.with_images(torch.where(box_around(batch.masks[OBJECT]), batch.images, fill))


@dataclass(frozen=True)
class Counterfactual:
    """Fills the object's box with one colour (Chang et al., 2021)."""

    cue: ClassVar[str] = "background"
    fill: Sequence[float]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        fill = batch.images.new_tensor(self.fill)[:, None, None]
        return batch.with_images(torch.where(box_around(batch.masks[OBJECT]), fill, batch.images))


def not_the_label(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss −log(1 − p) of the label's probability p, which trains a model not to give it."""
    others = logits.scatter(1, labels[:, None], -torch.inf)
    return (logits.logsumexp(1) - others.logsumexp(1)).mean()


class ThreeCopies(Objective):
    """Adds the losses of a factual and a counterfactual copy, for each image that has a mask."""

    masked: Tensor

    def __init__(self, fill: Sequence[float], masked: np.ndarray) -> None:
        super().__init__()
        self.edits = Factual(), Counterfactual(fill)
        self.register_buffer("masked", torch.from_numpy(masked), persistent=False)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        kept, count = self.masked[step.index], len(step.rows)
        logits = student(torch.cat([step.inputs(), *(step.inputs([e])[kept] for e in self.edits)]))
        loss = functional.cross_entropy(logits[:count], step.labels)
        if not kept.any():
            return loss
        (factual, counterfactual), labels = logits[count:].chunk(2), step.labels[kept]
        extra = functional.cross_entropy(factual, labels) + not_the_label(counterfactual, labels)
        return loss + kept.float().mean() * extra


@register("cf-f", revision=1)
@dataclass(frozen=True)
class CounterfactualAndFactual:
    """Adds a copy with all but the object's box replaced by noise, and a copy without that box.

    The first keeps the label, and the second must not be given it.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()

    masks: Masks = None

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        regions = regions_of(context.train)  # which its noise would cover too
        for cue in ("background", *regions, *["region"] * bool(regions)):
            refuse_allowed(cue, context)
        background(model, context, self.masks)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        augmentation = replace(background(model, context, self.masks), probe=None)
        train = training_images([augmentation], context)
        objective = ThreeCopies(model.spec.mean, has_object(train, model))
        return context.fit(model, objective, train=train)


class _SwapRepair(Repair):
    def accuracies(self, audit: AuditRecord) -> list[float]:
        found = audit.results[self.probe].estimates.items()
        return [e.value or 0.0 for name, e in found if name.startswith("random_accuracy")]


class BackgroundRepair(_SwapRepair):
    probe = "background"

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return background(model, context)

    def usual_targets(self, context: Context) -> list[str]:
        masked = OBJECT in context.train.mask_names or _mask_kind(context) != "given"
        kept = any(cue.startswith("concepts:") for cue in context.allowed)
        return [self.probe] if masked and not kept else []

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        return self.probe

    def equaliser(
        self, lead: Lead, earlier: Augmentation | None, model: Classifier, context: Context
    ) -> Augmentation | None:
        edit = super().equaliser(lead, earlier, model, context)
        if not (edit or earlier) and self.probe in lead.audit.probes_with(["relies"]):
            with suppress(UnmetNeedError):
                return background(model, context, "proxy")  # which is then what flagged it
        return edit


class RegionRepair(_SwapRepair):
    probe = "region"

    def augmentation(self, target: str, model: Classifier, context: Context) -> Augmentation:
        return region(model, context, target)

    def targets(self, context: Context) -> list[str]:
        return [name for name in regions_of(context.train) if name != "background"]

    def target(self, found: Found, audit: AuditRecord) -> str | None:
        return found.cause.kind

    def faults(self, audit: AuditRecord) -> list[str]:
        result = audit.results[self.probe]
        return result.over_tolerance() if result.verdict == "relies" else []


@dataclass(frozen=True)
class Recompose:
    """Keeps the object, and takes the background and each of `regions` from a donor of its own.

    An image without an object mask keeps its background.
    """

    cue: ClassVar[str] = "scene"
    bank: Bank
    background: bool
    regions: tuple[str, ...] = ()
    other_class: bool = False

    def joined(self, other: "Recompose") -> "Recompose":
        """One edit that swaps all that this one and `other` do."""
        first = other if other.background and not self.background else self
        return replace(first, regions=(*self.regions, *other.regions))

    def from_other_classes(self) -> "Recompose":
        return replace(self, other_class=True)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, device = batch.images, batch.images.device
        draws = quick_uniform(seeds, 2 + 2 * len(self.regions)).split(2, 1)
        rows = [self.bank.drawn(batch.labels, pair, self.other_class) for pair in draws]
        nothing = torch.zeros_like(images[:, :1], dtype=torch.bool)
        going = [batch.masks[name] for name in self.regions]
        staying = [mask for name, mask in batch.masks.items() if name not in self.regions]
        kept = union([nothing, *staying]) & ~union([nothing, *going])
        if self.background:
            masked = batch.masks[OBJECT].flatten(1).any(1)
            behind = self.bank.backgrounds.movedim(1, -1)[rows[0]].movedim(-1, 1).to(device)
            if not masked.all():
                own = erased(images, going) if going else images
                behind = torch.where(masked[:, None, None, None], behind, own)
        else:
            behind = erased(images, going, staying)
        for name, donors in zip(self.regions, rows[1:], strict=True):
            lent = self.bank.donors.select(donors.numpy()).to(device)
            behind = torch.where(lent.masks[name], lent.images, behind)
        return batch.with_images(torch.where(kept, images, behind))
