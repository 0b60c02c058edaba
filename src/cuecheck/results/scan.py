"""The schema of a scan's `audit.json`. docs/formats.md describes it for users."""

from typing import Literal, Self

from pydantic import BaseModel, model_validator

from cuecheck.results.record import (
    SCHEMA_VERSION,
    DataRecord,
    Images,
    ProbePlan,
    ProbeResult,
    Results,
)


class ScanSubject(BaseModel):
    data: DataRecord
    classes: dict[str, int]  # the images of each
    splits: dict[str, int]


class ScanPlan(BaseModel):
    seed: int
    scans: dict[str, ProbePlan]
    allowed: list[str]


class ScanEnvironment(BaseModel):
    versions: dict[str, str]
    created: str
    seconds: float


class ScanRecord(Results):
    """An audit's record without a model. `relies` means that the data offers the cue."""

    schema_version: int = SCHEMA_VERSION
    kind: Literal["scan"] = "scan"
    images: Images
    ranking: list[str]  # the scans that ran, with the strongest offer first
    results: dict[str, ProbeResult]
    warnings: list[str]
    subject: ScanSubject
    plan: ScanPlan
    environment: ScanEnvironment
    table: str = "tables/images.npz"
    pictured: bool = True

    @model_validator(mode="after")
    def _ranks_its_own(self) -> Self:
        if unknown := set(self.ranking) - self.results.keys():
            raise ValueError(f"ranking names '{min(unknown)}', which has no result")
        return self


def strength(result: ProbeResult) -> float:
    """The most by which the whole set or a class beats chance, or the share that is copied."""
    if "chance" not in result.details:
        return max((found.value or 0.0 for found in result.judged.values()), default=0.0)
    whole = (result.estimates["balanced_accuracy"].value or 0.0) - float(result.details["chance"])
    classes = (j.estimates["balanced_accuracy"].value or 0.5 for j in result.classes.values())
    return max(whole, max(classes) - 0.5)
