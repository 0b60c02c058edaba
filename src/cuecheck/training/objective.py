"""What a remedy supplies to `fit`: a loss, with any state that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.hashing import derive_seed
from cuecheck.data.batch import Batch
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit
from cuecheck.engine.processes import ProcessGroup
from cuecheck.models.heads import as_logits
from cuecheck.training.feeds import Feed
from cuecheck.training.schedule import AdamSchedule


class TrainableModel(nn.Module):
    """The model in training, as a body and a head. On cached features, the body does nothing."""

    def __init__(self, body: nn.Module, head: nn.Module, steady: bool = False) -> None:
        """A `steady` body keeps its batch norms' statistics, and uses no dropout."""
        super().__init__()
        self.body, self.head, self.steady = body, head, steady

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.steady:
            self.body.eval()
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        return as_logits(self.head(self.body(inputs))).float()


@dataclass(frozen=True)
class BatchShard:
    """One process's part of a batch. A process with no part repeats one, and counts for nothing."""

    world: ProcessGroup
    part: int
    parts: int
    own: slice  # of the batch's rows
    weight: float  # its fraction of them

    def whole(self, values: Tensor) -> Tensor:
        with self.world.alone(False):
            found = self.world.each("whole batch", lambda: values.detach().cpu().clone())
        parts = [part.to(values.device) for part in found[: self.parts]]
        if values.requires_grad:
            # A loss of the whole batch is weighted too, which must not shrink its gradient.
            parts[self.part] = values.detach() + (values - values.detach()) / (self.weight or 1)
        return torch.cat(parts)


@dataclass
class Step:
    """One batch, or this process's part of it. Its inputs are what the student takes."""

    feed: Feed
    rows: Index  # of the training set
    seed: int
    share: BatchShard | None = None

    def part(self, share: BatchShard) -> "Step":
        seed = derive_seed(self.seed, "part", share.part) if share.part else self.seed
        return Step(self.feed, self.rows[share.own], seed, share)

    def whole(self, values: Tensor) -> Tensor:
        """Gather `values`, a row for each image, from all processes. Gradients pass."""
        return self.share.whole(values) if self.share else values

    def own(self, values: Tensor) -> Tensor:
        """Take this process's rows of what `whole` gave."""
        return values[self.share.own] if self.share else values

    @cached_property
    def index(self) -> Tensor:
        return torch.from_numpy(self.rows).to(self.feed.device)

    @cached_property
    def labels(self) -> Tensor:
        return self.feed.labels[self.index]

    @cached_property
    def batch(self) -> Batch:
        """The step's pixels. Images made of them go to the student through `encoded`."""
        return self.feed.pixels(self.rows)

    def encoded(self, images: Tensor) -> Tensor:
        """Turn pixels into what the student takes."""
        return self.feed.encoded(images)

    def traced(self, images: Tensor) -> Tensor:
        """As `encoded`, but gradients reach the pixels."""
        return self.feed.traced(images)

    def inputs(self, edits: Sequence[Edit | None] = (None,), which: Index | None = None) -> Tensor:
        """The student's inputs, with image `i` under `edits[which[i]]`."""
        which = np.zeros_like(self.rows) if which is None else which
        return self.feed.inputs(self.rows, edits, which, self.seed)

    def draws(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, purpose))


class Objective(nn.Module):
    """Plain cross-entropy. A subclass's parameters are optimised, and its buffers checkpointed."""

    edits: Sequence[Edit] = ()  # all that it will ask a step for
    edited_rows: int | None = None  # it edits only so many of the first images
    validates = False  # whether it asks `after_step` for the validation loss
    state_is_shared = False  # whether its buffers learn only from what `Step.whole` gives

    def divisible(self) -> bool:
        """Whether processes may share a batch. Buffers that learn from a part would differ."""
        own = dict(self.named_buffers(recurse=False))
        return self.state_is_shared or own.keys().isdisjoint(self.state_dict())

    def given(self) -> list[Tensor]:
        """For a cache key: the tensors that it was made with."""
        return list(self.buffers(recurse=False))

    def start(self, student: TrainableModel) -> None:
        """Runs before training. It may give the student another head, or make a second network."""

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        return functional.cross_entropy(student(step.inputs()), step.labels)

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        """Its networks that do not follow the shared schedule, each with its own."""
        return ()

    def validation_feed(self, feed: Feed) -> Feed:
        """The validation images as the finished model will give them to the student."""
        return feed

    def after_step(
        self, student: TrainableModel, step: Step, done: int, validation_loss: Callable[[], float]
    ) -> None:
        """Runs after `done` updates, and may change the student's weights."""

    def verify(self, step: Step) -> None:
        """Check the result after the last step, before it is cached. May raise `TrainingError`."""

    def notes(self) -> list[str]:
        """Notes for the training record, read after the last step."""
        return []

    def final_head(self, head: nn.Module) -> nn.Module:
        return head


class NewHead(Objective):
    """Starts the head again, from zero."""

    def start(self, student: TrainableModel) -> None:
        for tensor in student.head.parameters():
            nn.init.zeros_(tensor)
