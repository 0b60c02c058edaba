"""The training loop. Callers supply an objective, never a loop of their own."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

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
from cuecheck.training.objective import Objective, Step
from cuecheck.training.sampling import Sampling
from cuecheck.training.schedule import Schedule
from cuecheck.training.selection import validation_key, validation_score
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
    selecting = val if schedule.select != "last" else None
    devices = [run.device] if run.device.type == "cuda" else []
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
        _seed_everything(derive_seed(seed, "start"), run)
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
        saved = run.cache.get(str(name)) if name else None
        if saved is None or saved["step"] < schedule.steps:
            batches = sampling.batches(len(train), schedule.batch_size, seed)
            saved = _optimise(
                trainee, train, selecting, batches, seed, str(name or ""), saved, title, began
            )
        trainee.student.load_state_dict(checkpoints.unpacked("best", saved))
        return Fitted(trainee.finished(), int(saved["best step"]), float(saved["seconds"]))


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


def _optimise(
    trainee: Trainee,
    train: ImageSet,
    val: ImageSet | None,
    batches: Iterator[Index],
    seed: int,
    name: str,
    saved: Arrays | None,
    title: str,
    began: float,
) -> Arrays:
    student, objective, schedule, run = (
        trainee.student,
        trainee.objective,
        trainee.schedule,
        trainee.run,
    )
    feed = trainee.feed(train, edited=True)
    val_feed = None if val is None else trainee.feed(val, edited=False)
    optimiser = schedule.optimising(trainee.parts.parameters())
    best: Arrays = {"best score": np.array(-np.inf)}
    first, earlier = 0, 0.0
    if saved:
        checkpoints.restore(saved, trainee.parts, optimiser)
        first, earlier = int(saved["step"]), float(saved["seconds"])
        best = {key: value for key, value in saved.items() if key.startswith("best")}
    mixed = run.precision == "bf16" and not trainee.frozen

    def stamped(step: int) -> Arrays:
        return {
            **best,
            "step": np.array(step),
            "seconds": np.array(earlier + time.perf_counter() - began),
        }

    kept, losses = time.perf_counter(), torch.zeros((), device=run.device)
    trainee.parts.train()
    with run.progress.task(title, schedule.steps - first):
        for step, rows in itertools.islice(enumerate(batches), first, schedule.steps):
            draw, done = derive_seed(seed, "step", step), step + 1
            _seed_everything(draw, run)
            schedule.set_pace(optimiser, step)
            optimiser.zero_grad()
            try:
                with run.fabric.autocast() if mixed else nullcontext():
                    loss = objective(student, Step(feed, rows, draw))
                loss.backward()
            except torch.OutOfMemoryError as error:
                raise TrainingError(
                    "The device ran out of memory. Lower train.batch_size, or set "
                    "train.layers=head."
                ) from error
            optimiser.step()
            losses += loss.detach()
            run.progress.advance(1)
            last = done == schedule.steps
            due = bool(name) and time.perf_counter() - kept > CHECKPOINT_SECONDS
            if (last or due or done % _STEPS_BETWEEN_LOOKS == 0) and not losses.isfinite():
                raise TrainingError(
                    f"The loss diverged by step {done}. Lower train.learning_rate, which is "
                    f"{schedule.learning_rate:g}."
                )
            if last or (
                val_feed and done * _CHECKS // schedule.steps > step * _CHECKS // schedule.steps
            ):
                score = validation_score(student, val_feed, schedule) if val_feed else 0.0
                if score > best["best score"]:
                    best = checkpoints.packed("best", student.state_dict())
                    best |= {"best score": np.array(score), "best step": np.array(done)}
            if due and not last:
                run.cache.put(
                    name, {**stamped(done), **checkpoints.state_of(trainee.parts, optimiser)}
                )
                kept = time.perf_counter()
    if name:
        run.cache.put(name, stamped(schedule.steps))
    return stamped(schedule.steps)


def _seed_everything(seed: int, run: Run) -> None:
    """For dropout and torchvision's transforms, inside a fork of the caller's generators."""
    torch.default_generator.manual_seed(seed)
    if run.device.type == "cuda":
        torch.cuda.default_generators[run.device.index or 0].manual_seed(seed)
