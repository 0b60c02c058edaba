"""Calling models: device, precision, batching, and division among processes."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.engine import devices, tuning
from cuecheck.engine.devices import ran_out
from cuecheck.engine.identity import identity_of, weights_fingerprint
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.progress import Progress
from cuecheck.engine.resuming import CostCounter, Spent
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import carton_output
from cuecheck.results.record import Cost

Result = TypeVar("Result")


class NotFiniteError(ArithmeticError):
    """The model's scores cannot be ranked."""


@dataclass
class _Prepared:
    tuned: tuning.Tuned
    identity: str
    weights: str  # with the preprocessing: the part that is alike on every machine
    batch_size: int
    carton: int | None
    generation: str | None = None  # of its cache entries, once that has been looked up
    clean: dict[str, Arrays] = dataclasses.field(default_factory=dict)  # by the data's fingerprint


class Engine:
    """The part of `Run` that knows nothing of data sets or the cache."""

    def __init__(
        self, device: str, precision: str, batch_size: int | None, quiet: bool, world: ProcessGroup
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"--batch-size must be 1 or more, not {batch_size}.")
        self.world = world
        place = (world.link.local_rank, world.link.local_size) if world.link else ()
        chosen = devices.pick_device(str(device), *place)
        if world.link and chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        self.precision = devices.pick_precision(precision, chosen)
        self.fabric = devices.make_fabric(chosen, self.precision)
        self.device = self.fabric.device
        self.progress = Progress(quiet or not world.leads)
        self.costs = CostCounter(self.progress)
        self.seconds_in_model = 0.0
        self._batch_size = batch_size
        self._prepared: WeakKeyDictionary[Classifier, _Prepared] = WeakKeyDictionary()

    def prepare(self, model: Classifier, images: Tensor | None = None) -> tuning.Tuned:
        """Tune a copy of `model` and check it on `images`. Later calls on `model` use the copy."""
        if model not in self._prepared:
            autocast = None if self.precision == "fp32" else self.fabric.autocast
            tuned = tuning.tune(
                model, model.fixed_input() if images is None else images, self.device, autocast
            )
            name = fingerprint(
                identity_of(model),
                [tuned.description, self.precision, self.device.type, str(torch.__version__)],
            )
            weights = self.world.link and fingerprint(
                weights_fingerprint(model), dataclasses.asdict(model.spec)
            )
            self._prepared[model] = _Prepared(
                tuned, name, weights or "", self.batch_size(model.spec), carton_output(model)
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

        if self.world.size == 1:
            return self._in_batches(model, images, forward)[0]
        self.prepare(model)
        parts = images.tensor_split(-(-len(images) // self.batch_size(model.spec)))
        topic = "logits", self._prepared[model].weights, len(images)
        found = self.shared(topic, len(parts), lambda n: self.logits(model, parts[n]).cpu())
        return torch.cat(list(found)).to(self.device)

    def traced_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """One batch's logits with their graph, for another library to differentiate."""
        self.costs.spend(len(images), len(images) if images.requires_grad else 0)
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
        self.costs.spend(0, len(images))
        return losses, gradient

    def meter(self) -> AbstractContextManager[Cost]:
        """What the work inside costs, in all processes. Recalled results count at first price."""
        return self.costs.meter()

    def shared(self, topic: object, count: int, work: Callable[[int], Result]) -> Iterator[Result]:
        """`work(0)` to `work(count - 1)` in order. Each is done by one process and paid by all."""

        def metered(number: int) -> tuple[Result, Spent]:
            start = self.costs.reading()
            return work(number), self.costs.reading() - start

        size, rank = self.world.size, self.world.rank
        for number, (result, spent) in enumerate(self.world.shared(topic, count, metered)):
            if number % size != rank:
                self.costs.credit(np.array([0, *spent[1:]]))  # its seconds passed beside ours
            yield result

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
            except Exception as error:
                if count == 1 or not ran_out(error):
                    raise
                prepared.batch_size = count // 2
                if self._batch_size:
                    self.progress.warn(
                        f"Memory ran out at {count} images, so batches now hold {count // 2}, "
                        f"not the {self._batch_size} of --batch-size."
                    )
                continue
            start += count
            self.costs.spend(count, 0)
        self.seconds_in_model += time.perf_counter() - began
        return [torch.cat(column) for column in zip(*parts, strict=True)]


def outcomes(
    logits: Tensor, labels: Tensor, among: Sequence[int] | None = None, carton: int | None = None
) -> Arrays:
    if among is not None:
        barred = torch.ones(logits.shape[1], dtype=torch.bool, device=logits.device)
        barred[list(among)] = False
        logits = logits.masked_fill(barred, -torch.inf)
    chances = logits.softmax(1)
    confidence, prediction = chances.max(1)
    score = chances.gather(1, labels[:, None])[:, 0]
    found = {"prediction": prediction, "confidence": confidence, "score": score}
    if logits.shape[1] == 2:  # probabilities round to 1, and ties would blur AUROC
        found["margin"] = logits[:, 1] - logits[:, 0]
    if carton is not None:
        found["carton"] = chances[:, carton]
    return {name: values.cpu().numpy() for name, values in found.items()}
