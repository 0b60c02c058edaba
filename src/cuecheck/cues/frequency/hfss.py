"""The published searches of Wang et al.: HFSS (2025) and single-frequency removal (2023)."""

import math
from collections.abc import Callable, Generator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.cues.frequency.task import KEEP_PER_STAGE, FrequencyGrid, SearchResult, SearchTask
from cuecheck.data.splitting import Index, chunks

_BLOCK_PIXELS = 128 * 224 * 224  # spectra held at once
_ENTRY_PIXELS = 600 * 224 * 224  # the most filtered pixels for one cache entry

SURVIVORS = 10
BUDGETS = {
    "CF-1": (1000, 2000, 4000, 8000),
    "CF-2.1": (200, 800, 4000, 4000),
    "CF-2.2": (200, 800, 2000, 2000),
    "CF-2.3": (200, 800, 500, 500),
    "CF-2.4": (200, 400, 500, 500),
    "CF-2.5": (200, 200, 500, 500),
    "CF-2.6": (200, 200, 300, 300),
    "CF-2.7": (100, 100, 200, 200),
    "CF-2.8": (50, 50, 100, 100),
    "CF-2.9": (20, 20, 50, 50),
    "CF-2.10": (10, 10, 25, 25),
    "ImageNet-1k": (500, 500, 500, 1000, 1000, 2000),
}


def class_losses(
    task: SearchTask, rows: Index, count: int, candidate: Callable[[int], Tensor], key: object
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


def stage_budgets(budget: str, stages: int) -> tuple[int, ...]:
    """Reads the `budget` setting, a name or a list, as the number of candidates at each stage."""
    for name, counts in BUDGETS.items():
        if budget.strip().casefold() in (name.casefold(), name.casefold().removesuffix("-1k")):
            return (counts + counts[-1:] * stages)[:stages]
    parts = [part.strip() for part in budget.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise InputError(f"frequency.budget '{budget}' is unknown. {choices('', BUDGETS)}")
    if len(parts) > stages or min(map(int, parts)) < 1:
        raise InputError(
            f"frequency.budget '{budget}' does not fit this input size. "
            f"Give up to {stages} counts of candidates, each 1 or more."
        )
    return tuple(map(int, parts))


def hfss_search(task: SearchTask, budgets: Sequence[int], trial: int = 0) -> SearchResult:
    """Samples masks from coarse to fine. Each stage narrows the best masks of the one before."""
    grid = task.grid
    rows = np.flatnonzero(np.isin(task.data.table["label"], task.classes))
    columns = np.searchsorted(sorted(task.classes), task.classes)
    generator = task.run.generator("hfss", trial)
    parents = torch.ones(1, grid.pairs, dtype=torch.bool)  # every class's survivors, pooled
    stages, curves = [], []
    for cells, budget in zip(grid.stages, budgets, strict=False):
        drawn = draw_candidates(grid, cells, parents, budget, generator)
        distinct, place = _without_repeats(drawn)
        key = "hfss", fingerprint(distinct.numpy())
        losses = class_losses(task, rows, len(distinct), distinct.__getitem__, key)[:, columns].T
        task.run.progress.advance((budget - len(distinct)) * len(rows))
        survivors = losses.argsort(dim=1, stable=True)[:, :SURVIVORS]
        parents = distinct[survivors.flatten()]
        stages.append(grid.mask(distinct[survivors[:, 0]]))
        curves.append(losses[:, place].cummin(1).values.float())
    return SearchResult(torch.stack(stages), torch.cat(curves, 1))


def draw_candidates(
    grid: FrequencyGrid, cells: int, parents: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """[count, P]: aligned, shifted and mixed children in turn, each three from one parent."""
    layouts = [grid.patches(cells), grid.patches(cells, shifted=True)]
    kinds = [[0]] if cells >= min(grid.shape) else [[0], [1], [0, 1]]

    def sample(layout: int, keep: float) -> Tensor:
        patch, total = layouts[layout]
        return torch.randperm(total, generator=generator)[patch] < math.floor(keep * total + 1e-9)

    children: list[Tensor] = []
    while len(children) < count:
        parent = parents[int(torch.randint(len(parents), (), generator=generator))]
        for kind in kinds:
            parts = [sample(layout, KEEP_PER_STAGE / len(kind)) for layout in kind]
            children.append(torch.stack(parts).any(0) & parent)
    return torch.stack(children[:count])


def _without_repeats(candidates: Tensor) -> tuple[Tensor, list[int]]:
    """The distinct candidates in drawing order, and where each drawn one is among them."""
    seen: dict[bytes, int] = {}
    place = [seen.setdefault(np.packbits(row).tobytes(), len(seen)) for row in candidates.numpy()]
    return candidates[np.unique(place, return_index=True)[1]], place


def removal_patches(grid: FrequencyGrid, side: int) -> Tensor:
    """[P]: each pair's patch, numbered without gaps."""
    patch = grid.row // side * grid.shape[1] + grid.column // side
    numbered: Tensor = patch.unique(return_inverse=True)[1]
    return numbered


def single_search(task: SearchTask, coverage: float, side: int) -> SearchResult:
    """Ranks patches of frequencies by how much removing each alone raises a class's loss."""
    grid = task.grid
    patch = removal_patches(grid, side)
    count = int(patch.max()) + 1
    own = (task.rows_of(label) for label in task.classes)
    losses = torch.cat([class_losses(task, r, count, patch.ne, ("single", side)) for r in own], 1).T
    scores = losses[:, patch] - 1e-12 * grid.radius.double()
    return SearchResult(grid.nested(scores, coverage), losses.sort(descending=True).values.float())
