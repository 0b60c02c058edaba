"""The object teacher, which goes by each image's object, and so can label those in new places."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.hashing import derive_seed
from cuecheck.core.text import counted
from cuecheck.cues.concepts.discovery import Search
from cuecheck.cues.concepts.object_pool import ObjectMean, ObjectPool, pooling_for
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.joining import JoinedImages
from cuecheck.data.splitting import Index
from cuecheck.edits.base import quick_uniform, seeds_from
from cuecheck.models.classifier import Classifier
from cuecheck.probing import offers
from cuecheck.probing.backbone import Backbone, load_backbone
from cuecheck.probing.masks import regions_of
from cuecheck.probing.object_masks import fixed_sample
from cuecheck.results.record import Stage
from cuecheck.training.context import Context
from cuecheck.training.feeds import Sampling

_LEAST_A_CLASS = 20  # training images that the teacher reads, however many classes there are
_ROUNDS, _SUREST, _OWN_SHARE = 2, 0.7, 0.3  # of learning from its own answers in production
_NEIGHBOURS, _THEIR_SAY = 6, 0.7  # an image is one of its own neighbours
_RAREST = 1 / 3  # of the mean count, below which a class gains no more weight: it may be errors
_NEVER = -30.0  # the logit of an output that no training image has
_HEAD_RATES = {"adamw": 1e-2, "sgd": 1e-1}  # those of a new head
_SMALLEST_CROP = 0.7  # of each side


@dataclass(frozen=True)
class Teacher:
    """A head on pooled patches. It answers from the helper's cached pass over each image."""

    backbone: Backbone
    pooling: ObjectMean
    head: nn.Linear
    notes: tuple[str, ...]
    seconds: float  # that fitting took

    @torch.no_grad()
    def chances(self, data: ImageSet) -> Tensor:
        """[N, outputs]: its probabilities for each image alone."""
        logits: Tensor = self.head(_pooled(self.backbone, self.pooling, data))
        return logits.softmax(1)

    @torch.no_grad()
    def chances_together(self, data: ImageSet) -> Tensor:
        """As `chances`, but images that look alike share their answers, which errs less."""
        features = _pooled(self.backbone, self.pooling, data)
        return _smoothed(self.head(features).softmax(1), _neighbours(features))

    def classifier(self, like: Classifier) -> Classifier:
        """The teacher as a model of its own, with the classes of `like`."""
        network = self.backbone.network
        module = copy.deepcopy(ObjectPool(network, self.pooling, self.head)).cpu().eval()
        model = Classifier(module, size=network.side, crop=1, interpolation="bicubic")
        model.vocabulary = like.vocabulary
        return model

    def record_in(self, context: Context, extra: bool) -> None:
        record, seconds = context.record, round(self.seconds, 3)
        if all(stage.name != "teacher" for stage in record.stages):
            stage = Stage(name="teacher", steps=0, layers="head", seconds=seconds, extra=extra)
            record.stages.append(stage)
        record.notes += [note for note in self.notes if note not in record.notes]


def check_teacher(model: Classifier, context: Context) -> None:
    """Raises `UnmetNeedError` if the teacher lacks its helper, or would undo an --allow."""
    regions = regions_of(context.train)
    ignored = "background", "border", "concepts", *regions, *["region"] * bool(regions)
    for cue in (cue for cue in ignored if cue in context.allowed):
        raise UnmetNeedError(f"It would remove {cue}, which --allow keeps. Drop one of the two.")
    _backbone(context)
    if _allowed_ids(context):  # only a search can tell whether they are there to keep
        _fitted_once(model, context)


def check_taught(model: Classifier, context: Context) -> None:
    """Raises the `UnmetNeedError` that `taught` would, before most of its work."""
    if context.unlabelled is None:
        raise UnmetNeedError(
            "It learns from images in other places, and needs no labels for them. Give some from "
            "production with --unlabelled DATA, or use object-pool, which needs none."
        )
    check_teacher(model, context)


def teacher_of(model: Classifier, context: Context) -> Teacher:
    """Fits the teacher once for all remedies and seeds. Raises `UnmetNeedError`."""
    check_teacher(model, context)
    return _fitted_once(model, context)


