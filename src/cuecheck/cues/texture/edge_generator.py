"""The thin-plate splines that deform edges, and the GAN that draws an image over them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from cuecheck.cues.texture.edge_maps import edge_map, soft_edges
from cuecheck.data.splitting import Index
from cuecheck.edits.base import grey, quick_uniform
from cuecheck.training.feeds import full_precision
from cuecheck.training.fit import Auxiliary
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Step
from cuecheck.training.schedule import AdamSchedule

_TINY = 1e-30  # makes r² log r² vanish at 0
_LATTICE = 64
_CACHED_VALUES = 250_000

_SHRINK = 4
_CONTRAST, _FAINT = 0.25, 0.02  # deviations of the pixels
_CACHED_PIXELS = 16_384  # whose many maps stay in the processor's cache

_STRIDE = 8
_RESIDUAL_BLOCKS = 4

_RATE = 3e-3
_MATCHING = 10.0
_SAMPLE = 32
# Shares of the real images' contrast, below which the generator has collapsed.
_LEAST_CONTRAST, _LEAST_RESPONSE = 0.05, 0.01
_MEND = (
    "Try another --seed, a higher edge-deformation.pixel_weight or edge-deformation.width, or "
    "more edge-deformation.generator_steps."
)


def corners(grid: int) -> Tensor:
    """Returns the corners of `grid` × `grid` cells, as [(grid + 1)², 2]."""
    axis = torch.linspace(-1, 1, grid + 1, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis).flip(1)


def moved_corners(seeds: Tensor, grid: int, strength: float) -> Tensor:
    """For each seed, the corners plus Gaussian noise of deviation `strength`."""
    points = corners(grid)
    shares = quick_uniform(seeds, points.numel()).double() + 2**-25  # never 0
    noise: Tensor = torch.special.ndtri(shares).view(-1, *points.shape)
    return points + strength * noise


class ThinPlateSpline:
    """For each seed, the deformation that puts the grid's corners on `moved_corners`.

    It serves any images of the same count, size and device as `like`.
    """

    def __init__(self, like: Tensor, seeds: Tensor, strength: float, grid: int = 4) -> None:
        moved = moved_corners(seeds, grid, strength)
        self._places = sources(moved, corners(grid), like) if strength else None

    def __call__(self, images: Tensor, outside: Literal["zeros", "border"] = "zeros") -> Tensor:
        if self._places is None:  # sampling would round
            return images
        return functional.grid_sample(
            images, self._places, padding_mode=outside, align_corners=True
        )


def sources(moved: Tensor, original: Tensor, like: Tensor) -> Tensor:
    """At each pixel of `like`, the spline that takes `moved` to `original`, as [N, H, W, 2].

    Along a side of over 64 pixels it is interpolated, since a logarithm for every point and pixel
    would cost more than all the rest.
    """
    points = moved.shape[1]
    weights, affine = _solved(moved, original).mT.to(like).split([points, 3], 2)
    (y, to_rows), (x, to_columns) = (_lattice(side, like) for side in like.shape[2:])
    across = (x - moved[..., :1].to(like)).square_()[:, :, None]
    down = (y - moved[..., 1:].to(like)).square_().add_(_TINY)[..., None]
    constant, by_x, by_y = affine[..., None].split(1, 2)
    places: Tensor = (constant + by_x * x) + by_y * y[:, None]
    together = max(_CACHED_VALUES // (points * len(x) * len(y)), 1) if like.is_cpu else len(moved)
    for first in range(0, len(moved), together):
        some = slice(first, first + together)
        squares = (across[some] + down[some]).flatten(2)
        places[some].flatten(2).baddbmm_(weights[some], squares.log().mul_(squares))
    if to_rows is not None:
        places = to_rows @ places
    if to_columns is not None:
        places = places @ to_columns.T
    return places.movedim(1, -1)


def _lattice(side: int, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """Where to evaluate along one side, and the cubic interpolation from there to its pixels."""
    pixels = torch.linspace(-1, 1, side).to(like)
    if side <= _LATTICE:
        return pixels, None
    spacing = 2 / (_LATTICE - 3)
    nodes = torch.linspace(-1 - spacing, 1 + spacing, _LATTICE).to(like)
    t = (pixels[:, None] - nodes).abs() / spacing
    lagrange = (t - 1) * (t - 2) * torch.where(t < 1, (t + 1) / 2, (3 - t) / 6)
    return nodes, lagrange * (t < 2)


def _solved(moved: Tensor, original: Tensor) -> Tensor:
    """[N, points + 3, 2]: each point's weight, then the affine part. Small, so on the CPU."""
    x, y = moved.unbind(2)
    squares = (x[:, None] - x[..., None]).square() + (y[:, None] - y[..., None]).square() + _TINY
    plane = functional.pad(moved, (1, 0), value=1)
    upper = torch.cat([squares * squares.log(), plane], 2)
    system = torch.cat([upper, functional.pad(plane.mT, (0, 3))], 1)
    targets = functional.pad(original, (0, 0, 0, 3)).expand(len(moved), -1, -1)
    solution: Tensor = torch.linalg.solve(system, targets)
    return solution


