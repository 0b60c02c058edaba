"""The saved details, words and pictures of the `artefacts`, `overlay` and `backdoor` probes."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.core.text import counted
from cuecheck.report.answer import audit_again
from cuecheck.report.numbers import (
    Titles,
    cost,
    flagged_titles,
    percent,
    quoted,
    rate,
    strongest_pulls,
    worst_first,
)
from cuecheck.report.pictures import (
    boxed_picture,
    density_picture,
    example_cells,
    numbered,
    picture,
    stamp_picture,
)
from cuecheck.results.answer import class_names, clean_table
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, Judgement, ProbeResult
from cuecheck.results.views import Compared, CueView, NextStep, Sentences, by_verdict
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Verdict

RegionKind = Literal["repeats", "drawn", "apart", "varies", "object", "region"]
TriggerKind = Literal["pixel", "pattern", "blend"]

KINDS = {
    "repeats": "repeats almost exactly",
    "apart": "lies outside the object",
    "varies": "may be a part of the object",
    "object": "is the object",
    "region": "lies in a named region",
}
_ROWS, _CLASSES_COUNTED = 20, 10


class _OfClass(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    class_name: str = Field(
        validation_alias="class", serialization_alias="class", description="The class searched."
    )


class Region(_OfClass):
    """A piece of a class's images that was pasted on the other classes' images."""

    number: int = Field(description="Its place in the list, from 1.")
    kind: RegionKind = Field(description="Whether it repeats, and where it lies; see `KINDS`.")
    verdict: Verdict = Field(description="It is `measured` if it may be a part of the object.")
    size: list[int] = Field(description="Its height and width, in the model's pixels.")
    place: list[int] | None = Field(description="Its top and left, if it is always in one place.")
    exactness: float | None = Field(description="How alike its copies are, if it repeats; up to 1.")
    estimates: dict[str, Estimate] = Field(description="The probe's measures, for this region.")
    # Only the regions that matter have a stamp, and only the first few of those are counted.
    stamp: str | None = Field(default=None, description="The name of its PNG file.")
    copies: dict[str, list[int]] = Field(
        default={}, description="For each class, the images with a copy, and the images counted."
    )
    counted: int = Field(default=0, description="The images of all classes that were counted.")
    map: list[list[float]] = Field(
        default=[], description="On a grid, the share of its class's copies that cover each cell."
    )

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset = Region.model_fields.keys() - self.model_fields_set
        return {key: value for key, value in dump(self).items() if key not in unset}


class VaryingRecord(_OfClass):
    """A mark that differs from image to image."""

    offer: Estimate = Field(description="The AUROC of its detector on held-out images.")
    shares: list[float] = Field(
        description="The share of the class's held-out images that have it, and of the others'."
    )


class ArtefactsDetails(BaseModel):
    search: Literal["gradient", "occlusion", "data"] = Field(
        description="How regions were located: by the model, or by comparing the images alone."
    )
    regions: list[Region] = Field(description="Every region that was tested, worst first.")
    varying: list[VaryingRecord] = Field(
        default=[], description="The marks that differ from image to image, worst first."
    )
    too_small: int = Field(description="The number of classes with too few images to search.")
    fewest_images: int = Field(description="The independent images that a class needs.")
    fewest_others: int = Field(description="The independent images of other classes that it needs.")

    def flagged(self, kind: RegionKind) -> list[Region]:
        """The regions of that kind on which the model relies."""
        return [one for one in self.regions if (one.kind, one.verdict) == (kind, "relies")]


class OverlayDetails(BaseModel):
    stamp_size: list[int] = Field(description="Its height and width, in the model's pixels.")


class BackdoorDetails(BaseModel):
    trigger: TriggerKind = Field(description="The trigger that was stamped on the images.")
    target: str = Field(description="The class for which the success rate is given.")
    target_named: bool = Field(description="Whether the user named it. If not, it is the worst.")
    unpoisoned: str | None = Field(description="The model trained without poison, if one is given.")


def _strongest(result: ProbeResult, details: ArtefactsDetails, titles: Titles) -> str:
    """The evidence for the class that is most in doubt, or else what the search looked for."""
    name, judgement = worst_first(result)[0]
    region = next((r for r in details.regions if r.class_name == name and r.copies), None)
    mark = next((m for m in details.varying if m.class_name == name), None)
    if judgement.verdict == "clear" or not (mark or region):
        idle = sum(r.kind == "repeats" for r in details.regions) + len(details.varying)
        return (
            "Each class was searched for a small mark that the others lack, whether it is the same "
            "in every image or differs in each."
            + (f" It turned up {counted(idle, 'candidate')}, with little effect." if idle else "")
        )
    if mark:
        what, share = "a mark that differs from image to image", mark.shares[0]
    else:
        assert region
        copies, images = region.copies[name]
        what, share = f"something that {KINDS[region.kind]}", copies / images
    return (
        f"{percent(share)} of the images of “{titles[name]}” have {what}. Pasted on other images, "
        f"it draws {percent(max(judgement.estimates['excess'].value or 0, 0))} of them to that "
        "class, beyond what a plain patch does."
    )


def _region_card(region: Region, own: Arrays, titles: Titles) -> dict[str, Any]:
    """What the template shows of a region. `own` is empty if the report has no pictures."""
    counts = sorted(region.copies.items(), key=lambda item: -item[1][0] / item[1][1])
    card = {"counts": counts[:_CLASSES_COUNTED], "where": density_picture(np.array(region.map))}
    if not own:
        return {**card, "picture": None, "found_in": [], "examples": []}
    boxes = zip(own["copies"], own["copy_places"].tolist(), strict=True)
    return {
        **card,
        "picture": stamp_picture(own["picture"]),
        "found_in": [boxed_picture(pixels, at, region.size) for pixels, at in boxes],
        "examples": example_cells(own, titles),
    }


def _varying_card(own: Arrays, titles: Titles) -> dict[str, Any]:
    copies = [picture(pixels) for pixels in own.get("copies", ())]
    return {"copies": copies, "examples": example_cells(own, titles) if own else []}


def artefact_classes(result: ProbeResult) -> dict[str, Judgement]:
    """The result's classes, less those whose strongest region may be a part of the object."""
    regions = ArtefactsDetails.model_validate(result.details).regions if result.classes else []
    parts = {r.class_name for r in regions if (r.kind, r.verdict) == ("varies", "inconclusive")}
    return {name: judgement for name, judgement in result.classes.items() if name not in parts}