def second_opinion(
    model: Classifier, context: Context, sets: Sequence[ImageSet]
) -> list[NDArray[Any]]:
    """The teacher's [N, outputs] probabilities for each set. It is this family's `Cue.teacher`."""
    teacher = teacher_of(model, context)
    return [teacher.chances(data).numpy() for data in sets]


def taught(
    model: Classifier,
    context: Context,
    train: ImageSet | None = None,
    *,
    share: float = 0.5,
    copies: int = 1,
) -> tuple[ImageSet, Sampling]:
    """Returns `train` followed by the unlabelled images under the teacher's labels, and weights.

    Pass both to `context.fit` as `train` and `sampling`, with any objective, and with
    `learning_rate=teaching_rate(context)`. `train` defaults to the context's, and its rows keep
    their places. Each production image comes `copies` times, whole and then in crops, with blank
    masks and no attributes. Together they make that `share` of all draws.

    The teacher goes into `context.record`. Raises `UnmetNeedError` without unlabelled images or the
    helper model, or if --allow keeps what the teacher ignores.
    """
    check_taught(model, context)
    teacher, images = _fitted_once(model, context), context.production_sample()
    assert images is not None
    train = context.train if train is None else train
    labels = teacher.chances_together(images).argmax(1).numpy()
    images = images.with_table(images.table.with_columns(label=labels), train.class_names)
    teacher.record_in(context, extra=True)
    note = f"The teacher labelled {counted(len(images), 'production image')}."
    context.record.notes += [note] * (note not in context.record.notes)

    joined = JoinedImages(train, images)
    for number in range(copies - 1):
        joined = JoinedImages(joined, images.edited(_Cropping(number), f"crop {number}"))
    own = train.table["label"]
    ours = _balancing(own) if context.schedule.balance else np.ones(len(own))
    theirs = np.tile(_balancing(labels, _RAREST), copies)
    weights = (1 - share) * ours / ours.sum(), share * theirs / theirs.sum()
    return joined, Sampling(weights=np.concatenate(weights))


def teaching_rate(context: Context) -> float:
    """The rate for learning new places. The one that only tunes a trained head is too low."""
    schedule = context.schedule
    least = _HEAD_RATES[schedule.optimiser] if schedule.layers == "head" else 0.0
    return max(schedule.learning_rate, least)


@dataclass(frozen=True)
class _Cropping:
    """Enlarges a part of each image, which is the same at every load. Even copies are mirrored."""

    copy: int

    def __call__(self, batch: Batch) -> Batch:
        draws = quick_uniform(seeds_from(batch.ids.numpy(), derive_seed("crop", self.copy)), 4)
        sides = 1 - (1 - _SMALLEST_CROP) * draws[:, :2]
        centres = (1 - sides) * (2 * draws[:, 2:] - 1)
        sides[:, 0] *= 1 if self.copy % 2 else -1
        frames = torch.cat([sides.diag_embed(), centres[..., None]], 2)
        grid = functional.affine_grid(frames, list(batch.images.shape), align_corners=False)
        cropped = functional.grid_sample(batch.images, grid, "bilinear", "border", False)
        return batch.with_images(cropped)


def _backbone(context: Context) -> Backbone:
    return load_backbone(context.of_probe("concepts", "model"), "--set concepts.model", context.run)


def _allowed_ids(context: Context) -> list[str]:
    return sorted(c.removeprefix("concepts:") for c in context.allowed if c.startswith("concepts:"))


def _fitted_once(model: Classifier, context: Context) -> Teacher:
    key = "object teacher", context.train.fingerprint(), model.outputs
    return context.once(key, lambda: _fitted(model.outputs, context))


