"""The one training loop: steps, their division among processes, and checkpoints."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.data.splitting import Index
from cuecheck.engine import resuming
from cuecheck.engine.devices import forked_generators, ran_out, seed_generators
from cuecheck.engine.processes import ProcessGroup
from cuecheck.engine.run import Run
from cuecheck.training.feeds import Feed
from cuecheck.training.objective import BatchShard, Step
from cuecheck.training.schedule import AdamSchedule, Schedule

_FEWEST, _FEWEST_FOR_NORMS = 2, 8  # images for a process; batch statistics of fewer are too noisy

_STEPS_BETWEEN_CHECKS = 10  # reading the loss makes a GPU wait

# Each overflow skips a step and halves the scale. Torch's 2**16 would waste a short run's first.
_FIRST_LOSS_SCALE = 2.0**12


def packed(prefix: str, tensors: Mapping[str, Tensor]) -> Arrays:
    """Copy tensors to arrays for the cache, with `prefix` before their names."""
    return {f"{prefix}:{name}": t.detach().cpu().numpy().copy() for name, t in tensors.items()}


def unpacked(prefix: str, arrays: Arrays) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}:"): torch.from_numpy(np.array(values))
        for name, values in arrays.items()
        if name.startswith(f"{prefix}:")
    }


def state_of(parts: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> Arrays:
    arrays = packed("parts", parts.state_dict())
    for number, optimiser in enumerate(optimisers):
        moments = {
            f"{index}.{name}": value
            for index, state in optimiser.state_dict()["state"].items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        arrays |= packed(f"optimiser {number}", moments)
    return arrays


def restore(arrays: Arrays, parts: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> None:
    parts.load_state_dict(unpacked("parts", arrays))
    for number, optimiser in enumerate(optimisers):
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in unpacked(f"optimiser {number}", arrays).items():
            index, _, name = key.partition(".")
            if value.shape == weights[int(index)].shape:  # fused Adam assumes the weight's layout
                value = torch.empty_like(weights[int(index)]).copy_(value)
            state.setdefault(int(index), {})[name] = value
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})


class LossScaling:
    """Keeps fp16's small gradients from vanishing. In any other precision it does nothing."""

    def __init__(self, device: torch.device, enabled: bool, saved: Arrays | None) -> None:
        self.enabled = enabled
        self._scaler = torch.amp.GradScaler(device.type, _FIRST_LOSS_SCALE, enabled=enabled)
        if enabled and saved:
            state = {name: value.item() for name, value in unpacked("scaler", saved).items()}
            self._scaler.load_state_dict(state)

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, optimisers: Sequence[torch.optim.Optimizer]) -> None:
        for optimiser in optimisers:
            weights = (weight for group in optimiser.param_groups for weight in group["params"])
            if any(weight.grad is not None for weight in weights):  # or the scaler would refuse
                self._scaler.step(optimiser)
        self._scaler.update()

    def collapsed(self) -> bool:
        """Whether gradients overflow even unscaled, so that steps would be skipped unseen."""
        return self._scaler.get_scale() < 1

    def state(self) -> Arrays:
        return {f"scaler:{name}": np.array(x) for name, x in self._scaler.state_dict().items()}


class BatchSharding:
    """Divides each batch among processes, and averages their gradients."""

    def __init__(self, world: ProcessGroup, parts: nn.Module, divisible: bool) -> None:
        self._world, self._divisible = world, divisible
        self._weights = [weight for weight in parts.parameters() if weight.requires_grad]
        self._norms = [m for m in parts.modules() if getattr(m, "running_mean", None) is not None]

    def workers(self, images: int) -> int:
        """How many processes have a part of a batch of so many."""
        most = images // (_FEWEST_FOR_NORMS if self._norms else _FEWEST) if self._divisible else 1
        return max(min(self._world.size, most), 1)

    def share(self, images: int) -> BatchShard:
        parts, rank = self.workers(images), self._world.rank
        edges = [images * number // parts for number in range(parts + 1)]
        start, stop = list(itertools.pairwise(edges))[part := rank % parts]
        weight = (stop - start) / images if rank < parts else 0.0
        return BatchShard(self._world, part, parts, slice(start, stop), weight)

    def own(self, rows: Index) -> Index:
        return rows[self.share(len(rows)).own]

    @torch.no_grad()
    def combine(self, loss: Tensor, share: BatchShard) -> Tensor:
        """Gives every process the whole batch's gradients and running statistics, and its loss."""
        loss = loss.detach().clone()
        reached = torch.tensor([float(w.grad is not None) for w in self._weights]).to(loss.device)
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self._weights]
        names = "running_mean", "running_var"
        running = [norm.get_buffer(name) for norm in self._norms if norm.training for name in names]
        self._average([loss, reached, *gradients, *running], share.weight)
        for weight, gradient, anywhere in zip(
            self._weights, gradients, reached.tolist(), strict=True
        ):
            weight.grad = gradient if anywhere else None  # one that no loss reached must not decay
        return loss

    def _average(self, tensors: Sequence[Tensor], weight: float) -> None:
        flat = torch.cat([tensor.reshape(-1).float() for tensor in tensors]).mul_(weight)
        self._world.each(("sum", len(flat)), lambda: None)
        totals = self._world.all_reduce(flat).split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view(tensor.shape))


class TrainingError(RuntimeError):
    """Training could not finish. The message says why, and what to try."""


