"""The saved details of `shift`, `corruptions` and `attacks`, and their findings in words."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from cuecheck.report.numbers import cost, decimal, percent, rate
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Sentences
from cuecheck.stats.intervals import Estimate


class SetSummary(BaseModel):
    """One further test set."""

    name: str = Field(description="Its name in the measures, as in `gap:NAME`.")
    source: str = Field(description="The folder or manifest that it was read from.")
    images: int = Field(description="The number of its images.")
    classes: int = Field(description="The number of its classes.")
    reference_images: int = Field(description="The number of audited images of those classes.")
    restricted: bool = Field(description="Whether answers were limited to those classes.")


class MeanRecall(BaseModel):
    classes: int = Field(description="The number of classes averaged.")
    unfiltered: Estimate = Field(description="Their mean recall on whole images.")
    filtered: Estimate = Field(description="Their mean recall through their own frequency masks.")


class CurvePoint(BaseModel):
    threshold: float = Field(description="The filtered recall above which a class has a shortcut.")
    shortcut: MeanRecall = Field(description="The classes above the threshold.")
    other: MeanRecall = Field(description="The remaining classes.")


class Curve(BaseModel):
    """AvgTPR@t (Wang et al., 2025) on one set of images."""

    title: str = Field(description="The test set, or the edit, that the images come from.")
    points: list[CurvePoint] = Field(description="A point for each threshold t.")


class ShiftDetails(BaseModel):
    sets: list[SetSummary] = Field(description="The further test sets.")
    curves: list[Curve] = Field(description="Empty unless frequency masks were given.")


class Baseline(BaseModel):
    """The model whose errors the mean corruption error (mCE) is relative to."""

    name: str = Field(description="AlexNet, or the source of an audited model.")
    errors: dict[str, float] = Field(description="Its mean error under each corruption.")
    clean_error: float = Field(description="Its error on unchanged images.")


class CorruptionsDetails(BaseModel):
    corruptions: list[str] = Field(description="The corruptions that were applied.")
    validation: list[str] = Field(description="Those of them that are not among the standard 15.")
    images: int = Field(description="The number of images that were corrupted.")
    sample: str = Field(description="A fingerprint of those images, which a baseline must share.")
    baseline: Baseline | None = Field(description="None if there is no mCE.")


class AttacksDetails(BaseModel):
    epsilon: float = Field(description="The largest change to a pixel, on a scale from 0 to 1.")
    attacks: list[str] = Field(description="The attacks that ran, and the control.")
    images: int = Field(description="The number of images that were attacked.")
    masked_gradients: bool = Field(description="Whether weaker attacks did better than PGD.")


class ShiftView(CueView[ShiftDetails]):
    details = ShiftDetails
    position = 11

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        names = [one.name for one in self.read(result).sets]
        if not names:
            return (
                "Classes with and without a frequency shortcut were compared on altered images.",
                "",
            )
        gaps = {name: result.estimates[f"gap:{name}"] for name in names}
        detail = " ".join(
            f"On “{n}”, accuracy is {rate(result.estimates[f'accuracy:{n}'])}." for n in names
        )
        if not (known := [name for name in names if gaps[name].value is not None]):
            return "The further test sets share no class with the audited images.", detail
        worst = max(known, key=lambda name: gaps[name].value or 0)
        which = "hardest further test set" if len(known) > 1 else "further test set"
        return f"Moving to the {which}, “{worst}”, {cost(gaps[worst])}.", detail

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        names = (key.removeprefix("gap:") for key in result.measures if key.startswith("gap:"))
        return {
            f"gap:{n}": Compared(f"shift to {n}", f"Accuracy lost on the set {n}.", judged=False)
            for n in names
        }

    def setting_may_differ(
        self, name: str, values: Collection[Any], given: bool, same_file: bool
    ) -> bool:
        return same_file or name == "masks"  # each model's own, for curves that are not compared

    def input_may_differ(self, name: str, redrawn: bool) -> bool:
        return name == "masks"


class CorruptionsView(CueView[CorruptionsDetails]):
    details = CorruptionsDetails
    position = 12
    compared: ClassVar = {
        "mean_error": Compared("corruptions", "The mean error on corrupted images.", judged=False)
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, details = result.estimates, self.read(result)
        worst = max(details.corruptions, key=lambda name: found[f"error:{name}"].value or 0)
        mce = ""
        if details.baseline:
            mce = (
                f" On average it makes {decimal(found['mce'].value, 3)} times as many errors as "
                f"{details.baseline.name}, a ratio known as mCE."
            )
        return (
            f"The model gets {rate(found['mean_error'])} of degraded images wrong, against "
            f"{percent(found['clean_error'].value)} of the originals.",
            f"The most harmful corruption is {worst.replace('_', ' ')}, with which the model gets "
            f"{percent(found[f'error:{worst}'].value)} wrong.{mce}",
        )


class AttacksView(CueView[AttacksDetails]):
    details = AttacksDetails
    position = 13
    compared: ClassVar = {"pgd_gap": Compared("PGD attack", "Accuracy lost to PGD.", judged=False)}

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, levels = result.estimates, f"{255 * self.read(result).epsilon:.3g}"
        return (
            "When the pixels are altered on purpose to fool the model, accuracy is "
            f"{rate(found['robust_accuracy'])}.",
            f"The attack changes no pixel by more than {levels} of its 255 levels. Accuracy is "
            f"{percent(found['clean_accuracy'].value)} on the same images unchanged, and "
            f"{percent(found['control_accuracy'].value)} with random noise of the same strength.",
        )
