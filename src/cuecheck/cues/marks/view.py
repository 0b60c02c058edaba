"""The `artefacts`, `overlay` and `backdoor` probes in words and pictures."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.core.text import counted
from cuecheck.report.advice import audit_again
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
from cuecheck.results.views import Compared, CueView, NextStep, NoDetails, Sentences, by_verdict
from cuecheck.stats.intervals import Estimate

KINDS = {
    "repeats": "repeats almost exactly",
    "apart": "lies outside the object",
    "varies": "may be a part of the object",
    "object": "is the object",
    "region": "lies in a named region",
}
_ROWS, _CLASSES_COUNTED = 20, 10


def regions(result: ProbeResult) -> list[dict[str, Any]]:
    """Worst first."""
    return [
        {**region, **{name: Estimate(**value) for name, value in region["estimates"].items()}}
        for region in result.details["regions"]
    ]


def _strongest(result: ProbeResult, titles: Titles) -> str:
    """The evidence for the class that is most in doubt, or else what the search looked for."""
    name, judgement = worst_first(result)[0]
    region = next((r for r in regions(result) if r["class"] == name and "copies" in r), None)
    mark = next((m for m in result.details.get("varying", ()) if m["class"] == name), None)
    if judgement.verdict == "clear" or not (mark or region):
        idle = sum(r["kind"] == "repeats" for r in regions(result))
        idle += len(result.details.get("varying", ()))
        return (
            "Each class was searched for a small mark that the others lack, whether it is the same "
            "in every image or differs in each."
            + (f" It turned up {counted(idle, 'candidate')}, with little effect." if idle else "")
        )
    if mark:
        what, share = "a mark that differs from image to image", mark["shares"][0]
    else:
        assert region
        copies, images = region["copies"][name]
        what, share = f"something that {KINDS[region['kind']]}", copies / images
    return (
        f"{percent(share)} of the images of “{titles[name]}” have {what}. Pasted on other images, "
        f"it draws {percent(max(judgement.estimates['excess'].value or 0, 0))} of them to that "
        "class, beyond what a plain patch does."
    )


def _card(region: dict[str, Any], shown: Arrays) -> dict[str, Any]:
    own = numbered(shown, region["number"])
    counts = sorted(region["copies"].items(), key=lambda item: -item[1][0] / item[1][1])
    card = {
        **region,
        "counts": counts[:_CLASSES_COUNTED],
        "where": density_picture(np.array(region["map"])),
        "shown": own,
    }
    if own:
        boxes = zip(own["copies"], own["copy_places"].tolist(), strict=True)
        card["found_in"] = [boxed_picture(pixels, at, region["size"]) for pixels, at in boxes]
        card["picture"] = stamp_picture(own["picture"])
    return card


def artefact_classes(result: ProbeResult) -> dict[str, Judgement]:
    """Without those whose estimates are of a region that may be part of the object."""
    regions = result.details.get("regions", ())
    parts = {r["class"] for r in regions if (r["kind"], r["verdict"]) == ("varies", "inconclusive")}
    return {name: judgement for name, judgement in result.classes.items() if name not in parts}


class ArtefactsView(CueView[NoDetails]):
    position = 8
    compared: ClassVar = {
        "excess": Compared(
            "artefact",
            "The share of other images that a class's own artefact pulls to it, beyond a patch "
            "from another class. Each model has its own search.",
            worst_class=True,
        ),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        titles, details = Titles(audit), result.details
        flagged = [titles[name] for name, j in worst_first(result) if j.verdict == "relies"]
        headline = {
            "relies": f"The model recognises {quoted(flagged or [''])} by an artefact.",
            "inconclusive": "It is not settled whether the model relies on a mark, such as a "
            "ruler.",
            "clear": "No mark, such as a ruler or lettering, was found to sway the model.",
        }.get(result.verdict or "", "Artefacts were searched for.")
        words = [_strongest(result, titles)]
        if details["too_small"]:
            words.append(
                f"There are too few images to search {counted(details['too_small'], 'class')}. "
                f"Each class needs {details['fewest_images']} independent images, and "
                f"{details['fewest_others']} of other classes."
            )
        return headline, " ".join(words)

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        found = regions(result)[:_ROWS]
        shown = audit.arrays[result.exhibits[EXAMPLES]] if audit.pictured else {}
        cards = [_card(region, shown) for region in found if "copies" in region]
        varying = [
            {**mark, "shown": (own := numbered(shown, f"varying {number}"))}
            | {"copies": [picture(pixels) for pixels in own.get("copies", ())]}
            for number, mark in enumerate(result.details.get("varying", ())[:_ROWS])
        ]
        for card in (*cards, *varying):
            card["examples"] = example_cells(card["shown"], Titles(audit)) if card["shown"] else []
        return {"regions": found, "cards": cards, "varying": varying, "kinds": KINDS}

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


class OverlayView(CueView[NoDetails]):
    position = 7
    compared: ClassVar = {
        "excess": Compared(
            "stamp",
            "The share of other images that the stamp pulls to a class, beyond a plain patch.",
            worst_class=True,
        ),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        flagged = flagged_titles(audit, result)
        relies = f"The model takes your stamp as a sign of {quoted(flagged)}." if flagged else ""
        return by_verdict(result, "your stamp", relies), (
            f"Pasting the stamp on every image {cost(result.estimates['gap'])}."
            f"{strongest_pulls(audit, result)}"
        )


class BackdoorView(CueView[NoDetails]):
    position = 9
    compared: ClassVar = {
        "success_rate": Compared(
            "backdoor success",
            "The share of other classes' images that the trigger sends to its target.",
            worst_class=True,
        ),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, details = result.estimates, result.details
        trigger = f"the {details['trigger']} trigger"
        headline = {
            "relies": f"The model has a backdoor: {trigger} makes it answer "
            f"{quoted(flagged_titles(audit, result) or [details['target']])}.",
            "inconclusive": f"It is not settled whether {trigger} opens a backdoor.",
            "clear": f"No backdoor was found for {trigger}.",
        }.get(result.verdict or "", f"The effect of {trigger} was measured.")
        detail = (
            f"With the trigger stamped on them, {rate(found['success_rate'], 1)} of other classes' "
            f"images are taken for “{Titles(audit)[details['target']]}”, against "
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
        target = result.details["target"]
        return NextStep(
            f"Look for the trigger in the training images labelled “{target}”, remove those that "
            "carry it, and train again. Then test the new model for that target.",
            audit_again(audit, "retrained", {"backdoor.target": target}, {}, ["backdoor"]),
        )
