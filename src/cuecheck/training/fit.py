"""The training loop. Callers supply an objective, never a loop of their own."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.interventions.base import identity
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.cache import code_fingerprint
from cuecheck.runtime.run import Run
from cuecheck.runtime.tuning import weights_fingerprint
from cuecheck.training import checkpoints
from cuecheck.training.feeds import Feed
from cuecheck.training.objective import Objective, Step
from cuecheck.training.sampling import Sampling
from cuecheck.training.schedule import OwnPace, Schedule
from cuecheck.training.selection import validation_key, validation_loss, validation_score
from cuecheck.training.trainee import Trainee, habits

CHECKPOINT_SECONDS = 30.0
_CHECKS = 10  # of the validation images, under a selection rule
_STEPS_BETWEEN_LOOKS = 10  # reading the loss makes a GPU wait


class TrainingError(RuntimeError):
    """Training could not finish. The message says why, and what to try."""


@dataclass(frozen=True)
class Fitted:
    model: Classifier  # on the CPU
    step: int  # whose weights were kept
    seconds: float  # at the price of its first run, if it came from the cache
    notes: Sequence[str] = ()  # the objective's


@dataclass(frozen=True)
class Lesson:
    """All that the loop needs to know of what it trains."""

    parts: nn.Module  # what is checkpointed
    paces: Sequence[tuple[Sequence[nn.Parameter], Schedule | OwnPace]]
    feed: Feed
    loss: Callable[[Step], Tensor]
    kept: Callable[[int, Step, Arrays], Arrays]  # from the last such, after so many steps; "best…"
    mixed: bool  # precision
    if_diverged: str
    if_too_large: str


def fit(
    model: Classifier,
    objective: Objective,
    train: ImageSet,
    schedule: Schedule,
    run: Run,
    *,
    val: ImageSet | None = None,
    sampling: Sampling | None = None,
    seed: int | None = None,
    key: object = None,
    title: str = "Training",
) -> Fitted:
    """Train a copy of `model`. The sets' labels are its outputs.

    With a `key`, which names the objective and its settings, a repeated call resumes.
    """
    began, sampling = time.perf_counter(), sampling or Sampling()
    seed = run.seed if seed is None else seed
    selecting = val if schedule.select != "last" or objective.validates else None
    with own_randomness(seed, run):
        trainee = Trainee(model, objective, schedule, run)
        name = key and fingerprint(
            [code_fingerprint(), key, seed, run.seed, run.device.type, run.precision],
            [weights_fingerprint(model), model.behaviour().numpy(), dataclasses.asdict(model.spec)],
            [
                train,
                selecting and validation_key(selecting, schedule),
                dataclasses.asdict(schedule),
            ],
            [sampling.rows, sampling.weights, [identity(edit) for edit in objective.edits]],
            [str(torch.__version__), trainee.frozen or habits(model)],
            [tensor.cpu().numpy() for tensor in objective.buffers(recurse=False)],
        )
        batches = sampling.batches(len(train), schedule.batch_size, seed)
        saved = Loop(run, schedule.steps, seed, str(name or ""), title, began).result(
            lambda: _lesson(trainee, train, selecting), batches
        )
        trainee.student.load_state_dict(checkpoints.unpacked("best", saved))
        step, notes = int(saved["best step"]), saved["best notes"].tolist()
        return Fitted(trainee.finished(), step, float(saved["seconds"]), notes)


def fit_head(
    model: Classifier,
    objective: Objective,
    train: ImageSet,
    schedule: Schedule,
    run: Run,
    **options: Any,
) -> Fitted:
    """`fit` for the last layer alone, on cached features."""
    return fit(
        model, objective, train, dataclasses.replace(schedule, layers="head"), run, **options
    )


def _lesson(trainee: Trainee, train: ImageSet, val: ImageSet | None) -> Lesson:
    student, objective, schedule = trainee.student, trainee.objective, trainee.schedule
    feed = trainee.feed(train, edited=True)
    val_feed = None if val is None else trainee.feed(val, edited=False)
    own = [(list(network.parameters()), pace) for network, pace in objective.own_paces()]
    apart = {weight for weights, _ in own for weight in weights}
    rest = [weight for weight in trainee.parts.parameters() if weight not in apart]

    choosing = val_feed if schedule.select != "last" else None

    def loss_on_validation() -> float:
        assert val_feed, "an objective that validates has its images checked for"
        return validation_loss(student, val_feed, schedule)

    def kept(done: int, step: Step, best: Arrays) -> Arrays:
        objective.after_step(student, step, done, loss_on_validation)
        checks = [count * _CHECKS // schedule.steps for count in (done - 1, done)]
        if done == schedule.steps:
            objective.verify(step)
        elif not choosing or checks[0] == checks[1]:
            return best
        score = validation_score(student, choosing, schedule) if choosing else 0.0
        if not best or score > best["best score"]:
            weights = checkpoints.packed("best", student.state_dict())
            best = {**weights, "best score": np.array(score), "best step": np.array(done)}
        return {**best, "best notes": np.array(objective.notes(), dtype=str)}

    return Lesson(
        parts=trainee.parts,
        paces=[(rest, schedule), *own],
        feed=feed,
        loss=lambda step: objective(student, step),
        kept=kept,
        mixed=trainee.run.precision == "bf16" and not trainee.frozen,
        if_diverged=f"Lower train.learning_rate, which is {schedule.learning_rate:g}.",
        if_too_large="Lower train.batch_size, or set train.layers=head.",
    )


@dataclass(frozen=True)
class Loop:
    run: Run
    steps: int
    seed: int
    name: str  # in the cache; "" keeps nothing
    title: str
    began: float

    def result(self, prepare: Callable[[], Lesson], batches: Iterator[Index]) -> Arrays:
        """What the lesson kept, and its `seconds`. A finished one is not even prepared."""
        saved = self.run.cache.get(self.name) if self.name else None
        if saved is None or saved["step"] < self.steps:
            return self._optimise(prepare(), batches, saved)
        return saved

    def _optimise(self, lesson: Lesson, batches: Iterator[Index], saved: Arrays | None) -> Arrays:
        run, name = self.run, self.name
        optimisers = [pace.optimising(weights) for weights, pace in lesson.paces]
        best: Arrays = {}
        first, earlier = 0, 0.0
        if saved:
            checkpoints.restore(saved, lesson.parts, optimisers)
            first, earlier = int(saved["step"]), float(saved["seconds"])
            best = {key: value for key, value in saved.items() if key.startswith("best")}

        def stamped(step: int) -> Arrays:
            seconds = earlier + time.perf_counter() - self.began
            return {**best, "step": np.array(step), "seconds": np.array(seconds)}

        written, losses = time.perf_counter(), torch.zeros((), device=run.device)
        lesson.parts.train()
        with run.progress.task(self.title, self.steps - first):
            for number, rows in itertools.islice(enumerate(batches), first, self.steps):
                step, done = (
                    Step(lesson.feed, rows, derive_seed(self.seed, "step", number)),
                    number + 1,
                )
                _seed_everything(step.seed, run)
                for optimiser, (_, pace) in zip(optimisers, lesson.paces, strict=True):
                    pace.set_pace(optimiser, number)
                    optimiser.zero_grad()
                try:
                    with run.fabric.autocast() if lesson.mixed else nullcontext():
                        loss = lesson.loss(step)
                    loss.backward()
                except torch.OutOfMemoryError as error:
                    raise TrainingError(
                        f"The device ran out of memory. {lesson.if_too_large}"
                    ) from error
                for optimiser in optimisers:
                    optimiser.step()
                losses += loss.detach()
                run.progress.advance(1)
                last = done == self.steps
                due = bool(name) and time.perf_counter() - written > CHECKPOINT_SECONDS
                if (last or due or done % _STEPS_BETWEEN_LOOKS == 0) and not losses.isfinite():
                    raise TrainingError(f"The loss diverged by step {done}. {lesson.if_diverged}")
                best = lesson.kept(done, step, best)
                if due and not last:
                    state = checkpoints.state_of(lesson.parts, optimisers)
                    run.cache.put(name, {**stamped(done), **state})
                    written = time.perf_counter()
        if name:
            run.cache.put(name, stamped(self.steps))
        return stamped(self.steps)


@contextmanager
def own_randomness(seed: int, run: Run) -> Iterator[None]:
    """Gradients on and torch's generators seeded, leaving the caller's as they were."""
    devices = [run.device] if run.device.type == "cuda" else []
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
        _seed_everything(derive_seed(seed, "start"), run)
        yield


def _seed_everything(seed: int, run: Run) -> None:
    """For dropout and torchvision's transforms, inside a fork of the caller's generators."""
    torch.default_generator.manual_seed(seed)
    if run.device.type == "cuda":
        torch.cuda.default_generators[run.device.index or 0].manual_seed(seed)
