"""SWAD: dense weight averaging within a valley of validation loss (Cha et al., 2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim.swa_utils import update_bn

from cuecheck.core.errors import UnmetNeedError
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step, TrainableModel

_SEGMENTS, _LONGEST_SEGMENT = 20, 100
_BATCHES_FOR_NORMS = 50


class Valley(nn.Module):
    """Takes each segment's summed weights and closing loss, and holds only a few sums.

    A sum's last entry counts its steps.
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


class Averaging(Objective):
    validates = state_is_shared = True

    def __init__(self, settings: "Swad", steps: int) -> None:
        super().__init__()
        self.settings, self.steps = settings, steps
        self.length = settings.segment or min(max(steps // _SEGMENTS, 1), _LONGEST_SEGMENT)

    def start(self, student: TrainableModel) -> None:
        size, given = sum(weight.numel() for weight in _learning(student)) + 1, self.settings
        self.segment: Tensor = nn.Buffer(torch.zeros(size))
        self.valley = Valley(size, given.settle, given.patience, given.tolerance)

    @torch.no_grad()
    def after_step(
        self, student: TrainableModel, step: Step, done: int, validation_loss: Callable[[], float]
    ) -> None:
        weights = _learning(student)
        if not self.valley.ended:
            self.segment[:-1] += parameters_to_vector(w.contiguous() for w in weights)
            self.segment[-1] += 1
            if done % self.length == 0 or done == self.steps:
                self.valley.add(self.segment, validation_loss())
                self.segment.zero_()
        if done == self.steps:
            total = self.valley.total()
            means = (total[:-1] / total[-1]).split([weight.numel() for weight in weights])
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
    """Batch norms' statistics belong to the last weights, not to the average."""
    draws, count = step.draws("norms"), len(step.feed.data)
    rows = (draws.choice(count, len(step.rows), replace=False) for _ in range(_BATCHES_FOR_NORMS))
    update_bn((Step(step.feed, part, step.seed).inputs() for part in rows), student)


@register("swad", revision=1)
@dataclass(frozen=True)
class Swad:
    """Averages the weights of every step for which validation loss stays low."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    segment: Annotated[
        int | None,
        Field(ge=1, description="Steps between validations. Default: a twentieth, up to 100."),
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
        objective = Averaging(self, context.schedule.steps)
        return context.fit(model, objective, select="last", shape=self.schedule)
