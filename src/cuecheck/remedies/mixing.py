"""General augmentations: MixUp, CutMix, Cutout, MixStyle, AugMix, AugMax and PixMix."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as edits

from cuecheck.core.errors import UnmetNeedError
from cuecheck.data.batch import Batch
from cuecheck.edits.base import quick_uniform, uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import evaluating
from cuecheck.plugins import register
from cuecheck.training.adversarial import log_odds_against
from cuecheck.training.augmentation import Augmentation, AugmentingRemedy, Chance
from cuecheck.training.context import Context, Unconditional, WholeNetwork
from cuecheck.training.objective import Objective, Step, TrainableModel

Severity = Annotated[int, Field(ge=1, le=10, description="Of each augmentation.")]
Consistency = Annotated[
    float, Field(ge=0, description="The weight of the Jensen-Shannon divergence.")
]

_TOGETHER = 32  # images that share their operations, though not the weights that blend them

_CHAINS = 3
_STRIDE = 0.1

_FRACTALS = 256
_LARGEST_SIDE = 128  # larger images get enlarged fractals

_ITERATIONS = 40
_ESCAPED = 16.0  # far enough out for the count of steps to be interpolated smoothly
_BACKWARDS = 12


class SoftLabelLoss(Objective):
    """Trains on the blended images and soft labels that `mix(images, labels)` returns."""

    def __init__(self, mix: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.mix = mix

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        images, shares = self.mix(step.batch.images, step.labels)
        return functional.cross_entropy(student(step.encoded(images)), shares)


@register("mixup", revision=1)
@dataclass(frozen=True)
class MixUp(Unconditional):
    """Blends each image, and its label, with another."""

    views: ClassVar[int] = 1

    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the blend is drawn from.")
    ] = 0.2

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(
            model, SoftLabelLoss(v2.MixUp(alpha=self.alpha, num_classes=model.outputs))
        )


@register("cutmix", revision=1)
@dataclass(frozen=True)
class CutMix(Unconditional):
    """Pastes in a box of another image, and mixes their labels by area."""

    views: ClassVar[int] = 1

    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the area is drawn from.")
    ] = 1.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(
            model, SoftLabelLoss(v2.CutMix(alpha=self.alpha, num_classes=model.outputs))
        )


@register("cutout", revision=1)
@dataclass(frozen=True)
class CutoutRemedy(AugmentingRemedy):
    """Fills a random box with the mean colour."""

    chance: Chance = 0.1

    def augmentations(self, model: Classifier, context: Context) -> list[Augmentation]:
        return [Augmentation("occlusion", RandomBox(model.spec.mean), self.chance)]


def restyled(maps: Tensor, partners: Tensor, kept: Tensor) -> Tensor:
    """Mixes each channel's mean and deviation with its partner's, keeping `kept` of its own."""
    features = maps.detach().float()
    mean = features.mean((2, 3), keepdim=True)
    deviation = ((features - mean).square().mean((2, 3), keepdim=True) + 1e-6).sqrt()
    kept = kept.to(mean)[:, None, None, None]
    scale = deviation[partners].lerp(deviation, kept) / deviation
    return torch.addcmul(mean[partners].lerp(mean, kept) - scale * mean, maps, scale).to(maps.dtype)


def early_stages(model: Classifier) -> Sequence[nn.Module]:
    """Picks a ResNet's first two stages after the stem, never the last, which holds the class."""
    return model.stages()[-4:-1][:2]


class MixStyleLoss(Objective):
    def __init__(self, chance: float, alpha: float) -> None:
        super().__init__()
        self.chance, self.alpha = chance, alpha

    def start(self, student: TrainableModel) -> None:
        assert isinstance(student.body, Classifier)
        self.stages = tuple(early_stages(student.body))

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        draws = step.draws("mixstyle")
        with ExitStack() as hooks:  # for this pass alone, so validation and saving never meet them
            for stage in self.stages:
                if draws.random() < self.chance:
                    hooks.enter_context(
                        stage.register_forward_hook(lambda _, __, maps: self._mixed(maps, draws))
                    )
            logits = student(step.inputs())
        return functional.cross_entropy(logits, step.labels)

    def _mixed(self, maps: Tensor, draws: np.random.Generator) -> Tensor:
        partners = torch.from_numpy(draws.permutation(len(maps))).to(maps.device)
        kept = torch.from_numpy(draws.beta(self.alpha, self.alpha, len(maps)))
        return restyled(maps, partners, kept)


