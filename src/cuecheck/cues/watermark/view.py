"""The `watermark` probe's saved details, and its findings in words."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import BaseModel, Field

from cuecheck.report.numbers import cost, strongest_pulls
from cuecheck.results.comparison import Cell
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Sentences, by_verdict


class WatermarkDetails(BaseModel):
    font: str = Field(description="The name of the font that drew the text.")
    stand_in: bool = Field(
        default=False,
        description="Whether made-up strokes stood in for the text. Only audits saved before the "
        "font was built in have it.",
    )


class WatermarkView(CueView[WatermarkDetails]):
    details = WatermarkDetails
    position = 5
    compared: ClassVar = {
        "gap": Compared(
            "watermark", "Accuracy lost when translucent text is written across the image."
        ),
        "excess": Compared(
            "watermark excess",
            "Accuracy lost to that text, beyond what the same ink costs when scattered as specks.",
        ),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found = result.estimates
        remarks = ""
        if self.read(result).stand_in:
            remarks = " The font was missing, so made-up strokes were a stand-in for the text."
        cost_clear = result.rule is not None and result.rule.verdict(result.judged) == "clear"
        if cost_clear and result.verdict == "inconclusive":
            remarks += (
                " The loss of accuracy is too small to matter, but the text might still draw "
                "answers to one class."
            )
        return by_verdict(result, "watermarks"), (
            f"Writing faint text across the images {cost(found['gap'])}."
            f"{strongest_pulls(audit, result)} Compared with the same ink scattered as specks, the "
            f"text {cost(found['excess'])}.{remarks}"
        )

    def review(self, cells: Mapping[str, Cell]) -> None:
        gap, excess = cells.get("gap"), cells.get("excess")
        if gap and excess and gap.verdict == "amplified" != excess.verdict:
            gap.verdict = "inconclusive"
            gap.note = "The excess did not rise with it, so any ink over the object may do as much."

    def input_may_differ(self, name: str, redrawn: bool) -> bool:
        return redrawn and name == "ink"
