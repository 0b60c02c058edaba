"""Training a network that is not the classifier, such as a generator, in the same loop."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.cache import code_fingerprint
from cuecheck.engine.run import Run
from cuecheck.training.feeds import PixelFeed
from cuecheck.training.loop import Loop, TrainingTask, own_randomness, packed, unpacked
from cuecheck.training.objective import Step
from cuecheck.training.sampling import Sampling
from cuecheck.training.schedule import AdamSchedule


class Auxiliary(nn.Module, ABC):
    """Networks other than the classifier, with their loss. All their state is cached."""

    if_diverged: str  # what the user should try
    if_too_large: str

    @abstractmethod
    def forward(self, step: Step) -> Tensor: ...

    @abstractmethod
    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        """The networks that learn, each with its schedule."""

    def verify(self, step: Step) -> None:
        """Check the result after the last step, before it is cached. May raise `TrainingError`."""


Network = TypeVar("Network", bound=Auxiliary)


def fit_auxiliary(
    build: Callable[[], Network],
    data: ImageSet,
    spec: InputSpec,
    run: Run,
    *,
    steps: int,
    batch_size: int,
    seed: int,
    key: object,
    title: str,
) -> tuple[Network, float]:
    """Train `build()`, and return it on the CPU with the seconds that this first took.

    `key` names all that the networks and their loss depend on. A repeated call resumes.
    """
    began = time.perf_counter()
    with own_randomness(seed, run):
        network = build()
        name = fingerprint(
            [code_fingerprint(), type(network).__qualname__, key, seed, steps, batch_size],
            [
                data,
                dataclasses.asdict(spec),
                run.device.type,
                run.precision,
                str(torch.__version__),
            ],
        )

        def kept(done: int, step: Step, nothing: Arrays) -> Arrays:
            if done < steps:
                return nothing
            network.verify(step)
            return packed("best", network.state_dict())

        def task() -> TrainingTask:
            return TrainingTask(
                parts=network.to(run.device),
                schedules=[
                    (list(part.parameters()), schedule)
                    for part, schedule in network.own_schedules()
                ],
                feed=PixelFeed(data, spec, run, torch.channels_last),
                loss=network,
                kept=kept,
                mixed=run.precision == "bf16",
                if_diverged=network.if_diverged,
                if_too_large=network.if_too_large,
            )

        batches = Sampling().batches(len(data), batch_size, seed)
        loop = Loop(run, steps, seed, name, title, began, fingerprint(data))
        saved = loop.result(task, batches)
        network.cpu().zero_grad()
        network.load_state_dict(unpacked("best", saved))
    return network, float(saved["seconds"])
