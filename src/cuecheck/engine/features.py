"""Passes that reuse a backbone's features, which are cached by backbone, edit and image."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import joined
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import Edit, identity, is_self_contained
from cuecheck.engine import loading, resuming
from cuecheck.engine.cache import Cache, code_fingerprint
from cuecheck.engine.engine import Encoded, NotFiniteError
from cuecheck.engine.identity import checked_rows
from cuecheck.models.classifier import Classifier

if TYPE_CHECKING:
    from cuecheck.engine.run import Run

Views = Mapping[str, Edit | None]  # None stands for the unedited images

_SHARD_BYTES = 2**20
_SHARDS_IN_MEMORY = 16
_ABSENT = -1
_FEWEST_PIXELS = 64  # that make a picture


class Recalled(NamedTuple):
    """The features that the cache held for some of the rows that were asked for."""

    places: Index  # among those rows
    features: NDArray[np.float32]
    seconds: float  # that they first took


class FeatureStore:
    """The features of one backbone under one edit, for the images whose fingerprints are `keys`.

    They are written in shards. Each has a small index beside it, whose key starts with `name`, so
    runs and processes add shards without ever rewriting each other's. Shards that are only `spare`
    are written while the cache has room for such.
    """

    def __init__(self, cache: Cache, name: str, keys: NDArray[np.bytes_], spare: bool) -> None:
        self._cache, self._name, self._keys, self._spare = cache, name, keys, spare
        self._read = functools.lru_cache(_SHARDS_IN_MEMORY)(cache.get)
        self._unsaved: list[Arrays] = []
        self._unsaved_bytes, self._saved_at = 0, time.perf_counter()
        self.written: list[str] = []
        self.shards: list[str] = []  # those that hold any of these images

        distinct, of_row = np.unique(keys, return_inverse=True)
        shard, place = np.full((2, len(distinct)), _ABSENT)
        for index_key in cache.keys(f"{name}-"):
            if index := cache.get(index_key):
                found = np.searchsorted(distinct, index["keys"]).clip(max=len(distinct) - 1)
                if len(wanted := np.flatnonzero(distinct[found] == index["keys"])):
                    shard[found[wanted]], place[found[wanted]] = len(self.shards), wanted
                    self.shards.append(index_key.partition("-")[2])
        self._shard, self._place = shard[of_row], place[of_row]

    def holds(self, rows: Index) -> bool:
        return bool((self._shard[rows] != _ABSENT).all())

    def rows_outside(self, shards: set[str]) -> Index:
        """The rows whose features are held, but not in any of `shards`."""
        others = [number for number, shard in enumerate(self.shards) if shard not in shards]
        return np.flatnonzero(np.isin(self._shard, others))

    def recall(self, rows: Index) -> Recalled | None:
        parts = []
        for number in sorted({*self._shard[rows].tolist()} - {_ABSENT}):
            if shard := self._read(self.shards[number]):
                places = np.flatnonzero(self._shard[rows] == number)
                within = self._place[rows[places]]
                parts.append({"places": places, **{n: held[within] for n, held in shard.items()}})
            else:  # pushed out, or damaged
                self._cache.drop(f"{self._name}-{self.shards[number]}")
        if not parts:
            return None
        found = joined(parts)
        return Recalled(found["places"], found["features"], float(found["seconds"].sum()))

    def add(self, rows: Index, features: NDArray[np.float32], seconds_each: float) -> None:
        if not len(rows) or (self._spare and not self._cache.reserve_spare(features.nbytes)):
            return
        seconds = np.full(len(rows), seconds_each, np.float32)
        self._unsaved.append({"keys": self._keys[rows], "features": features, "seconds": seconds})
        self._unsaved_bytes += features.nbytes
        due = time.perf_counter() - self._saved_at > resuming.SAVE_SECONDS
        if due or self._unsaved_bytes >= _SHARD_BYTES:
            self.save()

    def save(self) -> None:
        unsaved, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
        if unsaved:
            shard = joined(unsaved)
            index = {"keys": shard.pop("keys")}
            self._cache.put(key := fingerprint(self._name, index), shard, compress=False)
            self._cache.put(f"{self._name}-{key}", index, compress=False)
            self.written.append(key)
            self._saved_at = time.perf_counter()


@dataclass(frozen=True)
class ViewEncoder:
    """Runs a model on several views of a set's images, within one process."""

    run: Run
    model: Classifier
    data: ImageSet
    views: Views
    seed: int | None = None  # in place of the one that each edit usually gets

    def fresh(self, parts: Sequence[Index]) -> Generator[dict[str, Encoded]]:
        """Yield every view of each part of the rows, without the cache."""
        return self._encoded(self.views, parts, {})

    def cached(self, parts: Sequence[Index], spare: bool = False) -> Generator[dict[str, Encoded]]:
        """As `fresh`, but the backbone runs only on what is not cached, and caches that."""
        with self.run.costs.unbilled():
            stores = self._stores(spare)
            if not all(self._still_holds(name, store) for name, store in stores.items()):
                self.run.invalidate(self.model)
                stores = self._stores(spare)
        try:
            yield from self._encoded(self.views, parts, stores)
        finally:
            prepared = self.run.prepared(self.model)
            for store in stores.values():
                store.save()
                prepared.trusted.update(store.written)
                prepared.of_this_run.update(store.written)

    def _stores(self, spare: bool) -> dict[str, FeatureStore]:
        """A store for each view whose features may be cached."""
        run, data = self.run, self.data
        if not run.cache.takes_pixels and self._is_pictorial():
            return {}
        backbone = run.prepared(self.model).identity.backbone, run.generation(self.model)

        @functools.cache
        def keys(with_masks: bool) -> NDArray[np.bytes_]:
            return (data if with_masks else data.without_masks()).row_fingerprints()

        def store(edit: Edit | None) -> FeatureStore:
            view = edit and (identity(edit), run.seed, self.seed)
            name = fingerprint(code_fingerprint(), backbone, view)
            return FeatureStore(run.cache, name, keys(bool(edit) or data.is_edited), spare)

        return {name: store(edit) for name, edit in self.views.items() if is_self_contained(edit)}

    def _is_pictorial(self) -> bool:
        """Whether the features show the image: they are nearly as many, or each sees one place."""
        prepared = self.run.prepared(self.model)
        if prepared.pictorial is None:
            _, other, image, _ = self.model.fixed_input()
            marked = image.clone()
            marked[:, : image.shape[1] // 4, : image.shape[2] // 4].neg_().add_(1)
            encoded = self.run.encode(self.model, torch.stack([image, marked, other]))
            usual, near, far = encoded.features
            varying = (usual != 0) & ~usual.isclose(far)
            local = int((varying & usual.isclose(near)).sum()) > int(varying.sum()) / 2
            many = len(usual) > values_per_image(self.model.spec) / 4
            prepared.pictorial = many or (local and len(usual) >= _FEWEST_PIXELS)
        return prepared.pictorial

    def _still_holds(self, name: str, store: FeatureStore) -> bool:
        """Whether a sample of the features that other models left is what this one gives."""
        prepared, edit = self.run.prepared(self.model), self.views[name]
        trusted = prepared.trusted
        # Within one run no code has changed, so the unedited images vouch for a second head.
        vouched = trusted and (edit or self.data.is_edited)
        doubted = store.rows_outside(trusted | prepared.of_this_run if vouched else trusted)
        recent = not len(store.rows_outside(trusted | prepared.of_this_run))
        rows = doubted[checked_rows(len(doubted), few=bool(edit) or recent)]
        if not (recalled := store.recall(rows)):
            return True
        parts = chunks(rows[recalled.places], self.run.batch_size(self.model.spec))
        try:
            fresh = [part[name] for part in self._encoded({name: edit}, parts, {})]
        except Exception:  # the fresh pass will say why
            return False
        if len(rows) < len(doubted):  # a smaller pass would be too small a sample
            trusted.update(store.shards)
        features = torch.cat([one.features for one in fresh]).cpu().numpy()
        allowed = prepared.tolerance * np.abs(features).max(1, keepdims=True)
        separable = all(one.separable.all() for one in fresh)
        return separable and bool((np.abs(features - recalled.features) <= allowed).all())

    def _encoded(
        self, views: Views, parts: Sequence[Index], stores: Mapping[str, FeatureStore]
    ) -> Generator[dict[str, Encoded]]:
        run, spec = self.run, self.model.spec

        held = [all(n in stores and stores[n].holds(rows) for n in views) for rows in parts]
        unheld = [rows for rows, whole in zip(parts, held, strict=True) if not whole]
        loaded = loading.batches(self.data, spec, unheld, run.device)
        for rows, whole in zip(parts, held, strict=True):
            began, batch = time.perf_counter(), None if whole else next(loaded)
            recalled = {name: one for name in stores if (one := stores[name].recall(rows))}
            lacking = {name: np.arange(len(rows)) for name in views}
            lacking |= {n: np.delete(lacking[n], one.places) for n, one in recalled.items()}
            wanted = {name: places for name, places in lacking.items() if len(places)}
            fresh: dict[str, Encoded] = {}
            if wanted:
                batch = batch or self.data.load(rows, spec).to(run.device)
                shown = (
                    run.edited(
                        batch.select(places) if n in recalled else batch, views[n], self.seed
                    )
                    for n, places in wanted.items()
                )
                fresh = dict(zip(wanted, self._in_full_batches(shown), strict=True))
            seconds = (time.perf_counter() - began) / max(sum(map(len, wanted.values())), 1)
            for name, store in stores.items():
                if new := fresh.get(name):
                    kept, features = new.separable.cpu().numpy(), new.features.cpu().numpy()
                    store.add(rows[lacking[name][kept]], features[kept], seconds)
                fresh[name] = self._merged(new, lacking[name], recalled.get(name))
            yield {name: fresh[name] for name in views}

    def _in_full_batches(self, batches: Iterable[Batch]) -> Iterator[Encoded]:
        """Encode each batch, joining those that are small enough to go through together."""
        waiting: list[Tensor] = []

        def flushed() -> Iterator[Encoded]:
            images = torch.cat(waiting) if len(waiting) > 1 else waiting[0]
            sizes = [len(part) for part in waiting]
            waiting.clear()
            return map(
                Encoded, *(all_.split(sizes) for all_ in self.run.encode(self.model, images))
            )

        for batch in batches:
            if waiting and waiting[0].shape[1:] != batch.images.shape[1:]:
                yield from flushed()
            waiting.append(batch.images)
            room = self.run.prepared(self.model).batch_size - sum(map(len, waiting))
            if room < len(batch.images):
                yield from flushed()
        if waiting:
            yield from flushed()

    @torch.inference_mode()
    def _merged(self, fresh: Encoded | None, places: Index, recalled: Recalled | None) -> Encoded:
        """Put the fresh rows, which belong at `places`, among the recalled ones.

        The head is run on all of them together, since its last digits depend on its batch, and
        must not depend on what was cached.
        """
        run, parts = self.run, [fresh.features] if fresh else []
        order = np.concatenate([places, recalled.places]) if recalled else places
        if recalled:
            run.costs.credit(np.array([recalled.seconds, len(recalled.places), 0]))
            parts.append(torch.from_numpy(recalled.features).to(run.device))
        features = torch.cat(parts)[np.argsort(order)]
        logits = run.head_logits(self.model, features)
        separable = torch.ones(len(logits), dtype=torch.bool, device=run.device)
        if fresh and not fresh.separable.all():
            logits[places], separable[places] = fresh.logits, fresh.separable
        if not logits.isfinite().all():
            raise NotFiniteError("The model's last layer gave NaN or infinite logits.")
        return Encoded(logits, features, separable)


def values_per_image(spec: InputSpec) -> int:
    return math.prod(spec.shape) * (1 if spec.channels == "grey" else 3)
