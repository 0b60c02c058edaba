"""Stage 2: the classifier learns from deformed images, drawn at each step or once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.data.splitting import Index
from cuecheck.interventions.base import seeds_from
from cuecheck.remedies.edge_deformation.painter import Painter, own_batch, pace
from cuecheck.remedies.edge_deformation.sketching import Deformation
from cuecheck.training.fit import TrainingError
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.training.schedule import OwnPace
from cuecheck.treatments.adversarial import perturbed

_RATE = 1e-4


@dataclass(frozen=True)
class Diet:
    """What the classifier sees."""

    deformation: Deformation
    real: float  # the share of each batch that stays as it is
    pgd_steps: int
    epsilon: float


class Deforming(Objective, ABC):
    """With no painter, the images themselves are deformed."""

    def __init__(self, painter: Painter | None, diet: Diet) -> None:
        super().__init__()
        self.painter, self.diet = painter, diet

    @abstractmethod
    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        """The student's inputs for these images, and the generator's own losses."""

    def forward(self, student: Student, step: Step) -> Tensor:
        diet, real = self.diet, int(self.diet.real * len(step.rows))
        drawn, losses = self.drawn(step, step.rows[real:])
        inputs = torch.cat([step.inputs()[:real], drawn])
        if diet.pgd_steps:
            attacked = perturbed(student, inputs, step.labels, diet.epsilon, diet.pgd_steps)
            inputs = inputs + (attacked - inputs).detach()  # gradients still reach the generator
        return functional.cross_entropy(student(inputs), step.labels) + losses


class Online(Deforming):
    """New deformations at every step, from a generator that goes on learning."""

    def __init__(self, painter: Painter | None, diet: Diet, edge_weight: float, steps: int) -> None:
        super().__init__(painter, diet)
        self.edge_weight, self.steps = edge_weight, steps

    def own_paces(self) -> Sequence[tuple[nn.Module, OwnPace]]:
        return [(self.painter, pace(_RATE, self.steps))] if self.painter else []

    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        images, seeds = step.batch.images[-len(rows) :], seeds_from(np.arange(len(rows)), step.seed)
        painter, deformation = self.painter, self.diet.deformation
        if painter is None:
            return step.encoded(deformation(images, seeds)), 0.0
        sketch = deformation.of_sketch(painter.sketcher(images), seeds)
        count = own_batch(len(step.rows))
        lesson = sketch.select(slice(count))
        painted = painter.paint(lesson)
        edges = functional.l1_loss(painter.sketcher.soft_edges(painted), lesson.edges)
        losses = painter.contest(lesson, painted)[0] + self.edge_weight * edges
        if count < len(rows):
            with torch.no_grad():
                rest = painter.paint(sketch.select(slice(count, None)))
            painted = torch.cat([painted, rest])
        return step.encoded(painted), losses

    def verify(self, step: Step) -> None:
        if self.painter:
            self.painter.verify(step)


class Offline(Deforming):
    """`copies` fixed deformations of each image. Each is drawn when first needed, into `file`."""

    def __init__(
        self, painter: Painter | None, diet: Diet, copies: int, seed: int, file: IO[bytes]
    ) -> None:
        super().__init__(painter and painter.requires_grad_(False), diet)
        self.copies, self.seed, self.file = copies, seed, file
        self.places: dict[int, int] = {}  # in the file, by the copy's number
        self.shape: tuple[int, ...] = ()

    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        numbers = rows * self.copies + step.draws("copy").integers(self.copies, size=len(rows))
        if new := sorted(set(numbers.tolist()) - self.places.keys()):
            self._store(new, self._draw(step, np.array(new)).half().cpu().numpy())
        stored = np.empty((len(rows), *self.shape), np.float16)
        for row, number in enumerate(numbers.tolist()):
            self.file.seek(self.places[number])
            stored[row].flat = np.frombuffer(self.file.read(stored[row].nbytes), np.float16)
        return torch.from_numpy(stored).to(step.feed.device, torch.float32), 0.0

    def _draw(self, step: Step, numbers: Index) -> Tensor:
        """Pixels, or their features if only a head is trained."""
        images = step.feed.pixels(numbers // self.copies).images
        seeds, deformation = seeds_from(numbers, self.seed), self.diet.deformation
        if self.painter is None:
            return step.encoded(deformation(images, seeds))
        sketch = deformation.of_sketch(self.painter.sketcher(images), seeds)
        return step.encoded(self.painter.paint(sketch))

    def _store(self, numbers: Sequence[int], inputs: np.ndarray) -> None:
        self.shape = inputs.shape[1:]
        end = len(self.places) * inputs[0].nbytes
        self.places |= {number: end + row * inputs[0].nbytes for row, number in enumerate(numbers)}
        try:
            self.file.seek(end)
            self.file.write(inputs.tobytes())
            self.file.flush()
        except OSError as error:
            raise TrainingError(
                f"The deformed images cannot be stored ({error.strerror}). Set TMPDIR to a folder "
                "with room, or lower edge-deformation.copies."
            ) from error
