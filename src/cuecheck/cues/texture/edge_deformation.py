"""SDbOA (He et al., 2023). docs/edge-deformation.md lists where this departs from the paper."""

import dataclasses
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.hashing import derive_seed
from cuecheck.cues.texture.edge_generator import (
    Deformation,
    Painter,
    Sketcher,
    own_batch,
    pace,
    sample_rows,
)
from cuecheck.data.splitting import Index
from cuecheck.edits.base import seeds_from
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Need, register
from cuecheck.training.adversarial import Epsilon, perturbed
from cuecheck.training.augmentation import refuse_allowed
from cuecheck.training.context import Context
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Objective, Step, TrainableModel
from cuecheck.training.schedule import AdamSchedule

_RATE = 1e-4

_SMALLEST_CELL = 3  # pixels
_ATTACKS = "attacks"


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

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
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

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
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


@register("edge-deformation", revision=1)
@dataclass(frozen=True)
class EdgeDeformation:
    """Trains on images that a generator repaints from their bent edges and blurred colours."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    mode: Annotated[
        Literal["online", "offline"],
        Field(description="online draws anew at each step, and goes on training the generator."),
    ] = "online"
    copies: Annotated[
        int, Field(ge=1, le=1000, description="For offline: fixed deformations of each image.")
    ] = 4
    strength: Annotated[
        float,
        Field(ge=0, le=0.5, description="Lambda: how far the grid's corners move, in half sides."),
    ] = 0.05
    grid: Annotated[int, Field(ge=1, le=16, description="Cells along each side.")] = 4
    real: Annotated[
        float, Field(ge=0, lt=1, description="The share of each batch that stays as it is.")
    ] = 0.25
    edges: Annotated[
        Literal["both", "canny"], Field(description="both adds self-information to Robust Canny.")
    ] = "both"
    floor: Annotated[
        float, Field(ge=0, le=4, description="Robust Canny ignores gradients up to this.")
    ] = 0.3
    generator: Annotated[
        Literal["two-branch", "pix2pix", "none"],
        Field(description="pix2pix has no texture branch; none deforms the image itself."),
    ] = "two-branch"
    width: Annotated[
        int, Field(ge=2, le=256, description="Channels of the first layers. Full size is 64.")
    ] = 8
    generator_steps: Annotated[
        int | None, Field(ge=1, description="Of stage 1. Default: as many as the classifier's.")
    ] = None
    pixel_weight: Annotated[
        float,
        Field(
            ge=0,
            allow_inf_nan=False,
            description="Of the L1 loss that keeps the generator from inventing texture.",
        ),
    ] = 1000.0
    edge_weight: Annotated[
        float,
        Field(ge=0, allow_inf_nan=False, description="Of the edge loss, in online's stage 2."),
    ] = 10.0
    pgd_steps: Annotated[
        int, Field(ge=0, description="Above 0, adds adversarial training with so many steps.")
    ] = 0
    epsilon: Epsilon = 8 / 255

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        for cue in self._cues():
            refuse_allowed(cue, context)
        height, width = model.spec.shape
        if min(height, width) < _SMALLEST_CELL * self.grid:
            raise InputError(
                f"Images of {height}x{width} are too small to deform on a grid of {self.grid}. Use "
                f"a --size of {_SMALLEST_CELL * self.grid} or more, or lower edge-deformation.grid."
            )
        if self.pgd_steps and context.schedule.layers == "head":
            raise UnmetNeedError(
                "edge-deformation.pgd_steps attacks the whole network, but only the head would "
                "be trained. Add --set train.layers=all."
            )
        if self.generator != "none":
            sample = context.train.load(sample_rows(len(context.train)), model.spec).images
            if not self._sketcher()(sample).edges.any():
                raise InputError(
                    f"No edges were found in {len(sample)} images of {context.train.source}. If "
                    "they are faint, set edge-deformation.edges=both."
                )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        record = context.record
        record.edits = sorted({*record.edits, *self._cues()})
        record.probe_edits += [_ATTACKS] * bool(self.pgd_steps)
        painter = None if self.generator == "none" else self._painter(model, context)
        diet = Diet(Deformation(self.strength, self.grid), self.real, self.pgd_steps, self.epsilon)
        if self.mode == "online":
            steps = context.schedule.steps
            return context.fit(model, Online(painter, diet, self.edge_weight, steps))
        with tempfile.TemporaryFile() as file:
            seed = derive_seed(record.seed, "deformations")
            return context.fit(model, Offline(painter, diet, self.copies, seed, file))

    def _cues(self) -> list[str]:
        return ["texture", *[_ATTACKS] * bool(self.pgd_steps)]

    def _sketcher(self) -> Sketcher:
        return Sketcher(self.floor, self.edges == "both")

    def _painter(self, model: Classifier, context: Context) -> Painter:
        """Stage 1. Its key leaves out the settings of stage 2, so that their variants share it."""
        sketcher, steps = self._sketcher(), self.generator_steps or context.schedule.steps
        design = self.width, self.generator == "two-branch", self.pixel_weight
        classes = int(context.train.table["label"].max()) + 1
        return context.fit_auxiliary(
            lambda: Painter(sketcher, *design, classes, steps),
            model.spec,
            stage="generator",
            steps=steps,
            batch_size=own_batch(context.schedule.batch_size),
            key=(dataclasses.asdict(sketcher), design),
        )
