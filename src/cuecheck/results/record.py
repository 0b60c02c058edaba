"""The schema of `audit.json`, for an audit and for a scan. docs/formats.md describes it."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.results.production import Production
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule, Verdict

SCHEMA_VERSION = 1


class Cost(BaseModel):
    """What a probe spent. An image that goes forward and backward counts once in each."""

    seconds: float = 0.0
    forward_images: int = 0
    backward_images: int = 0


class ClassMatch(BaseModel):
    """A class of the data, and the model's output that stands for it."""

    name: str  # in the data
    output: int
    model_name: str | None
    images: int


class Stage(BaseModel):
    """One run of the optimiser, or one search."""

    name: str
    steps: int
    layers: Literal["all", "last-stage", "head", "none"]
    seconds: float
    extra: bool  # beyond the budget that the control had


class TrainingRecord(BaseModel):
    """How a remedy made a model."""

    remedy: str
    description: str = ""
    settings: dict[str, Any] = Field(default_factory=dict)
    seed: int = 0
    schedule: dict[str, Any] = Field(default_factory=dict)  # with `select`, the selection rule
    selected_step: int = 0
    stages: list[Stage] = Field(default_factory=list)
    group_labels: list[str] = Field(default_factory=list)  # the attributes that it was told
    edits: list[str] = Field(default_factory=list)  # the cues that it edited
    probe_edits: list[str] = Field(default_factory=list)  # the probes whose own edit it trained on
    style_method: str | None = None  # of the style transfer that it trained on
    notes: list[str] = Field(default_factory=list)
    earlier: list[str] = Field(default_factory=list)  # remedies that the starting model had had
    unproven: bool = False  # it failed our own trials, so a comparison never recommends it
    afresh: bool = False  # its head keeps nothing that the starting one had learned by heart
    left: list[str] = Field(default_factory=list)  # what the remedy's own last search still flagged
    suggests: list[str] = Field(default_factory=list)  # remedies that mitigate should run too


class ModelRecord(BaseModel):
    source: str
    weights: str | None = None  # the name of their file, where `source` does not say
    fingerprint: str  # of the weights
    signature: list[float]  # of the outputs on a fixed input, which flags can change
    outputs: int
    preprocessing: InputSpec
    notes: list[str]  # what was assumed while loading
    training: TrainingRecord | None = None


class DataRecord(BaseModel):
    source: str
    training: str | None = None  # the training images that lie beside these, if any do
    fingerprint: str
    units: int
    notes: list[str]


class Subject(BaseModel):
    """What was audited: the model, the images, and how their classes were matched."""

    model: ModelRecord
    data: DataRecord
    classes: list[ClassMatch]
    matched_by: str
    only_present_classes: bool

    def class_titles(self) -> dict[str, str]:
        """Each class as a person would name it: 'tench (n01440764)' for the folder n01440764."""
        return {
            match.name: match.name
            if (match.model_name or match.name).casefold() == match.name.casefold()
            else f"{match.model_name} ({match.name})"
            for match in self.classes
        }


class ProbePlan(BaseModel):
    """All that settles a probe's numbers, apart from the model and the images."""

    revision: int
    settings: dict[str, Any]
    files: dict[str, str] = Field(default_factory=dict)  # fingerprints of what else it read


class Plan(BaseModel):
    seed: int
    precision: str  # as asked for; the environment has what was used
    probes: dict[str, ProbePlan]
    allowed: list[str] = Field(default_factory=list)  # cues that are measured but never flagged


class Environment(BaseModel):
    versions: dict[str, str]
    device: str
    precision: str
    inference: str  # which speed-ups passed the check against the plain model
    created: str
    command: list[str] | None = None  # names the model and data; None from Python
    given_settings: dict[str, Any] = Field(default_factory=dict)  # before defaults were filled in
    given_probes: list[str] = Field(default_factory=list)


class SkippedImage(BaseModel):
    path: str
    reason: str
    label: str


class Images(BaseModel):
    used: int
    skipped: list[SkippedImage]


class Judgement(BaseModel):
    """One class's estimates and verdict."""

    verdict: Verdict
    estimates: dict[str, Estimate]
    judged: dict[str, Estimate] = Field(default_factory=dict)  # at the corrected level
    images: int = 0
    images_needed: int | None = None


