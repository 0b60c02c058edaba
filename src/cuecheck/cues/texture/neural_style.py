"""Style transfer by a network: Gatys et al. (2016), and AdaIN (Huang and Belongie, 2017)."""

import copy
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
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
from cuecheck.cues.texture.styles import Styles
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample
from cuecheck.edits.matching import crops
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.engine.run import Run
from cuecheck.models.checkpoints import read_checkpoint
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.training.fit import Auxiliary, fit_auxiliary
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Step
from cuecheck.training.schedule import AdamSchedule

DEFAULT_ENCODER = "timm:resnet18.a1_in1k"

_WEIGHT_FILES = (".pth", ".pt", ".safetensors")
_VGG = ((64, 64), (128, 128), (256, 256, 256, 256), (512, 512, 512, 512), (512,))
_WORKING_SIDE = 96  # smaller images are enlarged, or they would have too few features
_HOOKING = threading.Lock()  # images are loaded on several threads, which would share the hooks

GATYS_STRIDE = 16
_GATYS_STYLE_WEIGHT = 8.0  # of all layers together, against the content, at full strength

ADAIN_STRIDE, PAPER_STRIDE = 4, 8  # a decoder trained in minutes cannot undo the deeper features
# The paper's widths over its first, with None where the size doubles.
_LAYERS = (1, None, 1, 1, 1, 1 / 2, None, 1 / 2, 1 / 4, None, 1 / 4)
_WIDTH, _CROP, _BATCH, _PICTURES = 64, 64, 8, 256
_ADAIN_STYLE_WEIGHT, _PIXEL_WEIGHT, _RATE = 3.0, 5.0, 1e-3


class _ReachedError(Exception):
    """Ends a forward pass at the last layer that is wanted."""


class Encoder(nn.Module):
    """Runs a network as far as its `taps`, and returns their feature maps, shallowest first."""

    def __init__(self, network: nn.Module, taps: Sequence[nn.Module], identity: str) -> None:
        super().__init__()
        self.network, self.identity = network.eval().requires_grad_(False), identity
        self._taps = tuple(taps)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []

        def keep(_: object, __: object, output: Tensor) -> None:
            maps.append(output.clone())  # an in-place activation may follow
            if len(maps) == len(self._taps):
                raise _ReachedError

        with _HOOKING, ExitStack() as hooks, suppress(_ReachedError):
            for tap in self._taps:
                hooks.enter_context(tap.register_forward_hook(keep))
            self.network(images.contiguous(memory_format=torch.channels_last))
        return maps


def is_vgg_file(name: str) -> bool:
    return name.endswith(_WEIGHT_FILES)


def load_encoder(name: str, stride: int) -> Encoder:
    """Loads any MODEL, or AdaIN's VGG-19 file, up to its last map no coarser than `stride`."""
    if is_vgg_file(name):
        return _vgg(Path(name).expanduser(), stride)
    model = load_model(name, size=_WORKING_SIDE)
    model = model.variant(module=copy.deepcopy(model.module).float())
    stages = model.stages()
    sides = _sides(model, stages)
    if not (taps := [stage for stage in stages if sides[stage] * stride >= _WORKING_SIDE]):
        raise InputError(
            f"{name} has no fine feature maps, so it cannot encode a style. Name a convolutional "
            f"network, such as {DEFAULT_ENCODER}."
        )
    return Encoder(model, taps, fingerprint(weights_fingerprint(model), repr(model.spec), stride))


def _sides(model: Classifier, stages: Sequence[nn.Module]) -> dict[nn.Module, int]:
    sides: dict[nn.Module, int] = {}
    hooks = [
        stage.register_forward_hook(lambda part, _, output: sides.update({part: output.shape[2]}))
        for stage in stages
    ]
    with torch.no_grad():
        model(model.fixed_input())
    for hook in hooks:
        hook.remove()
    return sides


def _vgg(path: Path, stride: int) -> Encoder:
    """Loads a VGG-19 in the layout of `vgg_normalised.pth`, which takes RGB from 0 to 1."""
    saved = read_checkpoint(path, ema=False, trust=False).tensors
    layers: list[nn.Module] = [nn.Conv2d(3, 3, 1)]
    taps: list[nn.Module] = []
    inputs = 3
    for widths in _VGG[: stride.bit_length()]:
        layers += [nn.MaxPool2d(2, ceil_mode=True)] * bool(taps)
        for number, outputs in enumerate(widths):
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(inputs, outputs, 3), nn.ReLU()]
            taps += [layers[-1]] * (number == 0)
            inputs = outputs
    network = nn.Sequential(*layers[: layers.index(taps[-1]) + 1])
    own = network.state_dict()
    if any(key not in saved or saved[key].shape != own[key].shape for key in own):
        raise InputError(
            f"{path} is not AdaIN's normalised VGG-19. Name that file, or a MODEL such as "
            f"{DEFAULT_ENCODER}."
        )
    network.load_state_dict({key: saved[key] for key in own})
    return Encoder(network, taps, fingerprint([saved[key].float().numpy() for key in own]))


