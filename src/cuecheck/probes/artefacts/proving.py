"""Pasting a candidate on held-out images of other classes, and removing it from its own."""

from dataclasses import dataclass, replace

import numpy as np

from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence import effort, paired
from cuecheck.interventions.transplant import Erase, Transplant
from cuecheck.models.classifier import Classifier
from cuecheck.probes.artefacts.sampling import Sample
from cuecheck.probes.artefacts.searching import Candidate
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Measure
from cuecheck.stats.rules import Rule

FIRST_HOSTS, GLANCE = 64, 16

_DONORS = 8
_CONDITIONS = ("edited", "control", "removed")

MEASURES: dict[str, Measure] = {
    "pull": paired.pull("clean", "edited"),
    "control_pull": paired.pull("clean", "control"),
    "excess": paired.pull("control", "edited"),
    "recall_lost": paired.gap("clean", "removed", {"own": 1}),
    **paired.recalls(("clean", "removed")),
}


@dataclass(frozen=True)
class Proof:
    sample: Sample
    candidate: Candidate
    table: Table

    @property
    def artefact(self) -> bool:
        return self.candidate.artefact

    @property
    def excess(self) -> float:
        return MEASURES["excess"].estimate(self.table).value or 0.0


def edits_of(
    model: Classifier, data: ImageSet, sample: Sample, candidate: Candidate
) -> paired.Edits:
    donors = data.load(sample.strangers[:_DONORS], model.spec).images.numpy()
    return {"edited": Transplant(candidate.mark), "control": Transplant(candidate.mark, donors)}


def prove(
    model: Classifier,
    data: ImageSet,
    run: Run,
    clean: Table,
    sample: Sample,
    candidate: Candidate,
    rule: Rule,
    level: float,
    thorough: bool,
) -> Proof:
    """An artefact gets ever more hosts, until a level far stricter than `level` settles it.

    Any other region is only measured. Unless
    `thorough`, one that pulls less than the tolerance at a glance gets no more hosts.
    """

    def outcomes(rows: Index, edits: paired.Edits) -> Table:
        found = run.predict_each(model, data.select(rows), edits)
        answers = {name: outcome["prediction"] for name, outcome in found.items()}
        return unedited(clean, rows, sample.label).with_columns(**answers)

    edits, strict = edits_of(model, data, sample, candidate), effort.early(level)
    # What does not repeat has no copies, so each image loses its best match.
    mark = candidate.mark if candidate.exactness else replace(candidate.mark, threshold=-1)
    table = outcomes(sample.held_own, {"removed": Erase(mark)})
    waiting, looks = sample.held_others, FIRST_HOSTS * 4 ** np.arange(4)
    if not (thorough or candidate.artefact):
        table = Table(joined([table, outcomes(waiting[:GLANCE], edits)]))
        if (glance := Proof(sample, candidate, table)).excess <= rule.above["excess"]:
            return glance
        waiting, looks = waiting[GLANCE:], looks - GLANCE
    for hosts in np.split(waiting, looks):
        if len(hosts):
            table = Table(joined([table, outcomes(hosts, edits)]))
        verdict = rule.verdict({"excess": MEASURES["excess"].estimate(table, strict)})
        if verdict != "inconclusive" or not candidate.artefact:
            break
    return Proof(sample, candidate, table)


def unedited(clean: Table, rows: Index, label: int) -> Table:
    """The rows of a class that has no artefact, so that nothing is pasted or removed."""
    known = {name: clean[name][rows] for name in ("id", "label", "unit", "clean")}
    same = dict.fromkeys(_CONDITIONS, known["clean"])
    return Table(
        {**known, **same, "target": np.full(len(rows), label), "own": known["label"] == label}
    )
