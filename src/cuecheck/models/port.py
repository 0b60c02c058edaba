"""The input of an exported graph, whose batch size, layout and type may be fixed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cuecheck.core.errors import InputError, choices
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec

Outputs = dict[str, Tensor]  # each [N, outputs]

_LAYOUTS = ("nchw", "nhwc")


@dataclass(frozen=True)
class Port:
    fewest: int  # images in a batch
    most: int | None
    size: tuple[int, int] | None
    channels_last: bool
    dtype: torch.dtype
    grey: bool = False

    def through(self, graph: Callable[[Tensor], Outputs], images: Tensor) -> Outputs:
        """`graph`'s outputs for any number of [N, C, H, W] images."""
        if self.dtype == torch.uint8:
            images = (images * 255).round().clamp(0, 255)
        if self.channels_last:
            images = images.permute(0, 2, 3, 1)
        images = images.to(self.dtype).contiguous()
        if self.most is None and self.fewest == 1:
            return graph(images)
        scores = []
        for part in images.split(self.most or len(images)):
            padding = part[-1:].expand(max(self.fewest - len(part), 0), -1, -1, -1)
            scores.append(graph(torch.cat([part, padding])))
        return {name: torch.cat([one[name] for one in scores])[: len(images)] for name in scores[0]}

    def settled(self, spec: InputSpec, source: str, channels_are_stated: bool) -> InputSpec:
        """`spec` at the graph's own size, and with its channels."""
        if self.grey and channels_are_stated and spec.channels != "grey":
            raise InputError(f"{source} takes one grey channel. Leave --channels out.")
        if self.size and spec.size not in (None, self.size):
            raise InputError(
                f"{source} takes only images of {self.size[0]}x{self.size[1]}. Leave --size out."
            )
        if self.dtype == torch.uint8 and (spec.mean, spec.std) != ((0, 0, 0), (1, 1, 1)):
            raise InputError(
                f"{source} takes whole numbers from 0 to 255, and normalises them itself. "
                "Leave --mean and --std out."
            )
        channels = "grey" if self.grey else spec.channels
        return replace(spec, size=self.size or spec.size, channels=channels)

    def notes(self) -> list[str]:
        notes = []
        if self.most == self.fewest:
            notes.append(f"Its batch size is fixed at {self.most}, so batches are cut and padded.")
        if self.dtype == torch.uint8:
            notes.append("It takes whole numbers, so pixels are rounded and clamped to 0-255.")
        elif self.channels_last:
            notes.append(
                "It takes channels last. If it wants pixels from 0 to 255, as many Keras models "
                "do, add --std 0.00392157."
            )
        return notes


def port_of(
    path: Path,
    shape: Sequence[int | None],
    dtype: torch.dtype,
    layout: str | None,
    batches: tuple[int, int | None] = (1, None),
) -> Port:
    """`shape` has None for a free axis, and `batches` bounds a free first one."""
    if layout is not None and (layout := str(layout).lower()) not in _LAYOUTS:
        raise InputError(f"There is no layout '{layout}'. {choices(layout, _LAYOUTS)}")
    last = len(shape) == 4 and (
        layout == "nhwc" if layout else shape[1] not in (1, 3) and shape[3] in (1, 3)
    )
    if len(shape) != 4 or (planes := shape[3 if last else 1]) not in (1, 3, None):
        shown = ", ".join("N" if side is None else str(side) for side in shape)
        raise InputError(
            f"{path} takes [{shown}], which is not a batch of images. Export it for "
            "[N, C, H, W] or [N, H, W, C], with three channels or one."
        )
    height, width = shape[1:3] if last else shape[2:]
    if min(height or SMALLEST_SIDE, width or SMALLEST_SIDE) < SMALLEST_SIDE:
        raise InputError(
            f"{path} takes images of {height}x{width}, and the least that can be audited is "
            f"{SMALLEST_SIDE}x{SMALLEST_SIDE}. Export it for larger ones."
        )
    fewest, most = (shape[0], shape[0]) if shape[0] else batches
    size = (height, width) if height and width else None
    return Port(fewest, most, size, last, dtype, grey=planes == 1)


def check_arguments(source: object, arguments: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in arguments.keys() - known:
        raise InputError(f"{source} takes no --model-arg '{name}'. {choices(name, known)}")