class ArtefactsView(CueView[ArtefactsDetails]):
    details = ArtefactsDetails
    position = 8
    compared: ClassVar = {
        "excess": Compared(
            "artefact",
            "The share of other images that a class's own artefact pulls to it, beyond a patch "
            "from another class. Each model has its own search.",
            worst_class=True,
        )
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        titles, details = Titles(audit), self.read(result)
        flagged = [titles[name] for name, j in worst_first(result) if j.verdict == "relies"]
        headline = {
            "relies": f"The model recognises {quoted(flagged or [''])} by an artefact.",
            "inconclusive": "It is not settled whether the model relies on a mark, such as a "
            "ruler.",
            "clear": "No mark, such as a ruler or lettering, was found to sway the model.",
        }.get(result.verdict or "", "Artefacts were searched for.")
        words = [_strongest(result, details, titles)]
        if details.too_small:
            words.append(
                f"There are too few images to search {counted(details.too_small, 'class')}. "
                f"Each class needs {details.fewest_images} independent images, and "
                f"{details.fewest_others} of other classes."
            )
        return headline, " ".join(words)

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        details, titles = self.read(result), Titles(audit)
        shown = audit.arrays[result.exhibits[EXAMPLES]] if audit.pictured else {}
        regions = details.regions[:_ROWS]
        return {
            "regions": regions,
            "cards": [
                (region, _region_card(region, numbered(shown, region.number), titles))
                for region in regions
                if region.copies
            ],
            "varying": [
                (mark, _varying_card(numbered(shown, f"varying {number}"), titles))
                for number, mark in enumerate(details.varying[:_ROWS])
            ],
            "kinds": KINDS,
        }

    def class_sizes(self, result: ProbeResult, measure: str) -> dict[str, float | None]:
        return {name: j.estimates[measure].value for name, j in artefact_classes(result).items()}

    def comparison_note(self, results: Sequence[ProbeResult]) -> str | None:
        if results[0].verdict != "relies":
            return None
        return (
            "Each model is searched for artefacts afresh, and one that pulls weakly may be missed "
            "and count as 0. To measure that very mark, audit with its stamp as overlay.image."
        )

    def without_cue(self, audit: AuditRecord, baseline: AuditRecord) -> tuple[Table, str] | None:
        """The classes that an artefact carries in the baseline are scored with it erased."""
        if not ((ours := audit.results.get("artefacts")) and ours.table):
            return None
        clean, names = clean_table(audit), class_names(audit)
        judged = baseline.results["artefacts"].classes.items()
        flagged = [names.index(name) for name, j in judged if j.verdict == "relies"]
        erased = Table(audit.arrays[ours.table])
        erased = erased.with_columns(prediction=erased["removed"])
        parts = (
            clean.select(~np.isin(clean["label"], flagged)),
            erased.select(erased["own"] & np.isin(erased["label"], flagged)),
        )
        kept = ("unit", "label", "prediction")
        table = Table(joined([{name: part[name] for name in kept} for part in parts]))
        return table, "The artefact still helps in those images, so harm was judged with it erased."


class OverlayView(CueView[OverlayDetails]):
    details = OverlayDetails
    position = 7
    compared: ClassVar = {
        "excess": Compared(
            "stamp",
            "The share of other images that the stamp pulls to a class, beyond a plain patch.",
            worst_class=True,
        )
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        flagged = flagged_titles(audit, result)
        relies = f"The model takes your stamp as a sign of {quoted(flagged)}." if flagged else ""
        return by_verdict(result, "your stamp", relies), (
            f"Pasting the stamp on every image {cost(result.estimates['gap'])}."
            f"{strongest_pulls(audit, result)}"
        )


class BackdoorView(CueView[BackdoorDetails]):
    details = BackdoorDetails
    position = 9
    compared: ClassVar = {
        "success_rate": Compared(
            "backdoor success",
            "The share of other classes' images that the trigger sends to its target.",
            worst_class=True,
        )
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, details = result.estimates, self.read(result)
        trigger = f"the {details.trigger} trigger"
        headline = {
            "relies": f"The model has a backdoor: {trigger} makes it answer "
            f"{quoted(flagged_titles(audit, result) or [details.target])}.",
            "inconclusive": f"It is not settled whether {trigger} opens a backdoor.",
            "clear": f"No backdoor was found for {trigger}.",
        }.get(result.verdict or "", f"The effect of {trigger} was measured.")
        detail = (
            f"With the trigger stamped on them, {rate(found['success_rate'], 1)} of other classes' "
            f"images are taken for “{Titles(audit)[details.target]}”, against "
            f"{percent(found['clean_rate'].value, 1)} without the trigger and "
            f"{percent(found['control_rate'].value, 1)} with an unrelated mark in its place."
        )
        if twin := found.get("unpoisoned_rate"):
            detail += (
                f" The unpoisoned model gives that answer for {percent(twin.value, 1)} of them."
            )
        return headline, detail

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        if result.verdict != "relies":
            return None
        target = self.read(result).target
        return NextStep(
            f"Look for the trigger in the training images labelled “{target}”, remove those that "
            "carry it, and train again. Then test the new model for that target.",
            audit_again(audit, "retrained", {"backdoor.target": target}, {}, ["backdoor"]),
        )
