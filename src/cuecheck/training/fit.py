"""Training a classifier, or another network such as a generator. Callers supply only a loss."""

import copy
import dataclasses
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.groups import attributes_of, groups_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.edits.base import identity
from cuecheck.engine.cache import code_fingerprint
from cuecheck.engine.identity import identity_of, sample_outputs, weights_fingerprint
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.training.feeds import ActivationFeed, FeatureFeed, Feed, PixelFeed, Sampling
from cuecheck.training.last_stage import SplitBody, last_stage, split
from cuecheck.training.loop import Loop, TrainingTask, own_randomness, packed, unpacked
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.schedule import AdamSchedule, Schedule

_CHECKS = 10  # of the validation images, under a selection rule


class TrainingSetup:
    """Makes a trainable copy of a classifier, and turns it back into one afterwards."""

    def __init__(
        self, model: Classifier, objective: Objective, schedule: Schedule, run: Run
    ) -> None:
        self.objective, self.schedule, self.run = objective, schedule, run
        self.path = heads.find_head(model)
        self.frozen = schedule.layers == "head"
        # bf16 has the range of fp32. A model may overflow in fp16, so it must pass the run's check.
        self.mixed = not self.frozen and (
            run.precision == "bf16"
            or (run.precision == "fp16" and bool(run.prepare(model).autocast))
        )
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
        if schedule.layers == "last-stage":
            stage = last_stage(self.model)
            body.requires_grad_(False)
            nn.ParameterList(stage).requires_grad_(True)
            if self.path and schedule.frozen_norms and isinstance(body, Classifier):
                body = split(body) or body
        head = head.float().requires_grad_(True)
        self.student = TrainableModel(body, head, steady=schedule.frozen_norms)
        objective.start(self.student)
        self.parts = nn.ModuleList([self.student, objective]).to(run.device)

    def feed(self, data: ImageSet, edited: bool) -> Feed:
        if self.frozen and self.path:
            edits = self.objective.edits if edited else ()
            copies, rows = self.schedule.copies, self.objective.edited_rows
            return FeatureFeed(data, self.model, self.path, self.run, edits, copies, rows)
        layout = torch.channels_last
        try:  # a model that calls `view` may refuse the faster layout
            _lay_out(self.parts, layout)
            with torch.no_grad():
                images = self.model.fixed_input().to(self.run.device, memory_format=layout)
                self.student.eval()(images)
        except RuntimeError:
            _lay_out(self.parts, layout := torch.contiguous_format)
        body, schedule = self.student.body, self.schedule
        if isinstance(body, SplitBody) and len(data) < schedule.steps * schedule.batch_size:
            return ActivationFeed(data, self.model.spec, self.run, layout, body, self.mixed)
        return PixelFeed(data, self.model.spec, self.run, layout)

    def finished(self) -> Classifier:
        self.parts.cpu().eval().zero_grad()
        _lay_out(self.parts, torch.contiguous_format)
        if self.schedule.layers == "last-stage":  # or a later remedy would find the rest frozen
            self.model.requires_grad_(True)
        if self.path is None:
            return self.model.eval()
        head = self.objective.final_head(self.student.head)
        model = heads.with_head(self.model, self.path, head)
        if self.frozen:  # so that no later change to either reaches the other
            model = model.variant(module=copy.deepcopy(model.module).cpu().float())
        return model.eval()


def training_behaviour(model: Classifier) -> list[object]:
    """For a cache key: what shows only in training, such as dropout and frozen weights."""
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


def _validation_groups(val: ImageSet, schedule: Schedule) -> Index:
    if schedule.select == "worst-group":
        return groups_of(val, attributes_of(val))
    return val.table.codes("label").astype(np.int64)


def validation_key(val: ImageSet, schedule: Schedule) -> str:
    return fingerprint(val, _validation_groups(val, schedule))


