"""The schema of `comparison.json`. docs/comparing.md describes it for users."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from cuecheck.results.record import DataRecord, TrainingRecord
from cuecheck.stats.changes import ChangeVerdict
from cuecheck.stats.intervals import Estimate

SCHEMA_VERSION = 1


class Column(BaseModel):
    """One cue's measure, under the key `PROBE.MEASURE`."""

    probe: str
    measure: str
    title: str
    meaning: str
    worst_class: bool = False  # each model is read at its own worst class
    tolerance: float | None = None  # for a worst class, which is above zero in sound models too
    judged: bool = True  # false for an allowed cue, and for probes that only describe a model


class Cell(BaseModel):
    """One model's value in one column, and its change from the baseline's."""

    baseline: float | None
    value: float | None
    ratio: float | None
    change: Estimate  # at the record's `level`
    verdict: ChangeVerdict
    note: str | None = None  # why the verdict is weaker than the interval alone would make it
    seeds: list[float] = Field(default_factory=list)  # the value for each
    classes: list[str] = Field(default_factory=list)  # the worst for each seed
    trained_on_edit: bool = False


class Row(BaseModel):
    """One model's results, over its seeds. A row with a `failure` has no numbers."""

    failure: str | None = None
    failed_probes: dict[str, str] = Field(default_factory=dict)  # with the reasons
    model: str = ""
    link: str | None = None
    seeds: int = 0
    accuracy: Estimate = Estimate()
    balanced_accuracy: Estimate = Estimate()
    mean_group_accuracy: Estimate = Estimate()
    worst_group_accuracy: Estimate = Estimate()
    auroc: Estimate = Estimate()  # for two classes
    recall: dict[str, Estimate] = Field(default_factory=dict)  # by class
    # From the baseline's, paired, at 95%.
    balanced_accuracy_change: Estimate = Estimate()
    auroc_change: Estimate = Estimate()
    recall_change: dict[str, Estimate] = Field(default_factory=dict)
    measures: dict[str, Cell] = Field(default_factory=dict)
    training: TrainingRecord | None = None  # of the first seed

    def having(self, verdict: ChangeVerdict) -> list[str]:
        return [key for key, cell in self.measures.items() if cell.verdict == verdict]


class ComparisonRecord(BaseModel):
    """All that a comparison's report reads."""

    schema_version: int = SCHEMA_VERSION
    baseline: str
    recommended: str | None
    reason: str  # for that choice, or for making none
    rows: dict[str, Row]
    columns: dict[str, Column]
    level: float  # of each change's interval, so that a row's hold together at 95%
    error_consistency: dict[str, dict[str, float | None]]
    images: int
    class_images: dict[str, int] = Field(default_factory=dict)  # empty if saved without recalls
    validation_images: int | None = None
    data: DataRecord
    created: str  # when the last audit was made
    warnings: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if {self.baseline, self.recommended or self.baseline} - self.rows.keys():
            raise ValueError("its baseline or recommended row is missing")
        for name, row in self.rows.items():
            if row.failure is None and row.measures.keys() != self.columns.keys():
                raise ValueError(f"the measures of '{name}' are not the columns")
            classes = row.recall.keys(), row.recall_change.keys()
            if row.failure is None and any(each != self.class_images.keys() for each in classes):
                raise ValueError(f"the recalls of '{name}' are not of the classes")
        return self

    def failed_rows(self) -> list[str]:
        return [name for name, row in self.rows.items() if row.failure is not None]

    def incomplete(self) -> bool:
        """Whether a remedy or a probe failed."""
        return any(row.failure is not None or row.failed_probes for row in self.rows.values())

    def amplified(self) -> list[str]:
        """The rows with any amplified measure."""
        return [name for name, row in self.rows.items() if row.having("amplified")]
