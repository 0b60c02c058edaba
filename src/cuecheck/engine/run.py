"""The one service that executes: passes over images, their division, and the cache."""

import math
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import joined
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import Edit, identity, seeds_from
from cuecheck.engine import identity as identifying
from cuecheck.engine import loading
from cuecheck.engine.cache import Cache, code_fingerprint, default_folder
from cuecheck.engine.engine import Engine, NotFiniteError, outcomes
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.resuming import COST, LoopCheckpoints, PartialResults, Spent
from cuecheck.models.classifier import Classifier

__all__ = ["NotFiniteError", "Run"]

_BLOCK_PIXELS = 224 * 224 * 128  # the most of a pass that one cache entry holds
_CHECKED_CLEAN, _CHECKED_EDITED = 32, 8  # recalled images that are scored again
_TOLERANCE = {"exact": 1e-3, "rough": 5e-2}  # in a probability

Work = Callable[[Index, Batch], Arrays]
Pieces = Callable[[Sequence[range]], Generator[Arrays]]


class Run(Engine):
    """With several processes, each has one, and all must make the same calls in the same order."""

    def __init__(
        self,
        *,
        seed: int = 0,
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
        cache: bool | Path = True,
        quiet: bool = False,
        skip_unreadable: bool = False,
        world: ProcessGroup | None = None,
        keep_pixels: bool = True,
    ) -> None:
        """Without `keep_pixels`, no result that holds pixels reaches the cache's folder."""
        super().__init__(device, precision, batch_size, quiet, world or ProcessGroup())
        self.seed = seed
        self.skip_unreadable = skip_unreadable
        folder = default_folder() if cache is True else cache or None
        self.cache = Cache(folder, self.progress.warn, keep_pixels)

    @contextmanager
    def skipping_unreadable(self, skip: bool = True) -> Iterator[None]:
        before, self.skip_unreadable = self.skip_unreadable, skip or self.skip_unreadable
        try:
            yield
        finally:
            self.skip_unreadable = before

    def seed_for(self, *purpose: object) -> int:
        return derive_seed(self.seed, *purpose)

    def generator(self, *purpose: object) -> torch.Generator:
        """Draws happen on the CPU, so that every device makes the same ones."""
        return torch.Generator().manual_seed(self.seed_for(*purpose))

    def batches(self, data: ImageSet, spec: InputSpec) -> Iterator[tuple[Index, Batch]]:
        """Each image once, in order, on the device, with the rows that it came from."""
        return self._loaded(data, spec, chunks(np.arange(len(data)), self.batch_size(spec)))

    def _loaded(
        self, data: ImageSet, spec: InputSpec, parts: Sequence[Index]
    ) -> Iterator[tuple[Index, Batch]]:
        loaded = loading.in_order(
            lambda rows: data.load(rows, spec), parts, ahead=self.device.type != "cpu"
        )
        for rows, batch in zip(parts, loaded, strict=True):
            yield rows, batch.to(self.device)

    def images(self, data: ImageSet, spec: InputSpec) -> Tensor:
        """All of a small set at once."""
        return torch.cat([batch.images for _, batch in self.batches(data, spec)])

    def map(self, model: Classifier, data: ImageSet, work: Work, key: object) -> Arrays:
        """Join `work(rows, batch)` over one pass. `key` names all else that it depends on.

        Processes take whole batches, so `work` sees the same ones however many there are.
        """
        return self._mapped(model, data, work, key, checked=0)

    def _mapped(
        self, model: Classifier, data: ImageSet, work: Work, key: object, checked: int
    ) -> Arrays:
        """Up to `checked` recalled rows of outcomes are compared with fresh ones."""

        def pieces(spans: Sequence[range]) -> Generator[Arrays]:
            parts = [np.arange(span.start, span.stop) for span in spans]
            for rows, batch in self._loaded(data, model.spec, parts):
                yield work(rows, batch)

        def still_hold(found: dict[int, Arrays]) -> bool:
            counts = {start: len(next(iter(found[start].values()))) for start in sorted(found)}
            rows = np.concatenate([start + np.arange(count) for start, count in counts.items()])
            recalled = joined([found[start] for start in counts])
            exact = self.device.type == "cpu" and self.precision == "fp32"
            for places in chunks(identifying.spread(len(rows), checked), size):
                try:
                    fresh = work(rows[places], data.load(rows[places], model.spec).to(self.device))
                except Exception:  # the fresh pass will say why
                    return False
                kept = {column: recalled[column][places] for column in fresh}
                if not identifying.agree(fresh, kept, _TOLERANCE["exact" if exact else "rough"]):
                    return False
            return True

        block = max(_BLOCK_PIXELS // (model.spec.shape[0] * model.spec.shape[1]), 1)
        key, size = (key, data.fingerprint()), self.batch_size(model.spec)
        if self._batch_size:  # no batch crosses the end of a block
            block = -(-block // size) * size
        check = still_hold if checked else None
        return self.in_pieces(
            model, key, len(data), pieces, size=size, block=block, still_hold=check
        )

    def in_pieces(
        self,
        model: Classifier,
        key: object,
        count: int,
        pieces: Pieces,
        *,
        size: int,
        block: int,
        still_hold: Callable[[dict[int, Arrays]], bool] | None = None,
    ) -> Arrays:
        """Join results for places 0 to `count - 1`: shared among processes, and saved as they come.

        `pieces` yields a result for each span that it is given, of up to `size` places. No span
        or cache entry crosses a multiple of `block`. Recalled results that fail `still_hold` are
        dropped, with all else that is cached for the model.
        """
        name, topic = self._names(model, key)
        store = PartialResults(self.cache, name, self.costs, count, block)

        def recall() -> tuple[dict[int, Arrays], list[range], list[Spent]]:
            nonlocal store
            found, missing = store.recalled(size)
            costs = [arrays.pop(COST) for arrays in found.values()]
            with self.costs.unbilled():
                if not (found and still_hold) or still_hold(found):
                    return found, missing, costs
            self._disown(model)
            store = PartialResults(self.cache, self._names(model, key)[0], self.costs, count, block)
            return {}, store.recalled(size)[1], []

        found, missing, costs = self.world.lead((topic, count, size), recall)
        for cost in costs:
            self.costs.credit(cost)
        store.restart_clock()
        with closing(pieces(missing[self.world.rank :: self.world.size])) as own:
            try:
                results = self.shared(topic, len(missing), lambda _: next(own))
                for span, result in zip(missing, results, strict=True):
                    # A small tensor that stayed would pin the heap where a whole batch had lain.
                    found[span.start] = arrays = {name: a.copy() for name, a in result.items()}
                    if self.world.rank == 0 and self._may_keep(model, arrays):
                        store.add(span, arrays)
            finally:
                store.save()
        return joined([found[start] for start in sorted(found)])

    def _may_keep(self, model: Classifier, arrays: Arrays) -> bool:
        """A number for every pixel is taken for the picture, as a linear model's features are."""
        pixels = math.prod(model.spec.shape) * (1 if model.grey else 3)
        return self.cache.takes_pixels or all(a[:1].size != pixels for a in arrays.values())

    def predict(self, model: Classifier, data: ImageSet, edit: Edit | None = None) -> Arrays:
        """Each image's `prediction`, its `confidence`, and the `score` of the true class.

        A model with two outputs adds the `margin` between their logits, and an ImageNet model the
        probability of `carton`. The pass over unedited images is made once, and costs later
        callers nothing.
        """
        if edit:
            return self.evaluate(model, data, {"edited": edit})["edited"]
        self.prepare(model)
        clean, key = self._prepared[model].clean, data.fingerprint()
        if key not in clean:
            clean[key] = self.evaluate(model, data, {"clean": None})["clean"]
        return dict(clean[key])

    def evaluate(
        self,
        model: Classifier,
        data: ImageSet,
        edits: Mapping[str, Edit | None],
        *,
        among: Sequence[int] | None = None,
    ) -> dict[str, Arrays]:
        """`predict` under each edit, with every image decoded once.

        `among` limits the answers to those outputs.
        """

        self.prepare(model)
        carton = self._prepared[model].carton

        def work(rows: Index, batch: Batch) -> Arrays:
            found = {}
            for name, edit in edits.items():
                logits = self.logits(model, self.edited(batch, edit).images)
                for field, values in outcomes(logits, batch.labels, among, carton).items():
                    found[f"{field} {name}"] = values
            return found

        key = "predict", self.identities(edits), among, carton
        results: dict[str, Arrays] = {name: {} for name in edits}
        checked = _CHECKED_EDITED if any(edits.values()) else _CHECKED_CLEAN
        for column, values in self._mapped(model, data, work, key, checked).items():
            field, _, name = column.partition(" ")
            results[name][field] = values
        return results

    def edited(self, batch: Batch, edit: Edit | None) -> Batch:
        """Edits of one cue share their seeds, so that an edit and its control draw alike."""
        if edit is None:
            return batch
        with self.world.alone():  # what it has kept from earlier batches differs between processes
            return edit(batch, seeds_from(batch.ids.numpy(), self.seed_for("edit", edit.cue)))

    def identities(self, edits: Mapping[str, Edit | None]) -> object:
        """For a cache key: all that settles what `edited` does. Unedited images need no seed."""
        return [(name, edit and (identity(edit), self.seed)) for name, edit in edits.items()]

    def remember(self, model: Classifier, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """`compute()`, or what it gave before for this model and key, along with its cost."""
        return self.remember_steps(model, key, lambda _: compute())

    def remember_steps(
        self, model: Classifier, key: object, compute: Callable[[LoopCheckpoints], Arrays]
    ) -> Arrays:
        """`remember` for a long loop, which saves checkpoints and resumes from them."""
        name, topic = self._names(model, key)
        if (known := self.world.lead(topic, lambda: self.cache.get(name))) is not None:
            self.costs.credit(known.pop(COST))
            return known
        start, checkpoints = (
            self.costs.reading(),
            LoopCheckpoints(self.cache, name, self.costs, self.world),
        )
        arrays = compute(checkpoints)

        def saved() -> Arrays:
            self.cache.put(name, {**arrays, COST: self.costs.reading() - start})
            checkpoints.drop()
            return arrays

        return self.world.lead(topic, saved)

    def _names(self, model: Classifier, key: object) -> tuple[str, str]:
        """In this process's cache, and among processes."""
        self.prepare(model)
        prepared, key = self._prepared[model], fingerprint(code_fingerprint(), key)
        if prepared.generation is None:
            noted = self.cache.get(fingerprint(prepared.identity, "generation"))
            prepared.generation = str(noted["name"]) if noted else ""
        return fingerprint(prepared.identity, prepared.generation, key), prepared.weights + key

    def _disown(self, model: Classifier) -> None:
        """The model has changed unseen, so none of its entries is used again, by any run."""
        prepared = self._prepared[model]
        prepared.generation = name = uuid.uuid4().hex
        self.cache.put(fingerprint(prepared.identity, "generation"), {"name": np.array(name)})
        self.progress.say(
            f"{model.source} no longer gives its cached answers, so they are dropped."
        )