def _of_each_image(
    student: TrainableModel, feed: Feed, batch_size: int, read: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    steps = [Step(feed, rows, 0) for rows in chunks(np.arange(len(feed.data)), batch_size)]
    world = feed.run.world
    own = steps[world.rank :: world.size]
    student.eval()
    with torch.no_grad():
        found = world.each(
            "validation", lambda: [read(student(s.inputs()), s.labels).cpu() for s in own]
        )
    student.train()
    return torch.cat([found[n % world.size][n // world.size] for n in range(len(steps))])


def validation_loss(student: TrainableModel, feed: Feed, schedule: Schedule) -> float:
    """Cross-entropy on the validation images, with classes weighted as in training."""
    each = functools.partial(functional.cross_entropy, reduction="none")
    losses = _of_each_image(student, feed, schedule.batch_size, each).numpy()
    if not schedule.balance:
        return float(losses.mean())
    classes = feed.data.table.codes("label")
    return float((np.bincount(classes, losses) / np.bincount(classes)).mean())


def validation_score(student: TrainableModel, feed: Feed, schedule: Schedule) -> float:
    """Balanced or worst-group accuracy on the validation images."""
    answers = _of_each_image(student, feed, schedule.batch_size, lambda logits, _: logits.argmax(1))
    groups = _validation_groups(feed.data, schedule)
    accuracies = np.bincount(groups, (answers == feed.labels.cpu()).numpy()) / np.bincount(groups)
    return float(accuracies.min() if schedule.select == "worst-group" else accuracies.mean())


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
        setup = TrainingSetup(model, objective, schedule, run)
        name = key and fingerprint(
            [code_fingerprint(), key, seed, run.seed, run.device.type],
            [run.precision, run.scoring_precision],
            [identity_of(model).whole, sample_outputs(model, train)],
            [
                train,
                selecting and validation_key(selecting, schedule),
                dataclasses.asdict(schedule),
            ],
            [sampling.rows, sampling.weights, [identity(edit) for edit in objective.edits]],
            [str(torch.__version__), setup.frozen or training_behaviour(model)],
            [tensor.cpu().numpy() for tensor in objective.given()],
        )
        batches = sampling.batches(len(train), schedule.batch_size, seed)
        topic = fingerprint(weights_fingerprint(model), train, key) if run.world.size > 1 else ""
        saved = Loop(run, schedule.steps, seed, str(name or ""), title, began, topic).result(
            lambda: _task(setup, train, selecting), batches
        )
        setup.student.load_state_dict(unpacked("best", saved))
        step, notes = int(saved["best step"]), saved["best notes"].tolist()
        return Fitted(setup.finished(), step, float(saved["seconds"]), notes)


def _task(setup: TrainingSetup, train: ImageSet, val: ImageSet | None) -> TrainingTask:
    student, objective, schedule = setup.student, setup.objective, setup.schedule
    feed = setup.feed(train, edited=True)
    val_feed = None if val is None else objective.validation_feed(setup.feed(val, edited=False))
    own = [
        (list(network.parameters()), schedule) for network, schedule in objective.own_schedules()
    ]
    apart = {weight for weights, _ in own for weight in weights}
    rest = [weight for weight in setup.parts.parameters() if weight not in apart]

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
            weights = packed("best", student.state_dict())
            best = {**weights, "best score": np.array(score), "best step": np.array(done)}
        return {**best, "best notes": np.array(objective.notes(), dtype=str)}

    return TrainingTask(
        parts=setup.parts,
        schedules=[(rest, schedule), *own],
        feed=feed,
        loss=lambda step: objective(student, step),
        kept=kept,
        mixed=setup.mixed,
        if_diverged=f"Lower train.learning_rate, which is {schedule.learning_rate:g}.",
        if_too_large="Lower train.batch_size, or set train.layers=head.",
        divisible=objective.divisible(),
    )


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
                mixed=run.precision == "bf16",  # nothing has checked these networks in fp16
                if_diverged=network.if_diverged,
                if_too_large=network.if_too_large,
            )

        batches = Sampling().batches(len(data), batch_size, seed)
        loop = Loop(run, steps, seed, name, title, began, fingerprint(data))
        saved = loop.result(task, batches)
        network.cpu().zero_grad()
        network.load_state_dict(unpacked("best", saved))
    return network, float(saved["seconds"])