class PerClass(BaseModel):
    """Measures of the whole table for each of `outputs`.

    They see two more columns: `target`, that output, and `own`, whether it is the row's label.
    """

    measures: dict[str, Measure]
    rule: Rule | None
    outputs: list[int]
    tested: int  # the outputs that could have been flagged, which the level is corrected for
    level: float | None = None


class ProbeResult(BaseModel):
    """What one probe or scan found, with the measures and the rule that it was judged by."""

    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    verdict: Verdict | None = None
    cue: str | None = None
    description: str = ""
    estimates: dict[str, Estimate] = Field(default_factory=dict)
    classes: dict[str, Judgement] = Field(default_factory=dict)
    judged: dict[str, Estimate] = Field(default_factory=dict)
    images_needed: int | None = None
    cost: Cost = Field(default_factory=Cost)
    measures: dict[str, Measure] = Field(default_factory=dict)
    rule: Rule | None = None
    level: float | None = None
    class_column: str | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    table: str | None = None
    exhibits: dict[str, str] = Field(default_factory=dict)
    files: list[str] = Field(default_factory=list)  # for users; copies of what exhibits hold
    per_class: PerClass | None = None
    notes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    allowed: bool = False
    cannot_clear: bool = False  # a warning says why finding nothing would prove nothing
    in_data: bool = True  # False if the images lack the cue, so that using it is a sensitivity

    def excuse(self) -> None:
        """Keeps the estimates and drops every verdict, since the user has allowed the cue."""
        self.verdict, self.allowed, self.images_needed = "measured", True, None
        for judgement in self.classes.values():
            judgement.verdict, judgement.images_needed = "measured", None

    def over_tolerance(self) -> list[str]:
        """The NAME of each measure `KIND:NAME` that is flagged, in the whole set or in a class."""
        judged = [
            (self.rule, self.judged),
            *((self.class_rule, j.judged) for j in self.classes.values()),
        ]
        names = [
            key.partition(":")[2]
            for rule, estimates in judged
            if rule
            for key, estimate in estimates.items()
            if estimate.low is not None and estimate.low > rule.above[key]
        ]
        return list(dict.fromkeys(names))

    @property
    def too_small(self) -> int:
        """The number of classes that had too few images to judge."""
        return int(self.details.get("too_small") or 0)

    @property
    def class_rule(self) -> Rule | None:
        """The rule that each class is judged by, if classes are judged."""
        return self.per_class.rule if self.per_class else self.rule if self.class_column else None


class Shortcut(BaseModel):
    """A cue that is in the data and gives the label away."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    probe: str = Field(description="The probe that found it.")
    kind: str | None = Field(
        default=None, description="Which of that probe's cues it is, such as blur."
    )
    name: str | None = Field(default=None, description="A model's suggested name for that kind.")
    class_name: str | None = Field(
        default=None,
        validation_alias="class",
        serialization_alias="class",
        description="Its class, or None if it concerns several.",
    )
    verdict: Literal["relies", "offered"] = Field(
        description="Whether the model was shown to use it, or only the data to offer it."
    )
    sentence: str = Field(description="The finding in plain words.")
    evidence: str = Field(default="", description="How plainly it gives the label away, in words.")
    pull: Estimate = Field(
        default=Estimate(),
        description="The share of other images that it draws over, beyond a control.",
    )
    accuracy_without: Estimate = Field(
        default=Estimate(), description="Balanced accuracy once it no longer predicts the label."
    )
    symptoms: list[str] = Field(
        default_factory=list, description="The probes whose findings go once it is equalised."
    )
    change: str = Field(default="", description="The edit that equalises it, in words.")
    edited: int = Field(default=0, description="The images that were given that edit.")
    changed: int = Field(default=0, description="Those of them whose answer changed.")

    @property
    def key(self) -> str:
        """Its name in `images.csv` and in metrics, such as `capture.blur.melanoma`."""
        return ".".join(filter(None, (self.probe, self.kind, self.class_name)))


class Retest(BaseModel):
    """A cue that was found in the original, and tested again on this model as it was found."""

    key: str
    fingerprint: str  # of the edit and its images, which every row of one run shares
    verdict: Literal["relies", "offered"]  # where it was found
    sentence: str
    change: str  # the edit that equalises it, in words
    classes: list[str]  # those that it gives away; none if it concerns all
    with_training_images: bool = False  # too few validation images could be given the edit
    table: str
    shown: list[int] = Field(default_factory=list)  # the table's rows that a comparison shows
    examples: str | None = None  # their pictures, which only the original's audit holds


class Mitigation(BaseModel):
    """An audit's part in a run of `mitigate`, from which a comparison gives the advice."""

    row: str = ""
    is_original: bool = False  # or the control, where that stands for it
    retests: list[Retest] = Field(default_factory=list)
    set_aside: bool = False  # the validation images were taken from the training images
    production: Production | None = None  # if unlabelled images were given
    collect: list[str] = Field(default_factory=list)  # why no remedy can help, and what to collect
    out: str | None = None
    command: list[str] | None = None  # without --out; None from Python
    model: list[str] = Field(default_factory=list)  # the command's words that name the original


