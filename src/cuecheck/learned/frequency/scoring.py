"""Scoring fixed candidate masks, for the two searches that use no gradient or model of one."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.data.splitting import Index, chunks
from cuecheck.learned.frequency.task import SearchTask

_BLOCK_PIXELS = 128 * 224 * 224  # spectra held at once
_CHECKPOINT_PIXELS = 600 * 224 * 224  # filtered pixels between cache entries


def class_losses(
    task: SearchTask,
    rows: Index,
    count: int,
    candidate: Callable[[int], Tensor],
    key: object,
) -> Tensor:
    """[count, classes in `rows`]: each class's mean cross-entropy under each [P] candidate.

    Images are decoded once, a block at a time, however many candidates there are.
    """
    labels = task.data.table["label"]
    classes, sizes = np.unique(labels[rows], return_counts=True)
    totals = torch.zeros(count, len(classes), dtype=torch.float64)
    block_size = max(_BLOCK_PIXELS // task.pixels, 1)
    for block in chunks(rows, block_size):
        losses = _image_losses(task, block, count, candidate, key)
        totals.index_add_(1, torch.from_numpy(np.searchsorted(classes, labels[block])), losses)
    return totals / torch.from_numpy(sizes)


def _image_losses(
    task: SearchTask, rows: Index, count: int, candidate: Callable[[int], Tensor], key: object
) -> Tensor:
    run = task.run
    labels = torch.from_numpy(task.data.table["label"][rows]).to(run.device)
    decoded: list[Tensor] = []  # stays empty when the cache has it all

    def score(indices: range) -> Arrays:
        if not decoded:
            decoded.append(task.spectra(rows))
        losses = []
        for index in indices:
            gain = task.grid.gain(candidate(index).float()).to(run.device)
            logits = run.logits(task.model, task.fourier.filtered(decoded[0], gain))
            losses.append(functional.cross_entropy(logits, labels, reduction="none"))
        return {"losses": torch.stack(losses).cpu().numpy()}

    step = max(_CHECKPOINT_PIXELS // (task.pixels * len(rows)), 1)
    parts = []
    for start in range(0, count, step):
        indices = range(start, min(start + step, count))
        name = key, task.key, rows, start, len(indices)
        parts.append(run.remember(task.model, name, partial(score, indices))["losses"])
    return torch.from_numpy(np.concatenate(parts)).double()