@register("mixstyle", revision=1)
@dataclass(frozen=True)
class MixStyle(WholeNetwork):
    """Mixes the means and deviations of early feature maps between the images of a batch."""

    chance: Annotated[float, Field(gt=0, le=1, description="For each stage and batch.")] = 0.5
    alpha: Annotated[
        float, Field(gt=0, description="Of the Beta distribution that the mix is drawn from.")
    ] = 0.1

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        if not early_stages(model):
            raise UnmetNeedError(
                "It needs layers that give feature maps at two or more resolutions, and "
                f"{model.source} shows none: a plain transformer has one, and a traced network "
                "hides its layers. Use a convolutional nn.Module, or a remedy that edits images, "
                "such as mixup."
            )
        super().check(model, context, run)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        names = {part: name for name, part in model.module.named_modules()}
        where = " and ".join(names[stage] for stage in early_stages(model))
        context.record.notes.append(f"Styles were mixed after {where}.")
        return context.fit(model, MixStyleLoss(self.chance, self.alpha))


@dataclass(frozen=True)
class RandomBox:
    """Fills a box of 2% to 33% of the image, with an aspect of 0.3 to 3.3."""

    cue: ClassVar[str] = "occlusion"
    fill: Sequence[float]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        area, aspect, down, across = quick_uniform(seeds, 4).T[..., None]
        height, width = batch.images.shape[2:]
        pixels, ratio = (0.02 + 0.31 * area) * height * width, 0.3 * 11**aspect
        inside = []
        for side, length, place in (
            (height, pixels * ratio, down),
            (width, pixels / ratio, across),
        ):
            extent = length.sqrt().clamp(max=side)
            offset = torch.arange(side) + 0.5 - place * (side - extent)
            inside.append((offset >= 0) & (offset < extent))
        box = (inside[0][:, None, :, None] & inside[1][:, None, None, :]).to(batch.images.device)
        fill = batch.images.new_tensor(self.fill)[:, None, None]
        return batch.with_images(torch.where(box, fill, batch.images))


def jensen_shannon(logits: Tensor) -> Tensor:
    """Averages the Jensen-Shannon divergence between the views of [views, N, classes] logits."""
    each = logits.log_softmax(2)
    mixture = each.exp().mean(0).clamp_min(1e-7).log()
    return (each.exp() * (each - mixture)).sum(2).mean()


def consistent_loss(logits: Tensor, labels: Tensor, weight: float) -> Tensor:
    """The first view's cross-entropy, plus `weight` times the divergence between all views."""
    return functional.cross_entropy(logits[0], labels) + weight * jensen_shannon(logits)


def in_groups(edit: Callable[[Tensor], Tensor], images: Tensor, copies: int = 1) -> Tensor:
    """Applies `edit` to `copies` of the images as bytes, with fresh draws for each small group."""
    levels = (images * 255).round().byte().contiguous().repeat(copies, 1, 1, 1)
    groups = levels.split(min(_TOGETHER, len(images)))
    return torch.cat([edit(group) for group in groups]) / 255


def operation(levels: Tensor, severity: int) -> Tensor:
    """One of AugMix's nine operations, none of which resembles a corruption that is tested."""
    which, amount = int(torch.randint(9, ())), float(2 * torch.rand(()) - 1) * severity / 10
    height, width = levels.shape[2:]

    def moved(
        angle: float = 0, x: float = 0, y: float = 0, shear: tuple[float, float] = (0, 0)
    ) -> Tensor:
        found: Tensor = edits.affine(
            levels, angle, [x, y], 1.0, list(shear), InterpolationMode.BILINEAR
        )
        return found

    operations: tuple[Callable[[], Tensor], ...] = (
        lambda: moved(angle=30 * amount),
        lambda: moved(x=width / 3 * amount),
        lambda: moved(y=height / 3 * amount),
        lambda: moved(shear=(17 * amount, 0)),
        lambda: moved(shear=(0, 17 * amount)),
        lambda: edits.posterize(levels, 4 - int(3.99 * abs(amount))),
        lambda: edits.solarize(levels, 255 * (1 - abs(amount))),
        lambda: edits.autocontrast(levels),
        lambda: edits.equalize(levels),
    )
    return operations[which]()


def chain(levels: Tensor, severity: int) -> Tensor:
    """One to three operations in a row."""
    for _ in range(int(torch.randint(1, 4, ()))):
        levels = operation(levels, severity)
    return levels


class _AugMix(v2.AugMix):  # type: ignore[misc]
    """Draws its blending weights on the CPU, so that the device changes none."""

    def _sample_dirichlet(self, params: Tensor) -> Tensor:
        return torch._sample_dirichlet(params.cpu()).to(params.device)


