"""The one service that executes: passes over images, their division, and the cache."""

import dataclasses
import math
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import joined
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ATTRIBUTE, ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import Edit, identity, seeds_from
from cuecheck.engine import bf16, loading, tuning
from cuecheck.engine import identity as identifying
from cuecheck.engine.cache import Cache, code_fingerprint, default_folder
from cuecheck.engine.engine import Encoded, Engine, NotFiniteError, outcomes
from cuecheck.engine.features import ViewEncoder, Views, values_per_image
from cuecheck.engine.gathering import Gathered
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.resuming import COST, LoopCheckpoints, PartialResults, Spent
from cuecheck.models.classifier import Classifier

__all__ = ["NotFiniteError", "Run", "Views"]

_BLOCK_PIXELS = 224 * 224 * 128  # the most of a pass that one cache entry holds
_MOST_HELD = 64
_TRIAL_IMAGES = 16

Made = TypeVar("Made")
Work = Callable[[Index, Batch], Arrays]
Subject = Classifier | InputSpec  # what a cached result depends on
Pieces = Callable[[Sequence[range]], Generator[Arrays]]


class Run(Engine):
    """Runs models over images. Each process has one, and all make the same calls in order."""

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
        keep_patches: bool = False,
    ) -> None:
        """Without `keep_pixels`, no result that holds pixels reaches the cache's folder.

        `keep_patches` still lets in a helper model's patch features, which tell nearly as much.
        """
        super().__init__(device, precision, batch_size, quiet, world or ProcessGroup())
        self.seed = seed
        self.skip_unreadable = skip_unreadable
        folder = default_folder() if cache is True else cache or None
        self.cache = Cache(folder, self.progress.warn, keep_pixels)
        self.keeps_patches = keep_patches or self.cache.takes_pixels
        self.scoring_precision = self.precision  # training keeps to `precision`
        self._tries_bf16 = precision == "auto" and self.device.type == "cpu"
        self._trial_data: ImageSet | None = None
        self._held: dict[str, Any] = {}
        self._checked: set[str] = set()  # results that this run has computed, or found to hold

    def try_on(self, model: Classifier, data: ImageSet) -> None:
        """Settle the run's precision on the user's model and images. Only the first call counts.

        Every model that is scored in a lower precision is then checked on those images.
        """
        if self._trial_data is not None:
            return
        self._trial_data = data.without_masks().select(identifying.spread(len(data), _TRIAL_IMAGES))
        if self._tries_bf16 and all(self.world.each("bf16", lambda: bf16.is_worth_trying(model))):
            images = self._trial_images(model)
            if self.world.lead("bf16", lambda: bf16.is_better(model, images, self.cache)):
                self.scoring_precision = "bf16"

    def _tuned(self, model: Classifier, images: Tensor | None) -> tuning.Tuned:
        if self.scoring_precision != self.precision and bf16.is_worth_trying(model):
            return tuning.tune(model, self._trial_images(model), self.device, bf16.AUTOCAST)
        if images is None and self.precision != "fp32":
            images = self._trial_images(model)
        return super()._tuned(model, images)

    def _trial_images(self, model: Classifier) -> Tensor:
        if data := self._trial_data:
            with suppress(InputError):  # tensors of another size than this model's
                return data.load(range(len(data)), model.spec).images
        return model.fixed_input()

    def hold(self, key: object, make: Callable[[], Made]) -> Made:
        """Return `make()`, and keep it in memory for the next audit of the same images.

        It is for small results that are pictures, which the cache must not hold. Processes may
        hold different ones, so `make` must not wait for the others.
        """
        if (name := fingerprint(key)) not in self._held:
            if len(self._held) == _MOST_HELD:
                del self._held[next(iter(self._held))]
            self._held[name] = make()
        made: Made = self._held[name]
        return made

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
        """A seeded generator on the CPU, so that every device makes the same draws."""
        return torch.Generator().manual_seed(self.seed_for(*purpose))

    def batches(self, data: ImageSet, spec: InputSpec) -> Iterator[tuple[Index, Batch]]:
        """Yield each image once, in order and on the device, with the rows that it came from."""
        return self._loaded(data, spec, chunks(np.arange(len(data)), self.batch_size(spec)))

    def _loaded(
        self, data: ImageSet, spec: InputSpec, parts: Sequence[Index]
    ) -> Iterator[tuple[Index, Batch]]:
        return zip(parts, loading.batches(data, spec, parts, self.device), strict=True)

    def images(self, data: ImageSet, spec: InputSpec) -> Tensor:
        """Load all the images of a small set at once."""
        return torch.cat([batch.images for _, batch in self.batches(data, spec)])

    def map(self, model: Subject, data: ImageSet, work: Work, key: object) -> Arrays:
        """Join `work(rows, batch)` over one pass. `key` names all else that it depends on.

        If `work` runs no model, give an `InputSpec` as `model`, and all models share the result.
        Processes take whole batches, so `work` sees the same ones however many there are.
        """

        def pieces(spans: Sequence[range]) -> Generator[Arrays]:
            for rows, batch in self._loaded(data, _spec_of(model), [np.array(s) for s in spans]):
                yield work(rows, batch)

        size, block = self._piece_and_block(_spec_of(model))
        key = key, data.fingerprint()
        return self.in_pieces(model, key, len(data), pieces, size=size, block=block)

    def _piece_and_block(self, spec: InputSpec) -> tuple[int, int]:
        """How many images make a piece of a pass, and the most that one cache entry holds."""
        size, block = self.batch_size(spec), max(_BLOCK_PIXELS // math.prod(spec.shape), 1)
        # No batch crosses the end of a block, and one whose size was given must keep it.
        return size, -(-block // size) * size if self._batch_size else block

    def in_pieces(
        self,
        model: Subject,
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
                if not (found and still_hold) or name in self._checked or still_hold(found):
                    return found, missing, costs
            assert isinstance(model, Classifier), "only a model can change unseen"
            self.invalidate(model)
            store = PartialResults(self.cache, self._names(model, key)[0], self.costs, count, block)
            return {}, store.recalled(size)[1], []

        found, missing, costs = self.world.lead((topic, count, size), recall)
        for cost in costs:
            self.costs.credit(cost)
        store.restart_clock()
        fresh = Gathered()
        with closing(pieces(missing[self.world.rank :: self.world.size])) as own:
            try:
                results = self.shared(topic, len(missing), lambda _: next(own))
                for span, result in zip(missing, results, strict=True):
                    # Copied, since a view would keep its tensor.
                    fresh.add(span, arrays := {name: a.copy() for name, a in result.items()})
                    if self.world.rank == 0 and self._may_keep(model, arrays):
                        store.add(span, arrays)
            finally:
                store.save()
        self._checked.add(name)
        found |= fresh.by_start()
        return joined([found[start] for start in sorted(found)])

    def _may_keep(self, model: Subject, arrays: Arrays) -> bool:
        """Whether these may be cached. A number for every pixel is taken for the picture."""
        pixels = values_per_image(_spec_of(model))
        return self.cache.takes_pixels or all(a[:1].size != pixels for a in arrays.values())

    def predict(self, model: Classifier, data: ImageSet, edit: Edit | None = None) -> Arrays:
        """Give each image's `prediction`, its `confidence`, and the `score` of the true class.

        A model with two outputs adds the `margin` between their logits, and a cue may ask for the
        probability of a class that it watches. The pass over unedited images is made once, and
        costs later callers nothing.
        """
        if edit:
            return self.evaluate(model, data, {"edited": edit})["edited"]
        clean, key = self.prepared(model).clean, data.fingerprint()
        if key not in clean:
            clean[key] = self.evaluate(model, data, {"clean": None})["clean"]
        return dict(clean[key])

    def evaluate(
        self,
        model: Classifier,
        data: ImageSet,
        views: Views,
        *,
        among: Sequence[int] | None = None,
        keep_logits: bool = False,
    ) -> dict[str, Arrays]:
        """Give `predict`'s columns for each view of the images, which is an edit or None.

        Each image is decoded once, and small batches are filled across views. Cached outcomes are
        not computed again, nor are the features that any head on the same backbone has left.
        `among` limits the answers to those outputs, and `keep_logits` adds the column `logits`.
        """
        encoder, watched = ViewEncoder(self, model, data, views), self.prepared(model).watched
        size, block = self._piece_and_block(model.spec)

        def columns(rows: Index, encoded: Mapping[str, Encoded]) -> Arrays:
            labels = torch.from_numpy(data.table["label"][rows]).to(self.device)
            found: Arrays = {}
            for name, (logits, _, _) in encoded.items():
                own = outcomes(logits, labels, among, watched)
                own |= {"logits": logits.cpu().numpy()} if keep_logits else {}
                found |= {f"{field} {name}": values for field, values in own.items()}
            return found

        def pieces(spans: Sequence[range]) -> Generator[Arrays]:
            parts = [np.array(span) for span in spans]
            separates = self.separates(model)  # any other model has only its outcomes cached
            passed = encoder.cached(parts, spare=True) if separates else encoder.fresh(parts)
            with closing(passed):
                yield from map(columns, parts, passed)

        def still_hold(found: dict[int, Arrays]) -> bool:
            counts = {start: len(next(iter(found[start].values()))) for start in sorted(found)}
            rows = np.concatenate([start + np.arange(count) for start, count in counts.items()])
            recalled = joined([found[start] for start in counts])
            places = identifying.checked_rows(len(rows), few=any(views.values()))
            parts = chunks(rows[places], size)
            try:
                fresh = joined(list(map(columns, parts, encoder.fresh(parts))))
            except Exception:  # the fresh pass will say why
                return False
            kept = {column: recalled[column][places] for column in fresh}
            return identifying.agree(fresh, kept, self.prepared(model).tolerance)

        attributes = [data.table[name] for name in data.table if name.startswith(ATTRIBUTE)]
        key = "evaluate", self.identities(views), among, watched, keep_logits, data, attributes
        found = self.in_pieces(
            model, key, len(data), pieces, size=size, block=block, still_hold=still_hold
        )
        results: dict[str, Arrays] = {name: {} for name in views}
        for column, values in found.items():
            field, _, name = column.partition(" ")
            results[name][field] = values
        return results

    def features(
        self, model: Classifier, data: ImageSet, views: Views, seed: int | None = None
    ) -> Arrays:
        """For each view, what the head is given if the run `separates` it, or else the outputs.

        They share the cache with `evaluate`. `seed` replaces the one that the edits usually get.
        """
        parts = chunks(np.arange(len(data)), self.batch_size(model.spec))
        _, topic = self._names(model, ("features", data, self.identities(views), seed))
        self.world.each(topic, lambda: None)  # all have now saved what they last computed
        own = parts[self.world.rank :: self.world.size]
        with closing(ViewEncoder(self, model, data, views, seed).cached(own)) as passed:

            def piece(_: int) -> Arrays:
                return {n: one.features.cpu().numpy().copy() for n, one in next(passed).items()}

            gathered = Gathered()
            for number, arrays in enumerate(self.shared(topic, len(parts), piece)):
                gathered.add(range(number, number + 1), arrays)
        found = joined(list(gathered.by_start().values()))
        if not all(np.isfinite(values).all() for values in found.values()):
            raise NotFiniteError("The model's last layer is not given features of every image.")
        return found

    def edited(self, batch: Batch, edit: Edit | None, seed: int | None = None) -> Batch:
        """`batch` under `edit`. Edits of one cue share seeds, so that a control draws alike."""
        if edit is None:
            return batch
        seed = self.seed_for("edit", edit.cue) if seed is None else seed
        with self.world.alone():  # what it has kept from earlier batches differs between processes
            return edit(batch, seeds_from(batch.ids.numpy(), seed))

    def identities(self, views: Views) -> object:
        """For a cache key: all that settles what `edited` does. Unedited images need no seed."""
        return [(name, edit and (identity(edit), self.seed)) for name, edit in views.items()]

    def remember(self, model: Subject, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """Return `compute()`, or its cached result for this model and key, at its first cost."""
        return self.remember_steps(model, key, lambda _: compute())

    def remember_steps(
        self, model: Subject, key: object, compute: Callable[[LoopCheckpoints], Arrays]
    ) -> Arrays:
        """`remember` for a long loop, which saves checkpoints and resumes from them."""
        name, topic = self._names(model, key)
        if (known := self.world.lead(topic, lambda: self.cache.get(name))) is not None:
            self.costs.credit(known.pop(COST))
            return known
        start = self.costs.reading()
        checkpoints = LoopCheckpoints(self.cache, name, self.costs, self.world)
        arrays = compute(checkpoints)

        def saved() -> Arrays:
            self.cache.put(name, {**arrays, COST: self.costs.reading() - start})
            checkpoints.drop()
            return arrays

        return self.world.lead(topic, saved)

    def _names(self, model: Subject, key: object) -> tuple[str, str]:
        """A result's key in this process's cache, and the topic by which all processes know it."""
        key = fingerprint(code_fingerprint(), key)
        if isinstance(model, InputSpec):
            key = fingerprint(dataclasses.asdict(model), key)
            return fingerprint(key, self.device.type, str(torch.__version__)), key
        prepared = self.prepared(model)
        name = fingerprint(prepared.identity.whole, self.generation(model), key)
        return name, prepared.weights + key

    def generation(self, model: Classifier) -> str:
        """The name of the entries that still hold. All heads on a backbone share it."""
        prepared = self.prepared(model)
        if prepared.generation is None:
            noted = self.cache.get(fingerprint(prepared.identity.backbone, "generation"))
            prepared.generation = str(noted["name"]) if noted else ""
        return prepared.generation

    def invalidate(self, model: Classifier) -> None:
        """The model has changed unseen, so no run may use its entries or its backbone's again."""
        backbone, name = self.prepared(model).identity.backbone, uuid.uuid4().hex
        for prepared in (*self._prepared.values(), *self._recent.values()):
            if prepared.identity.backbone == backbone:
                prepared.generation = name
        self.cache.put(fingerprint(backbone, "generation"), {"name": np.array(name)})
        self.progress.say(
            f"{model.source} no longer gives its cached answers, so they are dropped."
        )


def _spec_of(subject: Subject) -> InputSpec:
    return subject if isinstance(subject, InputSpec) else subject.spec
