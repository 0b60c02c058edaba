"""The frozen network whose features stand for content and style."""

import copy
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.core.hashing import fingerprint
from cuecheck.models.checkpoints import read_checkpoint
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model
from cuecheck.runtime.tuning import weights_fingerprint

DEFAULT_ENCODER = "timm:resnet18.a1_in1k"

_WEIGHT_FILES = (".pth", ".pt", ".safetensors")
_VGG = ((64, 64), (128, 128), (256, 256, 256, 256), (512, 512, 512, 512), (512,))
_WORKING_SIDE = 96  # smaller images are enlarged, or they would have too few features
_HOOKING = threading.Lock()  # images are loaded on several threads, which would share the hooks


class _ReachedError(Exception):
    """Ends a forward pass at the last layer that is wanted."""


class Encoder(nn.Module):
    """Pixels in, a feature map for each of `taps` out, shallowest first."""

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
    """From any MODEL, or AdaIN's VGG-19 file. It ends at the last map no coarser than `stride`."""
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
    """In the layout of `vgg_normalised.pth`, which takes RGB from 0 to 1."""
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
    """At least `_WORKING_SIDE`, and divisible by the encoder's stride."""
    scale = max(_WORKING_SIDE / min(shape), 1)
    return round(shape[0] * scale / 8) * 8, round(shape[1] * scale / 8) * 8


def resized(images: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(images.shape[2:]) == tuple(shape):
        return images
    other: Tensor = functional.interpolate(images, tuple(shape), mode="bicubic", antialias=True)
    return other.clamp(0, 1)
