"""The `artefacts` probe: its settings, and its course from the search to the finding."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.marks import searching
from cuecheck.cues.marks.overlay import found_stamp
from cuecheck.cues.marks.repeating import Erase, Mark, Transplant
from cuecheck.cues.marks.searching import (
    FEWEST,
    FEWEST_OTHERS,
    FIRST_HOSTS,
    GLANCE_HOSTS,
    MEASURES,
    ClassSplit,
    MarkTest,
    TestedRegion,
    cost_of,
    edits_of,
    excess_of,
    unedited,
)
from cuecheck.cues.marks.varying import CellReader, EraseFound, VaryingMark, find_varying, holders
from cuecheck.cues.marks.view import ArtefactsDetails, Region, VaryingRecord
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, chunks
from cuecheck.edits.base import Edit
from cuecheck.edits.matching import Matcher
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.probing import offers, paired
from cuecheck.probing.effort import Lenient, Sparing, Thorough, is_thorough, verdict_of
from cuecheck.probing.masks import masks_fingerprint, with_masks
from cuecheck.probing.paired import as_bytes, examples
from cuecheck.probing.probe import (
    CLASSES,
    CausalFinding,
    Cause,
    Equaliser,
    Job,
    Planned,
    require_two_classes,
)
from cuecheck.results.finding import EXAMPLES, Finding, Ruling, as_file
from cuecheck.results.record import Cost, ProbeResult
from cuecheck.stats.rules import Rule, Verdict

_SHOWN = 8
_FEWEST_IF_LENIENT = 10
_COMMON, _MOST = 0.25, 0.7  # shares of a class's images
_KIND_OF = {"overlay": "repeats", "watermark": "repeats", "background": "apart"}
# Any patch sways a small network, and any piece of scenery sways a large one a little.
_MARK_TOLERANCE, _WIDE_TOLERANCE = 0.1, 0.3

_TELLING = 0.3  # by how much more of its class than of the others a repeated mark is offered
_PLAIN = 0.9  # parts of objects pass a lower bar: the keys of a keyboard, or a vaulter's bar

_SECONDS_A_CLASS = 1.0  # that both searches of the images take, on one core
_COPIES_SHOWN = 5
_COUNTED_PIXELS = 1000 * 224 * 224
_MOST_COUNTED = 3000
_GRID, _AT_ONCE = 16, 32


@dataclass(frozen=True)
class _ClassResult:
    """One class's regions, and the outcomes and verdict of the one that counts."""

    regions: list[tuple[TestedRegion, Verdict]]
    table: Table
    verdict: Verdict
    exact: TestedRegion | None = None
    varying: VaryingMark | None = None
    doubted: bool = False  # its region pulls, and may be a mark or a part of the object


