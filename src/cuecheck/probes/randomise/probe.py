"""The randomisation test of Shah et al., "The Pitfalls of Simplicity Bias" (2020)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.table import joined
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.npz import Vectors
from cuecheck.data.splitting import Index, chunks
from cuecheck.evidence.pictures import examples
from cuecheck.interventions.swap import Donors
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.probes.randomise import regions
from cuecheck.probes.randomise.regions import TakeRegion
from cuecheck.probes.randomise.shuffles import CLEAN, Shuffles
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.rules import Rule

_MOST_OF_THE_OBJECT = 0.75
_ROWS_AT_ONCE = 8192


@register("randomise", revision=1)
@dataclass(frozen=True)
class Randomise(Planned):
    """Shuffles a region or a set of features between examples, and then everything else instead.

    The labels stay where they are, so a shuffled part no longer says anything about the class. The
    model relies on the region alone if shuffling the region costs accuracy, while shuffling
    everything else costs almost none.
    """

    specialised: ClassVar[bool] = True  # an audit that names no region does not mention it

    region: Annotated[
        str,
        Field(
            description="A mask's NAME; top, bottom, left or right; or a box x0,y0,x1,y1. "
            "For vectors, a set (default: simple) or coordinates, as in 0,3-5."
        ),
    ] = ""
    permutations: Annotated[int, Field(ge=1, le=50, description="Shuffles to average.")] = 5
    tolerance: Annotated[
        float,
        Field(
            ge=0, lt=1, description="How much more the region's shuffle must cost than the rest's."
        ),
    ] = 0.03
    kept: Annotated[
        float,
        Field(
            gt=0, lt=1, description="The share of accuracy that must survive the rest's shuffle."
        ),
    ] = 0.95

    @property
    def _rule(self) -> Rule:
        return Rule(above={"excess": self.tolerance, "kept": self.kept})

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if not self.region.strip():
            raise UnmetNeedError(f"It needs a region. {regions.how_to_name(data)}")
        name, masked = regions.with_region(data, self.region, model.spec, run)
        shuffles = Shuffles.drawn(masked.data.table, data.source, self.permutations, run)
        rule, notes = None, list(masked.notes)
        if regions.share_of_object(masked.data, name, model.spec, run) < _MOST_OF_THE_OBJECT:
            rule = self._rule
        else:
            notes.append("The region holds the object, which is no shortcut. It is only measured.")
        return Job(
            replace(self, region=name),
            Cost(forward_images=(1 + len(shuffles.donors)) * len(masked.data)),
            partial(_on_images, model, masked.data, run, name, shuffles, rule, masked.doubts),
            inputs={f"masks:{name}": masked.data.fingerprint()},
            notes=notes,
        )

    def plan_vectors(
        self,
        logits: Callable[[NDArray[np.float32]], Tensor],
        data: Vectors,
        class_names: Sequence[str],
        run: Run,
    ) -> Job:
        name = self.region.strip() or "simple"
        coordinates = data.coordinates(name)
        if len(coordinates) == data.rows.shape[1]:
            raise InputError(
                f"randomise.region={name} is every coordinate of {data.source}. Leave some out."
            )
        shuffles = Shuffles.drawn(data.table, data.source, self.permutations, run)

        def work(rows: Index) -> Arrays:
            found = shuffles.answers(CLEAN, logits(data.rows[rows]))
            for key, donors in shuffles.donors.items():
                found |= shuffles.answers(key, logits(data.mixed(rows, donors[rows], coordinates)))
            return found

        def measure() -> Finding:
            found = joined([work(rows) for rows in chunks(data.table["id"], _ROWS_AT_ONCE)])
            finding = shuffles.finding(found, name, self._rule, class_names)
            return replace(
                finding, details={**finding.details, "coordinates": coordinates.tolist()}
            )

        cost = Cost(forward_images=(1 + len(shuffles.donors)) * len(data.rows))
        return Job(replace(self, region=name), cost, measure)


def _on_images(
    model: Classifier,
    data: ImageSet,
    run: Run,
    name: str,
    shuffles: Shuffles,
    rule: Rule | None,
    doubts: Sequence[str],
) -> Finding:
    edits: dict[str, TakeRegion | None] = {CLEAN: None}
    for key, rows in shuffles.donors.items():
        edits[key] = TakeRegion(name, Donors(data, model.spec, data.table["id"], rows))

    def work(rows: Index, batch: Batch) -> Arrays:
        found: Arrays = {}
        for key, edit in edits.items():
            found |= shuffles.answers(key, run.logits(model, run.edited(batch, edit).images))
        return found

    with run.progress.task(f"Shuffling {name}", len(edits) * len(data)):
        found = run.map(model, data, work, ("randomise", run.identities(edits), shuffles.scored))

    def lent_out(key: str) -> TakeRegion:
        hosts = Donors(data, model.spec, data.table["id"], np.argsort(shuffles.donors[key]))
        return TakeRegion(name, hosts, reversed=True)

    shown = {
        CLEAN: None,
        "control": lent_out("same 0"),
        "region": edits["any 0"],
        "rest": lent_out("any 0"),
    }
    finding = shuffles.finding(found, name, rule, data.class_names)
    doubts = [*doubts, *finding.doubts]
    return replace(finding, exhibits=examples(model, data, run, shown, 4), doubts=doubts)
