"""The settings of `artefacts`, and its course from search to finding."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.need import Need
from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence import paired
from cuecheck.evidence.causes import CausalFinding
from cuecheck.evidence.effort import Thorough, is_thorough
from cuecheck.evidence.masks import masks_fingerprint, with_masks
from cuecheck.learned.artefacts import attribution
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.artefacts import exhibits, proving, sampling, searching
from cuecheck.probes.artefacts.causes import Marks
from cuecheck.probes.artefacts.proving import MEASURES, Proof
from cuecheck.probes.artefacts.sampling import Sample
from cuecheck.probes.artefacts.varying import VaryingMark, find_varying
from cuecheck.results.finding import EXAMPLES, Finding, Ruling
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.rules import Rule, Verdict

_SHOWN = 8
_COMMON, _MOST = 0.25, 0.7  # shares of a class's images
_KIND_OF = {"overlay": "repeats", "watermark": "repeats", "background": "apart"}
# Any patch sways a small network, and any piece of scenery sways a large one a little.
_MARK_TOLERANCE, _WIDE_TOLERANCE = 0.1, 0.3


@dataclass(frozen=True)
class _Searched:
    """One class's regions, and the outcomes and verdict of the one that counts."""

    regions: list[tuple[Proof, Verdict]]
    table: Table
    verdict: Verdict
    exact: Proof | None = None
    varying: VaryingMark | None = None
    doubted: bool = False  # its region pulls, and may be a mark or a part of the object


