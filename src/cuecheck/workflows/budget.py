"""Fitting an audit into a given time: fewer images first, then fewer probes."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.text import counted, duration
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import scramble
from cuecheck.models.classifier import Classifier
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.workflows.preflight import passes

_PLANNED_SHARE = 0.85  # the rest is for start-up, statistics and the report
_EDIT_SECONDS = 1e-7  # to decode and edit a pixel, which is most of a small model's time
_ENOUGH_A_CLASS, _ENOUGH = 30, 500  # below both, a probe is given up before any more images
_FEWEST = 50

Workloads = Callable[[ImageSet], Mapping[str, Cost]]


@dataclass(frozen=True)
class Fitted:
    data: ImageSet
    dropped: Mapping[str, str]  # why, for each probe
    warnings: list[str]


class Budget:
    def __init__(self, minutes: float, model: Classifier, data: ImageSet, run: Run) -> None:
        self.minutes, self.total = minutes, len(data)
        self.seed, self.pace = run.seed_for("budget"), _pace(model, run)
        self.passes = _PLANNED_SHARE * 60 * minutes / self.pace

    def worth_reading(self, data: ImageSet) -> ImageSet:
        """No more than could go through the model twice, so that the rest is never decoded."""
        return self._sample(data, max(int(self.passes / 2), _FEWEST))

    def fit(self, data: ImageSet, workloads: Workloads, asked: set[str]) -> Fitted:
        """Probes that were `asked` for by name are never dropped."""
        enough = min(len(data), _ENOUGH, _ENOUGH_A_CLASS * len(np.unique(data.table["label"])))
        dropped: dict[str, str] = {}

        def costs(count: int) -> dict[str, float]:
            found = workloads(self._sample(data, count))
            return {name: passes(cost) for name, cost in found.items() if name not in dropped}

        whole = costs(enough)
        needed = duration(self._seconds(enough + sum(whole.values())))
        for name in sorted(whole.keys() - asked, key=lambda name: (-whole[name], name)):
            kept = [cost for other, cost in whole.items() if other not in dropped]
            if enough + sum(kept) > self.passes and len(kept) > 1:
                dropped[name] = (
                    f"It does not fit --budget {self.minutes:g}. With every probe, "
                    f"{counted(enough, 'image')} would take about {needed}."
                )
        for count in _ladder(len(data), enough):
            if (cost := count + sum(costs(count).values())) <= self.passes:
                sample = self._sample(data, count)
                return Fitted(sample, dropped, self._warnings(len(sample), dropped))
        raise InputError(
            f"--budget {self.minutes:g} is too short: {listing(costs(count)) or 'accuracy'} on "
            f"{counted(count, 'image')} would take about {duration(self._seconds(cost))}. "
            "Raise it, or ask for fewer probes."
        )

    def _seconds(self, cost: float) -> float:
        return cost * self.pace / _PLANNED_SHARE

    def _sample(self, data: ImageSet, count: int) -> ImageSet:
        """The same share of every class, so that accuracy stays what it was."""
        if count >= len(data):
            return data
        labels = data.table["label"]
        order = np.lexsort((scramble(data.table["id"], self.seed), labels))
        turn = np.arange(len(data)) - np.searchsorted(labels[order], labels[order])
        share = (turn + 0.5) / np.bincount(labels)[labels[order]]
        ties = scramble(labels[order], self.seed)
        return data.select(np.sort(order[np.lexsort((ties, share))[:count]]))

    def _warnings(self, used: int, dropped: Mapping[str, str]) -> list[str]:
        cuts = [f"left out {listing(dropped)}"] if dropped else []
        if used < self.total:
            cuts.append(f"took a random {used:,} of the {self.total:,} images")
        whole = f"To fit --budget {self.minutes:g}, this audit {', and '.join(cuts)}."
        return [whole] if cuts else []


def _ladder(most: int, enough: int) -> list[int]:
    """In coarse steps, so that a slightly different pace seldom gives another sample."""
    steps = int(3 * math.log2(max(most / _FEWEST, 1)))
    return sorted({enough, *(round(most / 2 ** (n / 3)) for n in range(steps + 1))}, reverse=True)


def _pace(model: Classifier, run: Run) -> float:
    """Seconds an image. It is cached, so that repeating a command repeats its plan."""

    def measure() -> Arrays:
        images = torch.full((run.team.size * run.batch_size(model.spec), 3, *model.spec.shape), 0.5)
        paces = []
        for _ in range(5):
            began = time.perf_counter()
            run.logits(model, images).cpu()
            paces.append((time.perf_counter() - began) / len(images))
        return {"pace": np.median(paces, keepdims=True)}

    timed = run.remember(model, ("pace", run.team.size, run.batch_size(model.spec)), measure)
    return float(timed["pace"][0]) + _EDIT_SECONDS * math.prod(model.spec.shape) / run.team.size
