"""The task behind `rates.py`: four MNIST digits, inked on crops of ImageNet photographs.

No probe was developed on it. The photographs make the digits hard enough for a shortcut to pay.
"""

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import TensorImages

import common
import digits

SIDE, CLASSES, EACH = 32, 4, 250
FRESH_DIGITS = range(2, 10)  # 0 and 1 served the development of `randomise`
_PHOTO = 64


def _photographs():
    if not (file := common.UNPACKED / "small-photographs.npy").exists():
        paths = sorted((common.unpacked("imagenet_sample") / "images").glob("*/*"))
        np.save(file, [Image.open(path).convert("RGB").resize((_PHOTO, _PHOTO)) for path in paths])
    return np.load(file)


def _inked(digit, photograph, draws):
    top, left = draws.integers(_PHOTO - SIDE + 1, size=2)
    scene = photograph[top : top + SIDE, left : left + SIDE] / 255
    ink = np.pad(digit / 255, 2)[..., None]
    return scene + ink * (float(scene.mean() < 0.5) - scene), ink[..., 0] > 0.1


def scenes(seed):
    """Training and test splits that share no digit and no photograph."""
    draws = np.random.default_rng(seed)
    images, labels = digits.all_digits()
    chosen = sorted(draws.choice(FRESH_DIGITS, CLASSES, replace=False))
    rows = np.stack([draws.permutation(np.flatnonzero(labels == digit)) for digit in chosen])
    halves = np.array_split(draws.permutation(_photographs()), 2)
    splits = {}
    for split, own, photographs in zip(("train", "test"), np.hsplit(rows, 2), halves, strict=True):
        pairs = [
            _inked(images[row], photographs[draws.integers(len(photographs))], draws)
            for row in own.ravel()
        ]
        pixels, masks = (np.stack(part) for part in zip(*pairs, strict=True))
        splits[split] = TensorImages(
            torch.from_numpy((pixels * 255).round() / 255).float().permute(0, 3, 1, 2).contiguous(),
            torch.arange(CLASSES).repeat_interleave(EACH),
            [f"digit {digit}" for digit in chosen],
            masks={OBJECT: torch.from_numpy(ndimage.binary_dilation(masks, axes=(1, 2)))[:, None]},
        )
    return splits
