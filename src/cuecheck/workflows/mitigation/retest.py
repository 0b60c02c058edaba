"""Testing a cue again, as it was found, on any model with the same classes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit
from cuecheck.edits.swap import Donors
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.probing import paired
from cuecheck.probing.attribution import margins
from cuecheck.probing.probe import Equaliser, Found
from cuecheck.stats.retests import distances, equalised_accuracy, pull, shift

__all__ = ["equalised_accuracy", "pull", "retest", "shift"]

_MOST_CLASSES = 20  # whose distances are averaged, for a cue that concerns many


@dataclass(frozen=True)
class Roles:
    """What a cue's equaliser does to each image of the set that the cue was found in."""

    edited: NDArray[np.bool_]
    target: Index  # the class whose cue the image gains or loses
    sign: Index  # 1 if it gains the cue, -1 if it loses it, and 0 if neither


def retest(found: Found, model: Classifier, run: Run, ids: Index | None = None) -> Table:
    """Returns the model's answers and log-odds for each image, as it is and once equalised.

    `found` must have an equaliser, and `ids` limits the table to those of its images.
    `stats.retests` describes the columns.
    """
    equaliser, data, roles = equaliser_of(found), found.data, roles_of(found)
    kept = np.ones(len(data), bool) if ids is None else np.isin(data.table["id"], ids)
    data, target = data.select(kept), roles.target[kept]
    hosts = equaliser.images.select(np.isin(equaliser.images.table["id"], data.table["id"]))
    with run.progress.task("Testing the cue again", len(data) + len(hosts)):
        clean = _logits(found, model, data, None, run)
        edited = clean.clone()
        if len(hosts):
            edited[paired.rows_of(data, hosts)] = _logits(found, model, hosts, equaliser.edit, run)
    labels, targets = data.table["label"], torch.from_numpy(target)
    classes = np.unique(target[roles.sign[kept] != 0])
    if len(present := classes[np.isin(classes, labels)]):
        classes = present[:: math.ceil(len(present) / _MOST_CLASSES)]
    apart = [distances(margins(clean, c).numpy(), labels == c) for c in classes.tolist()]
    return Table(
        {
            **{name: data.table[name] for name in ("id", "label", "unit")},
            "clean": clean.argmax(1).numpy(),
            "edited": edited.argmax(1).numpy(),
            "target": target,
            "sign": roles.sign[kept],
            "clean_odds": margins(clean, targets).numpy(),
            "edited_odds": margins(edited, targets).numpy(),
            "distance": np.mean(apart, 0) if apart else np.zeros(len(data)),
        }
    )


def roles_of(found: Found) -> Roles:
    """Tells whether the equaliser swaps the cue, adds it to other images, or takes it away."""
    cause, equaliser, table = found.cause, equaliser_of(found), found.data.table
    labels, edited = table["label"], np.isin(table["id"], equaliser.images.table["id"])
    concerned = cause.labels or np.unique(labels)
    own = np.isin(labels, concerned)
    donors = getattr(equaliser.edit, "donors", None)
    if isinstance(donors, Donors) and (own.all() or edited[~own].any()):
        lent = labels.copy()
        lent[edited] = donors.labels(table["id"][edited])
        gains = (lent != labels) & np.isin(lent, concerned)
        sign = np.where(gains, 1, np.where((lent != labels) & own, -1, 0))
        return Roles(edited, np.where(gains, lent, labels), sign)
    if len(cause.labels) == 1 and not own.all():
        lead = edited[~own].mean() - edited[own].mean()
        # A filter edits every image. So does a mark, if no image was seen to hold it already.
        if lead > 0 or (lead == 0 and cause.holders is not None):
            return Roles(edited, np.full(len(labels), cause.labels[0]), 1 * (edited & ~own))
    return Roles(edited, labels, -1 * (edited & own))


def equaliser_of(found: Found) -> Equaliser:
    """The edit by which the cue is tested again."""
    if (equaliser := found.cause.retested_by or found.cause.equaliser) is None:
        raise ValueError(f"{found.key} has no equaliser, so it cannot be tested again")
    return equaliser


def _logits(
    found: Found, model: Classifier, data: ImageSet, edit: Edit | None, run: Run
) -> torch.Tensor:
    """An edit fits only the size that it was found at, so another model gets its result resized."""
    if (spec := found.spec) and spec.shape != model.spec.shape:
        source, drawn = data, edit
        row_of = {image: row for row, image in enumerate(source.table["id"].tolist())}

        def resized(batch: Batch) -> Batch:
            own = source.load([row_of[image] for image in batch.ids.tolist()], spec)
            images = run.edited(own, drawn).images
            fitted = functional.interpolate(
                images, model.spec.shape, mode="bicubic", antialias=True
            )
            return batch.with_images(fitted.clamp(0, 1))

        key = fingerprint(spec.stated(), source, run.identities({"edited": drawn}))
        data, edit = source.without_masks().edited(resized, key), None
    outcomes = run.evaluate(model, data, {"shown": edit}, keep_logits=True)
    return torch.from_numpy(outcomes["shown"]["logits"]).float()
