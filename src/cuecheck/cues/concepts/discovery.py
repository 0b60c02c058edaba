"""Finding a class's visual concepts among patch features, and telling context from object.

Nothing here depends on the audited model or the seed, so the same images give the same concepts.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor
from torch.nn import functional

from cuecheck.core.hashing import fingerprint
from cuecheck.cues.concepts.view import Role
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import scramble, split_by_unit
from cuecheck.probing.backbone import GRID, Backbone
from cuecheck.probing.object_masks import AT_EDGE, OFF_CENTRE, Objectness, fixed_sample, with_maps

PRESENT = 0.02  # the least share of an image that counts as having a concept

_SEARCHED_SHARE, _MOST_SEARCHED = 0.4, 40  # of a class's images
_OF_USUAL = 1 / 3  # of a concept's median extent in its class, for an image to have it
_A_SEARCH = 50  # images that a class should have, of those that are looked at
_RIVALS = 80  # images of other classes that a concept is first set against
_TELLING = 0.65  # the AUROC on those that earns a concept its test
_A_CLASS = 2  # concepts that are tested
_SHARED = 0.5  # the overlap from which a concept is a part of another
_CLUSTERS, _ROUNDS = 16, 15
_SAME_CONCEPT, _MEMBER = 0.55, 0.5  # cosines: between clusters, and from a patch to its cluster
_FEWEST_IMAGES = 0.25  # the share of a class's images that must have a concept
_CENTRAL = torch.exp(-2 * OFF_CENTRE**2)
# A place reaches the edge nearly as much as the whole image does, which is 0.27 of its patches.
_PLACE_AT_EDGE = 0.2
_PLACE_EXTENT = 0.1  # of an image; less is more often a part that the masks missed, such as a stand
# In one image, the parts of one object have more alike features than two objects have.
_PLACE_ALIKE, _SALIENT_ALIKE, _FAINT_ALIKE = 0.6, 0.38, 0.28
_COMPANION_SHARE = 0.5  # of the centre-weighted area of all objects in the image

_DIGITS, _CODE_LENGTH = "0123456789abcdefghjkmnpqrstvwxyz", 12  # Crockford's base 32
_LONGEST_SLUG = 24
_SAME_ID = 0.78  # about the cosine between two concepts
ID_FORM = re.compile(rf"(.+)-([{_DIGITS}]{{{_CODE_LENGTH}}})")


@dataclass(frozen=True)
class Concept:
    """Some clusters of one class's patches, which look alike."""

    label: int
    class_name: str
    role: Role
    centres: Tensor  # [clusters, D], of all the class's clusters
    own: Tensor  # [clusters]: true for those that make up this concept
    direction: Tensor  # [D]: the mean feature of its patches
    on_object: bool = False  # whether the object masks take it in
    edge_share: float = 0.0  # of its patches, that lie along the edge of the image
    least: float = PRESENT  # the share of an image below which it is taken for a stray likeness

    @property
    def id(self) -> str:
        """Its class, and the side of each of 60 fixed planes on which it lies (a SimHash)."""
        bits = (self._projections() > 0).reshape(-1, 5) @ 2 ** np.arange(5)
        return f"{_slug(self.class_name)}-{''.join(_DIGITS[digit] for digit in bits)}"

    def is_named_by(self, given: str) -> bool:
        """Whether `given` is its id, or that of the same concept as found in other images."""
        parts = ID_FORM.fullmatch(given)
        if not parts or parts[1] != _slug(self.class_name):
            return False
        digits = np.array([_DIGITS.index(digit) for digit in parts[2]])
        signs, own = 2 * (digits[:, None] >> np.arange(5) & 1).ravel() - 1, self._projections()
        return bool(signs @ own >= _SAME_ID * np.abs(own).sum())

    def joined(self, other: "Concept", weight: float) -> "Concept":
        """With another of its class, which has `weight` times as many patches."""
        direction = functional.normalize(self.direction + weight * other.direction, dim=0)
        return replace(self, own=self.own | other.own, direction=direction)

    def _projections(self) -> np.ndarray:
        # A hash, unlike a random generator, gives the same planes in every release of NumPy.
        cells = np.arange(5 * _CODE_LENGTH * len(self.direction))
        planes = np.where(scramble(cells, 0) >> np.uint64(63), 1.0, -1.0)
        return np.asarray(planes.reshape(5 * _CODE_LENGTH, -1) @ self.direction.numpy())

    def scores(self, features: Tensor, objectness: Tensor) -> Tensor:
        """[N, P]: above zero on the concept's patches."""
        likeness = features @ self.centres.T
        rival = likeness.masked_fill(self.own, _MEMBER).amax(2)
        found = likeness[..., self.own].amax(2) - rival
        if self.role == "place":
            found = torch.minimum(found, -objectness)
        elif self.on_object:
            found = torch.minimum(
                _grown(found.minimum(objectness), features, objectness), objectness
            )
        else:  # beside an animal, say, the masks take a bag for background, in whole or in part
            found = _grown(found, features, objectness)
        return torch.where(coverage(found)[:, None] >= self.least, found, -1.0)


