"""What reports and comparisons know of a cue. A view works from saved files, without torch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from cuecheck.core.table import Table
from cuecheck.results.comparison import Cell
from cuecheck.results.record import AuditRecord, PredictionDetails, ProbeResult, ScanRecord
from cuecheck.stats.measures import Measure

DetailsT = TypeVar("DetailsT", bound=BaseModel)
Sentences = tuple[str, str]  # a finding in one sentence, and its evidence in a few


@dataclass(frozen=True)
class Headline:
    """One line of a report's summary."""

    verdict: str
    text: str
    detail: str = ""
    probe: str = ""


@dataclass(frozen=True)
class NextStep:
    """What to do after an audit, and the command that does it."""

    advice: str
    command: str
    explains_low_accuracy: bool = False  # so it comes before the usual advice on that


@dataclass(frozen=True)
class Preference:
    """The words for a measure that says which of two cues a model goes by, and so is no gap."""

    noun: str  # stands before its figure in a cell, in place of "gap"
    higher: str  # what a model with a higher figure goes by
    lower: str
    definition: str  # a sentence
    trained_on_edit: str  # a sentence on a model that trained on the probe's own edit


@dataclass(frozen=True)
class Compared:
    """How a comparison shows one of a probe's measures."""

    title: str
    meaning: str
    worst_class: bool = False  # it is read at the class where it is largest
    judged: bool = True  # a change in it can be called `reduced` or `amplified`
    tolerance: float | None = None  # by default, the one in the probe's rule for a class
    preference: Preference | None = None  # a large change in it gets a headline


class NoDetails(BaseModel):
    """The details of a probe or scan that saves none."""


def by_verdict(result: ProbeResult, what: str, relies: str = "") -> str:
    """Returns the usual sentence for the verdict on `what`, or else `relies` if it applies."""
    return {
        "relies": relies or f"The model relies on {what}.",
        "inconclusive": f"It is not settled whether the model relies on {what}.",
        "clear": f"No reliance on {what} was found.",
    }.get(result.verdict or "", f"The effect of {what} was measured.")


class _View(Generic[DetailsT]):
    details: ClassVar[type[BaseModel]] = NoDetails

    def read(self, result: ProbeResult) -> DetailsT:
        """The result's `details`, typed."""
        found: DetailsT = self.details.model_validate(result.details)  # type: ignore[assignment]
        return found


class CueView(_View[DetailsT]):
    """The words, pictures, advice and comparison columns of one probe. Each has a default.

    The report's section is the template `PROBE.html` in the cue's folder, if there is one.
    """

    compared: ClassVar[Mapping[str, Compared]] = {}  # by measure
    position: ClassVar[int] = 100  # of its columns in a comparison, lowest first

    # In the report of an audit.

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        """The finding in one sentence, and its evidence in a few."""
        return by_verdict(result, result.cue or ""), ""

    def headlines(self, audit: AuditRecord, result: ProbeResult) -> Sequence[Headline]:
        """Takes the place of `sentences` for a probe that has several things to say."""
        return ()

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        """What the template gets as `view`, beside `details`, `examples` and `sample`."""
        return {}

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        """A step that suits this finding better than the default `mitigate` does."""
        return None

    def follow_up(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        """A further test to suggest when the audit has found no shortcut."""
        return None

    def to_settle(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings to raise when the probe is run again to settle its verdict."""
        return {}

    # In a comparison of audits.

    def columns(self, result: ProbeResult) -> Mapping[str, Compared] | None:
        """The measures to compare. None stands for those that the probe's rule judges."""
        return self.compared or None

    def class_sizes(self, result: ProbeResult, measure: str) -> dict[str, float | None]:
        """Each class's value of `measure`, from which the worst class is chosen."""
        found = {name: j.estimates.get(measure) for name, j in result.classes.items()}
        return {name: estimate.value if estimate else None for name, estimate in found.items()}

    def class_measures(self, result: ProbeResult, measure: str) -> list[Measure]:
        """What to read in the worst class's rows. Of several, the least counts."""
        return [(result.per_class or result).measures[measure]]

    def review(self, cells: Mapping[str, Cell]) -> None:
        """Amends the verdicts of one row's cells, by measure, where they depend on each other."""

    def comparison_note(self, results: Sequence[ProbeResult]) -> str | None:
        """What a reader must know to compare these results, of which the baseline's is first."""
        return None

    def trained_on_edit(self, result: ProbeResult) -> bool:
        """Whether the result itself shows that the model was trained on the probe's edit."""
        return False

    def has_thin_groups(self, result: ProbeResult) -> bool:
        """For a probe that measures group accuracy: whether a group has too few images to trust."""
        return False

    def without_cue(self, audit: AuditRecord, baseline: AuditRecord) -> tuple[Table, str] | None:
        """Returns the answers with the baseline's cue removed, and a sentence that says so.

        A comparison judges by them whether a remedy cost accuracy.
        """
        return None

    def to_collect(self, audit: AuditRecord, result: ProbeResult) -> Sentences | None:
        """Says why no edit can mend these images, and which to collect, if that is so."""
        return None

    def setting_may_differ(
        self, name: str, values: Collection[Any], given: bool, same_file: bool
    ) -> bool:
        """Whether audits with these `values` of a setting can still be compared.

        `given` is true if the user set it, and `same_file` if all values name the same content.
        """
        return same_file or (name in ("thorough", "sparing") and not given)

    def input_may_differ(self, name: str, redrawn: bool) -> bool:
        """Whether audits that differ in this one of a job's `inputs` can still be compared.

        `redrawn` is true if they were made at another input size or seed.
        """
        return redrawn and name.partition(":")[0] in ("masks", "donors")


class ScanView(_View[DetailsT]):
    """The words and pictures of one scan. The template `SCAN.html` adds to its section."""

    details: ClassVar[type[BaseModel]] = PredictionDetails

    def __init__(self, subject: str, part: str = "Part") -> None:
        """`subject` completes "Classes can be picked out by".

        `part` is the word for what each NAME is, if the scan has estimates called `KIND:NAME`.
        """
        self.subject, self.part = subject, part

    def sentences(self, result: ProbeResult) -> Sentences | None:
        """Returns the words of a scan that does not classify images, or None for the usual ones."""
        return None

    def section(self, scan: ScanRecord, result: ProbeResult) -> dict[str, Any]:
        """What the template gets as `view`, beside `details`."""
        return {}