@dataclass(frozen=True)
class GeneratorInput:
    """What the generator draws from: an edge map and a blurred image, with their original."""

    edges: Tensor
    texture: Tensor
    images: Tensor  # what the other two were taken from, deformed like them

    def select(self, rows: slice) -> "GeneratorInput":
        return GeneratorInput(self.edges[rows], self.texture[rows], self.images[rows])


@dataclass(frozen=True)
class Deformation:
    """Warps images by a random thin-plate spline for each seed."""

    strength: float
    grid: int

    def __call__(self, images: Tensor, seeds: Tensor) -> Tensor:
        with full_precision(images.device):
            return ThinPlateSpline(images, seeds, self.strength, self.grid)(images, "border")

    def of_input(self, given: GeneratorInput, seeds: Tensor) -> GeneratorInput:
        """Warps all three parts by one spline. The border's colours are extended, but not edges."""
        with full_precision(given.edges.device):
            spline = ThinPlateSpline(given.edges, seeds, self.strength, self.grid)
            return GeneratorInput(
                spline(given.edges), spline(given.texture, "border"), spline(given.images, "border")
            )


def standardised(images: Tensor) -> Tensor:
    """Gives every image a mean of mid-grey and the same contrast, unless it is nearly flat."""
    centred = images - images.mean((2, 3), keepdim=True)
    variance = centred.square().mean((1, 2, 3), keepdim=True)
    return (0.5 + _CONTRAST * centred / (variance + _FAINT**2).sqrt()).clamp(0, 1)


