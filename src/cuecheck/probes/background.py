"""The `background` probe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cuecheck.core.errors import InputError, choices
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import MASK, ImageSet
from cuecheck.evidence import donors, paired
from cuecheck.evidence.causes import CausalFinding, Cause, Equaliser
from cuecheck.evidence.donors import Lenders, Pairing
from cuecheck.evidence.effort import Described, Thorough, is_thorough
from cuecheck.evidence.margins import Margin, rule_with_margin
from cuecheck.evidence.masks import Masked, regions_of, usable, with_centres, with_masks
from cuecheck.evidence.pictures import examples
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.swap import BackgroundOnly, RegionOnly, SwapBackground
from cuecheck.learned.object_masks import DEFAULT_MODEL, load_masker, with_automatic_masks
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.runtime.run import Run
from cuecheck.stats.rules import Rule

_MARGIN = 0.15
_PROXY = (
    "With no masks, the border stands in for the background and the centre for the object. This "
    "is a proxy: an object that reaches the border counts as background. For real masks, give a "
    "manifest with a mask column, or add --set background.masks=automatic."
)


@register("background", revision=2)
@dataclass(frozen=True)
class BackgroundProbe(Planned):
    """Puts each object on a background from its own class, and on one from a random class.

    Both kinds of picture are patched together, so they differ only in whose background they have.
    The model relies on backgrounds if it is less accurate on those of a random class.
    """

    masks: Annotated[
        Literal["given", "automatic", "proxy"] | None,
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
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The gap above which a model relies.")
    ] = 0.05
    margin: Margin = None
    centre: Annotated[
        float, Field(ge=0.1, le=0.95, description="For proxy: the share of each side that is kept.")
    ] = 0.75
    proxy_tolerance: Annotated[
        float,
        Field(
            ge=0,
            lt=1,
            description="For proxy: the gap above which a model relies.",
        ),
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
        described = Described.of(data, run, bool(probe.thorough))
        workload = Cost(forward_images=2 * len(data) + 2 * len(described.rows))
        if kind == "automatic":
            masker = load_masker(self.mask_model, model.spec)
            pool = donors.lenders(self.donors, data, run, Masked)
            find = partial(probe._with_automatic_masks, model, data, run, masker, pool)
            made = f"Masks are model-made, by {self.mask_model}. Check them in the pictures."
            inputs = {"donors": pool.data.fingerprint()} if pool.data is not None else {}
            return Job(probe, workload, find, inputs, [made, *pool.notes])
        mask: Callable[[ImageSet], Masked] = self._centres
        if kind == "given":
            mask = partial(_given, staying=self._staying(data), spec=model.spec, run=run)
        masked, pool = mask(data), donors.lenders(self.donors, data, run, mask)
        pairing = donors.pair(masked.data, pool.data, model.spec, run)
        return Job(
            probe,
            workload,
            partial(probe._find, model, data, run, pairing, masked),
            inputs={"masks": masked.data.fingerprint(), "donors": pairing.same.fingerprint()},
            notes=[
                *([_PROXY] if kind == "proxy" else masked.notes),
                *pool.notes,
                *pairing.notes,
            ],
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
        """So that each cue is measured alone."""
        named = {name.casefold().removeprefix("mask_") for name in self.includes}
        for name in named - set(regions_of(data)):
            raise InputError(
                f"{data.source} has no column mask_{name}. {choices(name, regions_of(data))}"
            )
        return [name for name in regions_of(data) if name not in {"background", *named}]

    def _with_automatic_masks(
        self, model: Classifier, data: ImageSet, run: Run, masker: Classifier, pool: Lenders
    ) -> Finding:
        def mask(images: ImageSet) -> Masked:
            with run.progress.task("Finding objects", len(images)):
                carrying, found = with_automatic_masks(masker, images, run)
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
        proxy = self.masks == "proxy"
        swaps: dict[str, Intervention] = {
            "same": SwapBackground(pairing.same, proxy),
            "random": SwapBackground(pairing.random, proxy),
        }
        alone: dict[str, Intervention] = {
            "background_only": BackgroundOnly(),
            "object_only": RegionOnly(OBJECT),
        }
        table = paired.edited_table("Background", model, data, run, swaps, pairing.data)
        described = Described.of(pairing.data, run, bool(self.thorough))
        table = described.added(table, "Each part alone", model, pairing.data, run, alone)
        recalls = paired.recalls(("clean", *swaps)) | paired.recalls(alone, described.among)
        boxes = self.masks == "given" and "box" in data.table and not all(data.table[MASK + OBJECT])
        equaliser = Equaliser(swaps["random"], pairing.data, "each object gets a random background")

        def causes(result: ProbeResult) -> list[Cause]:
            found = Cause("relies", pull=result.estimates["gap"], equaliser=equaliser, breadth=2)
            return [found] * (result.verdict == "relies")

        return CausalFinding(
            causes=causes,
            cue="background",
            table=pairing.recorded(table),
            measures=donors.swap_measures(table, ()) | paired.scores(table, alone, described.among),
            rule=self._rule(),
            per_class=paired.per_present_class(table, recalls),
            exhibits=examples(model, pairing.data, run, {"clean": None, **swaps, **alone}),
            notes=described.notes("Each part alone is measured"),
            details={
                "masks": "boxes" if boxes else self.masks,
                "proxy": proxy,
                "staying": self._staying(data) if self.masks == "given" else [],
                "images": table.row_count,
                "left_out": len(data) - table.row_count,
            },
            doubts=[
                *masked.doubts,
                *donors.restless(table, pairing, self.tolerance, "background", "background.donors"),
            ],
        )


def _given(data: ImageSet, staying: list[str], spec: InputSpec, run: Run) -> Masked:
    if OBJECT not in data.mask_names:
        raise InputError(
            f"{data.source} has no object masks. Give a manifest with a mask or box column, or "
            "set background.masks to automatic or proxy."
        )
    masked = with_masks(data, OBJECT, spec, run)
    for name in staying:
        if name in data.mask_names:
            both = with_masks(masked.data, name, spec, run, optional=True)
            masked = Masked(both.data, masked.notes + both.notes, masked.doubts)
    return masked
