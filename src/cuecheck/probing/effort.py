"""How many images a probe uses: early stopping, equivalence margins and subsamples."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from cuecheck.core.spec import is_small
from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import paired
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule, Verdict

Thorough = Annotated[
    bool | None,
    Field(description="Never stop early or describe on a sample. Default: up to 64 px."),
]

Lenient = Annotated[
    bool,
    Field(description="Test a cue that the data probably offers, not only surely. auto does so."),
]
Sparing = Annotated[
    bool,
    Field(description="Spare the model wherever the data allows. The default audit turns it on."),
]

_EARLY_STRICTNESS = 50  # so that looking early adds next to nothing to the error (Haybittle-Peto)
_FEWEST_DESCRIBED, _SHARE_DESCRIBED = 100, 0.2  # a sparing probe takes half of each

Margin = Annotated[
    float | None,
    Field(
        ge=0,
        lt=1,
        description="An effect that is not flagged is clear if it is surely below this. Default: "
        "the probe's own, or the tolerance if you change that.",
    ),
]

PullTolerance = Annotated[
    float, Field(ge=0, lt=1, description="The excess pull above which a class relies.")
]


def is_thorough(given: bool | None, model: Classifier) -> bool:
    """The user's `thorough` setting, which by default is on for images of up to 64 px."""
    return is_small(model.spec.shape) if given is None else given


def interim_level(level: float) -> float:
    """The level at which an interval may settle a verdict before all its images are in."""
    return 1 - (1 - level) / _EARLY_STRICTNESS


def first_look(tolerance: float, level: float) -> float:
    """The number of images that can clear a pull of zero early, by Wilson's limit, with one hit."""
    z = float(ndtri((1 + interim_level(level)) / 2))
    return math.ceil((z**2 + 2) * (1 - tolerance) / tolerance) if tolerance else math.inf


def verdict_of(table: Table, measures: Mapping[str, Measure], rule: Rule, level: float) -> Verdict:
    """The rule's verdict on the outcomes in `table`, from intervals at `level`."""
    return rule.verdict({name: measures[name].estimate(table, level) for name in rule.above})


def is_settled(table: Table, measures: Mapping[str, Measure], rule: Rule, level: float) -> bool:
    """Whether the outcomes so far give a verdict, at the interim level for a test at `level`."""
    return verdict_of(table, measures, rule, interim_level(level)) != "inconclusive"


def until_settled(
    looks: list[Index],
    outcomes: Callable[[Index], Table],
    measures: Mapping[str, Measure],
    rule: Rule,
    level: float,
) -> Table:
    """A group-sequential test: adds the outcomes of each look's rows until they settle the rule."""
    seen = outcomes(looks[0])
    for rows in looks[1:]:
        if not len(rows) or is_settled(seen, measures, rule, level):
            break
        seen = Table(joined([seen, outcomes(rows)]))
    return seen


@dataclass(frozen=True)
class Subsample:
    """The rows that get the edits which are only measured, and on which no verdict rests."""

    rows: Index
    total: int

    @classmethod
    def of(cls, data: ImageSet, run: Run, thorough: bool, sparing: bool = False) -> "Subsample":
        classes = len(paired.present(data.table))
        usual = max(_FEWEST_DESCRIBED, int(_SHARE_DESCRIBED * len(data)))
        most = max(usual // 2 if sparing else usual, classes)
        rows = paired.sampled(data, len(data) if thorough else most, run, "described")
        return cls(rows, len(data))

    @property
    def whole(self) -> bool:
        return len(self.rows) == self.total

    @property
    def among(self) -> Mapping[str, int]:
        """The condition that limits a measure to these rows."""
        return {} if self.whole else {"described": 1}

    @property
    def weight(self) -> str | None:
        """The column that undoes sampling classes equally, for a share of all images."""
        return None if self.whole else "stands_for"

    def notes(self, what: str) -> list[str]:
        sample = f"{len(self.rows):,} of the {self.total:,} images"
        return [] if self.whole else [f"{what} on {sample}; --thorough takes them all."]

    def added(
        self,
        table: Table,
        title: str,
        model: Classifier,
        data: ImageSet,
        run: Run,
        edits: paired.Edits,
    ) -> Table:
        """Adds the edits' outcomes to `table`, which has a row for each image of `data`."""
        part = data if self.whole else data.select(self.rows)
        with run.progress.task(title, len(part) * len(edits)):
            found = paired.columns(run.evaluate(model, part, edits))
        if self.whole:
            return table.with_columns(**found)
        spread = paired.not_run(found, self.total)
        for name, values in found.items():
            spread[name][self.rows] = values
        labels = table["label"]
        weights = np.bincount(labels)[labels] / np.bincount(labels[self.rows])[labels]
        taken = np.isin(np.arange(self.total), self.rows)
        return table.with_columns(**spread, described=taken, stands_for=weights)


def rule_with_wide_margin(above: Mapping[str, float], takes: Literal["all", "any"] = "all") -> Rule:
    """A rule whose equivalence margin is 2.5 times its largest tolerance."""
    return Rule(above=dict(above), takes=takes, clear_below=2.5 * max(above.values()))


def rule_with_margin(
    probe: Any, usual: float, measures: Iterable[str], takes: Literal["all", "any"] = "all"
) -> Rule:
    """The rule for a probe's `tolerance` and `margin` settings.

    The margin defaults to `usual`, unless the user has changed the tolerance.
    """
    default = usual if probe.tolerance == type(probe).tolerance else None
    margin = default if probe.margin is None else probe.margin
    return Rule(above=dict.fromkeys(measures, probe.tolerance), takes=takes, clear_below=margin)
