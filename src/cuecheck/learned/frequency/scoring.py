"""Scoring fixed candidate masks, for the two searches that use no gradient or model of one."""

from collections.abc import Callable, Generator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.data.splitting import Index, chunks
from cuecheck.learned.frequency.task import SearchTask

_BLOCK_PIXELS = 128 * 224 * 224  # spectra held at once
_ENTRY_PIXELS = 600 * 224 * 224  # the most filtered pixels for one cache entry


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

    def scored(spans: Sequence[range]) -> Generator[Arrays]:
        spectra = task.spectra(rows)  # never reached when the cache has it all
        for (index,) in spans:
            gain = task.grid.gain(candidate(index).float()).to(run.device)
            logits = run.logits(task.model, task.fourier.filtered(spectra, gain))
            losses = functional.cross_entropy(logits, labels, reduction="none")
            yield {"losses": losses[None].cpu().numpy()}

    block = max(_ENTRY_PIXELS // (task.pixels * len(rows)), 1)
    found = run.in_pieces(
        task.model, (key, task.key, rows, count), count, scored, size=1, block=block
    )
    return torch.from_numpy(found["losses"]).double()