@register("artefacts", revision=2)
@dataclass(frozen=True)
class ArtefactsProbe(Planned):
    """Searches each class for a small mark that carries it, such as a ruler, lettering or ink.

    The mark may be the same in every image or differ in each; with masks, it may be anything
    outside the object. It is pasted on held-out images of other classes, and the control is a patch
    of the same outline without it. A class relies on a mark that pulls more images than that.
    """

    tolerance: Annotated[
        float | None,
        Field(
            ge=0,
            lt=1,
            description="The excess pull above which a class relies. Default: 0.1 for a common "
            "mark above 64 px, and otherwise 0.3.",
        ),
    ] = None
    search: Annotated[
        Literal["auto", "occlusion"],
        Field(description="How regions are located. auto takes gradients if the model has them."),
    ] = "auto"
    search_images: Annotated[
        int, Field(ge=sampling.FEWEST, description="Most images of a class to search; up to half.")
    ] = 48
    other_images: Annotated[
        int,
        Field(ge=10, description="Most images of other classes to paste an unsettled artefact on."),
    ] = 2000
    kinds: Annotated[
        tuple[Literal["repeats", "drawn", "apart"], ...],
        Field(
            description="What can be flagged: marks that repeat or vary, regions beside the object."
        ),
    ] = ("repeats", "drawn", "apart")
    thorough: Thorough = None

    def allowing(self, cues: Collection[str]) -> Self:
        """An allowed stamp or watermark would be found as a mark, and so would a background."""
        excused = {_KIND_OF[cue] for cue in cues if cue in _KIND_OF}
        return replace(self, kinds=tuple(kind for kind in self.kinds if kind not in excused))

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if len(paired.present(data.table)) < 2:
            raise UnmetNeedError(
                f"{data.source} has one class, and an artefact is judged on others. Add a class."
            )
        masked, notes = data, []
        for name in data.mask_names:
            if name != "background":
                kept = with_masks(masked, name, model.spec, run, optional=True).data
                if len(kept) == len(data):
                    masked = kept
                else:
                    notes.append(f"The {name} masks were not used, since some cannot be read.")
        if idle := sorted({*_KIND_OF.values()} - {*self.kinds}):
            notes.append(f"Regions of the kind {' or '.join(idle)} are allowed, and only measured.")
        by_gradient = self.search == "auto" and Need.GRADIENTS in model.offers
        search = searching.Search(model, masked, run, by_gradient, self.kinds)
        samples, needed = sampling.samples(
            data.table, self.search_images, self.other_images, run.seed_for("artefacts") % 2**32
        )
        probe = replace(self, thorough=is_thorough(self.thorough, model))
        cost = _workload(samples, by_gradient, bool(probe.thorough))
        inputs = {"masks": masks_fingerprint(data)} if data.mask_names else {}
        find = partial(probe._find, search, data, samples, needed, cost)
        return Job(probe, cost, find, inputs, notes)

    def _rule(self, model: Classifier, common: bool = True) -> Rule:
        """A mark is `common` if many of a class have it, as copies of one photograph do not."""
        if self.tolerance is not None:
            return Rule(above={"excess": self.tolerance})
        if common and not is_thorough(None, model):
            return Rule(above={"excess": _MARK_TOLERANCE}, clear_below=2 * _MARK_TOLERANCE)
        return Rule(above={"excess": _WIDE_TOLERANCE})

    def _searched(
        self, search: searching.Search, data: ImageSet, clean: Table, sample: Sample, level: float
    ) -> _Searched:
        model, run, regions = search.model, search.run, list[tuple[Proof, Verdict]]()
        for candidate in search.candidates(sample):
            rule = self._rule(model, candidate.kind == "repeats" and candidate.share >= _COMMON)
            proof = proving.prove(
                model, data, run, clean, sample, candidate, rule, level, bool(self.thorough)
            )
            regions.append((proof, _verdict(proof.table, rule, level)))
        # Of two, the stronger is judged. Each tail's half of the 5% pays for that choice.
        counting = [(proof, verdict) for proof, verdict in regions if proof.artefact]
        top, verdict = max(counting, key=lambda pair: pair[0].excess, default=(None, None))

        # Marks that vary are alike now and then, and those few look like one that repeats.
        share = max((proof.candidate.share for proof, _ in regions), default=0)
        rule = self._rule(model)
        sought = "drawn" in self.kinds and share < _MOST
        mark = find_varying(model, search.data, run, sample) if sought else None
        if mark and mark.shares[0] > share + _COMMON:
            table = mark.tested(model, data, run, clean, rule, level)
            if (its := _verdict(table, rule, level)) == "relies" or verdict != "relies":
                return _Searched(regions, table, its, varying=mark)
        if top and verdict:
            return _Searched(regions, top.table, verdict, exact=top)
        # Small images show too little of a mark that varies to tell it from a part of the object.
        for proof, its in regions if is_thorough(None, model) else ():
            if (proof.candidate.kind, its) == ("varies", "relies"):
                return _Searched(
                    [(proof, "inconclusive")], proof.table, "inconclusive", doubted=True
                )
        rows = np.concatenate([sample.held_others[: proving.FIRST_HOSTS], sample.held_own])
        return _Searched(regions, proving.unedited(clean, rows, sample.label), "clear")

    def _find(
        self,
        search: searching.Search,
        data: ImageSet,
        samples: Sequence[Sample],
        needed: Mapping[int, int],
        cost: Cost,
    ) -> Finding:
        model, run, labels = search.model, search.run, data.table["label"]
        rule, sizes = self._rule(model), np.bincount(labels)
        level, clean = rule.level(len(samples) + len(needed)), paired.clean_table(model, data, run)
        with run.progress.task("Artefacts", cost.forward_images + cost.backward_images):
            found = [self._searched(search, data, clean, sample, level) for sample in samples]
        tables = [proving.unedited(clean, np.flatnonzero(labels == c), c) for c in needed]
        rulings = {c: Ruling("inconclusive", int(sizes[c]), more) for c, more in needed.items()}
        for sample, one in zip(samples, found, strict=True):
            tables.append(one.table)
            if one.verdict != _verdict(one.table, rule, level):
                rulings[sample.label] = Ruling(one.verdict, len(sample.held_own))
        exact = [one.exact for one in found if one.exact]
        varying = [(one.varying, one.table) for one in found if one.varying]
        regions, shown = _described(found, model, data, run)
        varying.sort(key=lambda pair: -_excess(pair[1]))
        for number, (mark, _) in enumerate(varying[:_SHOWN]):
            shown |= {f"varying {number}:{k}": v for k, v in mark.gallery(model, data, run).items()}
        return CausalFinding(
            cue="artefacts",
            table=Table(joined(tables)),
            measures=MEASURES,
            rule=rule,
            class_column="target",
            judged_on_others=True,
            rulings=rulings,
            exhibits={EXAMPLES: shown},
            details={
                "search": "gradient" if search.by_gradient else "occlusion",
                "regions": regions,
                "varying": [
                    {
                        "class": data.class_names[mark.sample.label],
                        "offer": mark.offer.model_dump(),
                        "shares": [round(share, 3) for share in mark.shares],
                    }
                    for mark, _ in varying
                ],
                "too_small": len(needed),
                "fewest_images": 2 * sampling.FEWEST,
                "fewest_others": 2 * sampling.FEWEST_OTHERS,
            },
            causes=Marks(model, data, run, exact, [mark for mark, _ in varying]).causes,
        )


