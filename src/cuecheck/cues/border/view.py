"""The `border` probe's saved details, and its findings in words."""

from typing import Any

from pydantic import BaseModel, Field

from cuecheck.report.numbers import Titles, percent, quoted, worst_first
from cuecheck.report.pictures import picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

_ROWS = 10


class BorderDetails(BaseModel):
    offers: dict[str, Estimate] = Field(description="Each class's AUROC from the thin border.")
    offered: list[str] = Field(description="The classes that their border gives away.")
    filling: list[str] = Field(description="The classes left out because they fill the frame.")
    from_training: bool = Field(description="Whether the borders are the training images'.")
    pictured: str | None = Field(description="The class whose borders are shown.")
    parts: dict[str, float] = Field(description="Each side's and corner's share of its effect.")
    too_small: int = Field(description="The classes with too few images to judge.")

    @property
    def place(self) -> str:
        """The side that carries most of the effect, in words, if one does."""
        sides = {
            side: sum(share for part, share in self.parts.items() if side in part)
            for side in ("top", "bottom", "left", "right")
        }
        side = max(sides, key=sides.__getitem__)
        return f" Most of the effect comes from the {side} edge." if sides[side] >= 0.6 else ""


def sentence(classes: str | None, relies: bool) -> str:
    """With no `classes`, it concerns them all."""
    if not relies:
        return f"The outer edge of an image gives {classes or 'its class'} away."
    what = f"recognises {classes}" if classes else "tells the classes apart"
    return f"The model {what} by the outer edge of the image, away from the subject."


class BorderView:
    package = __package__

    def headline(self, audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
        details, titles = BorderDetails(**result.details), Titles(audit)
        ranked = [(n, j) for n, j in worst_first(result) if n in details.offered]
        if not (own := [(n, j) for n, j in ranked if j.verdict == result.verdict]):
            if result.verdict == "inconclusive":
                return "It is not settled whether the edge of an image gives its class away.", ""
            return (
                "The edge of an image gives no class away.",
                "Tags, rulers, frames and scenery lie there. Shown only the outer sixteenth, "
                "a learner could not reliably pick out any class.",
            )
        named, (name, judgement) = quoted([titles[name] for name, _ in own]), own[0]
        evidence = (
            f"Giving other images the edge of a “{titles[name]}” image moves the model's score "
            f"{percent(max(judgement.estimates['margin_share'].value or 0, 0))} of the way to that "
            f"class.{details.place if name == details.pictured else ''}"
        )
        ignored = f"The edge of an image gives {named} away, but the model was not seen to use it."
        return {
            "relies": sentence(named, relies=True),
            "inconclusive": f"It is not settled whether the model recognises {named} by the edge.",
        }.get(result.verdict or "", ignored), evidence

    def section(self, audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
        details = BorderDetails(**result.details)
        shown = audit.arrays.get(result.exhibits.get(EXAMPLES, ""), {}) if pictured else {}
        ranked = sorted(details.offers, key=lambda name: -(details.offers[name].value or 0))
        ranked.sort(key=lambda name: result.classes[name].verdict != "relies")
        borders = [picture(pixels) for pixels in shown.get("borders", ())]
        return {"details": details, "ranked": ranked[:_ROWS], "borders": borders}
