"""The saved details of the `background` and `region` probes, and their findings in words."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from cuecheck.core.text import counted
from cuecheck.report.answer import audit_again
from cuecheck.report.numbers import cost, on_sample, percent, quoted
from cuecheck.results import answer
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, NextStep, Sentences, by_verdict

MaskKind = Literal["given", "automatic", "proxy"]


class BackgroundDetails(BaseModel):
    masks: MaskKind | Literal["boxes"] = Field(description="What told object from background.")
    proxy: bool = Field(description="Whether the border stood in for the background.")
    staying: list[str] = Field(description="The named regions that stayed with the object.")
    images: int = Field(description="The number of images whose background was swapped.")
    left_out: int = Field(description="The number of images without a usable mask or a donor.")


class RegionDetails(BaseModel):
    regions: dict[str, int] = Field(description="For each region, the number of images tested.")


class BackgroundView(CueView[BackgroundDetails]):
    details = BackgroundDetails
    position = 2
    compared: ClassVar = {
        "gap": Compared("background swap", "Accuracy lost when the background is a random class's.")
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, details = result.estimates, self.read(result)
        part = "border" if details.proxy else "background"
        what = "the border of the image (used in place of the background)"
        detail = (
            f"Giving each image the {part} of a random class, rather than of its own class, "
            f"{cost(found['gap'])}. Shown only the {part}, the model gets "
            f"{percent(found['background_only_accuracy'].value)} of the images right."
            + on_sample(audit, result, "That last figure was")
        )
        if details.proxy and result.verdict == "inconclusive":
            detail += (
                " The border may hold parts of the objects, so only masks that outline the objects "
                "can settle this."
            )
        if staying := details.staying:
            detail += f" The region {quoted(staying)} stayed with the object, and was not swapped."
        if left_out := details.left_out:
            detail += f" The test leaves out {counted(left_out, 'image')}."
        return by_verdict(result, what if details.proxy else "backgrounds"), detail

    def follow_up(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        if "background" not in answer.unsettled(audit) or not self.read(result).proxy:
            return None
        return NextStep(
            "The border only stands in for the background. Settle it with masks of the objects.",
            audit_again(audit, "masks", {"background.masks": "automatic"}, {}, ["background"]),
        )

    def setting_may_differ(
        self, name: str, values: Collection[Any], given: bool, same_file: bool
    ) -> bool:
        # `masks` names no file. It only shares its name with an input.
        return name != "masks" and super().setting_may_differ(name, values, given, same_file)


class RegionView(CueView[RegionDetails]):
    details = RegionDetails
    position = 3

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        names = list(self.read(result).regions)
        judged = [key.partition(":")[2] for key in result.judged] or names
        shown = result.over_tolerance() or judged
        costs = [
            f"Giving each image the “{name}” of a random class, rather than of its own class, "
            f"{cost(result.estimates[f'gap:{name}'])}."
            for name in names
        ]
        return by_verdict(result, f"the region {quoted(shown)}"), " ".join(costs)

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        return {
            f"gap:{name}": Compared(
                f"{name} swap", f"Accuracy lost when the region {name} is a random class's."
            )
            for name in self.read(result).regions
        }
