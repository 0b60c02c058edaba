"""The `background` and `region` probes, and the swaps that they make."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table, joined
from cuecheck.cues.scene.view import BackgroundDetails, MaskKind, RegionDetails
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import MASK, ImageSet
from cuecheck.edits.base import Edit
from cuecheck.edits.swap import Donors, erased, union
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import donors, paired
from cuecheck.probing.backbone import DEFAULT_MODEL, Backbone, load_backbone, seconds_an_image
from cuecheck.probing.donors import DonorPool, Pairing
from cuecheck.probing.effort import Margin, Subsample, Thorough, is_thorough, rule_with_margin
from cuecheck.probing.masks import Masked, regions_of, usable, with_centres, with_masks
from cuecheck.probing.object_masks import with_automatic_masks
from cuecheck.probing.paired import examples, side_by_side
from cuecheck.probing.probe import CausalFinding, Cause, Equaliser, Job, Planned
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule

GapTolerance = Annotated[
    float, Field(ge=0, lt=1, description="The gap above which a model relies.")
]
RegionNames = Annotated[
    tuple[str, ...], Field(description="The NAME of each mask_NAME column. Default: all.")
]

_MARGIN = 0.15
_PROXY = (
    "With no masks, the border stands in for the background and the centre for the object. This "
    "is a proxy: an object that reaches the border counts as background. For real masks, give a "
    "manifest with a mask column, or add --set background.masks=automatic."
)

_CONDITIONS = ("same", "random", "removed", "region_only")
_MANY_FLIPS = 0.2  # a share of changed answers that a gap near zero does not explain


@dataclass(frozen=True)
class SwapBackground:
    """Everything outside the masks comes from the donor, whose own masked parts are erased.

    With `same_masks`, as for a fixed centre, the donor has nothing to hide.
    """

    cue: ClassVar[str] = "background"
    donors: Donors
    same_masks: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        lent = self.donors.lent_to(batch)
        behind = lent.images if self.same_masks else erased(lent.images, list(lent.masks.values()))
        return batch.with_images(torch.where(union(batch.masks.values()), batch.images, behind))


@dataclass(frozen=True)
class BackgroundOnly:
    """Tiles over every masked part of an image with the rest of it."""

    cue: ClassVar[str] = "background"

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(erased(batch.images, list(batch.masks.values())))


@dataclass(frozen=True)
class RegionOnly:
    """Keeps the pixels of the mask `name`, on black."""

    cue: ClassVar[str] = "region"
    name: str

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        return batch.with_images(batch.images * batch.masks[self.name])


@dataclass(frozen=True)
class SwapRegion:
    """Erases the region `name`. If there are donors, it pastes theirs behind the object."""

    cue: ClassVar[str] = "region"
    name: str
    donors: Donors | None

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        region = batch.masks[self.name]
        whole = batch.masks.get(OBJECT, torch.zeros_like(region))
        images = erased(batch.images, [region], [whole])
        if self.donors:
            lent = self.donors.lent_to(batch)
            images = torch.where(lent.masks[self.name], lent.images, images)
        return batch.with_images(torch.where(whole & ~region, batch.images, images))


@register("background", revision=3)
@dataclass(frozen=True)
class BackgroundProbe(Planned):
    """Puts each object on a background from its own class, and on one from a random class.

    Both kinds of picture are patched together, so they differ only in whose background they have.
    The model relies on backgrounds if it is less accurate on those of a random class.
    """

    masks: Annotated[
        MaskKind | None,
        Field(
            description="Tells object from background. Default: given if there are any, else proxy."
        ),
    ] = None
    donors: Annotated[
        Path | None,
        Field(description="Images to borrow backgrounds from. Default: training images, if known."),
    ] = None
    includes: Annotated[
        tuple[str, ...],
        Field(description="Named regions that are background. The others stay with the object."),
    ] = ()
    tolerance: GapTolerance = 0.05
    margin: Margin = None
    centre: Annotated[
        float, Field(ge=0.1, le=0.95, description="For proxy: the share of each side that is kept.")
    ] = 0.75
    proxy_tolerance: Annotated[
        float, Field(ge=0, lt=1, description="For proxy: the gap above which a model relies.")
    ] = 0.25
    mask_model: Annotated[
        str, Field(description="For automatic: a DINOv2 model's name or folder.")
    ] = DEFAULT_MODEL
    thorough: Thorough = None

    @staticmethod
    def not_by_default(data: ImageSet) -> str | None:
        """Why the default audit leaves it out for these images, if it does."""
        if OBJECT in data.mask_names:
            return None
        return (
            "It needs masks of the objects, so the border probe takes its place. Give a manifest "
            "with a mask column, or add --set background.masks=automatic."
        )

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        kind = self.masks or ("given" if OBJECT in data.mask_names else "proxy")
        probe = replace(self, masks=kind, thorough=is_thorough(self.thorough, model))
        subsample = Subsample.of(data, run, bool(probe.thorough))
        workload = Cost(forward_images=2 * len(data) + 2 * len(subsample.rows))
        if kind == "automatic":
            masker = load_backbone(self.mask_model, "--set background.mask_model", run)
            pool = donors.donor_pool(self.donors, data, run, Masked)
            find = partial(probe._with_automatic_masks, model, data, run, masker, pool)
            made = f"Masks are model-made, by {self.mask_model}. Check them in the pictures."
            inputs = {"donors": pool.data.fingerprint()} if pool.data is not None else {}
            workload.seconds = (len(data) + len(pool.data or ())) * seconds_an_image(run)
            return Job(probe, workload, find, inputs, [made, *pool.notes])
        mask: Callable[[ImageSet], Masked] = self._centres
        if kind == "given":
            mask = partial(_with_given_masks, staying=self._staying(data), spec=model.spec, run=run)
        masked, pool = mask(data), donors.donor_pool(self.donors, data, run, mask)
        pairing = donors.pair(masked.data, pool.data, model.spec, run)
        return Job(
            probe,
            workload,
            partial(probe._find, model, data, run, pairing, masked),
            inputs={"masks": masked.data.fingerprint(), "donors": pairing.same.fingerprint()},
            notes=[*([_PROXY] if kind == "proxy" else masked.notes), *pool.notes, *pairing.notes],
        )

    def _rule(self) -> Rule:
        if self.masks != "proxy":
            return rule_with_margin(self, _MARGIN, ["gap"])
        # Parts of objects in the border make a gap in sound models too.
        bar = max(self.proxy_tolerance, self.tolerance)
        return Rule(above={"gap": bar}, clear_below=self.margin or self.tolerance)

    def _centres(self, data: ImageSet) -> Masked:
        return Masked(with_centres(data, self.centre))

    def _staying(self, data: ImageSet) -> list[str]:
        """The named regions that stay with the object, so that each cue is measured alone."""
        named = {name.casefold().removeprefix("mask_") for name in self.includes}
        for name in named - set(regions_of(data)):
            raise InputError(
                f"{data.source} has no column mask_{name}. {choices(name, regions_of(data))}"
            )
        return [name for name in regions_of(data) if name not in {"background", *named}]

    def _with_automatic_masks(
        self, model: Classifier, data: ImageSet, run: Run, masker: Backbone, pool: DonorPool
    ) -> Finding:
        def mask(images: ImageSet) -> Masked:
            carrying, found = with_automatic_masks(masker, images)
            return usable(carrying, OBJECT, found["coverage"])

        masked = mask(data)
        pairing = donors.pair(
            masked.data, None if pool.data is None else mask(pool.data).data, model.spec, run
        )
        found = self._find(model, data, run, pairing, masked)
        return replace(found, notes=[*masked.notes, *pairing.notes, *found.notes])

    def _find(
        self, model: Classifier, data: ImageSet, run: Run, pairing: Pairing, masked: Masked
    ) -> Finding:
        assert self.masks  # `plan` has settled it
        proxy = self.masks == "proxy"
        swaps: dict[str, Edit] = {
            "same": SwapBackground(pairing.same, proxy),
            "random": SwapBackground(pairing.random, proxy),
        }
        alone: dict[str, Edit] = {
            "background_only": BackgroundOnly(),
            "object_only": RegionOnly(OBJECT),
        }
        table = paired.edited_table("Background", model, data, run, swaps, pairing.data)
        subsample = Subsample.of(pairing.data, run, bool(self.thorough))
        table = subsample.added(table, "Each part alone", model, pairing.data, run, alone)
        recalls = paired.recalls(("clean", *swaps)) | paired.recalls(alone, subsample.among)
        boxes = self.masks == "given" and "box" in data.table and not all(data.table[MASK + OBJECT])
        equaliser = Equaliser(swaps["random"], pairing.data, "each object gets a random background")

        def causes(result: ProbeResult) -> list[Cause]:
            found = Cause(
                "relies", pull=result.estimates["gap"], equaliser=equaliser, breadth=2, vague=True
            )
            return [found] * (result.verdict == "relies")

        return CausalFinding(
            causes=causes,
            cue="background",
            table=pairing.recorded(table),
            measures=_swap_measures(table, ()) | paired.scores(table, alone, subsample.among),
            rule=self._rule(),
            per_class=paired.per_present_class(table, recalls),
            exhibits=examples(model, pairing.data, run, {"clean": None, **swaps, **alone}),
            notes=subsample.notes("Each part alone is measured"),
            details=BackgroundDetails(
                masks="boxes" if boxes else self.masks,
                proxy=proxy,
                staying=self._staying(data) if self.masks == "given" else [],
                images=table.row_count,
                left_out=len(data) - table.row_count,
            ).model_dump(),
            doubts=[
                *masked.doubts,
                *_balanced_set_doubts(
                    table, pairing, self.tolerance, "background", "background.donors"
                ),
            ],
        )


def _with_given_masks(data: ImageSet, staying: list[str], spec: InputSpec, run: Run) -> Masked:
    if OBJECT not in data.mask_names:
        raise InputError(
            f"{data.source} has no object masks. Give a manifest with a mask or box column, or "
            "set background.masks to automatic or proxy."
        )
    masked = with_masks(data, OBJECT, spec, run)
    for name in staying:
        if name in data.mask_names:
            masked = _also_with(masked, name, spec, run)
    return masked


def _also_with(masked: Masked, name: str, spec: InputSpec, run: Run) -> Masked:
    """Adds the masks `name`, which an image may lack."""
    both = with_masks(masked.data, name, spec, run, optional=True)
    return Masked(both.data, masked.notes + both.notes, masked.doubts)


@register("region", revision=2)
@dataclass(frozen=True)
class RegionProbe(Planned):
    """Swaps a named region, such as a co-occurring object, between images.

    As a control, each image gets the region from another image of its own class. The model relies
    on the region if it is less accurate when the region comes from a random class instead.
    """

    names: RegionNames = ()
    donors: Annotated[
        Path | None,
        Field(description="Images to borrow regions from. Default: training images, if known."),
    ] = None
    tolerance: GapTolerance = 0.05
    margin: Margin = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if not (known := regions_of(data)):
            raise UnmetNeedError(
                "It needs masks of a region besides the object: a manifest column mask_NAME."
            )
        pairings, notes, doubts = {}, list[str](), list[str]()
        for name in dict.fromkeys(n.casefold().removeprefix("mask_") for n in self.names) or known:
            if name not in known:
                raise InputError(f"{data.source} has no column mask_{name}. {choices(name, known)}")
            mask = partial(_with_region, name=name, model=model, run=run)
            try:
                masked, pool = mask(data), donors.donor_pool(self.donors, data, run, mask)
                pairings[name] = donors.pair(masked.data, pool.data, model.spec, run)
            except UnmetNeedError as error:
                if self.names or (name == known[-1] and not pairings):
                    raise
                notes.append(f"Skipped {name}: {error}")
                continue
            notes += [*masked.notes, *pool.notes, *pairings[name].notes]
            doubts += masked.doubts
        return Job(
            replace(self, names=tuple(pairings)),
            Cost(forward_images=len(_CONDITIONS) * sum(len(p.data) for p in pairings.values())),
            partial(self._find, model, data, run, pairings, doubts),
            inputs={
                f"{kind}:{name}": source.fingerprint()
                for name, pairing in pairings.items()
                for kind, source in (("masks", pairing.data), ("donors", pairing.same))
            },
            notes=list(dict.fromkeys(notes)),
        )

    def _find(
        self,
        model: Classifier,
        data: ImageSet,
        run: Run,
        pairings: dict[str, Pairing],
        doubts: list[str],
    ) -> Finding:
        measures: dict[str, Measure] = {}
        recalls: dict[str, Measure] = {}
        tables, pictures, doubts = [], [], list(doubts)
        for code, (name, pairing) in enumerate(pairings.items()):
            swaps = [SwapRegion(name, lending) for lending in (pairing.same, pairing.random, None)]
            edits: dict[str, Edit] = dict(zip(_CONDITIONS, [*swaps, RegionOnly(name)], strict=True))
            table = paired.edited_table(f"Region {name}", model, data, run, edits, pairing.data)
            tables.append(
                pairing.recorded(table).with_columns(region=np.full(table.row_count, code))
            )
            among = {"region": code}
            found = _swap_measures(table, _CONDITIONS[2:], among)
            measures |= {f"{key}:{name}": measure for key, measure in found.items()}
            recalls |= {f"{k}:{name}": m for k, m in paired.recalls(_CONDITIONS[:2], among).items()}
            if len(pairings) == 1:
                measures["gap"] = found["gap"]
            count = 3 if len(pairings) == 1 else 1
            pictures.append(
                examples(model, pairing.data, run, {"clean": None, **edits}, count)[EXAMPLES]
            )
            doubts += _balanced_set_doubts(table, pairing, self.tolerance, name, "region.donors")
        whole = Table(joined(tables))
        return CausalFinding(
            causes=partial(_causes, pairings),
            cue="region",
            table=whole,
            measures=measures,
            rule=rule_with_margin(self, _MARGIN, (f"gap:{name}" for name in pairings), "any"),
            per_class=paired.per_present_class(whole, recalls),
            exhibits={EXAMPLES: side_by_side(pictures)},
            details=RegionDetails(
                regions={n: len(p.data) for n, p in pairings.items()}
            ).model_dump(),
            doubts=doubts,
        )


def _causes(pairings: dict[str, Pairing], result: ProbeResult) -> list[Cause]:
    return [
        Cause(
            "relies",
            f"The model goes by the region “{name}”, and not only by the object.",
            kind=name,
            pull=result.estimates[f"gap:{name}"],
            equaliser=Equaliser(
                SwapRegion(name, pairings[name].random),
                pairings[name].data,
                "each image gets that region from a random class",
            ),
            breadth=0,
        )
        for name in result.over_tolerance()
    ]


def _with_region(data: ImageSet, name: str, model: Classifier, run: Run) -> Masked:
    """Loads a region's masks, and the object's if there are any, so that it is not painted over."""
    if name not in data.mask_names:
        raise InputError(f"{data.source} has no column mask_{name}. Give donors with that mask.")
    masked = with_masks(data, name, model.spec, run)
    return _also_with(masked, OBJECT, model.spec, run) if OBJECT in data.mask_names else masked


def _swap_measures(
    table: Table, others: tuple[str, ...], among: paired.Among = None
) -> dict[str, Measure]:
    """The measures of a swap, from the columns `clean`, `same`, `random` and `others`."""
    return {
        "gap": paired.gap("same", "random", among).model_copy(
            update={"lenders": ("same_donor", "random_donor")}
        ),
        "control_gap": paired.gap("clean", "same", among),
        "flip_rate": paired.flip_rate("same", "random", among),
        **paired.scores(table, ("clean", "same", "random", *others), among),
    }


def _balanced_set_doubts(
    table: Table, pairing: Pairing, tolerance: float, what: str, setting: str
) -> list[str]:
    """Warns if swaps change many answers but cost little accuracy, as on a balanced set."""
    flips = paired.flip_rate("same", "random").estimate(table).value or 0
    lost = paired.gap("same", "random").estimate(table).value or 0
    if pairing.from_training or flips < _MANY_FLIPS or lost > 2 * tolerance:
        return []
    return [
        f"Another {what} changes {flips:.0%} of the answers, though it hardly matters which class "
        f"it comes from. If these images were balanced over it, the gap cannot show reliance: "
        f"borrow from the training images with --set {setting}=FILE."
    ]
