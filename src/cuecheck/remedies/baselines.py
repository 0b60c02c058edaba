"""Remedies with no groups and no edits: plain training, ensembles, spectral decoupling and SWAD.

SWAD is dense weight averaging within a valley of validation loss (Cha et al., 2021).
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.hashing import derive_seed
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.heads import ensemble_of
from cuecheck.plugins import Need, register
from cuecheck.training.context import Context, Unconditional
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.schedule import AdamSchedule

_SEGMENTS, _LONGEST_SEGMENT = 20, 100
_FEWEST_SEGMENTS, _SHORT_SEGMENT = 10, 16  # over fewer steps, noise passes for a valley
_BATCHES_FOR_NORMS = 50


@register("erm", revision=1)
@dataclass(frozen=True)
class PlainTraining(Unconditional):
    """Plain training: the control that every remedy is set against."""

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, Objective())


def redrawn(model: Classifier, seed: int) -> Classifier:
    """Copies the model with its weights shuffled, which redraws them by whatever scheme it used."""
    other = model.variant(module=copy.deepcopy(model.module))
    generator = torch.Generator().manual_seed(seed)
    for weight in other.parameters():
        if weight.ndim > 1 and weight.requires_grad:
            order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
            weight.data = weight.data.flatten()[order].view(weight.shape)
    return other


@register("ensemble", revision=1)
@dataclass(frozen=True)
class Ensemble(Unconditional):
    """Averages the logits of the control and of further networks, each trained as long.

    It helps when features are about equally simple. Otherwise every member learns the same one.
    """

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    members: Annotated[int, Field(ge=2, le=32, description="With the control.")] = 3

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        members, whole = [context.control()], context.schedule.layers != "head"
        for number in range(2, self.members + 1):
            seed = derive_seed(context.record.seed, "member", number)
            start = redrawn(model, seed) if whole and context.from_scratch else model
            stage = None if number == self.members else f"member {number}"
            members.append(context.fit(start, Objective(), stage=stage, seed=seed))
        return ensemble_of(members, same_features=not whole)


class LogitPenalty(Objective):
    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = penalty

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        logits = student(step.inputs())
        penalty: Tensor = self.penalty * logits.square().mean()
        return functional.cross_entropy(logits, step.labels) + penalty


@register("spectral-decoupling", revision=1)
@dataclass(frozen=True)
class SpectralDecoupling(Unconditional):
    """Penalises large logits, so that weaker features keep learning."""

    penalty: Annotated[
        float | None,
        Field(
            ge=0, description="On the mean squared logit. Default: 0.1; 0.0001 above 100 classes."
        ),
    ] = None

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        penalty = self.penalty
        if penalty is None:
            penalty = 0.1 if model.outputs <= 100 else 1e-4
        return context.fit(model, LogitPenalty(penalty), weight_decay=0.0)


class LossValley(nn.Module):
    """Follows the validation loss, and sums the weights of the steps within its valley.

    It takes each segment's summed weights and closing loss. A sum's last entry counts its steps.
    """

    def __init__(self, size: int, settle: int, patience: int, tolerance: float) -> None:
        super().__init__()
        self.patience, self.tolerance = patience, tolerance
        self.recent: Tensor = nn.Buffer(torch.zeros(settle, size))
        self.losses: Tensor = nn.Buffer(torch.full((settle,), -torch.inf))
        self.inside: Tensor = nn.Buffer(torch.zeros(size))
        self.above: Tensor = nn.Buffer(torch.zeros(size))  # inside too, unless their run is long
        self.run_above: Tensor = nn.Buffer(torch.tensor(0))
        self.threshold: Tensor = nn.Buffer(torch.tensor(torch.nan))
        self.before: Tensor = nn.Buffer(torch.tensor(0))  # steps

    @property
    def found(self) -> bool:
        return not self.threshold.isnan()

    @property
    def ended(self) -> bool:
        return int(self.run_above) >= self.patience

    def add(self, segment: Tensor, loss: float) -> None:
        if self.found:
            self._follow(segment, loss)
            return
        self.before += int(self.recent[0, -1])
        self.recent = torch.cat([self.recent[1:], segment[None]])
        self.losses = torch.cat([self.losses[1:], self.losses.new_tensor([loss])])
        if self.losses.isfinite().all() and self.losses[0] == self.losses.min():
            self.threshold = self.tolerance * self.losses.mean()
            for earlier, its_loss in zip(self.recent, self.losses.tolist(), strict=True):
                self._follow(earlier, its_loss)

    def _follow(self, segment: Tensor, loss: float) -> None:
        if self.ended:
            return
        self.above += segment
        self.run_above += 1
        if loss <= self.threshold:
            self.inside += self.above
            self.above.zero_()
            self.run_above.zero_()

    def total(self) -> Tensor:
        if not self.found:
            return self.recent[-1]
        return self.inside if self.ended else self.inside + self.above


class WeightAveraging(Objective):
    """Trains on the loss of `objective`, and ends with the mean of the valley's weights."""

    validates = True

    def __init__(self, settings: "Swad", steps: int, objective: Objective | None = None) -> None:
        super().__init__()
        self.settings, self.steps, self.objective = settings, steps, objective or Objective()
        length = max(steps // _SEGMENTS, min(steps // _FEWEST_SEGMENTS, _SHORT_SEGMENT), 1)
        self.length = settings.segment or min(length, _LONGEST_SEGMENT)

    def divisible(self) -> bool:
        return self.objective.divisible()

    def given(self) -> list[Tensor]:
        return self.objective.given()

    def start(self, student: TrainableModel) -> None:
        self.objective.start(student)
        size, given = sum(weight.numel() for weight in _learning(student)) + 1, self.settings
        self.segment: Tensor = nn.Buffer(torch.zeros(size))
        self.valley = LossValley(size, given.settle, given.patience, given.tolerance)

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        loss: Tensor = self.objective(student, step)
        return loss

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        return self.objective.own_schedules()

    def final_head(self, head: nn.Module) -> nn.Module:
        return self.objective.final_head(head)

    @torch.no_grad()
    def after_step(
        self, student: TrainableModel, step: Step, done: int, validation_loss: Callable[[], float]
    ) -> None:
        weights = _learning(student)
        sizes = [weight.numel() for weight in weights]
        if not self.valley.ended:
            for weight, own in zip(weights, self.segment[:-1].split(sizes), strict=True):
                own.view(weight.shape).add_(weight)
            self.segment[-1] += 1
            if done % self.length == 0 or done == self.steps:
                self.valley.add(self.segment, validation_loss())
                self.segment.zero_()
        if done == self.steps:
            total = self.valley.total()
            means = (total[:-1] / total[-1]).split(sizes)
            for weight, mean in zip(weights, means, strict=True):
                weight.copy_(mean.view(weight.shape))
            _measure_norms(student, step)

    def notes(self) -> list[str]:
        if not self.valley.found:
            return [
                "Validation loss found no valley, so only the last segment was averaged. Train for "
                "longer."
            ]
        before, count = int(self.valley.before), int(self.valley.total()[-1])
        return [f"The weights of steps {before + 1:,} to {before + count:,} were averaged."]


def _learning(student: TrainableModel) -> list[nn.Parameter]:
    return [weight for weight in student.parameters() if weight.requires_grad]


def _measure_norms(student: TrainableModel, step: Step) -> None:
    """Measures the statistics of unfrozen batch norms again, as they fit only the last weights."""
    norms = {m: m.momentum for m in student.modules() if isinstance(m, _BatchNorm) and m.training}
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    draws, count = step.draws("norms"), len(step.feed.data)
    for _ in range(_BATCHES_FOR_NORMS if norms else 0):
        rows = draws.choice(count, len(step.rows), replace=False)
        student(Step(step.feed, rows, step.seed).inputs())
    for norm, momentum in norms.items():
        norm.momentum = momentum


@register("swad", revision=1)
@dataclass(frozen=True)
class Swad:
    """Averages the weights of every step for which validation loss stays low."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    segment: Annotated[
        int | None,
        Field(
            ge=1,
            description="Steps between validations. Default: 5 to 10% of all, up to 100.",
        ),
    ] = None
    settle: Annotated[
        int, Field(ge=1, le=10, description="It starts at a loss that is lowest of this many.")
    ] = 3
    patience: Annotated[
        int, Field(ge=1, description="It ends before this many high losses in a row.")
    ] = 6
    tolerance: Annotated[
        float, Field(ge=1, description="A loss is high at this many times those at the start.")
    ] = 1.3
    schedule: Annotated[
        Literal["constant", "cosine", "one-cycle"],
        Field(description="Of the learning rate. One that falls leaves little to average."),
    ] = "constant"

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        if context.val is None:
            raise UnmetNeedError("It follows the loss on validation images. Add --val DATA.")

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return self.fit(model, Objective(), context)

    def fit(self, model: Classifier, objective: Objective, context: Context) -> Classifier:
        averaging = WeightAveraging(self, context.schedule.steps, objective)
        return context.fit(model, averaging, select="last", shape=self.schedule)


@dataclass(frozen=True)
class Averaged:
    """The setting of every remedy whose published figures include SWAD."""

    average: Annotated[
        bool | None,
        Field(
            description="Average the weights as swad does. Default: if more than the head of a "
            "pretrained model is trained."
        ),
    ] = None

    def check_averaging(self, model: Classifier, context: Context) -> None:
        if self.average:
            Swad().check(model, context, context.run)

    def fit_averaged(self, model: Classifier, objective: Objective, context: Context) -> Classifier:
        tuning = not context.from_scratch and context.schedule.layers != "head"
        if self.average or (self.average is None and tuning and context.val is not None):
            return Swad().fit(model, objective, context)
        return context.fit(model, objective)
