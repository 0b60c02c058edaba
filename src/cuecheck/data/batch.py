"""`Batch`: decoded images with their ids, labels, attributes and masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # listing images needs no torch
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

    def with_images(self, images: Tensor) -> Batch:
        return replace(self, images=images)

    def select(self, rows: np.ndarray) -> Batch:
        """Returns a copy of some rows."""
        import torch

        index = torch.from_numpy(rows)
        there = index.to(self.images.device)
        # Indexed with the channels last, which is how images lie in memory.
        images = self.images.movedim(1, -1).index_select(0, there).movedim(-1, 1)
        attributes, masks = (
            {name: values.index_select(0, there) for name, values in named.items()}
            for named in (self.attributes, self.masks)
        )
        return Batch(self.ids[index], images, self.labels[there], attributes, masks)

    def to(self, device: torch.device) -> Batch:
        attributes, masks = (
            {name: values.to(device) for name, values in named.items()}
            for named in (self.attributes, self.masks)
        )
        return Batch(self.ids, self.images.to(device), self.labels.to(device), attributes, masks)


def concatenated(parts: Sequence[Batch]) -> Batch:
    import torch

    return Batch(
        torch.cat([part.ids for part in parts]),
        torch.cat([part.images for part in parts]),
        torch.cat([part.labels for part in parts]),
        {
            name: torch.cat([part.attributes[name] for part in parts])
            for name in parts[0].attributes
        },
        {name: torch.cat([part.masks[name] for part in parts]) for name in parts[0].masks},
    )
