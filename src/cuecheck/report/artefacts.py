"""The `artefacts` probe in words and pictures."""

from typing import Any

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.text import counted
from cuecheck.report.numbers import Titles, percent, points, quoted
from cuecheck.report.pictures import boxed_picture, density_picture, stamp_picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

KINDS = {
    "repeats": "repeats almost exactly",
    "apart": "lies outside the object",
    "varies": "varies, as a part of an object would",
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
    found, titles, details = regions(result), Titles(audit), result.details
    flagged = dict.fromkeys(titles[r["class"]] for r in found if r["verdict"] == "relies")
    headline = {
        "relies": f"The model recognises {quoted(list(flagged) or [''])} by an artefact.",
        "inconclusive": "It is not settled whether the model relies on an artefact.",
        "clear": "No artefact was found to carry a class.",
    }.get(result.verdict or "", "Artefacts were searched for.")
    words = []
    if found and found[0]["verdict"] in ("relies", "inconclusive"):
        top = found[0]
        words.append(
            f"A region of “{titles[top['class']]}” {KINDS[top['kind']].partition(',')[0]}. "
            f"Pasted on other images, it raises the share taken for that class by "
            f"{points(top['excess'])} more than its control."
        )
        if top["kind"] == "varies":
            words.append("It may be part of the object: look at it, or give masks.")
        else:
            copies, images = top["copies"][top["class"]]
            words.append(
                f"{'It' if top['kind'] == 'repeats' else 'Something like it'} is in "
                f"{percent(copies / images)} of that class, and removing it costs "
                f"{points(top['recall_lost'])} of recall."
            )
    elif idle := sum(region["kind"] == "repeats" for region in found):
        words.append(f"The images hold {counted(idle, 'repeated mark')}, with little pull.")
    if details["too_small"]:
        words.append(
            f"There are too few images to search {counted(details['too_small'], 'class')}: each "
            f"needs {details['fewest_images']} from several units, and {details['fewest_others']} "
            "of other classes."
        )
    return headline, " ".join(words) or "No small mark repeats in any class and draws others to it."


def section(audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
    found = regions(result)[:_ROWS]
    shown = audit.arrays[result.exhibits[EXAMPLES]] if pictured else {}
    cards = [_card(region, shown) for region in found if "copies" in region]
    small = [(n, j) for n, j in result.classes.items() if j.estimates["excess"].value is None]
    return {"regions": found, "cards": cards, "kinds": KINDS, "small": small[:_ROWS]}


def _card(region: dict[str, Any], shown: Arrays) -> dict[str, Any]:
    prefix = f"{region['number']}:"
    own = {name.removeprefix(prefix): a for name, a in shown.items() if name.startswith(prefix)}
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