@register("artefacts", revision=3)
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
        int, Field(ge=FEWEST, description="Most images of a class to search; up to half.")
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
    sparing: Sparing = False
    lenient: Lenient = False

    def allowing(self, cues: Collection[str]) -> Self:
        """Returns the probe without the kinds of region that the allowed cues would be found as."""
        excused = {_KIND_OF[cue] for cue in cues if cue in _KIND_OF}
        return replace(self, kinds=tuple(kind for kind in self.kinds if kind not in excused))

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        require_two_classes(data, "an artefact is judged on others")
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
        thorough = is_thorough(self.thorough, model)
        # Only the model can point to a region beside the object, which need not repeat.
        sparing = self.sparing and not thorough and OBJECT not in masked.mask_names
        by_gradient = self.search == "auto" and Need.GRADIENTS in model.offers
        search = searching.Search(
            model,
            masked,
            run,
            "data" if sparing else "gradient" if by_gradient else "occlusion",
            self.kinds,
        )
        seed = run.seed_for("artefacts") % 2**32
        samples, needed = searching.class_splits(
            data.table,
            self.search_images,
            self.other_images,
            seed,
            _FEWEST_IF_LENIENT if self.lenient else FEWEST,
        )
        probe = replace(self, thorough=thorough, sparing=sparing)
        cost = _workload(samples, None if sparing else cost_of(run, by_gradient), thorough)
        inputs = {"masks": masks_fingerprint(data)} if data.mask_names else {}
        find = partial(probe._find, search, data, samples, needed, cost)
        return Job(probe, cost, find, inputs, notes)

    def _rule(self, model: Classifier, common: bool = True) -> Rule:
        """The rule for a region. A `common` mark, which much of a class has, gets a lower bar."""
        if self.tolerance is not None:
            return Rule(above={"excess": self.tolerance})
        if common and not is_thorough(None, model):
            return Rule(above={"excess": _MARK_TOLERANCE}, clear_below=2 * _MARK_TOLERANCE)
        return Rule(above={"excess": _WIDE_TOLERANCE})

    def _searched(
        self, search: searching.Search, cells: CellReader, test: MarkTest
    ) -> _ClassResult:
        """Searches one class, tests what it finds, and picks the region that gives the verdict."""
        model, sample, level = test.model, test.sample, test.level
        regions: list[tuple[TestedRegion, Verdict]] = []
        for candidate in search.candidates(sample):
            rule = self._rule(model, candidate.kind == "repeats" and candidate.share >= _COMMON)
            tested = test.region(candidate, rule, bool(self.thorough))
            regions.append((tested, verdict_of(tested.table, MEASURES, rule, level)))
        # Of two, the stronger is judged. Each tail's half of the 5% pays for that choice.
        counting = [(tested, verdict) for tested, verdict in regions if tested.candidate.artefact]
        top, verdict = max(
            counting, key=lambda pair: excess_of(pair[0].table), default=(None, None)
        )

        # Marks that vary are alike now and then, and those few look like one that repeats.
        share = max((tested.candidate.share for tested, _ in regions), default=0)
        rule = self._rule(model)
        sought = "drawn" in self.kinds and share < _MOST
        mark = find_varying(model, cells, search.run, sample, self.lenient) if sought else None
        if mark and mark.shares[0] > share + _COMMON:
            table = mark.tested(test, rule)
            if (its := verdict_of(table, MEASURES, rule, level)) == "relies" or verdict != "relies":
                return _ClassResult(regions, table, its, varying=mark)
        if top and verdict:
            return _ClassResult(regions, top.table, verdict, exact=top)
        # Small images show too little of a mark that varies to tell it from a part of the object.
        for tested, its in regions if is_thorough(None, model) else ():
            if (tested.candidate.kind, its) == ("varies", "relies"):
                return _ClassResult(
                    [(tested, "inconclusive")], tested.table, "inconclusive", doubted=True
                )
        rows = np.concatenate([sample.held_others[:FIRST_HOSTS], sample.held_own])
        return _ClassResult(regions, unedited(test.clean, rows, sample.label), "clear")

    def _find(
        self,
        search: searching.Search,
        data: ImageSet,
        samples: Sequence[ClassSplit],
        needed: Mapping[int, int],
        cost: Cost,
    ) -> Finding:
        model, run, labels = search.model, search.run, data.table["label"]
        rule, sizes = self._rule(model), np.bincount(labels)
        level, clean = rule.level(len(samples) + len(needed)), paired.clean_table(model, data, run)
        cells = CellReader(search.data, model.spec, run)

        def searched(number: int) -> _ClassResult:
            test = MarkTest(model, data, run, clean, samples[number], level)
            return self._searched(search, cells, test)

        with run.progress.task("Artefacts", cost.forward_images + cost.backward_images):
            if search.method == "data":  # the model does little, so processes take a class each
                found = list(run.shared("artefacts", len(samples), searched))
            else:
                found = list(map(searched, range(len(samples))))
        tables = [unedited(clean, np.flatnonzero(labels == c), c) for c in needed]
        rulings = {c: Ruling("inconclusive", int(sizes[c]), more) for c, more in needed.items()}
        for sample, one in zip(samples, found, strict=True):
            tables.append(one.table)
            if one.verdict != verdict_of(one.table, MEASURES, rule, level):
                rulings[sample.label] = Ruling(one.verdict, len(sample.held_own))
        exact = [one.exact for one in found if one.exact]
        varying = [(one.varying, one.table) for one in found if one.varying]
        regions, shown = _records(found, model, data, run)
        varying.sort(key=lambda pair: -excess_of(pair[1]))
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
            details=ArtefactsDetails(
                search=search.method,
                regions=regions,
                varying=[
                    VaryingRecord(
                        class_name=data.class_names[mark.sample.label],
                        offer=mark.auroc,
                        shares=[round(share, 3) for share in mark.shares],
                    )
                    for mark, _ in varying
                ],
                too_small=len(needed),
                fewest_images=2 * FEWEST,
                fewest_others=2 * FEWEST_OTHERS,
            ).model_dump(by_alias=True),
            causes=_FoundMarks(model, data, run, exact, [mark for mark, _ in varying]).causes,
        )


