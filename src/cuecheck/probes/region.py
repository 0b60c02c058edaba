"""The `region` probe."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.core.table import Table, joined
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence import donors, paired
from cuecheck.evidence.causes import CausalFinding, Cause, Equaliser
from cuecheck.evidence.donors import Pairing
from cuecheck.evidence.margins import Margin, rule_with_margin
from cuecheck.evidence.masks import Masked, regions_of, with_masks
from cuecheck.evidence.pictures import examples, side_by_side
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.swap import RegionOnly, SwapRegion
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Measure

_MARGIN = 0.15
_CONDITIONS = ("same", "random", "removed", "region_only")


@register("region", revision=2)
@dataclass(frozen=True)
class RegionProbe(Planned):
    """Swaps a named region, such as a co-occurring object, between images.

    As a control, each image gets the region from another image of its own class. The model relies
    on the region if it is less accurate when the region comes from a random class instead.
    """

    names: Annotated[
        tuple[str, ...], Field(description="The NAME of each mask_NAME column. Default: all.")
    ] = ()
    donors: Annotated[
        Path | None,
        Field(description="Images to borrow regions from. Default: training images, if known."),
    ] = None
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The gap above which a model relies.")
    ] = 0.05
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
                masked, pool = mask(data), donors.lenders(self.donors, data, run, mask)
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
            edits: dict[str, Intervention] = dict(
                zip(_CONDITIONS, [*swaps, RegionOnly(name)], strict=True)
            )
            table = paired.edited_table(f"Region {name}", model, data, run, edits, pairing.data)
            tables.append(
                pairing.recorded(table).with_columns(region=np.full(table.row_count, code))
            )
            among = {"region": code}
            found = donors.swap_measures(table, _CONDITIONS[2:], among)
            measures |= {f"{key}:{name}": measure for key, measure in found.items()}
            recalls |= {f"{k}:{name}": m for k, m in paired.recalls(_CONDITIONS[:2], among).items()}
            if len(pairings) == 1:
                measures["gap"] = found["gap"]
            count = 3 if len(pairings) == 1 else 1
            pictures.append(
                examples(model, pairing.data, run, {"clean": None, **edits}, count)[EXAMPLES]
            )
            doubts += donors.restless(table, pairing, self.tolerance, name, "region.donors")
        whole = Table(joined(tables))
        return CausalFinding(
            causes=partial(_causes, pairings),
            cue="region",
            table=whole,
            measures=measures,
            rule=rule_with_margin(self, _MARGIN, (f"gap:{name}" for name in pairings), "any"),
            per_class=paired.per_present_class(whole, recalls),
            exhibits={EXAMPLES: side_by_side(pictures)},
            details={"regions": {name: len(pairing.data) for name, pairing in pairings.items()}},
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
    """With the object's mask too, where there is one, so that the object is not painted over."""
    if name not in data.mask_names:
        raise InputError(f"{data.source} has no column mask_{name}. Give donors with that mask.")
    masked = with_masks(data, name, model.spec, run)
    if OBJECT not in data.mask_names:
        return masked
    both = with_masks(masked.data, OBJECT, model.spec, run, optional=True)
    return Masked(both.data, masked.notes + both.notes, masked.doubts)
