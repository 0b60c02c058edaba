"""A brief search for every class, and the full ones only for classes that it leaves suspect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cuecheck.interventions.spectrum import complement
from cuecheck.learned.frequency.task import Found, SearchTask
from cuecheck.probes.frequency import outcomes
from cuecheck.probes.frequency.outcomes import Filter
from cuecheck.probes.frequency.searching import Search, core_searches, mask_searches
from cuecheck.probes.frequency.settings import FrequencySettings

OTHER_IMAGES = 20  # behind the FPRs of a class that is not suspect

_CORE_STEPS, _MASK_STEPS = 8, 4
_LENIENCE = 0.7  # of each bar, since a longer search may find a better core


@dataclass(frozen=True)
class Screen:
    settings: FrequencySettings
    task: SearchTask

    def cores(self) -> Search:
        brief = core_searches(replace(self.settings, steps=self._steps(_CORE_STEPS)), self.task)[0]
        return replace(brief, title="Screening for cores")

    def masks(self, classes: Sequence[int]) -> Search:
        settings = replace(self.settings, steps=self._steps(_MASK_STEPS))
        brief = mask_searches(settings, self.task.only(classes))[0]
        return replace(brief, title="Searching briefly for masks")

    def _steps(self, most: int) -> int:
        """Up to 64 px a full search takes four times the steps, and so does a brief one."""
        assert self.settings.steps
        return min(max(most, most * self.settings.steps // 40), self.settings.steps)

    def suspects(self, cores: Tensor) -> list[int]:
        """Judged on the search images, which flatter a core, so that held-out ones stay unseen."""
        task = self.task
        kept = self._recall(task.classes, cores)
        enough = kept >= _LENIENCE * self.settings.tolerance
        if not (classes := [c for c, ok in zip(task.classes, enough.tolist(), strict=True) if ok]):
            return []
        whole = self._recall(classes, torch.ones_like(cores[enough]))
        lost = whole - self._recall(classes, complement(cores[enough]))
        needed = lost >= _LENIENCE * outcomes.RECALL_LOST * whole
        return [c for c, suspect in zip(classes, needed.tolist(), strict=True) if suspect]

    def _recall(self, classes: Sequence[int], masks: Tensor) -> Tensor:
        task = self.task.only(classes)
        table = outcomes.pairings(task, task.data, dict.fromkeys(classes, 0))
        table = outcomes.predict_filtered(task, task.data, table, {"seen": Filter(masks)})
        return outcomes.class_rates(table, "seen", classes)


def merged(task: SearchTask, *parts: tuple[Sequence[int], Found]) -> Found:
    """In the task's class order, later parts winning. What was not searched is empty, or NaN."""
    first, steps = parts[0][1], max(found.curve.shape[1] for _, found in parts)
    stages = first.stages.new_zeros(len(first.stages), len(task.classes), *task.grid.shape)
    curve = torch.full((len(task.classes), steps), torch.nan)
    for classes, found in parts:
        places = np.searchsorted(task.classes, classes).tolist()
        stages[:, places], curve[places] = found.stages, torch.nan
        curve[places, : found.curve.shape[1]] = found.curve
    return Found(stages, curve)
