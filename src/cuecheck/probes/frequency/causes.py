"""Which classes' frequencies are a pattern of their own, and not just their coarse shapes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence.causes import CLASSES, Cause, Equaliser, flagged
from cuecheck.interventions.spectrum import KeepFrequencies, complement
from cuecheck.probes.frequency import outcomes
from cuecheck.results.record import ProbeResult

_BLUR_KEEPS = 0.5  # of a core's separation; beyond that, a blurred copy explains the core


def patterned(table: Table) -> list[int]:
    """The classes whose core does far better than a low-pass filter of the same size."""
    core, blur = (outcomes.rates(column, "")["j"] for column in ("core", "low_pass_core"))
    return [
        label
        for label, rows in table.split("target").items()
        if (blur.estimate(rows).value or 0) < _BLUR_KEEPS * (core.estimate(rows).value or 0)
    ]


def causes(data: ImageSet, cores: Mapping[int, Tensor], result: ProbeResult) -> list[Cause]:
    """One for all the flagged classes of those in `cores`."""
    if not (labels := [label for label in flagged(result, data) if label in cores]):
        return []
    kept = complement(torch.stack([cores[label] for label in labels]).any(0))
    found = result.classes[data.class_names[labels[0]]].estimates
    return [
        Cause(
            "relies",
            f"The model recognises {CLASSES} by a pattern of stripes or grain.",
            labels,
            evidence="A few spatial frequencies are enough for the model to give that answer, and "
            "without them it misses most of the class.",
            pull=found["core_j"],
            equaliser=Equaliser(
                KeepFrequencies(kept.numpy()), data, "that pattern is filtered out"
            ),
        )
    ]
