"""The `shift`, `corruptions` and `attacks` probes in words."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from cuecheck.report.numbers import cost, decimal, percent, rate
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, NoDetails, Sentences


class ShiftView(CueView[NoDetails]):
    position = 11

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        names = [one["name"] for one in result.details["sets"]]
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


class CorruptionsView(CueView[NoDetails]):
    position = 12
    compared: ClassVar = {
        "mean_error": Compared("corruptions", "The mean error on corrupted images.", judged=False),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, baseline = result.estimates, result.details["baseline"]
        worst = max(
            result.details["corruptions"], key=lambda name: found[f"error:{name}"].value or 0
        )
        mce = ""
        if baseline:
            mce = (
                f" On average it makes {decimal(found['mce'].value, 3)} times as many errors as "
                f"{baseline['name']}, a ratio known as mCE."
            )
        return (
            f"The model gets {rate(found['mean_error'])} of degraded images wrong, against "
            f"{percent(found['clean_error'].value)} of the originals.",
            f"The most harmful corruption is {worst.replace('_', ' ')}, with which the model gets "
            f"{percent(found[f'error:{worst}'].value)} wrong.{mce}",
        )


class AttacksView(CueView[NoDetails]):
    position = 13
    compared: ClassVar = {
        "pgd_gap": Compared("PGD attack", "Accuracy lost to PGD.", judged=False),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, levels = result.estimates, f"{255 * result.details['epsilon']:.3g}"
        return (
            "When the pixels are altered on purpose to fool the model, accuracy is "
            f"{rate(found['robust_accuracy'])}.",
            f"The attack changes no pixel by more than {levels} of its 255 levels. Accuracy is "
            f"{percent(found['clean_accuracy'].value)} on the same images unchanged, and "
            f"{percent(found['control_accuracy'].value)} with random noise of the same strength.",
        )