def working_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Returns a shape of at least `_WORKING_SIDE` that the encoder's stride divides."""
    scale = max(_WORKING_SIDE / min(shape), 1)
    return round(shape[0] * scale / 8) * 8, round(shape[1] * scale / 8) * 8


def resized(images: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(images.shape[2:]) == tuple(shape):
        return images
    other: Tensor = functional.interpolate(images, tuple(shape), mode="bicubic", antialias=True)
    return other.clamp(0, 1)


def gram(features: Tensor) -> Tensor:
    flat = features.flatten(2)
    return flat @ flat.mT / flat.shape[2]


@dataclass(frozen=True)
class Gatys:
    """Optimises each image to match the style's Gram matrices (Gatys et al., 2016).

    Each style term is divided by its first value, so that any encoder's scale will do.
    """

    encoder: Encoder
    evaluations: int
    strength: float = 1.0

    def fingerprint(self) -> str:
        return fingerprint("gatys", self.encoder.identity, self.evaluations, self.strength)

    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        shape = working_shape(content.shape[2:])
        with torch.inference_mode(False), torch.enable_grad():
            pairs = zip(resized(content, shape).clone(), resized(style, shape).clone(), strict=True)
            drawn = [self._optimised(own[None], lent[None]) for own, lent in pairs]
        return resized(torch.cat(drawn), content.shape[2:])

    def _optimised(self, content: Tensor, style: Tensor) -> Tensor:
        with torch.no_grad():
            own, wanted = self.encoder(content), [gram(f) for f in self.encoder(style)]
        first = [functional.mse_loss(gram(f), g) + 1e-12 for f, g in zip(own, wanted, strict=True)]
        held = max(len(own) - 2, 0)
        size = own[held].square().mean() + 1e-12
        image = content.contiguous().clone().requires_grad_()
        optimiser = torch.optim.LBFGS(
            [image],
            max_iter=self.evaluations,
            max_eval=self.evaluations,
            history_size=10,
            tolerance_grad=0,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            maps = self.encoder(image)
            terms = zip(maps, wanted, first, strict=True)
            styles = torch.stack([functional.mse_loss(gram(f), g) / start for f, g, start in terms])
            total: Tensor = functional.mse_loss(maps[held], own[held]) / size
            total = total + _GATYS_STYLE_WEIGHT * self.strength * styles.mean()
            # Clipping afterwards would undo what was gained outside the range.
            total = (total + 10 * (image - image.clamp(0, 1)).square().mean()) * image.numel()
            image.grad = torch.autograd.grad(total, image)[0].contiguous()
            return total.detach()

        optimiser.step(loss)
        return image.detach().clamp(0, 1)


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's and channel's mean and deviation."""
    mean = features.mean((2, 3), keepdim=True)
    return mean, ((features - mean).square().mean((2, 3), keepdim=True) + 1e-5).sqrt()


def adapted(content: Tensor, style: Tensor) -> Tensor:
    """Gives each channel the style's mean and deviation: adaptive instance normalisation."""
    (mean, deviation), (lent_mean, lent_deviation) = moments(content), moments(style)
    return (content - mean) / deviation * lent_deviation + lent_mean


def decoder_for(encoder: Encoder, width: int = _WIDTH) -> nn.Sequential:
    """Builds a decoder laid out like the widely shared `decoder.pth`, whose width is 256."""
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

    def own_schedules(self) -> Sequence[tuple[nn.Module, AdamSchedule]]:
        return [(self.decoder, AdamSchedule(_RATE, round(0.8 * self._steps)))]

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
    """Trains an AdaIN decoder on crops of some of `data`, or finds it in the cache."""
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
    return crops(images, torch.from_numpy(corners), (_CROP, _CROP))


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
        + _ADAIN_STYLE_WEIGHT * torch.stack(styles).mean()
        + _PIXEL_WEIGHT * functional.l1_loss(drawn[:plain], content[:plain])
        + _PIXEL_WEIGHT * functional.mse_loss(colours[0], colours[1])
        + 10 * (drawn - drawn.clamp(0, 1)).square().mean()
    )
    return total


def _relative(made: Tensor, wanted: Tensor) -> Tensor:
    return functional.mse_loss(made, wanted) / (wanted.square().mean() + 1e-12)
