"""Calling models: device, precision, batching, and division among processes."""

import dataclasses
import pkgutil
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.engine import devices, tuning
from cuecheck.engine.devices import ran_out
from cuecheck.engine.heap import Heap
from cuecheck.engine.identity import Identity, identity_of, weights_fingerprint
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.progress import Progress
from cuecheck.engine.resuming import CostCounter, Spent
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import cues
from cuecheck.results.record import Cost

Result = TypeVar("Result")

_RECENT = 2  # tuned copies that outlive their models


class NotFiniteError(ArithmeticError):
    """The model's scores cannot be ranked."""


@dataclass
class Prepared:
    """What a run knows of one model."""

    tuned: tuning.Tuned
    head: nn.Module | None  # the tuned copy's, if it can be run apart from the backbone
    identity: Identity  # with the tuning, the precision and the device
    weights: str  # with the preprocessing: the part that is alike on every machine
    batch_size: int
    tolerance: float  # between a recalled result and a fresh one
    watched: Mapping[str, int]  # the outputs whose probabilities the cues want recorded
    of_this_run: set[str]  # shards of features that any head on its backbone has written in it
    generation: str | None = None  # of its cache entries, once that has been looked up
    pictorial: bool | None = None  # whether its features show the image, once that is known
    trusted: set[str] = field(default_factory=set)  # shards of features: its own, or checked
    clean: dict[str, Arrays] = field(default_factory=dict)  # by the data's fingerprint


