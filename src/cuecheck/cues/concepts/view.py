"""The `concepts` probe's saved details, and its findings in words."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from cuecheck.report.numbers import Titles, percent, quoted
from cuecheck.report.pictures import example_cells, numbered, picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Sentences
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Verdict

Role = Literal["place", "companion"]
PICTURED = 12  # concepts
_CLASSES_COUNTED = 8


class TestedConcept(BaseModel):
    id: str = Field(description="The same in every audit of these images. `--allow` takes it.")
    name: str | None = Field(description="A model's suggestion, if names are installed.")
    class_name: str = Field(description="The class that it goes with.")
    role: Role = Field(description="A place around the subject, or a companion beside it.")
    verdict: Verdict = Field(description="`measured` if it is allowed.")
    frequency: dict[str, float] = Field(description="The share of each class that has it, if any.")
    offer: Estimate = Field(description="The AUROC with which it gives the class away.")
    estimates: dict[str, Estimate] = Field(description="The probe's measures, for this concept.")
    judged: Estimate = Field(description="Its excess pull, at the level of the verdict.")

    @property
    def what(self) -> str:
        where = "its surroundings" if self.role == "place" else "something beside the subject"
        return f"{where}: {self.name}" if self.name else f"{where} (concept {self.id})"

    def sentence(self, title: str) -> str:
        if self.verdict == "relies":
            return f"The model recognises {title} by {self.what}."
        return f"The class {title} can be told by {self.what}."

    def evidence(self, title: str) -> str:
        """How often the concept occurs, and what inserting and removing it do."""
        rate = {name: percent(max(e.value or 0, 0)) for name, e in self.estimates.items()}
        others = [share for name, share in self.frequency.items() if name != self.class_name]
        elsewhere = (
            f"at most {percent(max(others))} of any other class's" if others else "no others"
        )
        return (
            f"It is in {percent(self.frequency[self.class_name])} of the images of {title}, and in "
            f"{elsewhere}. Pasted into other images, it draws {rate['excess']} of them to that "
            f"class. Without it, the model gets {rate['edited_recall']} of the class right, "
            f"against {rate['control_recall']} after a control edit."
        )


class ConceptsDetails(BaseModel):
    concepts: list[TestedConcept] = Field(description="Those that were tested, gravest first.")
    searched: list[str] = Field(description="The classes that were searched.")
    too_small: int = Field(description="The classes with too few images to search.")


class ConceptsView(CueView[ConceptsDetails]):
    details = ConceptsDetails
    compared: ClassVar = {
        "excess": Compared(
            "concept",
            "The share of other images that a class's surroundings or companion pull to it, beyond "
            "a background from their own class.",
            worst_class=True,
        )
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        details, titles = self.read(result), Titles(audit)
        if top := next((c for c in details.concepts if c.verdict == result.verdict), None):
            title = quoted([titles[top.class_name]])
            return {
                "relies": top.sentence(title),
                "inconclusive": f"It is not settled whether the model recognises {title} by "
                f"{top.what}.",
            }.get(top.verdict, _NOTHING), top.evidence(title)
        if result.verdict == "inconclusive":
            return "It is not settled whether the model recognises a class by its surroundings.", ""
        searched = quoted([titles[name] for name in details.searched] or [""])
        return _NOTHING, f"The search covered {searched}."

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        shown = audit.arrays.get(result.exhibits.get(EXAMPLES, ""), {}) if audit.pictured else {}
        cards = []
        for number, concept in enumerate(self.read(result).concepts[:PICTURED]):
            own = numbered(shown, number)
            counts = sorted(concept.frequency.items(), key=lambda item: -item[1])
            cards.append(
                {
                    "concept": concept,
                    "gallery": [picture(pixels) for pixels in own.get("gallery", ())],
                    "examples": example_cells(own, Titles(audit)) if own else [],
                    "frequency": counts[:_CLASSES_COUNTED],
                }
            )
        return {"cards": cards}


_NOTHING = "No class was found to be recognised by its surroundings, or by a nearby object."
