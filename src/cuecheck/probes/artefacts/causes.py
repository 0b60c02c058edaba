"""The artefacts that were found, as causes for the audit's one answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence import offers
from cuecheck.evidence.causes import CLASSES, Cause, Equaliser
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.matching import Field
from cuecheck.interventions.transplant import Erase, Transplant
from cuecheck.models.classifier import Classifier
from cuecheck.probes.artefacts.proving import Proof
from cuecheck.probes.artefacts.varying import EraseFound, VaryingMark
from cuecheck.results.record import ProbeResult
from cuecheck.runtime.run import Run

_TELLING = 0.3  # by how much more of its class than of the others a repeated mark is offered
_PLAIN = 0.9  # parts of objects pass a lower bar: the keys of a keyboard, or a vaulter's bar


@dataclass(frozen=True)
class Marks:
    model: Classifier
    data: ImageSet
    run: Run
    exact: Sequence[Proof]  # each class's strongest artefact, of those that the first search found
    varying: Sequence[VaryingMark]

    def causes(self, result: ProbeResult) -> list[Cause]:
        return [*self._exact(result), *self._varying(result)]

    def _exact(self, result: ProbeResult) -> Iterator[Cause]:
        for proof in self.exact:
            label, mark = proof.sample.label, proof.candidate.mark
            judgement = result.classes[self.data.class_names[label]]
            relies, pull = judgement.verdict == "relies", judgement.estimates["excess"]
            if proof.candidate.kind == "apart":
                if relies:
                    words = f"The model recognises {CLASSES} by something beside the object."
                    yield Cause("relies", words, [label], "region", pull=pull)
                continue

            def work(rows: Index, batch: Batch, mark: Any = mark) -> Arrays:
                return {"held": mark.find(Field(batch.images))[0].numpy()}

            held = self.run.map(self.model, self.data, work, ("held", mark.arrays("")))["held"]
            own = self.data.table["label"] == label
            if relies or held[own].mean() - held[~own].mean() > _TELLING:
                cause = self._cause(label, relies, held, Transplant(mark), "the same small mark")
                yield replace(cause, pull=pull, remover=Erase(mark))

    def _varying(self, result: ProbeResult) -> Iterator[Cause]:
        for mark in self.varying:
            judgement = result.classes[self.data.class_names[mark.sample.label]]
            relies = judgement.verdict == "relies"
            held = mark.holders(self.model, self.data, self.run)
            what = "a small mark, such as a ruler, lettering or ink,"
            yield replace(
                self._cause(mark.sample.label, relies, held, mark.paste, what),
                pull=judgement.estimates["excess"],
                remover=EraseFound(mark.detector),
                breadth=2,
                faint=not relies and not offers.above(mark.offer, _PLAIN),
            )

    def _cause(
        self, label: int, relies: bool, held: NDArray[np.bool_], paste: Intervention, what: str
    ) -> Cause:
        own = self.data.table["label"] == label
        return Cause(
            "relies" if relies else "offered",
            f"Images with {what} are taken for {CLASSES}."
            if relies
            else f"Images of {CLASSES} carry {what} that a model could learn to go by.",
            [label],
            "mark",
            f"The mark was found in {held[own].mean():.0%} of the images of {CLASSES}, and in "
            f"{held[~own].mean():.0%} of the others.",
            equaliser=Equaliser(
                paste, self.data.select(~held | ~own), "the other images get the mark too"
            ),
            holders=self.data.table["id"][held],
            breadth=0,
        )