def _workload(samples: Sequence[ClassSplit], heat: Cost | None, thorough: bool) -> Cost:
    """`heat` is what the model takes to locate regions in one image, if it does that."""
    if heat is None:  # most data has no mark, so this allows for one
        proofs = (2 * len(s.held_others[:FIRST_HOSTS]) + len(s.held_own) for s in samples)
        return Cost(forward_images=max(proofs, default=0), seconds=_SECONDS_A_CLASS * len(samples))
    searched = sum(len(sample.own) for sample in samples)
    hosts = FIRST_HOSTS if thorough else GLANCE_HOSTS
    proved = sum(2 * len(s.held_others[:hosts]) + len(s.held_own) for s in samples)
    screened = len(samples) * searching.SCREENED * searching.SCREENING_HOSTS
    return Cost(
        forward_images=heat.forward_images * searched + screened + proved,
        backward_images=heat.backward_images * searched,
    )


def _records(
    found: Sequence[_ClassResult], model: Classifier, data: ImageSet, run: Run
) -> tuple[list[Region], Arrays]:
    """The saved record of every region, worst first, and pictures of the first few that matter."""
    order = ("relies", "inconclusive")
    judged = [
        (*pair, pair[0].candidate.artefact or one.doubted) for one in found for pair in one.regions
    ]
    judged.sort(key=lambda j: (not j[2], (*order, j[1]).index(j[1]), -excess_of(j[0].table)))
    regions, shown, pictured = [], dict[str, Any](), list[tuple[TestedRegion, Region]]()
    for number, (tested, verdict, counts) in enumerate(judged, 1):
        mark, prefix = tested.candidate.mark, f"{number}:"
        region = Region(
            number=number,
            class_name=data.class_names[tested.sample.label],
            kind=tested.candidate.kind,
            # A part of the object pulls as a mark does, so only an artefact is judged.
            verdict=verdict if counts else "measured",
            size=list(mark.size),
            place=list(mark.place) if mark.place else None,
            exactness=tested.candidate.exactness and round(tested.candidate.exactness, 3),
            estimates={name: one.estimate(tested.table) for name, one in MEASURES.items()},
        )
        regions.append(region)
        if verdict in order[: 1 + counts] or tested.candidate.kind == "repeats":
            region.stamp = name = f"stamp-{number}.png"
            shown |= _stamp(tested, model.spec.shape, name)
            if len(pictured) < _SHOWN:
                shown |= _gallery(tested, model, data, run, prefix)
                pictured.append((tested, region))
    _count_copies(pictured, model, data, run)
    return regions, shown


@dataclass(frozen=True)
class _FoundMarks:
    """Turns the marks that were found into the causes of an audit's answer."""

    model: Classifier
    data: ImageSet
    run: Run
    exact: Sequence[TestedRegion]  # each class's strongest, of those that the first search found
    varying: Sequence[VaryingMark]

    def causes(self, result: ProbeResult) -> list[Cause]:
        return [*self._exact(result), *self._varying(result)]

    def _exact(self, result: ProbeResult) -> Iterator[Cause]:
        for tested in self.exact:
            label, mark = tested.sample.label, tested.candidate.mark
            judgement = result.classes[self.data.class_names[label]]
            relies, pull = judgement.verdict == "relies", judgement.estimates["excess"]
            if tested.candidate.kind == "apart":
                if relies:
                    words = f"The model recognises {CLASSES} by something beside the object."
                    yield Cause("relies", words, [label], "region", pull=pull)
                continue

            held = _copies([mark], self.model, self.data, self.run)["held"][:, 0]
            own = self.data.table["label"] == label
            if relies or held[own].mean() - held[~own].mean() > _TELLING:
                cause = self._cause(label, relies, held, Transplant(mark), "the same small mark")
                yield replace(cause, pull=pull, remover=Erase(mark))

    def _varying(self, result: ProbeResult) -> Iterator[Cause]:
        found = holders(self.varying, self.model, self.data, self.run) if self.varying else ()
        for mark, held in zip(self.varying, found, strict=True):
            judgement = result.classes[self.data.class_names[mark.sample.label]]
            relies = judgement.verdict == "relies"
            what = "a small mark, such as a ruler, lettering or ink,"
            yield replace(
                self._cause(mark.sample.label, relies, held, mark.paste, what),
                pull=judgement.estimates["excess"],
                remover=EraseFound(mark.detector),
                breadth=2,
                faint=not relies and not offers.surely_above(mark.auroc, _PLAIN),
            )

    def _cause(
        self, label: int, relies: bool, held: NDArray[np.bool_], paste: Edit, what: str
    ) -> Cause:
        own = self.data.table["label"] == label
        return Cause(
            "relies" if relies else "offered",
            f"Images with {what} are taken for {CLASSES}."
            if relies
            else f"Images of {CLASSES} carry {what} that a model could learn to go by.",
            [label],
            "mark",
            f"The mark was found in {held[own].mean():.0%} of the images of {CLASSES}, and in "
            f"{held[~own].mean():.0%} of the others.",
            equaliser=Equaliser(
                paste, self.data.select(~held | ~own), "the other images get the mark too"
            ),
            holders=self.data.table["id"][held],
            breadth=0,
        )