class AugMixLoss(Objective):
    def __init__(self, severity: int, weight: float) -> None:
        super().__init__()
        self.augment, self.weight = _AugMix(severity, all_ops=False), weight

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        images = step.batch.images
        blends = in_groups(self.augment, images, copies=2)
        logits = student(step.encoded(torch.cat([images, blends]))).unflatten(0, (3, -1))
        return consistent_loss(logits, step.labels, self.weight)


@register("augmix", revision=1)
@dataclass(frozen=True)
class AugMix(Unconditional):
    """Asks for the same answer on an image and on two random blends of its augmentations."""

    views: ClassVar[int] = 3

    severity: Severity = 1
    consistency: Consistency = 12.0

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, AugMixLoss(self.severity, self.consistency))


def blended(images: Tensor, chains: Tensor, mix: Tensor) -> Tensor:
    """Blends each image with its augmented chains.

    `mix` is [1 + chains, N]: the share of the image that is kept, and then the chains' logits.
    """
    kept, weights = mix[0, :, None, None, None], mix[1:].softmax(0)[..., None, None, None]
    return (weights * chains).sum(0).lerp(images, kept)


def hardened(
    student: TrainableModel, images: Tensor, chains: Tensor, labels: Tensor, mix: Tensor, steps: int
) -> Tensor:
    """Moves `mix` by signed gradient steps that raise the model's loss."""
    with evaluating(student):
        for _ in range(steps):
            mix = mix.detach().requires_grad_()
            loss = log_odds_against(student(blended(images, chains, mix)), labels).sum()
            mix = mix.detach() + _STRIDE * torch.autograd.grad(loss, mix)[0].sign()
            mix[0].clamp_(0, 1)
    return mix


class AugMaxLoss(Objective):
    def __init__(self, severity: int, weight: float, steps: int) -> None:
        super().__init__()
        self.augment, self.weight, self.steps = partial(chain, severity=severity), weight, steps

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        images = step.inputs()
        chains = step.encoded(in_groups(self.augment, images, _CHAINS)).unflatten(0, (_CHAINS, -1))
        # AugMix's own draw: a softmax of negated Gumbel noise is uniform on the simplex.
        draws = step.draws("augmax")
        kept, logits = draws.random((1, len(images))), -draws.gumbel(size=chains.shape[:2])
        start = torch.cat([torch.from_numpy(kept), torch.from_numpy(logits)]).to(images)
        hardest = hardened(student, images, chains, step.labels, start, self.steps)
        views = torch.cat([images, *(blended(images, chains, mix) for mix in (start, hardest))])
        scores = student(step.encoded(views)).unflatten(0, (3, -1))
        return consistent_loss(scores, step.labels, self.weight)


@register("augmax", revision=1)
@dataclass(frozen=True)
class AugMax(WholeNetwork):
    """AugMix, with one of its two blends tuned to raise the loss. It has no DuBIN layers."""

    severity: Severity = 3
    consistency: Consistency = 10.0
    steps: Annotated[int, Field(ge=1, description="That tune each batch's blend.")] = 5

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(model, AugMaxLoss(self.severity, self.consistency, self.steps))


