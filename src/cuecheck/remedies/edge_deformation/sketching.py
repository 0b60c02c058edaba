"""What the generator is given of an image: its edges, and its colours without their detail."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from cuecheck.interventions import edges, spline
from cuecheck.interventions.colour import grey
from cuecheck.training.feeds import full_precision

_SHRINK = 4
_SOFTNESS = 0.1  # in Sobel's magnitude


@dataclass(frozen=True)
class Sketch:
    edges: Tensor
    texture: Tensor
    images: Tensor  # what the other two were taken from, deformed like them

    def select(self, rows: slice) -> "Sketch":
        return Sketch(self.edges[rows], self.texture[rows], self.images[rows])


@dataclass(frozen=True)
class Deformation:
    strength: float
    grid: int

    def __call__(self, images: Tensor, seeds: Tensor) -> Tensor:
        with full_precision(images.device):
            return spline.Bend(images, seeds, self.strength, self.grid)(images, "border")

    def of_sketch(self, sketch: Sketch, seeds: Tensor) -> Sketch:
        """One spline for all three. Beyond the border are its colours, but no edges."""
        with full_precision(sketch.edges.device):
            bend = spline.Bend(sketch.edges, seeds, self.strength, self.grid)
            return Sketch(
                bend(sketch.edges), bend(sketch.texture, "border"), bend(sketch.images, "border")
            )


@dataclass(frozen=True)
class Sketcher:
    floor: float
    informative: bool

    def __call__(self, images: Tensor) -> Sketch:
        size = images.shape[2:]
        with full_precision(images.device):
            small = [side // _SHRINK for side in size]
            shrunk = functional.interpolate(images, small, mode="bilinear", antialias=True)
            texture = functional.interpolate(shrunk, size, mode="bilinear")
            return Sketch(
                edges.edge_map(grey(images), self.floor, self.informative), texture, images
            )

    def soft_edges(self, images: Tensor) -> Tensor:
        """From 0 to 1 and differentiable: how far Canny's gradient is above the floor."""
        with full_precision(images.device):
            across, down = edges.sobel(edges.blurred(grey(images), 1.0))
            magnitude = (across.square() + down.square() + 1e-8).sqrt()
            return ((magnitude - self.floor) / _SOFTNESS).sigmoid()
