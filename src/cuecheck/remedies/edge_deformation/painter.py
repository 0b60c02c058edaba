"""The generator with its discriminator, their losses, and the first stage of their training."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.data.splitting import Index
from cuecheck.remedies.edge_deformation.networks import Discriminator, Generator, Judgement
from cuecheck.remedies.edge_deformation.sketching import Sketch, Sketcher
from cuecheck.training.auxiliary import Auxiliary
from cuecheck.training.fit import TrainingError
from cuecheck.training.objective import Step
from cuecheck.training.schedule import OwnPace

_RATE = 3e-3
_MATCHING = 10.0
_SAMPLE = 32
# Shares of the real images' contrast, below which the generator has collapsed.
_LEAST_CONTRAST, _LEAST_RESPONSE = 0.05, 0.01
_MEND = (
    "Try another --seed, a higher edge-deformation.pixel_weight or edge-deformation.width, or "
    "more edge-deformation.generator_steps."
)


def pace(rate: float, steps: int) -> OwnPace:
    """The paper cuts its rates after 60 of 100 epochs."""
    return OwnPace(rate, round(0.6 * steps), momentum=0.5)


def own_batch(batch_size: int) -> int:
    """How many images a step the generator learns from. They are most of the cost."""
    return max(batch_size // 4, 1)


def sample_rows(count: int) -> Index:
    return np.linspace(0, count - 1, min(count, _SAMPLE)).astype(np.int64)


def hinge(real: Judgement, painted: Judgement) -> Tensor:
    return (1 - real.realism).relu().mean() + (1 + painted.realism).relu().mean()


class Painter(Auxiliary):
    """As an `Auxiliary` it is stage 1, which learns to repaint images from undeformed edges."""

    if_diverged = f"The generator collapsed. {_MEND}"
    if_too_large = "Lower train.batch_size or edge-deformation.width."

    def __init__(
        self,
        sketcher: Sketcher,
        width: int,
        textured: bool,
        pixel_weight: float,
        classes: int,
        steps: int,
    ) -> None:
        super().__init__()
        self.sketcher, self.pixel_weight, self.steps = sketcher, pixel_weight, steps
        self.generator, self.discriminator = (
            Generator(width, textured),
            Discriminator(width, classes),
        )
        self.to(memory_format=torch.channels_last)

    def own_paces(self) -> Sequence[tuple[nn.Module, OwnPace]]:
        return [(self, pace(_RATE, self.steps))]

    def paint(self, sketch: Sketch) -> Tensor:
        painted: Tensor = self.generator(sketch.edges, sketch.texture)
        return painted

    def forward(self, step: Step) -> Tensor:
        sketch = self.sketcher(step.batch.images)
        shared, real, painted = self.contest(sketch, self.paint(sketch))
        pairs = zip(painted.features, real.features, strict=True)
        matching = torch.stack([functional.l1_loss(a, b.detach()) for a, b in pairs]).mean()
        classes = sum(functional.cross_entropy(j.classes, step.labels) for j in (real, painted))
        return shared + _MATCHING * matching + classes

    def contest(self, sketch: Sketch, images: Tensor) -> tuple[Tensor, Judgement, Judgement]:
        """The losses that both stages share, and the judgements of real and painted images."""
        real, painted = self.discriminator(sketch.images), self.discriminator.fixed(images)
        judging = hinge(real, self.discriminator(images.detach()))
        # Without this, it learns to tell the class by its outline and to draw that class's texture.
        pixels = self.pixel_weight * functional.l1_loss(images, sketch.images)
        return judging - painted.realism.mean() + pixels, real, painted

    @torch.no_grad()
    def verify(self, step: Step) -> None:
        self.refuse_collapse(step.feed.pixels(sample_rows(len(step.feed.data))).images)

    def refuse_collapse(self, images: Tensor) -> None:
        sketch = self.sketcher(images)
        painted, contrast = self.paint(sketch), images.std((2, 3)).mean()
        within, between = painted.std((2, 3)).mean(), painted.std(0, correction=0).mean()
        if not (
            within >= _LEAST_CONTRAST * contrast
            and between >= _LEAST_CONTRAST * images.std(0, correction=0).mean()
        ):
            raise TrainingError(f"The generator collapsed: its images are nearly constant. {_MEND}")
        change = (painted - self.generator(torch.zeros_like(sketch.edges), sketch.texture)).abs()
        if (change * sketch.edges).mean() < _LEAST_RESPONSE * contrast * sketch.edges.mean():
            raise TrainingError(
                f"The generator collapsed: it draws the same with and without the edges. {_MEND}"
            )
