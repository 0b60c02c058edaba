"""Examples of edits, for the report."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample
from cuecheck.interventions.base import Intervention
from cuecheck.models.classifier import Classifier
from cuecheck.results.finding import EXAMPLES
from cuecheck.runtime.outcomes import outcomes
from cuecheck.runtime.run import Run


def as_bytes(images: torch.Tensor) -> NDArray[np.uint8]:
    """[..., channels, H, W] from 0 to 1, as [..., H, W, channels] from 0 to 255."""
    return (images.clamp(0, 1).movedim(-3, -1) * 255).round().byte().cpu().numpy()


def examples(
    model: Classifier,
    data: ImageSet,
    run: Run,
    edits: Mapping[str, Intervention | None],
    count: int = 3,
    among: Sequence[int] | None = None,
) -> dict[str, Arrays]:
    """The exhibit. Images are drawn at random, whatever the model makes of them."""
    rows = balanced_sample(data.table, np.arange(len(data)), count, run.seed_for("examples"))
    part, names = data.select(rows), np.array(data.class_names)

    batch = part.load(range(len(part)), model.spec).to(run.device)
    images = torch.stack([run.edited(batch, edit).images for edit in edits.values()])

    def answered() -> Arrays:
        logits = run.logits(model, images.flatten(0, 1))
        answers = outcomes(logits, batch.labels.repeat(len(edits)), among)["prediction"]
        return {"answers": answers.reshape(len(edits), -1)}

    # The pictures are drawn afresh each time, so that none lies in the cache.
    key = "examples", part.fingerprint(), run.identities(edits), among
    answers = run.remember(model, key, answered)["answers"]
    pixels = as_bytes(images)
    return {
        EXAMPLES: {
            "conditions": np.array(list(edits)),
            "images": pixels,
            "labels": names[part.table["label"]],
            "answers": names[answers],
        }
    }


def side_by_side(parts: Sequence[Arrays]) -> Arrays:
    """One exhibit from several that have the same conditions."""
    axes = {"images": 1, "answers": 1, "labels": 0}
    joined = {
        key: np.concatenate([part[key] for part in parts], axis) for key, axis in axes.items()
    }
    return {"conditions": parts[0]["conditions"], **joined}
