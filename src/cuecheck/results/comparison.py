"""The schema of `comparison.json`. docs/formats.md describes it for users."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PrivateAttr, model_validator

from cuecheck.results.production import Production
from cuecheck.results.record import DataRecord, TrainingRecord
from cuecheck.stats.changes import ChangeVerdict
from cuecheck.stats.intervals import Estimate

SCHEMA_VERSION = 1
ORIGINAL = "original"  # the row of the model as it was given to `mitigate`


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
    same_as: str | None = None  # an earlier row with the same weights
    verdict: Literal["relies", "inconclusive", "clear"] | None = None  # of its audits, the gravest
    shortcuts: list[str] = Field(default_factory=list)  # that its own audits found it to take

    def having(self, verdict: ChangeVerdict) -> list[str]:
        return [key for key, cell in self.measures.items() if cell.verdict == verdict]


class RetestCell(BaseModel):
    """What a retested cue does to one model. Each change is from the original's figure."""

    pull: Estimate
    shift: Estimate  # in the class's log-odds, as a share of the distance between classes
    accuracy: Estimate  # balanced, with the cue equalised
    recall: dict[str, Estimate]  # by class, with the cue equalised
    pull_change: Estimate
    shift_change: Estimate
    accuracy_change: Estimate
    verdict: ChangeVerdict


class Example(BaseModel):
    """One image, with each row's answers before and after the edit."""

    label: str
    answers: dict[str, list[str]]


class RetestedCue(BaseModel):
    """A cue that was found in the original, and tested again on every row."""

    fingerprint: str
    verdict: Literal["relies", "offered"]  # in the original
    sentence: str
    change: str  # the edit that equalises it, in words
    classes: list[str]
    images: int  # that gain or lose a class's cue by the edit
    added: bool  # whether any gain it
    removed: bool
    rows: dict[str, RetestCell]
    examples: list[Example]


class ComparisonRecord(BaseModel):
    """All that a comparison's report reads."""

    schema_version: int = SCHEMA_VERSION
    advice: Literal["ship", "label", "collect"] | None = None  # None unless `mitigate` can tell
    advice_reason: str = ""
    next_step: str = ""
    next_command: str = ""  # one on each line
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
    original: str | None = None  # the row in which the retested cues were found
    retests: dict[str, RetestedCue] = Field(default_factory=dict)  # by the shortcut's key
    untreated: dict[str, str] = Field(default_factory=dict)  # remedies with no row, and why
    production: Production | None = None  # if `mitigate` was given unlabelled images

    _pictures: dict[str, NDArray[np.uint8]] = PrivateAttr(default_factory=dict)

    @property
    def pictures(self) -> dict[str, NDArray[np.uint8]]:
        """Each retested cue's examples, before and after. The original's audit stores them."""
        return self._pictures

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComparisonRecord) and self.model_dump() == other.model_dump()

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if {self.baseline, *filter(None, (self.recommended, self.original))} - self.rows.keys():
            raise ValueError("its baseline, original or recommended row is missing")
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
        """The rows with any amplified measure. The original is no remedy, so it amplifies none."""
        given = ORIGINAL if self.original == ORIGINAL else None
        return [n for n, row in self.rows.items() if row.having("amplified") and n != given]
