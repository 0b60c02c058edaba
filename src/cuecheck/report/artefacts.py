"""The `artefacts` probe in words and pictures."""

from typing import Any

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.text import counted
from cuecheck.report.numbers import Titles, percent, quoted, worst_first
from cuecheck.report.pictures import (
    boxed_picture,
    density_picture,
    numbered,
    picture,
    stamp_picture,
)
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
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


def sentences(audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
    titles, details = Titles(audit), result.details
    flagged = [titles[name] for name, j in worst_first(result) if j.verdict == "relies"]
    headline = {
        "relies": f"The model recognises {quoted(flagged or [''])} by an artefact.",
        "inconclusive": "It is not settled whether the model relies on a mark, such as a ruler.",
        "clear": "No mark, such as a ruler or lettering, was found to sway the model.",
    }.get(result.verdict or "", "Artefacts were searched for.")
    words = [_strongest(result, titles)]
    if details["too_small"]:
        words.append(
            f"There are too few images to search {counted(details['too_small'], 'class')}. Each "
            f"class needs {details['fewest_images']} independent images, and "
            f"{details['fewest_others']} of other classes."
        )
    return headline, " ".join(words)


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


def section(audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
    found = regions(result)[:_ROWS]
    shown = audit.arrays[result.exhibits[EXAMPLES]] if pictured else {}
    cards = [_card(region, shown) for region in found if "copies" in region]
    varying = [
        {**mark, "shown": (own := numbered(shown, f"varying {number}"))}
        | {"copies": [picture(pixels) for pixels in own.get("copies", ())]}
        for number, mark in enumerate(result.details.get("varying", ())[:_ROWS])
    ]
    return {"regions": found, "cards": cards, "varying": varying, "kinds": KINDS}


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
