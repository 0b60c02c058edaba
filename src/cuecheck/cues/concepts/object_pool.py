"""A classifier that sees an image's object and not its surroundings, by pooling few patches."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError
from cuecheck.cues.concepts.discovery import Concept, Search
from cuecheck.probing.object_masks import Objectness, fixed_sample, regression

_LENGTH = 20.0  # of a pooled feature, which suits a logistic regression's usual penalty
_SURE = 0.5  # the score from which a patch counts in full
_FLOOR = 1e-6  # so that an image in which no object is found is pooled whole
_FITTED_ON = 240  # images
_OWN_OBJECT = 0.5  # the share of a class's objects from which a concept is that class itself


class ObjectMean(nn.Module):
    """Turns [N, P, D] patch features of length 1 into the [N, D] mean of the object's patches.

    `dropped` and `kept` are linear scores, each with a last entry for its bias. They are above zero
    on patches to leave out although they are objects, and to take in although they may not be.
    """

    def __init__(self, objectness: Objectness, dropped: Tensor, kept: Tensor) -> None:
        super().__init__()
        self.objectness: Tensor = nn.Buffer(objectness.weights.clone())
        self.exceptions: Tensor = nn.Buffer(torch.stack([dropped, kept], 1))

    def forward(self, features: Tensor) -> Tensor:
        dropped, kept = (features @ self.exceptions[:-1] + self.exceptions[-1]).unbind(2)
        scores = Objectness(self.objectness)(features).minimum(-dropped).maximum(kept)
        weights = scores.clamp(0, _SURE) + _FLOOR
        return _LENGTH * functional.normalize((weights[..., None] * features).sum(1), dim=1)


class ObjectPool(nn.Module):
    """A frozen helper network, the pooling of its patches, and a linear head."""

    def __init__(self, network: nn.Module, pooling: ObjectMean, head: nn.Linear) -> None:
        super().__init__()
        self.network, self.pooling, self.head = network, pooling, head

    def forward(self, images: Tensor) -> Tensor:
        tokens, _ = self.network(images)
        logits: Tensor = self.head(self.pooling(functional.normalize(tokens.float(), dim=2)))
        return logits


def pooling_for(
    search: Search, labels: Sequence[int], allowed: Collection[str]
) -> tuple[ObjectMean, list[Concept]]:
    """Returns a pooling that keeps the concepts with the `allowed` ids, and those that it drops.

    Places go with the background. A companion is an object too, so it must be dropped by its looks.
    """
    found = [concept for concept, _, _ in search.telling(labels)]
    for given in (one for one in allowed if not any(c.is_named_by(one) for c in found)):
        raise UnmetNeedError(
            f"It cannot keep concepts:{given}, which is not found in the training images. Drop "
            "that --allow, or copy the id from an audit of those images."
        )
    kept = [concept for concept in found if any(map(concept.is_named_by, allowed))]
    sample = fixed_sample(search.data, _FITTED_ON)
    features = search.backbone.patches(sample).features
    objects, classes = search.objectness(features), torch.from_numpy(sample.table["label"])

    def is_a_class(concept: Concept) -> bool:
        """Whether the companion of one class is the subject of another."""
        covered = (concept.scores(features, objects) > 0) & (objects > 0)
        shares = covered.sum(1) / (objects > 0).sum(1).clamp_min(1)
        others = set(classes.tolist()) - {concept.label}
        return any(shares[classes == other].mean() > _OWN_OBJECT for other in others)

    def score_of(concepts: Sequence[Concept]) -> Tensor:
        marked = torch.zeros_like(objects, dtype=torch.bool)
        for concept in concepts:
            marked |= concept.scores(features, objects) > 0
        if not marked.any():
            return functional.pad(torch.zeros(features.shape[2]), (0, 1), value=-1.0)
        return regression(features, marked, marked / marked.sum() + ~marked / (~marked).sum())

    companions = (c for c in found if c.role == "companion" and all(c is not k for k in kept))
    dropped = [concept for concept in companions if not is_a_class(concept)]
    return ObjectMean(search.objectness, score_of(dropped), score_of(kept)), dropped