@dataclass(frozen=True)
class EdgeExtractor:
    """Reduces images to the generator's input."""

    floor: float
    informative: bool
    standardise: bool = False

    def __call__(self, images: Tensor) -> GeneratorInput:
        if torch.compiler.is_exporting():  # a saved graph has no autocast, and takes any batch
            return self._reduced(images, None)
        together = max(_CACHED_PIXELS // images[0, 0].numel(), 1) if images.is_cpu else None
        with full_precision(images.device):
            return self._reduced(images, together)

    def _reduced(self, images: Tensor, together: int | None) -> GeneratorInput:
        images, size = standardised(images) if self.standardise else images, images.shape[2:]
        small = [side // _SHRINK for side in size]
        shrunk = functional.interpolate(images, small, mode="bilinear", antialias=True)
        parts = grey(images).split(together) if together else [grey(images)]
        edges = torch.cat([edge_map(part, self.floor, self.informative) for part in parts])
        return GeneratorInput(edges, functional.interpolate(shrunk, size, mode="bilinear"), images)

    def soft_edges(self, images: Tensor) -> Tensor:
        with full_precision(images.device):
            return soft_edges(grey(images), self.floor)


def _normed(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    """Normalised by image, so that no drawing depends on its batch or on running statistics."""
    return nn.Sequential(layer, nn.GroupNorm(1, layer.out_channels), nn.LeakyReLU(0.2, True))


def _bounded(layer: nn.Conv2d) -> nn.Module:
    """With unbounded gradients, a discriminator overrules every other loss of the generator."""
    return nn.Sequential(spectral_norm(layer), nn.LeakyReLU(0.2, True))


class _Encoder(nn.Module):
    def __init__(
        self, channels: int, width: int, level: Callable[[nn.Conv2d], nn.Module] = _normed
    ) -> None:
        super().__init__()
        widths = itertools.pairwise((channels, width, 2 * width, 4 * width))
        self.levels = nn.ModuleList(level(nn.Conv2d(a, b, 4, 2, 1)) for a, b in widths)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := level(x) for level in self.levels]


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _normed(nn.Conv2d(width, width, 3, 1, 1)), nn.Conv2d(width, width, 3, 1, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        changed: Tensor = x + self.branch(x)
        return changed


class Generator(nn.Module):
    """From [N, 1, H, W] edges and a blurred image to an image. Without `textured`, edges alone."""

    def __init__(self, width: int, textured: bool) -> None:
        super().__init__()
        self.edges = _Encoder(1, width)
        self.texture = _Encoder(3, width) if textured else None
        self.middle = nn.Sequential(
            nn.Conv2d(4 * width * (1 + textured), 4 * width, 1),
            *(_Residual(4 * width) for _ in range(_RESIDUAL_BLOCKS)),
        )
        self.decoder = nn.ModuleList(
            _normed(nn.ConvTranspose2d(a * width, b * width, 4, 2, 1))
            for a, b in ((4, 2), (4, 1), (2, 1))
        )
        self.pixels = nn.Conv2d(width + 1 + 3 * textured, 3, 3, 1, 1)

    def forward(self, edges: Tensor, texture: Tensor) -> Tensor:
        height, width = edges.shape[2:]
        edges, texture = (_padded(2 * x - 1) for x in (edges, texture))
        *skips, x = self.edges(edges)
        given = edges
        if self.texture:
            x, given = torch.cat([x, self.texture(texture)[-1]], 1), torch.cat([edges, texture], 1)
        x = self.middle(x)
        for level, skip in zip(self.decoder, (*reversed(skips), given), strict=True):
            x = torch.cat([level(x), skip], 1).contiguous(memory_format=torch.channels_last)
        logits: Tensor = self.pixels(x).float()
        if self.texture:  # it starts as the blurred image, which saves most of a short training
            logits = logits + 2 * texture
        return logits[..., :height, :width].sigmoid()


def _padded(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    padded = functional.pad(images, (0, -width % _STRIDE, 0, -height % _STRIDE), mode="replicate")
    return padded.contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True)
class DiscriminatorOutput:
    realism: Tensor  # of each patch
    classes: Tensor
    features: list[Tensor]


class Discriminator(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.encoder = _Encoder(3, width, _bounded)
        self.realism = spectral_norm(nn.Conv2d(4 * width, 1, 1))
        self.classes = nn.Linear(4 * width, classes)

    def forward(self, images: Tensor) -> DiscriminatorOutput:
        images = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        features = self.encoder(images)
        return DiscriminatorOutput(
            self.realism(features[-1]).float(),
            self.classes(features[-1].mean((2, 3))).float(),
            features,
        )

    def fixed(self, images: Tensor) -> DiscriminatorOutput:
        """Runs with detached weights, so that one backward pass can train both networks."""
        weights = {name: weight.detach() for name, weight in self.named_parameters()}
        judged: DiscriminatorOutput = torch.func.functional_call(self, weights, images)
        return judged


def gan_schedule(rate: float, steps: int) -> AdamSchedule:
    """Makes a schedule that cuts its rate at 60% of the steps, as the paper does."""
    return AdamSchedule(rate, round(0.6 * steps), momentum=0.5)


def generator_batch(batch_size: int) -> int:
    """Counts the images of a batch that the generator learns from. They are most of the cost."""
    return max(batch_size // 4, 1)


def sample_rows(count: int) -> Index:
    return np.linspace(0, count - 1, min(count, _SAMPLE)).astype(np.int64)


def hinge(real: DiscriminatorOutput, generated: DiscriminatorOutput) -> Tensor:
    return (1 - real.realism).relu().mean() + (1 + generated.realism).relu().mean()


class EdgeGan(Auxiliary):
    """The generator and its discriminator. Stage 1 trains them on undeformed edges."""

    if_diverged = f"The generator collapsed. {_MEND}"
    if_too_large = "Lower train.batch_size or edge-deformation.width."

    def __init__(
        self,
        extractor: EdgeExtractor,
        width: int,
        textured: bool,
        pixel_weight: float,
        classes: int,
        steps: int,
    ) -> None:
        super().__init__()
        self.extractor, self.pixel_weight, self.steps = extractor, pixel_weight, steps
        self.generator = Generator(width, textured)
        self.discriminator = Discriminator(width, classes)
        self.to(memory_format=torch.channels_last)

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        return [(self, gan_schedule(_RATE, self.steps))]

    def generate(self, given: GeneratorInput) -> Tensor:
        generated: Tensor = self.generator(given.edges, given.texture)
        return generated

    def forward(self, step: Step) -> Tensor:
        given = self.extractor(step.batch.images)
        shared, real, generated = self.shared_loss(given, self.generate(given))
        pairs = zip(generated.features, real.features, strict=True)
        matching = torch.stack([functional.l1_loss(a, b.detach()) for a, b in pairs]).mean()
        classes = sum(functional.cross_entropy(j.classes, step.labels) for j in (real, generated))
        return shared + _MATCHING * matching + classes

    def shared_loss(
        self, given: GeneratorInput, images: Tensor
    ) -> tuple[Tensor, DiscriminatorOutput, DiscriminatorOutput]:
        """Returns the loss that both stages share, and the scores of real and generated images."""
        real, generated = self.discriminator(given.images), self.discriminator.fixed(images)
        discriminator_loss = hinge(real, self.discriminator(images.detach()))
        # Without this, it learns to tell the class by its outline and to draw that class's texture.
        pixels = self.pixel_weight * functional.l1_loss(images, given.images)
        return discriminator_loss - generated.realism.mean() + pixels, real, generated

    @torch.no_grad()
    def verify(self, step: Step) -> None:
        self.refuse_collapse(step.feed.pixels(sample_rows(len(step.feed.data))).images)

    def refuse_collapse(self, images: Tensor) -> None:
        given = self.extractor(images)
        generated, contrast = self.generate(given), given.images.std((2, 3)).mean()
        within, between = generated.std((2, 3)).mean(), generated.std(0, correction=0).mean()
        if not (
            within >= _LEAST_CONTRAST * contrast
            and between >= _LEAST_CONTRAST * given.images.std(0, correction=0).mean()
        ):
            raise TrainingError(f"The generator collapsed: its images are nearly constant. {_MEND}")
        change = (generated - self.generator(torch.zeros_like(given.edges), given.texture)).abs()
        if (change * given.edges).mean() < _LEAST_RESPONSE * contrast * given.edges.mean():
            raise TrainingError(
                f"The generator collapsed: it draws the same with and without the edges. {_MEND}"
            )
