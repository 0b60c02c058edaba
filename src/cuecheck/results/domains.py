"""The schema of `domains.json`. docs/formats.md describes it for users."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from cuecheck.results.record import DataRecord, TrainingRecord

SCHEMA_VERSION = 1

Selection = Literal["training-domains", "oracle"]


class OverSeeds(BaseModel):
    """A figure's value for each training seed, with their mean."""

    mean: float
    standard_error: float | None  # None with one seed
    seeds: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), standard_error=error, seeds=list(values))

    def less(self, other: "OverSeeds") -> Self:
        """Subtracts seed by seed, since a seed's models share their splits and their draws."""
        return self.of([a - b for a, b in zip(self.seeds, other.seeds, strict=True)])


class Trial(BaseModel):
    settings: dict[str, Any]  # the values of those that are searched
    score: float | None = None  # under the selection rule
    failure: str | None = None


class Chosen(BaseModel):
    """The model kept for one held-out domain and seed."""

    accuracy: float  # on the held-out domain's 80%
    images: int  # in that part
    training_domains_accuracy: float  # the mean over their 20% parts
    trial: int
    trials: list[Trial]
    training: TrainingRecord | None = None
    model: str | None = None  # its folder, from the record's
    link: str | None = None  # to its audit's report, if probes were named
    failed_probes: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if not 0 <= self.trial < len(self.trials):
            raise ValueError("its chosen trial is missing")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return self.trials[self.trial].settings


class HeldOut(BaseModel):
    accuracy: OverSeeds
    difference: OverSeeds  # from the baseline
    chosen: list[Chosen]  # for each seed


class DomainRow(BaseModel):
    """One remedy's results. A row with a `failure` has no numbers."""

    failure: str | None = None
    domains: dict[str, HeldOut] = Field(default_factory=dict)
    accuracy: OverSeeds | None = None  # each seed's mean over the held-out domains
    difference: OverSeeds | None = None
    training_domains_accuracy: OverSeeds | None = None

    @classmethod
    def of(cls, chosen: Mapping[str, list[Chosen]], baseline: Mapping[str, list[Chosen]]) -> Self:
        def mean(domains: Sequence[list[Chosen]], field: str = "accuracy") -> OverSeeds:
            by_seed = zip(*domains, strict=True)
            return OverSeeds.of([statistics.fmean(getattr(c, field) for c in s) for s in by_seed])

        ours, theirs = list(chosen.values()), list(baseline.values())
        domains = {
            name: HeldOut(
                accuracy=mean([seeds]),
                difference=mean([seeds]).less(mean([baseline[name]])),
                chosen=seeds,
            )
            for name, seeds in chosen.items()
        }
        return cls(
            domains=domains,
            accuracy=mean(ours),
            difference=mean(ours).less(mean(theirs)),
            training_domains_accuracy=mean(ours, "training_domains_accuracy"),
        )

    def failed_probes(self) -> dict[str, str]:
        every = (chosen for held in self.domains.values() for chosen in held.chosen)
        return {probe: why for chosen in every for probe, why in chosen.failed_probes.items()}


class DomainRecord(BaseModel):
    """All that the report of a leave-one-domain-out evaluation reads."""

    schema_version: int = SCHEMA_VERSION
    baseline: str
    selection: Selection
    seeds: int
    standard_error_over: Literal["seeds"] | None
    trials: int
    search: dict[str, str]  # what each searched setting is drawn from
    domains: dict[str, int]  # the images of each
    held_out: list[str]
    rows: dict[str, DomainRow]
    model: str
    data: DataRecord
    created: str
    warnings: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if self.baseline not in self.rows or self.rows[self.baseline].failure is not None:
            raise ValueError("its baseline is missing")
        for name, row in self.rows.items():
            means = row.accuracy, row.difference, row.training_domains_accuracy
            if row.failure is None and (row.domains.keys() != {*self.held_out} or not all(means)):
                raise ValueError(f"the results of '{name}' are not of the held-out domains")
        return self

    @property
    def oracle(self) -> bool:
        return self.selection == "oracle"

    def incomplete(self) -> bool:
        """Whether a remedy or a probe failed."""
        return any(row.failure is not None or row.failed_probes() for row in self.rows.values())
