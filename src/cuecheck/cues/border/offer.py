"""Whether the thin border alone gives a class away, and whether it differs from the middle."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.cues.border.edits import PARTS, THIN, BorderOnly, border
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.colour import grey
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import features, offers, paired
from cuecheck.stats.intervals import Estimate

_DEPTHS = 8
_NEARLY = 0.1  # of AUROC
_VISIBLE = 0.1  # the least that a frame adds to the score for straight edges
_ALIKE = 0.3  # the squared Mahalanobis distance below which a border looks like the middle


@dataclass(frozen=True)
class Offer:
    auroc: Estimate
    framed: bool  # straight edges along its sides are what gives the class away
    fills_frame: bool  # the class's borders look like its middles, as with tissue or fabric
    typical: Index  # the rows of the class, with the most telling border first


def border_offers(model: Classifier, data: ImageSet, run: Run) -> dict[int, Offer]:
    """A learner reads the border through the model's last features, or else through its logits."""
    try:
        reader = features.body_of(model)
    except UnmetNeedError:
        reader = model

    def work(rows: Index, batch: Batch) -> Arrays:
        seen = run.logits(reader, run.edited(batch, BorderOnly()).images).float().cpu().numpy()
        images = batch.images.float().cpu()
        plain = {"plain": _described(images), "step": _step_to_middle(images)}
        return {"seen": seen, "frame": _frame(images), **plain}

    with run.progress.task("Reading the borders alone", len(data)):
        found = run.map(reader, data, work, "border alone")
    read = np.concatenate([_standardised(found[name]) for name in ("seen", "plain")], 1)
    labels, seed = data.table["label"], run.seed_for("border folds")

    def offers_among(rows: Index) -> dict[int, Offer]:
        table, frames, by_class = data.table.select(rows), found["frame"][rows], {}
        scores, classes = offers.held_out_scores(read[rows], table, seed), paired.present(table)
        for label, values in zip(classes, scores.T, strict=True):
            own = table["label"] == label
            auroc = offers.offer(table, values, label)
            frame = offers.offer(table, frames, label, len(classes))
            as_telling = (frame.value or 0) > (auroc.value or 0) - _NEARLY
            visible = np.median(frames[own]) - np.median(frames[~own]) > _VISIBLE
            if framed := bool(as_telling and visible) and offers.above(frame, offers.PRESENT):
                auroc, values = frame, frames
            fills = not framed and _distance_from_zero(found["step"][rows[own]]) < _ALIKE
            typical = rows[own][np.argsort(-values[own], kind="stable")]
            by_class[label] = Offer(auroc, framed, fills, typical)
        return by_class

    by_class = offers_among(np.arange(len(data)))
    # A frame on one class gives the others away too, so those are set only against each other.
    plain = [label for label, offer in by_class.items() if not offer.framed]
    if len(plain) == 1:
        by_class[plain[0]] = replace(by_class[plain[0]], auroc=Estimate())
    elif 1 < len(plain) < len(by_class):
        by_class |= offers_among(np.flatnonzero(np.isin(labels, plain)))
    return by_class


def _standardised(values: NDArray[Any]) -> NDArray[Any]:
    """With a total variance of about 1. A feature that hardly varies is not blown up."""
    spread = values.std(0)
    scale = (spread + 0.1 * spread.mean() + 1e-6) * np.sqrt(values.shape[1])
    return np.asarray((values - values.mean(0)) / scale, np.float32)


def _maps(images: Tensor) -> Tensor:
    """[N, 5, H, W]: colour, and the size of the step to the next pixel down and across."""
    luma = grey(images)
    steps = [luma.diff(dim=axis, append=luma.narrow(axis, -2, 1)).abs() for axis in (2, 3)]
    return torch.cat([images, *steps], 1)


def _means(maps: Tensor, masks: list[Tensor]) -> Tensor:
    weights = torch.stack(masks).flatten(1).float()
    return maps.flatten(2) @ (weights / weights.sum(1, keepdim=True).clamp_min(1)).T


def _described(images: Tensor) -> NDArray[np.float32]:
    """The colour and detail of each part of the thin border, and at each depth within it."""
    shape, maps = images.shape, _maps(images)
    nested = [border(shape, THIN * (depth + 1) / _DEPTHS) for depth in range(0, _DEPTHS, 2)]
    masks = [*(border(shape, THIN, part) for part in PARTS), *nested]
    means = _means(maps, masks)
    spreads = (_means(maps[:, 1:2] ** 2, masks) - means[:, 1:2] ** 2).clamp_min(0)
    return torch.cat([means[:, :3], means[:, 3:].sqrt(), spreads.sqrt()], 1).flatten(1).numpy()


def _frame(images: Tensor) -> NDArray[np.float32]:
    """The clearest step that runs straight along most of a side, averaged over the four sides."""
    steps = []
    for maps in (grey(images)[:, 0], grey(images)[:, 0].mT):
        depth = max(round(0.1 * maps.shape[1]), 3) + 1
        for strip in (maps[:, :depth], maps[:, -depth:]):
            steps.append((strip[:, 2:] - strip[:, :-2]).median(2).values.abs().amax(1).sqrt())
    return torch.stack(steps).mean(0).numpy()


def _step_to_middle(images: Tensor) -> NDArray[np.float32]:
    """How the border's colour and detail differ from the middle's, in the same image."""
    means = _means(_maps(images), [border(images.shape, THIN), ~border(images.shape, 0.3)])
    return (means[..., 0] - means[..., 1]).numpy()


def _distance_from_zero(steps: NDArray[Any]) -> float:
    """The squared Mahalanobis distance of their mean, less what chance adds to it."""
    if len(steps) <= 2 * steps.shape[1]:
        return np.inf
    mean, spread = steps.mean(0), np.cov(steps.T) + 0.003**2 * np.eye(steps.shape[1])
    return float(mean @ np.linalg.solve(spread, mean) - steps.shape[1] / len(steps))
