"""Single-frequency removal (Wang, Veldhuis, Brune and Strisciuglio, 2023).

Each conjugate pair, or patch of them, is ranked by the class's loss without it. Ties go to the
lower frequency, where the paper keeps them all, so that the mask has the size asked for.
"""

import torch
from torch import Tensor

from cuecheck.learned.frequency.grid import FrequencyGrid
from cuecheck.learned.frequency.scoring import class_losses
from cuecheck.learned.frequency.task import Found, SearchTask


def removal_patches(grid: FrequencyGrid, side: int) -> Tensor:
    """[P]: each pair's patch, numbered without gaps."""
    patch = grid.row // side * grid.shape[1] + grid.column // side
    numbered: Tensor = patch.unique(return_inverse=True)[1]
    return numbered


def single_search(task: SearchTask, coverage: float, side: int) -> Found:
    grid = task.grid
    patch = removal_patches(grid, side)
    count = int(patch.max()) + 1
    losses = torch.cat(
        [
            class_losses(task, task.rows_of(label), count, patch.ne, ("single", side))
            for label in task.classes
        ],
        dim=1,
    ).T
    scores = losses[:, patch] - 1e-12 * grid.radius.double()
    return Found(grid.nested(scores, coverage), losses.sort(descending=True).values.float())
