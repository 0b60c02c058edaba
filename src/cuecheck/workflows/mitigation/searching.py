"""Searching a model for shortcuts in the training and validation images, and never the test's."""

from collections.abc import Iterator, Sequence

import numpy as np

from cuecheck.data.imageset import ImageSet
from cuecheck.data.joining import JoinedImages
from cuecheck.data.splitting import balanced_sample
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing.probe import Found
from cuecheck.training.findings import Findings, Lead
from cuecheck.training.repair import repairs_in
from cuecheck.workflows.audit import Examination, examine
from cuecheck.workflows.mitigation.retest import pull, retest, shift
from cuecheck.workflows.request import Request

_A_CLASS, _FEWEST, _MOST = 100, 400, 3000  # training images that are searched
_ENOUGH = 40  # validation images of each class, for a search of their own
_PROBABLE_SHIFT, _PROBABLE_PULL = 0.1, 0.15


class Searcher:
    """Searches the validation images if they are enough, and a sample of the training images.

    Too few validation images for a search of their own join the training images.
    """

    def __init__(self, train: ImageSet, val: ImageSet | None, run: Run) -> None:
        self._run, classes = run, len(np.unique(train.table["label"]))
        most = min(max(_A_CLASS * classes, _FEWEST), _MOST)
        rows = balanced_sample(train.table, np.arange(len(train)), most, run.seed_for("search"))
        self._earlier: dict[int, Sequence[Found]] = {}  # the first search's shortcuts, by image set
        self._val, self._train = None, train.select(np.sort(rows))
        if val is not None and len(val) >= _ENOUGH * classes:
            self._val = val
        elif val is not None and val.class_names == train.class_names:
            self._train = JoinedImages(self._train, val)

    def sets(self, first: bool) -> list[ImageSet]:
        """A model that was trained here needs only the validation images, if they are enough."""
        return [self._train] if self._val is None else [self._val, *[self._train] * first]

    def __call__(self, model: Classifier, request: Request, first: bool) -> Findings:
        sets = self.sets(first)
        done = [examine(model, d, request, self._run, self._earlier.get(id(d), ())) for d in sets]
        if first:
            self._earlier = {id(d): one.shortcuts for d, one in zip(sets, done, strict=True)}
        leads = [lead for one in done for lead in self._leads(one, first)]
        return Findings([one.record for one in done], leads, sum(map(len, sets)))

    def _leads(self, done: Examination, first: bool) -> Iterator[Lead]:
        """Only a first search takes up a cue that is not shown to be used, or not in the data."""
        audit, named = done.record, {found.key for found in done.shortcuts}
        symptoms = {name for shortcut in audit.shortcuts for name in shortcut.symptoms}
        faint = [f for f in done.causes if f.cause.faint and f.key not in named]
        for repair in repairs_in(audit):
            own = [f for f in (*done.shortcuts, *faint) if f.probe == repair.probe]
            aimed = [(found, target) for found in own if (target := repair.target(found, audit))]
            for found, target in aimed:
                probable = found.cause.verdict == "relies" or (
                    first and self._is_probably_used(found, done.bound.model)
                )
                if probable or not found.cause.faint:
                    yield Lead(repair.probe, target, audit, found, probable)
            told = repair.probe in symptoms or any(f.cause.verdict == "relies" for f, _ in aimed)
            if not told and (first or audit.results[repair.probe].in_data):
                yield from (Lead(repair.probe, n, audit, None, True) for n in repair.faults(audit))

    def _is_probably_used(self, found: Found, model: Classifier) -> bool:
        """A model is so sure of its training images that few answers flip, so scores count too."""
        if found.cause.equaliser is None or found.cause.mixed:  # which moves sound models too
            return False
        table = retest(found, model, self._run)
        moved, drawn = shift(table).low or 0, pull(table).value or 0
        return moved > _PROBABLE_SHIFT or (drawn > _PROBABLE_PULL and moved > 0)