def _copies(marks: Sequence[Mark], model: Classifier, data: ImageSet, run: Run) -> Arrays:
    """For each image and mark, whether it is `held` there, and the `places` of its best match."""

    def work(rows: Index, batch: Batch) -> Arrays:
        matcher = Matcher(batch.images)
        held, places = zip(*(mark.find(matcher) for mark in marks), strict=True)
        return {"held": torch.stack(held, 1).numpy(), "places": torch.stack(places, 1).numpy()}

    return run.map(model.spec, data, work, ("copies", [mark.arrays() for mark in marks]))


def _count_copies(
    regions: Sequence[tuple[TestedRegion, Region]], model: Classifier, data: ImageSet, run: Run
) -> None:
    """Adds to each record its copies in every class, and a map of where its own class has them."""
    if not (all_tested := [tested for tested, _ in regions]):
        return
    shape, labels = model.spec.shape, data.table["label"]
    most = min(_COUNTED_PIXELS // (shape[0] * shape[1]), _MOST_COUNTED)
    spread = balanced_sample(data.table, np.arange(len(data)), most, run.seed_for("census"))
    rows = np.unique(np.concatenate([spread, *(tested.sample.held_own for tested in all_tested)]))
    found = _copies([tested.candidate.mark for tested in all_tested], model, data.select(rows), run)
    labels, totals = labels[rows], np.bincount(labels[rows])
    for number, (tested, region) in enumerate(regions):
        held, cover = found["held"][:, number], torch.zeros(1, *shape)
        for part in chunks(np.flatnonzero(held & (labels == tested.sample.label)), _AT_ONCE):
            places = torch.from_numpy(found["places"][part, number])
            cover += tested.candidate.mark.cover(places, shape).sum(0)
        counts = np.bincount(labels[held], minlength=len(totals))
        grid = torch.nn.functional.adaptive_avg_pool2d(cover, _GRID)[0].double()
        listed = [c for c in np.flatnonzero(totals) if counts[c] or c == tested.sample.label]
        region.copies = {data.class_names[c]: [int(counts[c]), int(totals[c])] for c in listed}
        region.counted = len(rows)
        region.map = (grid / max(counts[tested.sample.label], 1)).numpy().round(2).tolist()


def _gallery(
    tested: TestedRegion, model: Classifier, data: ImageSet, run: Run, prefix: str
) -> Arrays:
    """Pictures of a region: in its source image, in held-out images, and pasted on others."""
    sample, mark = tested.sample, tested.candidate.mark
    matcher = Matcher(data.load(sample.held_own, model.spec).images)
    copies, places = mark.find(matcher)
    shown = copies.nonzero()[:_COPIES_SHOWN, 0]
    source = data.load([tested.candidate.source], model.spec).images
    edits = {"clean": None, **edits_of(model, data, sample, tested.candidate)}
    pasted = examples(model, data.select(sample.held_others), run, edits, count=2)[EXAMPLES]
    arrays = {
        "copies": as_bytes(torch.cat([source, matcher.images[shown]])),
        "copy_places": np.concatenate([mark.places[:1], places[shown].numpy()]),
        "picture": as_bytes(torch.from_numpy(mark.rgba)[None])[0],
        **pasted,
    }
    return {prefix + name: values for name, values in arrays.items()}


def _stamp(tested: TestedRegion, shape: tuple[int, int], name: str) -> Arrays:
    """The region as a PNG file for users."""
    mark = tested.candidate.mark
    png = found_stamp(mark.rgba, mark.places, mark.place is not None, shape)
    return as_file(name, png)
