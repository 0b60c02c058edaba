"""Decoded images with what is known about them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

OBJECT = "object"  # the mask of what the label names


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [N], unchanged by subsetting
    images: Tensor  # [N, 3, H, W], 0 is black, 1 is white
    labels: Tensor  # [N]
    attributes: Mapping[str, Tensor] = field(default_factory=dict)  # [N] codes, -1 if missing
    masks: Mapping[str, Tensor] = field(default_factory=dict)  # boolean [N, 1, H, W]

    def with_images(self, images: Tensor) -> "Batch":
        return replace(self, images=images)

    def to(self, device: torch.device) -> "Batch":
        attributes, masks = (
            {name: values.to(device) for name, values in named.items()}
            for named in (self.attributes, self.masks)
        )
        return Batch(self.ids, self.images.to(device), self.labels.to(device), attributes, masks)
