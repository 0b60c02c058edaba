"""The `colour` probe's saved details, and its findings in words."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from cuecheck.report.numbers import (
    Titles,
    cost,
    effect,
    flagged_titles,
    on_sample,
    quoted,
    worst_first,
)
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Sentences, by_verdict


class ColourDetails(BaseModel):
    casts: dict[str, list[float]] = Field(description="Each class's cast, as a shift in RGB.")
    pictured_cast: str = Field(description="The class with the strongest cast, which is shown.")


class ColourView(CueView[ColourDetails]):
    details = ColourDetails
    position = 6
    compared: ClassVar = {
        "gap": Compared("hue turn", "Accuracy lost when hues are turned.", judged=False),
        "excess": Compared(
            "colour cast",
            "The share of other images that a class's cast pulls to it, beyond a change of "
            "brightness.",
            worst_class=True,
        ),
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        flagged, found = flagged_titles(audit, result), result.estimates
        relies = f"The model recognises {quoted(flagged)} by a colour cast." if flagged else ""
        name, worst = worst_first(result)[0]
        return by_verdict(result, "colour casts", relies), (
            f"Other images were tinted with the typical colour of “{Titles(audit)[name]}”. "
            "Compared with an equally strong change of brightness, the tint "
            f"{effect(worst.estimates['excess'], 'the share mistaken for that class')}. Changing "
            f"every hue {cost(found['gap'])}, and removing all colour "
            f"{cost(found['greyscale_gap'])}."
            + on_sample(audit, result, "Those last two edits were")
        )

    def to_settle(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {"other_images": 5 * settings["other_images"]}
