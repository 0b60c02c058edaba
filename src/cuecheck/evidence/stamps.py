"""Whether the images already hold a stamp that a probe pastes, and which classes it gives away."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence import offers, paired
from cuecheck.evidence.causes import CLASSES, CausalFinding, Cause, Equaliser
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.matching import Field, detail, grain, grown
from cuecheck.models.classifier import Classifier
from cuecheck.results.finding import Finding
from cuecheck.results.record import ProbeResult
from cuecheck.runtime.run import Run

_ALIKE = 0.4  # the likeness, out of 1, that a copy reaches and a natural image seldom does
_TELLING = 0.2  # by how much more of one class than of the others must hold it


def with_causes(
    finding: Finding,
    model: Classifier,
    data: ImageSet,
    run: Run,
    rgba: NDArray[np.float32],
    paste: Intervention,
    what: str,
) -> Finding:
    """A stamp that no class has more than the others is a sensitivity, however much it pulls."""
    layer = torch.from_numpy(rgba)
    look = detail(torch.full_like(layer[:3], 0.5).lerp(layer[:3], layer[3:])[None])[0]
    weight = grown(layer[3] > 0, grain(model.spec.shape))

    def work(rows: Index, batch: Batch) -> Arrays:
        return {"likeness": Field(batch.images).best(look, weight)[0].numpy()}

    likeness = run.map(model, data, work, ("stamp", rgba))["likeness"]
    held, labels, classes = likeness > _ALIKE, data.table["label"], paired.present(data.table)
    sizes, counts = np.bincount(labels), np.bincount(labels, held)
    lead = counts / sizes.clip(1) - (counts.sum() - counts) / (len(data) - sizes).clip(1)
    marked = [
        label
        for label in classes
        if lead[label] > _TELLING
        and offers.above(offers.offer(data.table, likeness, label, len(classes)), 0.5)
    ]

    def causes(result: ProbeResult) -> list[Cause]:
        found = []
        for label in marked:
            judgement, own = result.classes[data.class_names[label]], labels == label
            relies = judgement.verdict == "relies"
            hosts = data.select(~held | ~own)
            found.append(
                Cause(
                    "relies" if relies else "offered",
                    f"Images with {what} are taken for {CLASSES}."
                    if relies
                    else f"Images of {CLASSES} carry {what}, which a model could learn to go by.",
                    [label],
                    evidence=f"It was found in {held[own].mean():.0%} of the images of {CLASSES}, "
                    f"and in {held[~own].mean():.0%} of the others.",
                    pull=judgement.estimates["excess"],
                    equaliser=Equaliser(paste, hosts, "the other images get it too"),
                    holders=data.table["id"][held],
                    breadth=-1,
                )
            )
        return found

    return CausalFinding.of(replace(finding, in_data=marked), causes)
