"""The training loop. Callers supply a loss, never a loop of their own."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run

Loss = Callable[[Classifier, Batch], Tensor]


@dataclass(frozen=True)
class Schedule:
    """A budget in optimiser steps: AdamW, on one cycle of the learning rate."""

    steps: int = 500
    batch_size: int = 64
    learning_rate: float = 5e-3
    weight_decay: float = 0.01


def cross_entropy(model: Classifier, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch.images), batch.labels)


def fit(model: Classifier, loss: Loss, train: ImageSet, schedule: Schedule, run: Run) -> Classifier:
    """A trained copy of `model`, on the CPU."""
    student = model.variant(module=copy.deepcopy(model.module)).to(run.device).train()
    optimiser = torch.optim.AdamW(student.parameters(), weight_decay=schedule.weight_decay)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, schedule.learning_rate, schedule.steps)
    generator = run.generator("fit")
    size = min(schedule.batch_size, len(train))
    waiting: list[int] = []
    with run.progress.task("Training", schedule.steps):
        for _ in range(schedule.steps):
            if len(waiting) < size:
                waiting = torch.randperm(len(train), generator=generator).tolist()
            rows, waiting = waiting[:size], waiting[size:]
            batch = train.load(rows, model.spec).to(run.device)
            batch = batch.with_images(batch.images.contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            loss(student, batch).backward()
            optimiser.step()
            cycle.step()
            run.progress.advance(1)
    return student.cpu().eval()
