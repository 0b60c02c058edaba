"""Adaptive instance normalisation (Huang and Belongie, 2017), and training its decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample
from cuecheck.learned.style.encoder import Encoder, resized, working_shape
from cuecheck.learned.style.styles import Styles
from cuecheck.models.checkpoints import read_checkpoint
from cuecheck.runtime.run import Run
from cuecheck.training.auxiliary import Auxiliary, fit_auxiliary
from cuecheck.training.fit import TrainingError
from cuecheck.training.objective import Step
from cuecheck.training.schedule import OwnPace

STRIDE, PAPER_STRIDE = 4, 8  # a decoder trained in minutes cannot undo the deeper features
# The paper's widths over its first, with None where the size doubles.
_LAYERS = (1, None, 1, 1, 1, 1 / 2, None, 1 / 2, 1 / 4, None, 1 / 4)
_WIDTH, _CROP, _BATCH, _PICTURES = 64, 64, 8, 256
_STYLE_WEIGHT, _PIXEL_WEIGHT, _RATE = 3.0, 5.0, 1e-3


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's and channel's mean and deviation."""
    mean = features.mean((2, 3), keepdim=True)
    return mean, ((features - mean).square().mean((2, 3), keepdim=True) + 1e-5).sqrt()


def adapted(content: Tensor, style: Tensor) -> Tensor:
    (mean, deviation), (lent_mean, lent_deviation) = moments(content), moments(style)
    return (content - mean) / deviation * lent_deviation + lent_mean


def decoder_for(encoder: Encoder, width: int = _WIDTH) -> nn.Sequential:
    """Laid out as the widely shared `decoder.pth` is, so that file loads at a width of 256."""
    device = next(encoder.parameters()).device
    inputs, side = encoder(torch.zeros(1, 3, _CROP, _CROP, device=device))[-1].shape[1:3]
    layers: list[nn.Module] = []
    for share in _LAYERS:
        if share is None:
            layers.append(nn.Upsample(scale_factor=2) if side < _CROP else nn.Identity())
            side *= 2
        else:
            outputs = max(int(share * width), 1)
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3), nn.ReLU()]
            inputs = outputs
    return nn.Sequential(*layers, nn.ReflectionPad2d(1), nn.Conv2d(inputs, 3, 3))


@dataclass(frozen=True)
class Adain:
    encoder: Encoder
    decoder: nn.Module
    strength: float = 1.0
    recolour: bool = False  # colour is the last thing that a briefly trained decoder learns

    def fingerprint(self) -> str:
        weights = [weight.detach().cpu().numpy() for weight in self.decoder.parameters()]
        return fingerprint("adain", self.encoder.identity, weights, self.strength, self.recolour)

    @torch.no_grad()
    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        shape = working_shape(content.shape[2:])
        own, lent = (self.encoder(resized(images, shape))[-1] for images in (content, style))
        drawn = self.decoder(own.lerp(adapted(own, lent), self.strength))
        if self.recolour:
            drawn = adapted(drawn, content).lerp(adapted(drawn, style), self.strength)
        return resized(drawn.clamp(0, 1), content.shape[2:])


def read_decoder(path: Path, encoder: Encoder) -> nn.Module:
    saved = read_checkpoint(path, ema=False, trust=False).tensors
    with torch.random.fork_rng(devices=[]):
        decoder = decoder_for(encoder, len(saved["1.weight"]) if "1.weight" in saved else _WIDTH)
    shapes = [{key: t.shape for key, t in state.items()} for state in (saved, decoder.state_dict())]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"{path} is not an AdaIN decoder for this encoder. Name the encoder that it was "
            "trained with, such as vgg_normalised.pth, or leave the decoder out to train one."
        )
    decoder.load_state_dict(saved)
    return decoder.requires_grad_(False)