def _workload(samples: Sequence[Sample], by_gradient: bool, thorough: bool) -> Cost:
    searched = sum(len(sample.own) for sample in samples)
    passes = len(attribution.BLENDS) if by_gradient else attribution.OCCLUSIONS**2 + 1
    hosts = proving.FIRST_HOSTS if thorough else proving.GLANCE
    proved = sum(2 * len(s.held_others[:hosts]) + len(s.held_own) for s in samples)
    screened = len(samples) * searching.SCREENED * searching.SCREENING_HOSTS
    return Cost(
        forward_images=passes * searched + screened + proved,
        backward_images=passes * searched * by_gradient,
    )


def _excess(table: Table) -> float:
    return MEASURES["excess"].estimate(table).value or 0.0


def _verdict(table: Table, rule: Rule, level: float) -> Verdict:
    return rule.verdict({"excess": MEASURES["excess"].estimate(table, level)})


def _described(
    found: Sequence[_Searched], model: Classifier, data: ImageSet, run: Run
) -> tuple[list[dict[str, Any]], Arrays]:
    """Every region, worst first. The first few that matter get pictures."""
    order = ("relies", "inconclusive")
    judged = [(*pair, pair[0].artefact or one.doubted) for one in found for pair in one.regions]
    judged.sort(key=lambda j: (not j[2], (*order, j[1]).index(j[1]), -j[0].excess))
    regions, shown, pictured = [], dict[str, Any](), list[tuple[Proof, dict[str, Any]]]()
    for number, (proof, verdict, counts) in enumerate(judged, 1):
        mark, prefix = proof.candidate.mark, f"{number}:"
        region = {
            "number": number,
            "class": data.class_names[proof.sample.label],
            "kind": proof.candidate.kind,
            # A part of the object pulls as a mark does, so only an artefact is judged.
            "verdict": verdict if counts else "measured",
            "size": list(mark.size),
            "place": mark.place and list(mark.place),
            "exactness": proof.candidate.exactness and round(proof.candidate.exactness, 3),
            "estimates": {n: m.estimate(proof.table).model_dump() for n, m in MEASURES.items()},
        }
        regions.append(region)
        if verdict in order[: 1 + counts] or proof.candidate.kind == "repeats":
            region["stamp"] = name = f"stamp-{number}.png"
            shown |= exhibits.stamp(proof, model.spec.shape, name, prefix)
            if len(pictured) < _SHOWN:
                shown |= exhibits.gallery(proof, model, data, run, prefix)
                pictured.append((proof, region))
    counted = exhibits.census([proof for proof, _ in pictured], model, data, run)
    for (_, region), copies in zip(pictured, counted, strict=True):
        region |= copies
    return regions, shown
