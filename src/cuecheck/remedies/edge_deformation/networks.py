"""The generator that paints an image over edges, and the discriminator that judges it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

_STRIDE = 8
_RESIDUAL_BLOCKS = 4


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
class Judgement:
    realism: Tensor  # of each patch
    classes: Tensor
    features: list[Tensor]


class Discriminator(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.encoder = _Encoder(3, width, _bounded)
        self.realism = spectral_norm(nn.Conv2d(4 * width, 1, 1))
        self.classes = nn.Linear(4 * width, classes)

    def forward(self, images: Tensor) -> Judgement:
        images = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        features = self.encoder(images)
        return Judgement(
            self.realism(features[-1]).float(),
            self.classes(features[-1].mean((2, 3))).float(),
            features,
        )

    def fixed(self, images: Tensor) -> Judgement:
        """With gradients for the images alone, so that one backward pass trains both networks."""
        weights = {name: weight.detach() for name, weight in self.named_parameters()}
        judged: Judgement = torch.func.functional_call(self, weights, images)
        return judged
