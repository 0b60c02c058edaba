"""Object masks without annotation, from DINOv2's attention and patch features.

In one image, attention falls on striking scenery as well as on the object. Over many images it
does not, so a linear regression on all their patches learns what objects look like in this data.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import turns
from cuecheck.probing.backbone import GRID, Backbone, Patches, framed

_FITTED_ON = 240  # images
_MOST_ATTENDED, _LEAST_ATTENDED = 0.12, 0.4  # of an image's patches
_EDGE_WEIGHT, _RIDGE = 0.5, 3.0

_PLACES = torch.cartesian_prod(*[torch.linspace(-1, 1, GRID)] * 2)
AT_EDGE, OFF_CENTRE = _PLACES.abs().amax(1) == 1, _PLACES.norm(dim=1)  # for each patch


@dataclass(frozen=True)
class Objectness:
    """Gives each patch a score, which is above zero on an object."""

    weights: Tensor  # for the features, and then a bias

    @classmethod
    def of(cls, backbone: Backbone, data: ImageSet) -> "Objectness":
        return cls.fitted(backbone.patches(fixed_sample(data, _FITTED_ON)))

    @classmethod
    def fitted(cls, patches: Patches) -> "Objectness":
        """The most attended patches stand for objects; the least, and the edge, for background."""
        rank = patches.attention.argsort(1).argsort(1) / (GRID**2 - 1)
        seen = rank > 1 - _MOST_ATTENDED
        unseen = (rank < _LEAST_ATTENDED) + _EDGE_WEIGHT * (AT_EDGE & ~seen)
        first = regression(patches.features, seen, seen / seen.sum() + unseen / unseen.sum())
        # Learning from its own answers spreads them from an object's head to its body.
        answers = cls(first)._linear(patches.features) > 0
        return cls(regression(patches.features, answers, torch.ones_like(rank)))

    def __call__(self, features: Tensor) -> Tensor:
        """[N, P]: the regression, averaged with each patch's likeness to the image's own object."""
        linear = self._linear(features)
        thing, rest = (
            functional.normalize(torch.einsum("np,npd->nd", side.relu(), features), dim=1)
            for side in (linear, -linear)
        )
        likeness = torch.einsum("npd,nd->np", features, thing - rest)
        scale = linear.std(1, keepdim=True) / likeness.std(1, keepdim=True).clamp_min(1e-6)
        return (linear + scale * likeness) / 2

    def _linear(self, features: Tensor) -> Tensor:
        return features @ self.weights[:-1] + self.weights[-1]


def fixed_sample(data: ImageSet, most: int) -> ImageSet:
    """Images of each class in turn, in an order that no seed and no order of classes changes."""
    order = np.lexsort((data.table["id"], turns(data.table, np.arange(len(data)), 0)))
    return data.select(order[:most])


def regression(features: Tensor, is_object: Tensor, weights: Tensor) -> Tensor:
    """Weighted ridge regression to 1 and -1."""
    inputs = functional.pad(features.flatten(0, 1), (0, 1), value=1.0)
    weighted = inputs.T * (weights / weights.sum()).flatten()
    penalty = _RIDGE / features.shape[2] * torch.eye(inputs.shape[1])
    solved: Tensor = torch.linalg.solve(
        weighted @ inputs + penalty, weighted @ (2.0 * is_object.flatten() - 1)
    )
    return solved


def with_automatic_masks(backbone: Backbone, data: ImageSet) -> tuple[ImageSet, Arrays]:
    """`data` with object masks, and the `coverage` of each."""
    objectness = Objectness.of(backbone, data)
    scores = torch.cat([objectness(part.features) for _, part in backbone.blocks(data)])
    return with_maps(data, OBJECT, scores), {"coverage": (scores > 0).float().mean(1).numpy()}


class Masker(nn.Module):
    """Makes boolean [N, 1, H, W] object masks for any images, without the cache."""

    def __init__(self, backbone: Backbone, data: ImageSet) -> None:
        """`data` is a set of images of the same kind."""
        super().__init__()
        self.network, self.objectness = backbone.network, Objectness.of(backbone, data)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        tokens, _ = self.network.to(images.device)(images.float())
        scores = self.objectness(functional.normalize(tokens.float().cpu(), dim=2))
        grids = scores.view(-1, 1, GRID, GRID).to(images.device)
        smooth: Tensor = functional.interpolate(grids, images.shape[2:], mode="bilinear")
        return smooth > 0


def with_maps(data: ImageSet, name: str, scores: Tensor) -> ImageSet:
    """`data` with the mask `name`, which marks where each row's patch `scores` are above zero."""
    row_of = {image: row for row, image in enumerate(data.table["id"].tolist())}
    maker = partial(_marked, scores, row_of)
    return data.with_mask(name, np.array([fingerprint(row) for row in scores.numpy()]), maker)


def _marked(scores: Tensor, row_of: dict[int, int], rows: Table, spec: InputSpec) -> Tensor:
    return framed(scores[[row_of[image] for image in rows["id"].tolist()]], rows, spec) > 0