def added(images: Tensor, others: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Adds the weighted images, with pixels scaled from −1 to 1."""
    return (own * (images - 0.5) + other * (others - 0.5) + 0.5).clamp_(0, 1)


def multiplied(images: Tensor, others: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Multiplies powers of the images, with pixels scaled from 0 to 2."""
    first, second = ((2 * pixels).clamp_min(1e-37).log() for pixels in (images, others))
    return ((own * first + other * second).exp() / 2).clamp_(0, 1)


def mixing_weights(draws: np.random.Generator, count: int, beta: float) -> Tensor:
    """Draws [2, count] weights for images and partners. Half of the partners' are negative."""
    small = draws.beta(1, beta, (2, count))
    away = np.where(draws.random(count) < 0.5, 1, -1)
    return torch.from_numpy(np.stack([1 + away * small[0], -away * small[1]])).float()


def _coins(draws: np.random.Generator, count: int) -> Tensor:
    return torch.from_numpy(draws.random(count) < 0.5)


class PixMixLoss(Objective):
    def __init__(self, shape: tuple[int, int], rounds: int, beta: float, severity: int) -> None:
        super().__init__()
        self.shape, self.rounds, self.beta = shape, rounds, beta
        self.augment = partial(operation, severity=severity)

    @cached_property
    def _pool(self) -> Tensor:
        height, width = (min(side, _LARGEST_SIDE) for side in self.shape)
        parts = torch.arange(_FRACTALS).split(16)
        return torch.cat([fractals(seeds, (height, width)) for seeds in parts])

    def forward(self, student: TrainableModel, step: Step) -> Tensor:
        images = self.mixed(step.batch.images, step.draws("pixmix"))
        return functional.cross_entropy(student(step.encoded(images)), step.labels)

    def mixed(self, images: Tensor, draws: np.random.Generator) -> Tensor:
        mixed, rounds = images.clone(), draws.integers(self.rounds + 1, size=len(images))
        for done in range(rounds.max()):
            rows = torch.from_numpy(np.flatnonzero(rounds > done))
            others, sums = self._others(images[rows], draws), _coins(draws, len(rows))
            weights = mixing_weights(draws, len(rows), self.beta).to(images)[..., None, None, None]
            for mix, chosen in ((added, sums), (multiplied, ~sums)):
                mixed[rows[chosen]] = mix(mixed[rows[chosen]], others[chosen], *weights[:, chosen])
        return mixed

    def _others(self, images: Tensor, draws: np.random.Generator) -> Tensor:
        """For each image, a fractal or an augmented copy of itself."""
        others, own = torch.empty_like(images), _coins(draws, len(images))
        if own.any():
            others[own] = in_groups(self.augment, images[own])
        if not own.all():
            pictures = self._pool[draws.integers(_FRACTALS, size=int((~own).sum()))]
            flips = [axis for axis in (2, 3) if draws.random() < 0.5]
            pictures = pictures[:, draws.permutation(3)].flip(flips).to(images)
            others[~own] = functional.interpolate(pictures, self.shape, mode="bilinear")
        return others


@register("pixmix", revision=1)
@dataclass(frozen=True)
class PixMix(Unconditional):
    """Mixes each image a few times with fractals and with augmented copies of itself."""

    views: ClassVar[int] = 1

    rounds: Annotated[int, Field(ge=1, le=20, description="The most times an image is mixed.")] = 4
    beta: Annotated[float, Field(gt=0, description="Higher keeps more of the image.")] = 3.0
    severity: Severity = 3

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return context.fit(
            model, PixMixLoss(model.spec.shape, self.rounds, self.beta, self.severity)
        )


def fractals(seeds: Tensor, shape: tuple[int, int]) -> Tensor:
    """Draws a Julia set for each seed, as [N, 3, H, W] from 0 to 1 on the CPU."""
    draws = uniform(seeds, 10 + _BACKWARDS)
    angle, margin, zoom, turn = draws[:, :4].T
    pace, phase = draws[:, 4:7, None, None], draws[:, 7:10, None, None]
    # Julia sets are most intricate for constants just outside the Mandelbrot set's main body.
    rim = torch.polar(1 + 0.15 * margin, 2 * math.pi * (0.1 + 0.8 * angle))
    constants = rim / 2 - rim.square() / 4
    reach = torch.polar(1.5 * 0.1**zoom, 2 * math.pi * turn)
    rows, columns = (torch.linspace(-1, 1, side) * side / max(shape) for side in shape)
    plane = torch.complex(*torch.meshgrid(rows, columns, indexing="ij"))
    points = _on_the_set(constants, draws[:, 10:])[:, None, None] + reach[:, None, None] * plane
    steps = escape_steps(points, constants[:, None, None])
    depth = steps.clamp_min(0).sqrt()[:, None]
    return (1 + torch.cos((1 + 3 * pace) * depth + 2 * math.pi * phase)) / 2


def _on_the_set(constants: Tensor, coins: Tensor) -> Tensor:
    """Finds a point of each Julia set, by iterating z² + c backwards, so that no view is blank."""
    points = torch.ones_like(constants)
    for coin in coins.T:
        points = (points - constants).sqrt() * torch.where(coin < 0.5, 1, -1)
    return points


def escape_steps(points: Tensor, constants: Tensor) -> Tensor:
    """How many rounds of z² + c each point takes to escape, as a continuous number."""
    x, y = points.real.clone(), points.imag.clone()
    steps = torch.zeros_like(x)
    for _ in range(_ITERATIONS):
        xx, yy = x * x, y * y
        inside = xx + yy < _ESCAPED**2
        y = torch.where(inside, 2 * x * y + constants.imag, y)
        x = torch.where(inside, xx - yy + constants.real, x)
        steps += inside
    return steps - (x.hypot(y).clamp_min(_ESCAPED).log() / math.log(_ESCAPED)).log2()