class _Decoding(Auxiliary):
    if_diverged = "Choose another encoder or style method."
    if_too_large = "Choose a smaller encoder."

    def __init__(self, encoder: Encoder, styles: Styles, steps: int) -> None:
        super().__init__()
        self.decoder = decoder_for(encoder)
        for layer in self.decoder[:-1]:
            if isinstance(layer, nn.Conv2d):  # each starts by passing its input on
                with torch.no_grad():
                    layer.weight += nn.init.dirac_(torch.empty_like(layer.weight))
        self._frozen = (encoder,)  # out of the module's state, and of its training mode
        self._styles, self._steps = styles, steps

    def own_paces(self) -> Sequence[tuple[nn.Module, OwnPace]]:
        return [(self.decoder, OwnPace(_RATE, round(0.8 * self._steps)))]

    def forward(self, step: Step) -> Tensor:
        draw = step.draws("crops")
        content = _crops(step.batch.images, draw)
        style = _crops(self._styles(draw.integers(_PICTURES, size=len(content)).tolist()), draw)
        return _loss(self.decoder, self._frozen[0], content, style.to(content))

    @torch.no_grad()
    def verify(self, step: Step) -> None:
        content = _crops(step.batch.images, step.draws("crops"))
        drawn = self.decoder(self._frozen[0](content)[-1]).clamp(0, 1)
        if drawn.std((2, 3)).mean() < 0.1 * content.std((2, 3)).mean():
            raise TrainingError(
                f"The style decoder collapsed: after {self._steps} steps it draws blank images. "
                "Raise its steps, or choose another encoder or method."
            )


def trained_decoder(
    encoder: Encoder, data: ImageSet, spec: InputSpec, styles: Styles, steps: int, run: Run
) -> nn.Module:
    """On crops of some of `data`. It is trained once, and then found in the cache."""
    seed = run.seed_for("decoder")
    some = data.select(balanced_sample(data.table, np.arange(len(data)), _PICTURES, seed))
    trained, _ = fit_auxiliary(
        partial(_Decoding, encoder, styles, steps),
        some.without_masks(),
        spec,
        run,
        steps=steps,
        batch_size=_BATCH,
        seed=seed,
        key=(encoder.identity, styles),
        title="Training the style decoder",
    )
    return trained.decoder.requires_grad_(False)


def _crops(images: Tensor, draw: np.random.Generator) -> Tensor:
    images = resized(images, working_shape(images.shape[2:]))
    corners = draw.integers(np.subtract(images.shape[2:], _CROP - 1), size=(len(images), 2))
    return torch.stack(
        [
            image[:, y : y + _CROP, x : x + _CROP]
            for image, (y, x) in zip(images, corners, strict=True)
        ]
    )


def _loss(decoder: nn.Module, encoder: Encoder, content: Tensor, style: Tensor) -> Tensor:
    """A quarter of the batch is only to be reconstructed, which teaches colour and edges quickly.

    Feature terms are divided by their targets' size, so that any encoder's scale will do.
    """
    plain = max(len(content) // 4, 1)
    with torch.no_grad():
        own, lent = encoder(content)[-1], encoder(style[plain:])
        target = torch.cat([own[:plain], adapted(own[plain:], lent[-1])])
    drawn = decoder(target)
    maps = encoder(drawn[plain:])
    colours = [torch.cat(moments(images[plain:])) for images in (drawn, style)]
    styles = [
        _relative(torch.cat(moments(made)), torch.cat(moments(wanted)))
        for made, wanted in zip(maps, lent, strict=True)
    ]
    total: Tensor = (
        _relative(maps[-1], target[plain:])
        + _STYLE_WEIGHT * torch.stack(styles).mean()
        + _PIXEL_WEIGHT * functional.l1_loss(drawn[:plain], content[:plain])
        + _PIXEL_WEIGHT * functional.mse_loss(colours[0], colours[1])
        + 10 * (drawn - drawn.clamp(0, 1)).square().mean()
    )
    return total


def _relative(made: Tensor, wanted: Tensor) -> Tensor:
    return functional.mse_loss(made, wanted) / (wanted.square().mean() + 1e-12)
