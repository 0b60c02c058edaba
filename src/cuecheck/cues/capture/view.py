"""The `capture` probe's saved details, and its findings in words."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from cuecheck.report.numbers import Titles, percent
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Sentences
from cuecheck.stats.intervals import Estimate


@dataclass(frozen=True)
class Words:
    """How a report speaks of one distortion."""

    kind: str
    having: str  # images with the trace
    without: str  # images without it
    made: str  # to follow "are"


WORDS = {
    "blurred": Words("blur", "blurred images", "sharp images", "blurred"),
    "sharpened": Words("sharpness", "sharpened images", "softer images", "sharpened"),
    "noisy": Words("noise", "grainy images", "images without grain", "made grainy"),
    "compressed": Words(
        "compression", "heavily compressed images", "lightly compressed images", "compressed"
    ),
    "flat": Words("contrast", "low-contrast images", "high-contrast images", "given less contrast"),
    "harsh": Words(
        "contrast", "high-contrast images", "low-contrast images", "given more contrast"
    ),
    "bright": Words("gamma", "brighter images", "darker images", "brightened"),
    "dark": Words("gamma", "darker images", "brighter images", "darkened"),
    "faded": Words("saturation", "images with pale colours", "vivid images", "made paler"),
    "vivid": Words("saturation", "vivid images", "images with pale colours", "made more vivid"),
    "vignetted": Words(
        "vignette", "images with dark corners", "images with light corners", "given dark corners"
    ),
}
_LOOKED_FOR = "blur, sharpening, grain, JPEG compression, contrast, brightness, saturation"


class Trace(BaseModel):
    """A difference in how one class was captured."""

    class_name: str = Field(description="The class that differs from the others.")
    dial: str = Field(description="The edit that imitates it: a key of `WORDS`.")
    level: float = Field(description="How far that edit goes, in its own unit.")
    control: str = Field(description="The edit that it is set against.")
    reverse: bool = Field(description="Whether the class is the one without the trace.")
    closed: float = Field(description="The share of the classes' distance that the edit closes.")
    offer: Estimate = Field(description="The AUROC with which the trace gives the class away.")

    @property
    def words(self) -> Words:
        return WORDS[self.dial]

    @property
    def images(self) -> str:
        """What the class's own images are like."""
        return self.words.without if self.reverse else self.words.having

    def sentence(self, classes: str, relies: bool) -> str:
        if relies:
            return f"{self.images.capitalize()} are taken for {classes}."
        return f"The class {classes} has {self.images}, which a model could learn to go by."


class CaptureDetails(BaseModel):
    traces: list[Trace] = Field(description="The differences found, clearest first.")
    too_small: int = Field(description="The number of classes with too few images to judge.")


_COMPARED = "The share of other images that a class's blur, noise or the like pulls to it."


class CaptureView(CueView[CaptureDetails]):
    details = CaptureDetails
    compared: ClassVar = {"pull": Compared("capture", _COMPARED, worst_class=True)}

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        traces = self.read(result).traces
        if not (
            own := [t for t in traces if result.classes[t.class_name].verdict == result.verdict]
        ):
            if result.verdict == "inconclusive":
                return "It is not settled whether one class was captured differently.", ""
            return (
                "No class stands out by how its images were captured.",
                f"Each class was compared with the others for {_LOOKED_FOR} and dark corners.",
            )
        trace, title = own[0], f"“{Titles(audit)[own[0].class_name]}”"
        taken = result.classes[trace.class_name].estimates
        rates = [percent(taken[f"{name}_rate"].value) for name in ("edited", "clean", "control")]
        evidence = (
            f"When its own images are {trace.words.made}, {rates[0]} are taken for another class"
            if trace.reverse
            else f"When other classes' images are {trace.words.made}, {rates[0]} are taken for it"
        ) + f", against {rates[1]} unchanged and {rates[2]} after an unrelated edit."
        ignored = f"The class {title} has {trace.images}, but the model was not seen to go by that."
        return {
            "relies": trace.sentence(title, relies=True),
            "inconclusive": f"It is not settled whether {trace.images} are taken for {title}.",
        }.get(result.verdict or "", ignored), evidence

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        return {"words": WORDS}
