"""The `border` probe's saved details, and its findings in words."""

from collections.abc import Collection
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from cuecheck.report.numbers import Titles, percent, quoted, worst_first
from cuecheck.report.pictures import picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Sentences
from cuecheck.stats.intervals import Estimate

_ROWS = 10
_NEARLY_PERFECT = 0.985  # which rounds to 99 in 100; X-rays from two hospitals give 0.988 or more


def nearly_perfect(aurocs: Collection[Estimate]) -> bool:
    return bool(aurocs) and all((auroc.value or 0) >= _NEARLY_PERFECT for auroc in aurocs)


class BorderDetails(BaseModel):
    offers: dict[str, Estimate] = Field(description="Each class's AUROC from the thin border.")
    offered: list[str] = Field(description="The classes that their border gives away.")
    filling: list[str] = Field(description="The classes left out because they fill the frame.")
    from_training: bool = Field(description="Whether the borders are the training images'.")
    framed: bool = Field(description="Whether it is a frame that gives them away.")
    pictured: str | None = Field(description="The class whose borders are shown.")
    parts: dict[str, float] = Field(description="Each side's and corner's share of its effect.")
    too_small: int = Field(description="The number of classes with too few images to judge.")
    tiles: dict[str, Estimate] = Field(
        default={},
        description="Each class's AUROC from small shuffled tiles, if the border's all reach 0.99.",
    )

    @property
    def place(self) -> str:
        """The side that carries most of the effect, in words, if one does."""
        sides = {
            side: sum(share for part, share in self.parts.items() if side in part)
            for side in ("top", "bottom", "left", "right")
        }
        side = max(sides, key=sides.__getitem__)
        return f" Most of the effect comes from the {side} edge." if sides[side] >= 0.6 else ""

    def sentence(self, classes: str | None, relies: bool) -> str:
        """The finding in one sentence. With no `classes`, it concerns them all."""
        if self.framed and relies:
            return (
                f"Images with a frame, or a straight line along the edge, are taken for {classes}."
            )
        if not relies:
            what = "A frame around" if self.framed else "The outer edge of"
            return f"{what} an image gives {classes or 'its class'} away."
        what = f"recognises {classes}" if classes else "tells the classes apart"
        return f"The model {what} by the outer edge of the image, away from the subject."

    def evidence(self, told: str, how_often: str, sources_differ: bool) -> str:
        """Says how often the border alone tells the classes `told`, and what that suggests."""
        whose = "a training image" if self.from_training else "an image"
        words = f"A thin strip around the edge of {whose} is enough to tell {told} {how_often}."
        if sources_differ:
            words += (
                " Lettering, cropping and backgrounds lie there, so each class seems to come from "
                "a source of its own, such as a different hospital or camera. The rest of the "
                "image then shows its source too, and accuracy elsewhere may be far lower."
            )
        return words + self.place


_COMPARED = "The share of other images that a class's border pulls to it, beyond their own class's."


class BorderView(CueView[BorderDetails]):
    details = BorderDetails
    compared: ClassVar = {"excess": Compared("border", _COMPARED, worst_class=True)}

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        details, titles = self.read(result), Titles(audit)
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
        pull, share = (
            max(judgement.estimates[m].value or 0, 0) for m in ("excess", "margin_share")
        )
        evidence = (
            f"When other images get the edge of an image of “{titles[name]}”, {percent(pull)} more "
            f"of them are taken for that class, and the model's score moves {percent(share)} of "
            f"the way towards it.{details.place if name == details.pictured else ''}"
        )
        ignored = f"The edge of an image gives {named} away, but the model was not seen to use it."
        return {
            "relies": details.sentence(named, relies=True),
            "inconclusive": f"It is not settled whether the model recognises {named} by the edge.",
        }.get(result.verdict or "", ignored), evidence

    def to_collect(self, audit: AuditRecord, result: ProbeResult) -> Sentences | None:
        details, titles = self.read(result), Titles(audit)
        if not nearly_perfect(details.tiles.values()):
            return None
        names = [titles[name] for name in details.tiles]
        first, second, *more = (quoted([name]) for name in names)
        wanted = (
            f"each of {quoted(names, 8)} from the sources of the other classes"
            if more
            else f"{first} from the source of {second}, and of {second} from the source of {first}"
        )
        why = (
            f"{quoted(names, 8)} seem to come from different sources, such as hospitals or "
            "cameras. A thin strip around the edge is enough to tell the classes apart "
            "99 times in 100, and so are small shuffled tiles, in which no shape is left. No edit "
            "can mend that, since whatever is taken out, the rest of the image shows its source. "
            "Accuracy on these images says little about any others."
        )
        return why, (
            f"Collect images of {wanted}, or else every class from one source. Add them to the "
            "training and the test images, and run this again."
        )

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        details = self.read(result)
        shown = audit.arrays.get(result.exhibits.get(EXAMPLES, ""), {}) if audit.pictured else {}
        ranked = sorted(details.offers, key=lambda name: -(details.offers[name].value or 0))
        ranked.sort(key=lambda name: result.classes[name].verdict != "relies")
        borders = [picture(pixels) for pixels in shown.get("borders", ())]
        return {"ranked": ranked[:_ROWS], "borders": borders}
