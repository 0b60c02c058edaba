"""The one service that executes: device, precision, batching, progress, cache and cost."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import joined
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.interventions.base import Intervention, identity, seeds_from
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import carton_output
from cuecheck.results.record import Cost
from cuecheck.runtime import devices, loading, tuning
from cuecheck.runtime.cache import Cache, code_fingerprint, default_folder
from cuecheck.runtime.outcomes import outcomes
from cuecheck.runtime.progress import Progress

_BLOCK_PIXELS = 224 * 224 * 128  # how much of a pass is cached at a time


class NotFiniteError(ArithmeticError):
    """The model's scores cannot be ranked."""


@dataclass
class _Prepared:
    tuned: tuning.Tuned
    identity: str
    batch_size: int
    carton: int | None
    clean: dict[str, Arrays] = dataclasses.field(default_factory=dict)  # by the data's fingerprint


class Run:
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
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"--batch-size must be 1 or more, not {batch_size}.")
        self.seed = seed
        self.skip_unreadable = skip_unreadable
        chosen = devices.pick_device(str(device))
        self.precision = devices.pick_precision(precision, chosen)
        self.fabric = devices.make_fabric(chosen, self.precision)
        self.device = self.fabric.device
        self.progress = Progress(quiet)
        folder = default_folder() if cache is True else cache or None
        self.cache = Cache(folder, self.progress.warn)
        self.seconds_in_model = 0.0
        self._batch_size = batch_size
        self._prepared: WeakKeyDictionary[Classifier, _Prepared] = WeakKeyDictionary()
        self._forward = self._backward = 0
        self._seconds_recalled = 0.0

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

    def prepare(self, model: Classifier, images: Tensor | None = None) -> tuning.Tuned:
        """Tune a copy of `model` and check it on `images`. Later calls on `model` use the copy."""
        if model not in self._prepared:
            autocast = None if self.precision == "fp32" else self.fabric.autocast
            tuned = tuning.tune(
                model, model.fixed_input() if images is None else images, self.device, autocast
            )
            name = fingerprint(
                tuning.weights_fingerprint(model),
                model.behaviour().numpy(),
                dataclasses.asdict(model.spec),
                [tuned.description, self.precision, self.device.type, str(torch.__version__)],
            )
            self._prepared[model] = _Prepared(
                tuned, name, self.batch_size(model.spec), carton_output(model)
            )
        return self._prepared[model].tuned

    def batch_size(self, spec: InputSpec) -> int:
        """On a CPU, few enough images for their activations to stay in its cache."""
        pixels = spec.shape[0] * spec.shape[1]
        if self.device.type == "cpu":
            return self._batch_size or max(50 * 32 * 32 // pixels, 8)
        return self._batch_size or min(max(128 * 224 * 224 // pixels, 1), 2048)

    def logits(self, model: Classifier, images: Tensor) -> Tensor:
        """[N, classes] for any number of images."""

        def forward(tuned: tuning.Tuned, part: Tensor, _: slice) -> tuple[Tensor, ...]:
            with torch.inference_mode():
                return (self._call(tuned, part),)

        return self._in_batches(model, images, forward)[0]

    def traced_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """One batch's logits with their graph, for another library to differentiate."""
        self._spend(len(images), len(images) if images.requires_grad else 0)
        return self._call(self.prepare(model), images)

    def gradient(
        self, model: Classifier, images: Tensor, loss: Callable[[Tensor, slice], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each image's loss, and its gradient in the pixels. `loss(logits, rows)` is [rows]."""

        def backward(tuned: tuning.Tuned, part: Tensor, rows: slice) -> tuple[Tensor, ...]:
            part = part.detach().requires_grad_()
            with torch.enable_grad():
                logits = self._call(tuned, part)
                losses = loss(logits, rows)
                (slopes,) = torch.autograd.grad(losses.sum(), logits)
            # A saturated loss would underflow on its way back, so it travels at unit size.
            size = slopes.abs().amax(1).clamp_min(1e-30)
            (gradient,) = torch.autograd.grad(logits, part, slopes / size[:, None])
            return losses.detach(), gradient * size[:, None, None, None]

        losses, gradient = self._in_batches(model, images, backward)
        self._spend(0, len(images))
        return losses, gradient

    def batches(self, data: ImageSet, spec: InputSpec) -> Iterator[tuple[Index, Batch]]:
        """Each image once, in order, on the device, with the rows that it came from."""
        size = self.batch_size(spec)
        parts = chunks(np.arange(len(data)), size)
        loaded = loading.in_order(
            lambda rows: data.load(rows, spec), parts, ahead=self.device.type != "cpu"
        )
        for rows, batch in zip(parts, loaded, strict=True):
            yield rows, batch.to(self.device)

    def images(self, data: ImageSet, spec: InputSpec) -> Tensor:
        """All of a small set at once."""
        return torch.cat([batch.images for _, batch in self.batches(data, spec)])

    def map(
        self,
        model: Classifier,
        data: ImageSet,
        work: Callable[[Index, Batch], Arrays],
        key: object,
    ) -> Arrays:
        """Join `work(rows, batch)` over one pass. `key` names all else that it depends on."""
        size = max(_BLOCK_PIXELS // (model.spec.shape[0] * model.spec.shape[1]), 1)
        whole = fingerprint(key, data.fingerprint())

        def block(start: int) -> Arrays:
            part = data.select(np.arange(start, min(start + size, len(data))))
            return self.remember(
                model,
                (whole, start, size),
                lambda: joined([work(r + start, b) for r, b in self.batches(part, model.spec)]),
            )

        return joined([block(start) for start in range(0, len(data), size)])

    def predict(
        self, model: Classifier, data: ImageSet, edit: Intervention | None = None
    ) -> Arrays:
        """Each image's `prediction`, its `confidence`, and the `score` of the true class.

        A model with two outputs adds the `margin` between their logits, and an ImageNet model the
        probability of `carton`. The pass over unedited images is made once, and costs later
        callers nothing.
        """
        if edit:
            return self.predict_each(model, data, {"edited": edit})["edited"]
        self.prepare(model)
        clean, key = self._prepared[model].clean, data.fingerprint()
        if key not in clean:
            clean[key] = self.predict_each(model, data, {"clean": None})["clean"]
        return dict(clean[key])

    def predict_each(
        self,
        model: Classifier,
        data: ImageSet,
        edits: Mapping[str, Intervention | None],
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
        for column, values in self.map(model, data, work, key).items():
            field, _, name = column.partition(" ")
            results[name][field] = values
        return results

    def edited(self, batch: Batch, edit: Intervention | None) -> Batch:
        """Edits of one cue share their seeds, so that an edit and its control draw alike."""
        if edit is None:
            return batch
        return edit(batch, seeds_from(batch.ids.numpy(), self.seed_for("edit", edit.cue)))

    def identities(self, edits: Mapping[str, Intervention | None]) -> object:
        """For a cache key: all that settles what `edited` does. Unedited images need no seed."""
        return [(name, edit and (identity(edit), self.seed)) for name, edit in edits.items()]

    def remember(self, model: Classifier, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """`compute()`, or what it gave before for this model and key, along with its cost."""
        self.prepare(model)
        name = fingerprint(code_fingerprint(), self._prepared[model].identity, key)
        arrays = self.cache.get(name)
        if arrays is not None:
            seconds, forward, backward = arrays.pop("_cost")
            self._seconds_recalled += float(seconds)
            self._spend(int(forward), int(backward))
            return arrays
        with self.meter() as cost:
            arrays = compute()
        spent = np.array([cost.seconds, cost.forward_images, cost.backward_images])
        self.cache.put(name, {**arrays, "_cost": spent})
        return arrays

    @contextmanager
    def meter(self) -> Iterator[Cost]:
        """What the work inside costs, counting recalled results at their first price."""
        cost = Cost()
        start = time.perf_counter() + self._seconds_recalled
        forward, backward = self._forward, self._backward
        try:
            yield cost
        finally:
            cost.seconds = round(time.perf_counter() + self._seconds_recalled - start, 3)
            cost.forward_images = self._forward - forward
            cost.backward_images = self._backward - backward

    def _spend(self, forward: int, backward: int) -> None:
        self._forward += forward
        self._backward += backward
        self.progress.advance(forward + backward)

    def _call(self, tuned: tuning.Tuned, images: Tensor) -> Tensor:
        with self.fabric.autocast() if tuned.mixed else nullcontext():
            logits: Tensor = tuned.model(images.contiguous(memory_format=tuned.layout))
        if not logits.isfinite().all():
            mend = "Try --precision fp32." if tuned.mixed else "Filtered images can leave [0, 1]."
            raise NotFiniteError(f"The model gave NaN or infinite logits. {mend}")
        return logits

    def _in_batches(
        self,
        model: Classifier,
        images: Tensor,
        work: Callable[[tuning.Tuned, Tensor, slice], tuple[Tensor, ...]],
    ) -> list[Tensor]:
        self.prepare(model)
        prepared, began = self._prepared[model], time.perf_counter()
        images = images.to(self.device)
        parts, start = [], 0
        while start < len(images):
            left = len(images) - start
            count = -(-left // -(-left // prepared.batch_size))  # even batches, no stub
            rows = slice(start, start + count)
            try:
                parts.append(work(prepared.tuned, images[rows], rows))
            except torch.OutOfMemoryError:
                if count == 1:
                    raise
                prepared.batch_size = count // 2
                continue
            start += count
            self._spend(count, 0)
        self.seconds_in_model += time.perf_counter() - began
        return [torch.cat(column) for column in zip(*parts, strict=True)]