def _fitted(outputs: int, context: Context) -> Teacher:
    began, backbone, train = time.perf_counter(), _backbone(context), context.train.without_masks()
    back = context.labelled.table["digest"] if context.labelled else np.array([], str)
    handed = np.isin(train.table["digest"], back)
    classes = np.unique(train.table["label"]).tolist()
    most = max(context.of_probe("concepts", "images"), _LEAST_A_CLASS * len(classes))
    read = fixed_sample(train.select(~handed), most)
    small = offers.small_classes(read.table)
    search, searched = Search.of(backbone, read, most, [c for c in classes if c not in small])
    pooling, dropped = pooling_for(search, searched, _allowed_ids(context))

    known = [read, *[train.select(handed)] * bool(handed.any())]  # with their copies, for weight
    features = torch.cat([_pooled(backbone, pooling, data) for data in known])
    labels = np.concatenate([data.table["label"] for data in known])
    production = context.production_sample()
    others = _pooled(backbone, pooling, production) if production else None
    head = context.run.world.lead(
        "object teacher", lambda: _self_taught(features, labels, others, outputs)
    )
    notes = [f"The teacher reads the objects of {counted(len(read), 'training image')}."]
    notes += [f"It leaves out {c.id}, which lies beside '{c.class_name}'." for c in dropped]
    if context.val is not None:
        val = fixed_sample(context.val, most)
        truth = val.table["label"]
        right = head(_pooled(backbone, pooling, val)).argmax(1).numpy() == truth
        balanced = np.average(right, weights=_balancing(truth))
        notes.append(f"Its balanced accuracy on the validation images is {balanced:.0%}.")
    return Teacher(backbone, pooling, head, tuple(notes), time.perf_counter() - began)


@torch.no_grad()
def _pooled(backbone: Backbone, pooling: ObjectMean, data: ImageSet) -> Tensor:
    return torch.cat([pooling(patches.features) for _, patches in backbone.blocks(data)])


@torch.no_grad()
def _self_taught(features: Tensor, labels: Index, others: Tensor | None, outputs: int) -> nn.Linear:
    """Fits a head, and then again with its surest answers for the unlabelled `others`."""
    weights = _balancing(labels)
    head = _logistic(features, labels, weights, outputs)
    if others is None:
        return head
    near = _neighbours(others)
    for _ in range(_ROUNDS):
        sureness, guesses = (one.numpy() for one in _smoothed(head(others).softmax(1), near).max(1))
        bars = {c: np.quantile(sureness[guesses == c], 1 - _SUREST) for c in np.unique(guesses)}
        sure = sureness >= np.array([bars[guess] for guess in guesses])
        more = _balancing(guesses[sure], _RAREST) * _OWN_SHARE * len(labels) / sure.sum()
        every = torch.cat([features, others[torch.from_numpy(sure)]])
        head = _logistic(every, np.append(labels, guesses[sure]), np.append(weights, more), outputs)
    return head


def _logistic(features: Tensor, labels: Index, weights: NDArray[Any], outputs: int) -> nn.Linear:
    fit = LogisticRegression(max_iter=1000).fit(features.numpy(), labels, weights)
    rows = torch.from_numpy(np.column_stack([fit.coef_, fit.intercept_])).float()
    every = functional.pad(torch.zeros(outputs, features.shape[1]), (0, 1), value=_NEVER)
    every[fit.classes_] = torch.cat([-rows, rows]) / 2 if len(rows) == 1 else rows
    head: nn.Linear = nn.utils.skip_init(nn.Linear, features.shape[1], outputs)
    head.load_state_dict({"weight": every[:, :-1], "bias": every[:, -1]})
    return head


def _balancing(labels: Index, rarest: float = 0.0) -> NDArray[np.float64]:
    """Weights with a mean of 1, which give each class the same sum unless it is under `rarest`."""
    counts = np.bincount(labels)
    weights = 1 / np.maximum(counts, rarest * counts[counts > 0].mean())[labels]
    return np.asarray(weights / weights.mean())


def _neighbours(features: Tensor) -> Tensor:
    """Few images have few neighbours, since further ones would be of other classes."""
    directions = functional.normalize(features - features.mean(0), dim=1)
    count = min(_NEIGHBOURS, max(len(features) // _LEAST_A_CLASS, 1))
    return (directions @ directions.T).topk(count).indices


def _smoothed(chances: Tensor, neighbours: Tensor) -> Tensor:
    return chances.lerp(chances[neighbours].mean(1), _THEIR_SAY)
