"""Decoded images with what is known about them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [N], unchanged by subsetting
    images: Tensor  # [N, 3, H, W], 0 is black, 1 is white
    labels: Tensor  # [N]
    attributes: Mapping[str, Tensor] = field(default_factory=dict)  # [N] codes, -1 if missing

    def with_images(self, images: Tensor) -> "Batch":
        return replace(self, images=images)

    def to(self, device: torch.device) -> "Batch":
        attributes = {name: codes.to(device) for name, codes in self.attributes.items()}
        return Batch(self.ids, self.images.to(device), self.labels.to(device), attributes)