class Encoded(NamedTuple):
    """A row for each image. A model with no separable head has its logits for features."""

    logits: Tensor
    features: Tensor
    separable: Tensor  # whether the head, given these features, gives these logits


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
        self._batch_size, self._heap = batch_size, Heap()
        self._prepared: WeakKeyDictionary[Classifier, Prepared] = WeakKeyDictionary()
        self._recent: dict[Hashable, Prepared] = {}  # oldest first, and alike in every process
        self._written: dict[str, set[str]] = {}  # by backbone

    def prepare(self, model: Classifier, images: Tensor | None = None) -> tuning.Tuned:
        """Tune a copy of `model` and check it on `images`. Later calls on `model` use the copy.

        Each audit makes its own variant of a model, so equal variants share one copy.
        """
        if model not in self._prepared:
            watched, weights = _watched_outputs(model), weights_fingerprint(model)
            key = model.module, weights, model.wrapping(), *watched.items()
            known = self._recent.pop(key, None) if images is None else None
            self._recent[key] = self._prepared[model] = known or self._prepared_afresh(
                model, images, watched, weights
            )
            self._recent = dict(list(self._recent.items())[-_RECENT:])
        return self._prepared[model].tuned

    def _prepared_afresh(
        self, model: Classifier, images: Tensor | None, watched: Mapping[str, int], weights: str
    ) -> Prepared:
        tuned = self._tuned(model, images)
        trial = model.fixed_input().to(self.device).contiguous(memory_format=tuned.layout)
        path = heads.separable_head(tuned.model, trial)
        form = tuned.description.partition(" because ")[0]  # the reason differs from head to head
        setup = form, self.precision, self.device.type, str(torch.__version__)
        identity = Identity(*(fingerprint(part, setup) for part in identity_of(model, path)))
        return Prepared(
            tuned,
            tuned.model.module.get_submodule(path) if path else None,
            identity,
            fingerprint(weights, dataclasses.asdict(model.spec)),
            self.batch_size(model.spec),
            1e-3 if self.device.type == "cpu" and not tuned.autocast else 5e-2,
            watched,
            self._written.setdefault(identity.backbone, set()),
        )

    def _tuned(self, model: Classifier, images: Tensor | None) -> tuning.Tuned:
        autocast = None if self.precision == "fp32" else self.fabric.autocast
        trial = model.fixed_input() if images is None else images
        return tuning.tune(model, trial, self.device, autocast)

    def prepared(self, model: Classifier) -> Prepared:
        self.prepare(model)
        return self._prepared[model]

    def separates(self, model: Classifier) -> bool:
        """Whether `model`'s head can be run apart, so that `features` gives what goes into it."""
        return self.prepared(model).head is not None

    def batch_size(self, spec: InputSpec) -> int:
        """The given batch size, or one whose activations fit a CPU's cache or fill a GPU."""
        pixels = spec.shape[0] * spec.shape[1]
        if self.device.type == "cpu":
            return self._batch_size or max(50 * 32 * 32 // pixels, 8)
        return self._batch_size or min(max(128 * 224 * 224 // pixels, 1), 2048)

    def logits(self, model: Classifier, images: Tensor) -> Tensor:
        """Score any number of images, in batches and without the cache. Returns [N, classes]."""

        def forward(tuned: tuning.Tuned, part: Tensor, _: slice) -> tuple[Tensor, ...]:
            with torch.inference_mode():
                return (self._call(tuned, part),)

        if self.world.size == 1:
            return self._in_batches(model, images, forward)[0]
        parts = images.tensor_split(-(-len(images) // self.batch_size(model.spec)))
        topic = "logits", self.prepared(model).weights, len(images)
        found = self.shared(topic, len(parts), lambda n: self.logits(model, parts[n]).cpu())
        return torch.cat(list(found)).to(self.device)

    def encode(self, model: Classifier, images: Tensor) -> Encoded:
        """Run the whole model in this process, and keep what its head was given."""
        head: Any = self.prepared(model).head

        def forward(tuned: tuning.Tuned, part: Tensor, _: slice) -> tuple[Tensor, ...]:
            with torch.inference_mode(), heads.recording(head) as calls:
                logits = self._call(tuned, part)
                every = torch.ones(len(part), dtype=torch.bool, device=self.device)
                if head is None:
                    return logits, logits, every
                if len(calls) != 1 or calls[0][0].shape[:-1] != every.shape:  # another branch ran
                    return logits, logits.new_full((len(part), head.in_features), torch.nan), ~every
                features, scores = calls[0]
                return logits, features, (tuned.model.logits_from(scores) == logits).all(1)

        return Encoded(*self._in_batches(model, images, forward))

    def head_logits(self, model: Classifier, features: Tensor) -> Tensor:
        """The logits that go with `features`, as `encode` gives them."""
        tuned, head = self._prepared[model].tuned, self._prepared[model].head
        if head is None:
            return features
        with (tuned.autocast or nullcontext)():
            scores = head(features.to(next(head.parameters()).dtype))
            return tuned.model.logits_from(scores.float())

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
                (logit_gradient,) = torch.autograd.grad(losses.sum(), logits)
            # A saturated loss would underflow on its way back, so it travels at unit size.
            size = logit_gradient.abs().amax(1).clamp_min(1e-30)
            (gradient,) = torch.autograd.grad(logits, part, logit_gradient / size[:, None])
            return losses.detach(), gradient * size[:, None, None, None]

        losses, gradient = self._in_batches(model, images, backward)
        self.costs.spend(0, len(images))
        return losses, gradient

    def meter(self) -> AbstractContextManager[Cost]:
        """Measure what the work inside costs all processes. Recalled work counts at first price."""
        return self.costs.meter()

    def shared(self, topic: object, count: int, work: Callable[[int], Result]) -> Iterator[Result]:
        """Yield `work(0)` to `work(count - 1)`. One process does each, and all count its cost."""

        def metered(number: int) -> tuple[Result, Spent]:
            self._heap.trim_if_due()
            start = self.costs.reading()
            return work(number), self.costs.reading() - start

        size, rank = self.world.size, self.world.rank
        for number, (result, spent) in enumerate(self.world.shared(topic, count, metered)):
            if number % size != rank:
                self.costs.credit(np.array([0, *spent[1:]]))  # its seconds passed beside ours
            yield result

    def _call(self, tuned: tuning.Tuned, images: Tensor) -> Tensor:
        with (tuned.autocast or nullcontext)():
            logits: Tensor = tuned.model(images.contiguous(memory_format=tuned.layout))
        if not logits.isfinite().all():
            mend = (
                "Try --precision fp32." if tuned.autocast else "Filtered images can leave [0, 1]."
            )
            raise NotFiniteError(f"The model gave NaN or infinite logits. {mend}")
        return logits

    def _in_batches(
        self,
        model: Classifier,
        images: Tensor,
        work: Callable[[tuning.Tuned, Tensor, slice], tuple[Tensor, ...]],
    ) -> list[Tensor]:
        """Join the results of `work` over batches, which are halved if memory runs out."""
        prepared, began = self.prepared(model), time.perf_counter()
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


def _watched_outputs(model: Classifier) -> dict[str, int]:
    found = {
        name: pkgutil.resolve_name(f"{cue.package}.{finder}")(model)
        for cue in cues()
        for name, finder in cue.watched_outputs.items()
    }
    return {name: index for name, index in found.items() if index is not None}


def outcomes(
    logits: Tensor,
    labels: Tensor,
    among: Sequence[int] | None = None,
    watched: Mapping[str, int] | None = None,
) -> Arrays:
    """The columns that `Run.predict` describes, with answers limited to the outputs `among`."""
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
    found |= {name: chances[:, index] for name, index in (watched or {}).items()}
    return {name: values.cpu().numpy() for name, values in found.items()}
