"""The training loop. Callers supply an objective, never a loop of their own."""

import copy
import dataclasses
import itertools
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.data.groups import attributes_of, groups_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.interventions.base import identity
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.cache import code_fingerprint
from cuecheck.runtime.run import Run
from cuecheck.runtime.tuning import weights_fingerprint
from cuecheck.training import checkpoints
from cuecheck.training.feeds import FeatureFeed, Feed, PixelFeed
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.training.schedule import Schedule

CHECKPOINT_SECONDS = 30.0
_CHECKS = 10  # of the validation images, under a selection rule
_STEPS_BETWEEN_LOOKS = 10  # reading the loss makes a GPU wait


class TrainingError(RuntimeError):
    """Training could not finish. The message says why, and what to try."""


@dataclass(frozen=True)
class Sampling:
    """Epochs over `rows`, which may repeat; or with `weights`, draws with replacement."""

    rows: Index | None = None
    weights: np.ndarray | None = None

    def batches(self, count: int, size: int, seed: int) -> Iterator[Index]:
        generator = torch.Generator().manual_seed(derive_seed(seed, "fit"))
        rows = np.arange(count) if self.rows is None else self.rows
        size = min(size, len(rows))
        while True:
            if self.weights is None:
                order = torch.randperm(len(rows), generator=generator)
            else:
                order = torch.multinomial(
                    torch.from_numpy(self.weights), count, True, generator=generator
                )
            yield from rows[order[: len(order) // size * size].numpy()].reshape(-1, size)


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
    seed, sampling, began = (
        run.seed if seed is None else seed,
        sampling or Sampling(),
        time.perf_counter(),
    )
    selecting = val if schedule.select != "last" else None
    devices = [run.device] if run.device.type == "cuda" else []
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
        _seed_everything(derive_seed(seed, "start"), run)
        trainee = _Trainee(model, objective, schedule, run)
        name = key and fingerprint(
            [code_fingerprint(), key, seed, run.seed, run.device.type, run.precision],
            [weights_fingerprint(model), model.behaviour().numpy(), dataclasses.asdict(model.spec)],
            [
                train,
                selecting and _validation_key(selecting, schedule),
                dataclasses.asdict(schedule),
            ],
            [sampling.rows, sampling.weights, [identity(edit) for edit in objective.edits]],
            [str(torch.__version__), _habits(model)],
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


class _Trainee:
    """The student, and the way back from it to a classifier."""

    def __init__(
        self, model: Classifier, objective: Objective, schedule: Schedule, run: Run
    ) -> None:
        self.objective, self.schedule, self.run = objective, schedule, run
        self.path = heads.find_head(model)
        self.frozen = schedule.layers == "head"
        body: nn.Module
        if self.frozen:
            assert self.path, "a head is checked for before training"
            self.model, body = model, nn.Identity()
        else:
            self.model = model.variant(module=copy.deepcopy(model.module).float())
            body = heads.body_of(self.model, self.path) if self.path else self.model
        head = (
            heads.linear_form(model.module.get_submodule(self.path)) if self.path else nn.Identity()
        )
        if not any(weight.requires_grad for weight in model.parameters()):
            body.requires_grad_(True)  # frozen whole for inference; a part stays frozen
        self.student = Student(body, head.float().requires_grad_(True))
        objective.start(self.student)
        self.parts = nn.ModuleList([self.student, objective]).to(run.device)

    def feed(self, data: ImageSet, edited: bool) -> Feed:
        if self.frozen and self.path:
            edits = self.objective.edits if edited else ()
            body = heads.body_of(self.model, self.path)
            return FeatureFeed(data, body, self.run, edits, self.schedule.copies)
        layout = torch.channels_last
        try:  # a model that calls `view` may refuse the faster layout
            _lay_out(self.parts, layout)
            with torch.no_grad():
                images = self.model.fixed_input().to(self.run.device, memory_format=layout)
                self.student.eval()(images)
        except RuntimeError:
            _lay_out(self.parts, layout := torch.contiguous_format)
        return PixelFeed(data, self.model.spec, self.run, layout)

    def finished(self) -> Classifier:
        self.parts.cpu().eval().zero_grad()
        _lay_out(self.parts, torch.contiguous_format)
        if self.path is None:
            return self.model.eval()
        head = self.objective.final_head(self.student.head)
        model = heads.with_head(self.model, self.path, head)
        if self.frozen:  # so that no later change to either reaches the other
            model = model.variant(module=copy.deepcopy(model.module).cpu().float())
        return model.eval()


def _habits(model: Classifier) -> list[object]:
    """What shows only in training: dropout, momentum, and which weights are frozen."""
    module = copy.deepcopy(model.module)
    settings = [
        (name, value)
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str) and name != "training"
    ]
    frozen = [not weight.requires_grad for weight in module.parameters()]
    training = model.variant(module=module)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        training.cpu().train()
        return [settings, frozen, training(training.fixed_input()).numpy()]


def _lay_out(module: nn.Module, layout: torch.memory_format) -> None:
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=layout)


def _optimise(
    trainee: _Trainee,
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
                score = _score(student, val_feed, schedule) if val_feed else 0.0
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


def _validation_groups(val: ImageSet, schedule: Schedule) -> Index:
    if schedule.select == "worst-group":
        return groups_of(val, attributes_of(val))
    return val.table.codes("label").astype(np.int64)


def _validation_key(val: ImageSet, schedule: Schedule) -> str:
    return fingerprint(val, _validation_groups(val, schedule))


def _score(student: Student, feed: Feed, schedule: Schedule) -> float:
    """Balanced or worst-group accuracy."""
    every = np.arange(len(feed.data))
    student.eval()
    with torch.no_grad():
        parts = np.split(every, range(schedule.batch_size, len(every), schedule.batch_size))
        answers = torch.cat([student(Step(feed, rows, 0).inputs()).argmax(1) for rows in parts])
    student.train()
    groups = _validation_groups(feed.data, schedule)
    accuracies = np.bincount(groups, (answers == feed.labels).cpu().numpy()) / np.bincount(groups)
    return float(accuracies.min() if schedule.select == "worst-group" else accuracies.mean())


def _seed_everything(seed: int, run: Run) -> None:
    """For dropout and torchvision's transforms, inside a fork of the caller's generators."""
    torch.default_generator.manual_seed(seed)
    if run.device.type == "cuda":
        torch.cuda.default_generators[run.device.index or 0].manual_seed(seed)
