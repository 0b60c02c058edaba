"""Training a classifier. Callers supply an objective, never a loop of their own."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.data.imageset import ImageSet
from cuecheck.interventions.base import identity
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.cache import code_fingerprint
from cuecheck.runtime.identity import identity_of, witnessed
from cuecheck.runtime.run import Run
from cuecheck.runtime.tuning import weights_fingerprint
from cuecheck.training import checkpoints
from cuecheck.training.loop import Lesson, Loop, TrainingError, own_randomness
from cuecheck.training.objective import Objective, Step
from cuecheck.training.sampling import Sampling
from cuecheck.training.schedule import Schedule
from cuecheck.training.selection import validation_key, validation_loss, validation_score
from cuecheck.training.trainee import Trainee, habits

__all__ = ["Fitted", "TrainingError", "fit", "fit_head"]

_CHECKS = 10  # of the validation images, under a selection rule


@dataclass(frozen=True)
class Fitted:
    model: Classifier  # on the CPU
    step: int  # whose weights were kept
    seconds: float  # at the price of its first run, if it came from the cache
    notes: Sequence[str] = ()  # the objective's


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
            [identity_of(model), witnessed(model, train)],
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
        topic = fingerprint(weights_fingerprint(model), train, key) if run.team.size > 1 else ""
        saved = Loop(run, schedule.steps, seed, str(name or ""), title, began, topic).result(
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
        divisible=objective.divisible(),
    )
