"""Fitting an audit into a given time, by taking fewer images. No probe is ever left out."""

import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.text import counted, duration
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import scramble, turns
from cuecheck.edits.matching import detail
from cuecheck.engine.identity import spread
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.binding import bind
from cuecheck.results.record import Cost
from cuecheck.workflows.preflight import passes

_PLANNED_SHARE = 0.85  # the rest is for start-up, statistics and the report
_TIMINGS = 3
_ENOUGH_A_CLASS = 30
_FEWEST = 50

Workloads = Callable[[ImageSet], Mapping[str, Cost]]


class Budget:
    """Turns `--budget` into a number of forward passes, at the model's measured speed."""

    def __init__(self, minutes: float, model: Classifier, data: ImageSet, run: Run) -> None:
        self.flag, self.seed = f"--budget {minutes:g}", run.seed_for("budget")
        self.sizes = np.bincount(data.table["label"])
        # The images may settle the model's size, or its classes.
        few, _ = check_images(
            self._sample(data, _FEWEST), run.skip_unreadable, run.cache, run.progress, run.world
        )
        model = bind(model, few, only_present_classes=False).model
        run.try_on(model, few)
        self.pace = pace_of(model, few, run)
        self.passes = _PLANNED_SHARE * 60 * minutes / self.pace
        # No more than could go through the model twice, so that the rest is never decoded.
        self.worth_reading = self._sample(data, max(int(self.passes / 2), _FEWEST))

    def fit(self, data: ImageSet, workloads: Workloads) -> tuple[ImageSet, list[str]]:
        """Returns the largest sample that fits and that every probe can run on, with warnings."""
        every, costs = workloads(data), {}
        for count in _ladder(len(data)):
            sample = self._sample(data, count)
            try:
                planned = every if sample is data else workloads(sample)
            except InputError:  # too few for a probe that was asked for
                break
            if every.keys() - planned.keys():
                break
            costs[count] = count + sum(passes(c) + c.seconds / self.pace for c in planned.values())
            if costs[count] <= self.passes:
                whole = sample is data and len(self.worth_reading) == self.sizes.sum()
                return sample, [] if whole else self._warnings(sample)
        least = min(costs, key=costs.__getitem__)
        seconds = costs[least] * self.pace / _PLANNED_SHARE
        raise InputError(
            f"{self.flag} is too short: {listing(sorted(every), 12) or 'accuracy'} on "
            f"{counted(least, 'image')} would take about {duration(seconds)}. "
            "Raise it, or name fewer probes with --probe."
        )

    def _sample(self, data: ImageSet, count: int) -> ImageSet:
        """Takes the same share of every class, with a floor that keeps rare ones testable."""
        if count >= len(data):
            return data
        labels, turn = data.table["label"], turns(data.table, np.arange(len(data)), self.seed)
        floor = np.clip(count // (2 * np.count_nonzero(self.sizes)), 1, _ENOUGH_A_CLASS)
        place = np.where(turn < floor, turn - floor, (turn + 0.5) / self.sizes[labels])
        return data.select(np.sort(np.lexsort((scramble(labels, self.seed), place))[:count]))

    def _warnings(self, sample: ImageSet) -> list[str]:
        taken, more = np.bincount(sample.table["label"], minlength=len(self.sizes)), ""
        if absent := int(np.count_nonzero(self.sizes) - np.count_nonzero(taken)):
            more = f" That leaves {counted(absent, 'class')} with none."
        elif (taken > self.sizes * len(sample) / self.sizes.sum() + 1).any():
            more = " Rare classes got more than their share, so go by balanced accuracy."
        took = f"took a random {len(sample):,} of the {self.sizes.sum():,} images"
        return [f"To fit {self.flag}, this audit {took}.{more}"]


def _ladder(most: int) -> list[int]:
    """Lists sample sizes in coarse steps, so that a slightly other pace seldom changes one."""
    steps = int(3 * math.log2(max(most / _FEWEST, 1)))
    return [round(most / 2 ** (n / 3)) for n in range(steps + 1)]


def pace_of(model: Classifier, data: ImageSet, run: Run) -> float:
    """Measures the seconds that an image of `data` takes to be decoded, edited and scored.

    It is cached, so a repeat gets the same plan.
    """
    count = run.world.size * run.batch_size(model.spec)
    few = data.without_masks().select(spread(len(data), count))

    def measure() -> Arrays:
        began = time.perf_counter()
        images = run.images(few, model.spec)
        decoding, paces = (time.perf_counter() - began) / len(few) / run.world.size, []
        images = images[np.arange(count) % len(few)]
        for _ in range(_TIMINGS):
            began = time.perf_counter()
            detail(images[:: run.world.size])  # which takes as long as a typical edit
            run.logits(model, images).cpu()
            paces.append((time.perf_counter() - began) / count)
        # A GPU's images are decoded while it works.
        combined = sum if run.device.type == "cpu" else max
        return {"pace": np.array(combined([decoding, float(np.median(paces))]))}

    return float(run.remember(model, ("pace", count, few), measure)["pace"])