class Results(BaseModel):
    """What audits and scans share. `arrays` holds the .npz files that the record names."""

    if TYPE_CHECKING:  # each record declares them, in its own order
        results: dict[str, ProbeResult]
        table: str = ""

    _arrays: dict[str, Arrays] = PrivateAttr(default_factory=dict)

    @property
    def arrays(self) -> dict[str, Arrays]:
        return self._arrays

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Results) and self.model_dump() == other.model_dump()

    def failed_probes(self) -> set[str]:
        return {name for name, result in self.results.items() if result.status == "failed"}

    def probes_with(self, verdicts: Collection[str]) -> list[str]:
        return [name for name, result in self.results.items() if result.verdict in verdicts]

    def array_files(self) -> list[str]:
        files = [self.table]
        for result in self.results.values():
            files += [result.table] if result.table else []
            files += result.exhibits.values()
        return files

    def files(self) -> list[str]:
        return [*self.array_files(), *(f for result in self.results.values() for f in result.files)]


class AuditRecord(Results):
    """All that an audit's reports read."""

    schema_version: int = SCHEMA_VERSION
    verdict: Literal["relies", "inconclusive", "clear"] | None = None  # None in old records
    shortcuts: list[Shortcut] = Field(default_factory=list)  # gravest first
    guessing: bool | None = None  # whether accuracy cannot be told from guessing
    accuracy: Estimate
    balanced_accuracy: Estimate
    images: Images
    results: dict[str, ProbeResult]
    warnings: list[str]
    subject: Subject
    plan: Plan
    environment: Environment
    table: str = "tables/clean.npz"
    pictured: bool = True  # whether any of the images are saved with it
    shortcut_table: str | None = None  # which images have each shortcut, and turn on it
    shortcut_examples: str | None = None  # pictures of answers that changed
    heat_maps: str | None = None  # pictures of where the model looks
    mitigation: Mitigation | None = None  # None unless `mitigate` made this audit

    def array_files(self) -> list[str]:
        retests = self.mitigation.retests if self.mitigation else ()
        return [
            *super().array_files(),
            *filter(None, (self.shortcut_table, self.shortcut_examples, self.heat_maps)),
            *(file for one in retests for file in (one.table, one.examples) if file),
        ]

    @property
    def noun(self) -> str:
        """Either "image" or "vector". Only a model of vectors has no input size."""
        return "image" if self.subject.model.preprocessing.size else "vector"

    def class_titles(self) -> dict[str, str]:
        return self.subject.class_titles()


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


class ScanDetails(BaseModel):
    """The details that every scan saves."""

    audit: list[str] = Field(
        default=[], description="The words of the command that tests whether a model uses the cue."
    )


class PredictionDetails(ScanDetails):
    """The details of a scan that predicts the label. With too few images it saves only `audit`."""

    chance: float | None = Field(default=None, description="The balanced accuracy of guessing.")
    whole_set: Verdict | None = Field(
        default=None, description="The verdict on all the classes at once."
    )
    traits: dict[str, str] = Field(
        default={}, description="For each class, what differs most from the other classes."
    )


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


def scan_strength(result: ProbeResult) -> float:
    """The most by which the whole set or a class beats chance, or the share that is copied."""
    if (chance := PredictionDetails.model_validate(result.details).chance) is None:
        return max((found.value or 0.0 for found in result.judged.values()), default=0.0)
    whole = (result.estimates["balanced_accuracy"].value or 0.0) - chance
    classes = (j.estimates["balanced_accuracy"].value or 0.5 for j in result.classes.values())
    return max(whole, max(classes) - 0.5)
