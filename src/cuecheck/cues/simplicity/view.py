"""The saved details of the `randomise` and `replication` probes, and their findings in words."""

import shlex
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from cuecheck.core.text import counted
from cuecheck.report.answer import audit_again
from cuecheck.report.numbers import effect, percent, quoted
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, NextStep, Sentences

HeadFix = Literal["works", "helps", "fails", "unneeded", "unsettled"]

# {} names the attributes.
_HEADLINES = {
    "works": "The model leans on {}, and retraining only its last layer can fix that. Use the "
    "remedy dfr.",
    "helps": "Retraining only the model's last layer helps against {}, but may leave most errors. "
    "Try the remedy dfr, and then group-dro on all layers.",
    "fails": "The model leans on {}, and retraining only its last layer will not fix that, since "
    "the earlier layers pass on little else. Retrain all layers with the remedy group-dro.",
    "unneeded": "No fix is called for: accuracy was not found to depend on {}.",
    "unsettled": "It is not settled whether retraining only the model's last layer would help "
    "against {}. Add images to the smallest groups.",
    "allowed": "No fix is called for: the model leans on {}, which you allowed.",
}
_REMEDIES = {"works": "dfr", "helps": "dfr", "fails": "group-dro"}


class LogitHistogram(BaseModel):
    """How the log-odds of one class are spread over its own images."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    class_name: Annotated[str, Field(alias="class", description="The class.")]
    reach: float = Field(description="The bins run from minus this to plus this.")
    shares: dict[str, list[float]] = Field(description="Each bin's share, for each condition.")


class RandomiseDetails(BaseModel):
    region: str = Field(description="The region, or the set of features, that was shuffled.")
    logits: list[LogitHistogram] = Field(description="A histogram for each of up to 20 classes.")
    coordinates: list[int] | None = Field(
        default=None, description="The features that were shuffled. Absent for images."
    )


class FeatureCount(BaseModel):
    features: int = Field(description="The number of features of this kind.")
    output_correlation: float | None = Field(
        description="The mean size of their correlation with the model's output."
    )


class FeatureCounts(BaseModel):
    """The model's last features, sorted by what each correlates with most."""

    label: FeatureCount = Field(description="Those that follow the class.")
    attributes: dict[str, FeatureCount] = Field(description="Those that follow each attribute.")
    neither: FeatureCount = Field(description="Those whose correlations are under the threshold.")
    dead: FeatureCount = Field(description="Those that are the same for every image.")


class ReplicationDetails(BaseModel):
    attributes: list[str] = Field(description="The attributes that were set against the class.")
    images: int = Field(description="The number of images used.")
    features: int = Field(description="The number of features that the last layer reads.")
    threshold: float = Field(description="The least correlation at which a feature counts.")
    folds: int = Field(description="The number of folds in the new heads' cross-validation.")
    counts: FeatureCounts | None = Field(description="None if counting would have misled.")
    leans_on: list[str] = Field(description="The attributes that the model's accuracy depends on.")
    head_fix: HeadFix = Field(description="What retraining only the last layer would achieve.")

    def outcome(self, allowed: Collection[str]) -> tuple[str, list[str]]:
        """Returns `head_fix`, or "allowed", and the attributes that this is about."""
        unwanted = [name for name in self.leans_on if name not in allowed]
        if self.leans_on and not unwanted:
            return "allowed", self.leans_on
        return self.head_fix, unwanted or self.attributes

    def counts_in_words(self) -> str:
        if self.counts is None:
            return ""
        each = [f"{own.features:,} on “{name}”" for name, own in self.counts.attributes.items()]
        return (
            f" The last layer reads {counted(self.features, 'internal feature')}, with "
            f"{self.counts.label.features:,} depending mainly on the class and {', '.join(each)}."
        )


class RandomiseView(CueView[RandomiseDetails]):
    details = RandomiseDetails
    position = 4

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        details, found = self.read(result), result.estimates
        name = quoted([details.region])
        what = f"the {'features' if details.coordinates else 'region'} {name}"
        headline = {
            "relies": f"The model's answers follow {what} alone.",
            "inconclusive": f"It is not settled whether the model's answers follow {what} alone.",
            "clear": f"The model's answers do not follow {what} alone.",
        }.get(result.verdict or "", f"The effect of shuffling {what} was measured.")
        clean, region, rest = (
            percent(found[f"{key}_accuracy"].value) for key in ("clean", "region", "rest")
        )
        return headline, (
            f"Accuracy is {clean} on unchanged {audit.noun}s. It is {region} when {name} is "
            f"shuffled between {audit.noun}s, and {rest} when everything except {name} is shuffled."
        )

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        if audit.probes_with(["relies"]) != ["randomise"] and not self.read(result).coordinates:
            return None
        advice = (
            "If that part is legitimate for this task, add --allow randomise. Otherwise confirm it "
            "with fresh shuffles, then train on data in which it varies apart from the label."
            if result.verdict == "relies"
            else "For more assurance, repeat it with fresh shuffles."
        )
        fresh = {"seed": audit.plan.seed + 1}
        return NextStep(advice, audit_again(audit, "confirm", {}, fresh, ["randomise"]))

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        name = self.read(result).region
        meaning = f"Accuracy lost when {name} is shuffled across the data."
        # A shuffle of the object has no rule, and so no verdict.
        judged = result.rule is not None
        return {"gap": Compared(f"{name} shuffled", meaning, judged=judged)}


class ReplicationView(CueView[ReplicationDetails]):
    details = ReplicationDetails

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        details, found = self.read(result), result.estimates
        outcome, names = details.outcome(audit.plan.allowed)
        return _HEADLINES[outcome].format(quoted(names)), (
            "With groups of images weighted equally, the model gets "
            f"{percent(found['own_accuracy'].value)} right, and with a new last layer it gets "
            f"{percent(found['refit_accuracy'].value)}. The new layer "
            f"{effect(found['gain'], 'accuracy')}.{details.counts_in_words()}"
        )

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        """Suggests `dfr` or `group-dro`, according to what a new last layer achieved."""
        if result.allowed:
            return None
        outcome, names = self.read(result).outcome(audit.plan.allowed)
        if (remedy := _REMEDIES.get(outcome)) is None:
            return None
        whole, allowed = outcome == "fails", audit.plan.allowed
        if audit.environment.command is None:
            command = (
                f"cuecheck.mitigate(model, train, test=data, remedies=[{remedy!r}]"
                + (", settings={'train.layers': 'all'}" if whole else "")
                + (f", allow={allowed!r})" if allowed else ")")
            )
        else:
            options = ["--remedy", remedy, *(["--set", "train.layers=all"] if whole else [])]
            options += [word for cue in allowed for word in ("--allow", cue)]
            command = f"cuecheck mitigate MODEL TRAIN --test DATA {shlex.join(options)}"
        work = "Retrain the whole network" if whole else "Retrain the last layer"
        advice = f"{work} on training images whose manifest gives {quoted(names)}."
        return NextStep(advice, command, explains_low_accuracy=True)