def _grown(found: Tensor, features: Tensor, objectness: Tensor) -> Tensor:
    """Clusters catch only a companion's typical parts, so this adds the rest of the same thing."""
    thing, subject, ground = (
        torch.einsum("npd,nd->np", features, _mean(features, weights))
        for weights in (found > 0, _subject(found, objectness), (objectness < 0) & (found <= 0))
    )
    grown = thing - torch.maximum(subject, ground)
    return torch.where(coverage(found)[:, None] >= PRESENT, grown, found)


def coverage(scores: Tensor) -> Tensor:
    """The share of each image that a concept covers."""
    return (scores > 0).float().mean(1)


@dataclass(frozen=True)
class Search:
    """The images that are looked at, and the part of them in which concepts are found."""

    backbone: Backbone
    objectness: Objectness
    data: ImageSet
    searched: NDArray[np.bool_]

    @classmethod
    def of(
        cls, backbone: Backbone, data: ImageSet, most: int, labels: Sequence[int]
    ) -> tuple["Search", Sequence[int]]:
        """A search of at most that many images, and those of the classes that it has room for."""
        data, classes = data.without_masks(), np.unique(data.table["label"])
        if len(data) > most < _A_SEARCH * len(classes):
            labels = labels[: most * 3 // 4 // _A_SEARCH]
            wanted = np.isin(data.table["label"], labels)
            own = fixed_sample(data.select(wanted), _A_SEARCH * len(labels))
            others = fixed_sample(data.select(~wanted), most - len(own))
            data = data.select(np.isin(data.table["id"], [*own.table["id"], *others.table["id"]]))
        data = fixed_sample(data, most)
        for _ in backbone.blocks(data):  # all at once, under one progress bar
            pass
        sizes = np.bincount(data.table["label"]).tolist()
        quotas = {c: min(round(_SEARCHED_SHARE * n), _MOST_SEARCHED) for c, n in enumerate(sizes)}
        searched = np.isin(np.arange(len(data)), split_by_unit(data.table, quotas, 0)[0])
        return cls(backbone, Objectness.of(backbone, data), data, searched), labels

    def telling(self, labels: Sequence[int]) -> Iterator[tuple[Concept, ImageSet, Tensor]]:
        """The context that best gives each of those classes away in the searched images.

        Each concept comes with all the images, carrying object masks, and their patch scores.
        """
        found = [concept for label in labels for concept in self._best_of(label)]
        if found:
            objects, scores = self.scored(self.data, found)
            images = with_maps(self.data, OBJECT, objects)
            yield from ((concept, images, own) for concept, own in zip(found, scores, strict=True))

    def scored(self, data: ImageSet, concepts: Sequence[Concept]) -> tuple[Tensor, list[Tensor]]:
        """The [N, P] objectness of those images' patches, and each concept's scores for them."""
        parts = []
        for _, patches in self.backbone.blocks(data):
            objects = self.objectness(patches.features)
            scores = (concept.scores(patches.features, objects) for concept in concepts)
            parts.append(torch.stack([objects, *scores]).half())
        objects, *each = torch.cat(parts, 1)
        return objects, each

    def _best_of(self, label: int) -> list[Concept]:
        table = self.data.table
        own = self.data.select(self.searched & (table["label"] == label))
        features = self.backbone.patches(fixed_sample(own, len(own))).features
        name, objects = self.data.class_names[label], self.objectness(features)
        if not (context := concepts_of(label, name, features, objects)):
            return []
        others = fixed_sample(self.data.select(self.searched & (table["label"] != label)), _RIVALS)
        ranked = []
        for concept, rest in zip(context, self.scored(others, context)[1], strict=True):
            mine = concept.scores(features, objects)
            ahead = (coverage(mine)[:, None] - coverage(rest)).sign().mean()
            if (auroc := float(1 + ahead) / 2) >= _TELLING:
                ranked.append((auroc * float(coverage(mine).mean()) ** 0.5, concept, mine > 0))
        best: list[tuple[Concept, Tensor]] = []
        for _, concept, mask in sorted(ranked, key=lambda one: -one[0]):
            at = next((n for n, one in enumerate(best) if _is_part(concept, mask, *one)), None)
            if at is None:
                best.append((concept, mask))
            elif (whole := best[at])[0].role == concept.role:
                best[at] = (
                    whole[0].joined(concept, float(mask.sum() / whole[1].sum())),
                    whole[1] | mask,
                )
        usual = [coverage(mask)[mask.any(1)].median().item() for _, mask in best]
        return [
            replace(concept, least=max(PRESENT, _OF_USUAL * share))
            for (concept, _), share in zip(best, usual, strict=True)
        ][:_A_CLASS]


def _is_part(concept: Concept, mask: Tensor, whole: Concept, its_mask: Tensor) -> bool:
    """A companion's parts lie on or around it. A place's, as track and kerb, share its images."""
    if whole.role == "companion":
        grids = its_mask.view(-1, GRID, GRID).float()
        its_mask = functional.max_pool2d(grids, 3, 1, 1).flatten(1) > 0
    elif concept.role == "place":
        mask, its_mask = (coverage(one) >= PRESENT for one in (mask, its_mask))
    return bool((mask & its_mask).sum() >= _SHARED * mask.sum())


def concepts_of(label: int, name: str, features: Tensor, objectness: Tensor) -> list[Concept]:
    """The places and companions in one class's [N, P, D] features, with [N, P] objectness."""
    centres = _spherical_k_means(features.flatten(0, 1))
    nearest = (features @ centres.T).argmax(2)
    on_object = np.array([objectness[nearest == k].sign().sum() > 0 for k in range(len(centres))])
    apart = (1 - centres @ centres.T).clamp_min(0).numpy() + (on_object[:, None] != on_object)
    tree = linkage(apart[np.triu_indices(len(centres), 1)], "average")
    groups = fcluster(tree, 1 - _SAME_CONCEPT, "distance")
    found: list[Concept] = []
    for own in (groups == group for group in np.unique(groups)):
        members, salient = torch.from_numpy(own), bool(on_object[own][0])
        direction = functional.normalize(features[members[nearest]].sum(0), dim=0)
        roles: tuple[Role, ...] = ("companion",) if salient else ("place", "companion")
        for role in roles:
            tried = Concept(label, name, role, centres, members, direction, salient)
            if context := _as_context(tried, features, objectness):
                found.append(context)
                break
    return found


def _as_context(concept: Concept, features: Tensor, objectness: Tensor) -> Concept | None:
    """None if it is rare, or does not plainly stand apart from the class's own object."""
    scores = concept.scores(features, objectness)
    if (having := coverage(scores) >= PRESENT).float().mean() < _FEWEST_IMAGES:
        return None
    features, scores = features[having], scores[having]
    mask, subject = scores > 0, _subject(scores, objectness[having])
    alike = (_mean(features, mask) * _mean(features, subject)).sum(1).median()
    edge_share = float((mask & AT_EDGE).sum() / mask.sum())
    if concept.role == "place":
        wide = edge_share >= _PLACE_AT_EDGE and coverage(scores).median() >= _PLACE_EXTENT
        apart = wide and subject.any(1).float().mean() > 0.5 and alike < _PLACE_ALIKE
    else:
        central = (mask * _CENTRAL).sum(1)
        share = (central / (central + subject.sum(1))).median()
        own, rest = (OFF_CENTRE.expand_as(mask)[part].mean() for part in (mask, subject > 0))
        bar = _SALIENT_ALIKE if concept.on_object else _FAINT_ALIKE
        apart = share < _COMPANION_SHARE and own > rest and alike < bar
        apart &= concept.on_object or edge_share < _PLACE_AT_EDGE
    return replace(concept, edge_share=edge_share) if apart else None


def _subject(scores: Tensor, objectness: Tensor) -> Tensor:
    """Weights for the objects' patches outside a concept, greatest in the middle of the image."""
    return ((objectness > 0) & (scores <= 0)) * _CENTRAL


def _mean(features: Tensor, weights: Tensor) -> Tensor:
    return functional.normalize(torch.einsum("np,npd->nd", weights.float(), features), dim=1)


def _spherical_k_means(points: Tensor) -> Tensor:
    """Unit centres, started by k-means++ with draws that never change."""
    draws = (scramble(np.arange(_CLUSTERS), 0) >> np.uint64(40)) / 2**24
    centres = points[[int(draws[0] * len(points))]]
    for draw in draws[1:]:
        weights = (1 - (points @ centres.T).amax(1)).square().double().cumsum(0)
        centres = torch.cat([centres, points[torch.searchsorted(weights, draw * weights[-1:])]])
    for _ in range(_ROUNDS):
        sums = torch.zeros_like(centres).index_add(0, (points @ centres.T).argmax(1), points)
        centres = functional.normalize(sums, dim=1)
    return centres


def _slug(name: str) -> str:
    """A class's name as it can stand in an option, a column's heading and a file's name.

    One that loses letters on the way gets a hash, so that no two classes share their ids.
    """
    plain = unicodedata.normalize("NFKD", name).casefold().replace("color", "colour")
    slug = "-".join(re.findall(r"[a-z0-9]+", plain))
    if 0 < len(slug) <= _LONGEST_SLUG and re.fullmatch(r"[\w -]+", plain, re.ASCII):
        return slug
    return f"{slug[:_LONGEST_SLUG].strip('-') or 'class'}-{fingerprint(name)[:4]}"