@dataclass(frozen=True)
class TrainingTask:
    """All that the loop needs to know of what it trains."""

    parts: nn.Module  # what is checkpointed
    schedules: Sequence[tuple[Sequence[nn.Parameter], Schedule | AdamSchedule]]
    feed: Feed
    loss: Callable[[Step], Tensor]
    kept: Callable[[int, Step, Arrays], Arrays]  # from the last such, after so many steps; "best…"
    mixed: bool  # precision
    if_diverged: str
    if_too_large: str
    divisible: bool = True  # whether processes may each take part of a batch


@dataclass(frozen=True)
class Loop:
    """Runs a task's steps, with checkpoints, and caches what it keeps."""

    run: Run
    steps: int
    seed: int
    name: str  # in the cache; "" keeps nothing
    title: str
    began: float
    topic: str  # what must be alike in every process

    def result(self, prepare: Callable[[], TrainingTask], batches: Iterator[Index]) -> Arrays:
        """Return what the task kept, and its `seconds`. A cached task is not even prepared."""
        world, cache = self.run.world, self.run.cache
        # Batch norms and dropout depend on the sharding, so each number of processes has its own.
        name, topic = fingerprint(self.name, world.size), (self.topic, self.seed, self.steps)
        if known := world.lead(topic, lambda: cache.get(name) if self.name else None):
            return known
        checkpoint = resuming.Checkpoint(cache, name) if self.name and world.rank == 0 else None
        advice = "Lower --batch-size or train.batch_size."
        with world.agreeing():
            try:
                task = prepare()
                advice = task.if_too_large
                finished = self._optimise(task, batches, checkpoint)
            except Exception as error:
                if isinstance(error, TrainingError) or not ran_out(error):
                    raise
                raise TrainingError(f"The device ran out of memory. {advice}") from error
            if checkpoint:
                cache.put(name, finished)
                checkpoint.drop()
        return world.lead(topic, lambda: finished)

    def _optimise(
        self, task: TrainingTask, batches: Iterator[Index], checkpoint: resuming.Checkpoint | None
    ) -> Arrays:
        run = self.run
        optimisers = [schedule.optimising(weights) for weights, schedule in task.schedules]
        sharding = BatchSharding(run.world, task.parts, task.divisible)
        best: Arrays = {}
        first, earlier = 0, 0.0
        if saved := run.world.lead("checkpoint", lambda: checkpoint and checkpoint.latest()):
            restore(saved, task.parts, optimisers)
            first, earlier = int(saved["step"]), float(saved["seconds"])
            best = {key: value for key, value in saved.items() if key.startswith("best")}

        scaling = LossScaling(run.device, task.mixed and run.precision == "fp16", saved or None)
        mend = task.if_diverged + (" Or try --precision fp32." if scaling.enabled else "")

        def stamped() -> Arrays:
            return {**best, "seconds": np.array(earlier + time.perf_counter() - self.began)}

        losses = torch.zeros((), device=run.device)
        task.parts.train()
        left = task.feed.prefetched(itertools.islice(batches, first, self.steps), sharding.own)
        with run.progress.task(self.title, self.steps - first), closing(left):
            for number, rows in enumerate(left, first):
                if number == first and (workers := sharding.workers(len(rows))) < run.world.size:
                    self._warn_of_idle_processes(task, workers, len(rows))
                step = Step(task.feed, rows, derive_seed(self.seed, "step", number))
                for optimiser, (_, schedule) in zip(optimisers, task.schedules, strict=True):
                    schedule.set_learning_rate(optimiser, number)
                    optimiser.zero_grad()
                losses += self._learn(task, step, sharding, scaling)
                scaling.step(optimisers)
                run.progress.advance(1)
                done = number + 1
                last = done == self.steps
                checked = last or done % _STEPS_BETWEEN_CHECKS == 0
                if checked and (scaling.collapsed() or not losses.isfinite()):
                    raise TrainingError(f"The loss diverged by step {done}. {mend}")
                best = task.kept(done, step, best)
                if checkpoint and not last and checkpoint.due() and losses.isfinite():
                    state = state_of(task.parts, optimisers) | scaling.state()
                    checkpoint.save(done, stamped() | state)
        return stamped()

    def _learn(
        self, task: TrainingTask, step: Step, sharding: BatchSharding, scaling: LossScaling
    ) -> Tensor:
        """Return the batch's loss, and leave its gradients on the weights."""
        run = self.run
        share = sharding.share(len(step.rows)) if run.world.size > 1 else None
        step = step.part(share) if share else step
        seed_generators(step.seed, run.device)  # for dropout and torchvision's transforms
        with run.world.alone():
            with run.fabric.autocast() if task.mixed else nullcontext():
                loss = task.loss(step)
            scaling.backward(loss)
        run.costs.trained_images += len(step.rows)
        return sharding.combine(loss, share) if share else loss.detach()

    def _warn_of_idle_processes(self, task: TrainingTask, workers: int, images: int) -> None:
        why = (
            f"a batch of {images} is too small for more. Raise train.batch_size"
            if task.divisible
            else "its loss keeps state that it does not combine across them"
        )
        self.run.progress.warn(
            f"{self.title} uses {workers} of {self.run.world.size} processes: {why}."
        )


@contextmanager
def own_randomness(seed: int, run: Run) -> Iterator[None]:
    """Switch gradients on and seed torch's generators, then restore the caller's."""
    with torch.inference_mode(False), torch.enable_grad(), forked_generators(run.device):
        seed_generators(derive_seed(seed, "start"), run.device)
        yield
