"""The `duplicates` scan's saved details, and its findings in words."""

from typing import Any

from pydantic import BaseModel, Field

from cuecheck.core.text import counted
from cuecheck.report.numbers import outcome, quoted
from cuecheck.report.pictures import picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import ProbeResult, ScanDetails, ScanRecord
from cuecheck.results.views import ScanView, Sentences

SHARED = {
    "copies_across_splits": "a copy in another split",
    "copies_across_labels": "a copy with another label",
    "units_across_splits": "a unit (such as a patient) that is in several splits",
    "units_across_labels": "a unit with several labels",
    "copies": "a copy of any kind",
}


class HeldOutSplit(BaseModel):
    split: str = Field(description="The split on which a model would be audited.")
    images: int = Field(description="The number of its images.")
    shared: int = Field(description="How many of them have a copy or a unit in another split.")


class DuplicatesDetails(ScanDetails):
    images: dict[str, int] = Field(description="The number of images behind each estimate.")
    exact_copies: int = Field(description="The number of images that have an identical copy.")
    held_out: HeldOutSplit = Field(description="How far the leaks reach into the held-out split.")


class DuplicatesView(ScanView[DuplicatesDetails]):
    details = DuplicatesDetails

    def sentences(self, result: ProbeResult) -> Sentences:
        details = self.read(result)
        counts, held_out = details.images, details.held_out
        text = {
            "relies": "The same images or subjects appear in more than one split, or under two "
            "labels.",
            "measured": "Duplicates are allowed, so they are only counted.",
        }.get(outcome(result), "No leak through copied images or shared subjects was found.")
        if result.verdict == "clear" and any(counts[name] for name in result.judged):
            text = "Some images are shared across splits or labels, but no more than the tolerance."
        detail = " ".join(
            f"{counted(count, 'image')} {'has' if count == 1 else 'have'} {words}."
            for name, words in SHARED.items()
            if (count := counts[name])
        )
        if held_out.shared:
            detail += (
                f" This affects {held_out.shared:,} of the "
                f"{counted(held_out.images, 'image')} in {quoted([held_out.split])}."
            )
        return text, detail

    def section(self, scan: ScanRecord, result: ProbeResult) -> dict[str, Any]:
        return {"shared": SHARED, "pairs": _pictured_pairs(scan, result) if scan.pictured else []}


def _pictured_pairs(scan: ScanRecord, result: ProbeResult) -> list[list[dict[str, str]]]:
    """Returns a few pairs of copies, with each image's picture, path, label and split."""
    shown, table = scan.arrays.get(result.exhibits.get(EXAMPLES, ""), {}), scan.arrays[scan.table]
    images = [
        {
            "picture": picture(pixels),
            "path": str(table["path"][row]),
            "label": str(table["class_names"][table["label"][row]]),
            "split": str(table["split"][row]),
        }
        for row, pixels in zip(shown.get("rows", ()), shown.get("images", ()), strict=True)
    ]
    return [images[first : first + 2] for first in range(0, len(images), 2)]
