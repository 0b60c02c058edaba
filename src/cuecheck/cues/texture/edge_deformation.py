"""The remedy `edge-deformation`, which is SDbOA (He et al., 2023).

docs/edge-deformation.md lists where it departs from the paper.
"""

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
    EdgeExtractor,
    EdgeGan,
    gan_schedule,
    generator_batch,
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
class BatchSettings:
    """How each batch is deformed and attacked before the classifier sees it."""

    deformation: Deformation
    real: float  # the share of each batch that stays as it is
    pgd_steps: int
    epsilon: float


class Deforming(Objective, ABC):
    """Trains on images generated from deformed edges or, with no GAN, on deformed images."""

    def __init__(self, gan: EdgeGan | None, settings: BatchSettings) -> None:
        super().__init__()
        self.gan, self.settings = gan, settings

    @abstractmethod
    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        """Returns the classifier's inputs for these images, and the generator's own losses."""

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        settings, real = self.settings, int(self.settings.real * len(step.rows))
        drawn, losses = self.drawn(step, step.rows[real:])
        inputs = torch.cat([step.inputs()[:real], drawn])
        if settings.pgd_steps:
            attacked = perturbed(student, inputs, step.labels, settings.epsilon, settings.pgd_steps)
            inputs = inputs + (attacked - inputs).detach()  # gradients still reach the generator
        return functional.cross_entropy(student(inputs), step.labels) + losses


class Online(Deforming):
    """New deformations at every step, from a generator that goes on learning."""

    def __init__(
        self, gan: EdgeGan | None, settings: BatchSettings, edge_weight: float, steps: int
    ) -> None:
        super().__init__(gan, settings)
        self.edge_weight, self.steps = edge_weight, steps

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        return [(self.gan, gan_schedule(_RATE, self.steps))] if self.gan else []

    def drawn(self, step: Step, rows: Index) -> tuple[Tensor, Tensor | float]:
        images, seeds = step.batch.images[-len(rows) :], seeds_from(np.arange(len(rows)), step.seed)
        gan, deformation = self.gan, self.settings.deformation
        if gan is None:
            return step.encoded(deformation(images, seeds)), 0.0
        given = deformation.of_input(gan.extractor(images), seeds)
        count = generator_batch(len(step.rows))
        trained_on = given.select(slice(count))
        generated = gan.generate(trained_on)
        edges = functional.l1_loss(gan.extractor.soft_edges(generated), trained_on.edges)
        losses = gan.shared_loss(trained_on, generated)[0] + self.edge_weight * edges
        if count < len(rows):
            with torch.no_grad():
                rest = gan.generate(given.select(slice(count, None)))
            generated = torch.cat([generated, rest])
        return step.encoded(generated), losses

    def verify(self, step: Step) -> None:
        if self.gan:
            self.gan.verify(step)


class Offline(Deforming):
    """`copies` fixed deformations of each image. Each is drawn when first needed, into `file`."""

    def __init__(
        self, gan: EdgeGan | None, settings: BatchSettings, copies: int, seed: int, file: IO[bytes]
    ) -> None:
        super().__init__(gan and gan.requires_grad_(False), settings)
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
        """Draws the numbered copies, as pixels or, if only a head is trained, as features."""
        images = step.feed.pixels(numbers // self.copies).images
        seeds, deformation = seeds_from(numbers, self.seed), self.settings.deformation
        if self.gan is None:
            return step.encoded(deformation(images, seeds))
        given = deformation.of_input(self.gan.extractor(images), seeds)
        return step.encoded(self.gan.generate(given))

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
            if not self._extractor()(sample).edges.any():
                raise InputError(
                    f"No edges were found in {len(sample)} images of {context.train.source}. If "
                    "they are faint, set edge-deformation.edges=both."
                )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        record = context.record
        record.edits = sorted({*record.edits, *self._cues()})
        record.probe_edits += [_ATTACKS] * bool(self.pgd_steps)
        gan = None if self.generator == "none" else self._trained_gan(model, context)
        settings = BatchSettings(
            Deformation(self.strength, self.grid), self.real, self.pgd_steps, self.epsilon
        )
        if self.mode == "online":
            steps = context.schedule.steps
            return context.fit(model, Online(gan, settings, self.edge_weight, steps))
        with tempfile.TemporaryFile() as file:
            seed = derive_seed(record.seed, "deformations")
            return context.fit(model, Offline(gan, settings, self.copies, seed, file))

    def _cues(self) -> list[str]:
        return ["texture", *[_ATTACKS] * bool(self.pgd_steps)]

    def _extractor(self) -> EdgeExtractor:
        return EdgeExtractor(self.floor, self.edges == "both")

    def _trained_gan(self, model: Classifier, context: Context) -> EdgeGan:
        """Trains the GAN. Its cache key omits stage 2's settings, so that variants share it."""
        extractor, steps = self._extractor(), self.generator_steps or context.schedule.steps
        design = self.width, self.generator == "two-branch", self.pixel_weight
        classes = int(context.train.table["label"].max()) + 1
        return context.fit_auxiliary(
            lambda: EdgeGan(extractor, *design, classes, steps),
            model.spec,
            stage="generator",
            steps=steps,
            batch_size=generator_batch(context.schedule.batch_size),
            key=(dataclasses.asdict(extractor), design),
        )
