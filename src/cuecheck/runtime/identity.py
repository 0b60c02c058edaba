"""What tells one model from another in the cache."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.models.classifier import Classifier
from cuecheck.models.inference_only import InferenceOnly
from cuecheck.runtime.makeup import makeup_of, unchanged
from cuecheck.runtime.tuning import weights_fingerprint

_AT_ONCE = 4
_WITNESSES = 8


def identity_of(model: Classifier) -> str:
    """Its weights, preprocessing and code, and its answers to pictures such as probes make.

    A function may have changed in ways that nothing shows, so it never meets old results.
    """
    model.outputs  # noqa: B018 (whatever a first call sets up belongs to the makeup)
    before = makeup_of(model.module)
    reactions = [_reaction(model, images) for images in _trials(model.fixed_input())]
    return fingerprint(
        weights_fingerprint(model),
        model.module.nonce if isinstance(model.module, InferenceOnly) else "",
        dataclasses.asdict(model.spec),
        unchanged(before, makeup_of(model.module)),
        reactions,
    )


def witnessed(model: Classifier, data: ImageSet) -> list[object]:
    """For a cache key: fresh outputs for a few of the images themselves."""
    home, rows = model.fixed_input().device, spread(len(data), _WITNESSES)
    plain = data.without_masks()
    return [
        _reaction(model, plain.load(part, model.spec).images.to(home))
        for part in chunks(rows, _AT_ONCE)
    ]


def spread(count: int, most: int) -> Index:
    """Rows from end to end, which reach every class of a set that is listed by class."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(np.int64))


def agree(fresh: Arrays, recalled: Arrays, tolerance: float) -> bool:
    """Both hold `outcomes`. A near tie may fall either way in another batch."""
    for column, values in fresh.items():
        field, _, edit = column.partition(" ")
        if field == "prediction":
            sure = fresh[f"confidence {edit}"] > 0.5 + tolerance
            if (values != recalled[column])[sure].any():
                return False
        elif not np.allclose(values, recalled[column], rtol=10 * tolerance, atol=tolerance):
            return False
    return True


def _trials(images: Tensor) -> list[Tensor]:
    """Plain and grey; dark, bright and flat; with a hole; and outside [0, 1]."""
    smooth, coarse, fine, noisy = images
    holed = fine.clone()
    holed[:, : holed.shape[1] // 2] = 0
    return [
        torch.stack([smooth, noisy, fine.mean(0).expand_as(fine), holed]),
        torch.stack([coarse / 8, 1 - coarse / 8, smooth * 0, smooth * 0 + 0.5]),
        torch.stack([3 * coarse - 1, 3 * noisy - 1]),
    ]


def _reaction(model: Classifier, images: Tensor) -> object:
    """To raise an error, or give NaN, is an answer like any other."""
    try:
        with torch.no_grad():
            return model(images).cpu().numpy()
    except Exception as error:
        return type(error).__name__
