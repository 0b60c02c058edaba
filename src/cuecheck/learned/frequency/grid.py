"""The frequencies of an image size, counted in conjugate pairs so that masks stay symmetric."""

import torch
from torch import Tensor

KEEP_PER_STAGE = 0.6


def stage_grids(side: int) -> tuple[int, ...]:
    """Patches along each axis at each stage: the paper's at 32, 64, 128 and 224 px."""
    if side > 128:
        return 4, 8, 16, 28, 56, 112
    return *(cells for cells in (4, 8, 16, 32, 64) if 1.5 * cells <= side), side


class FrequencyGrid:
    """Tensors that end in [P] hold one value for each conjugate pair."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = height, width = shape
        self.stages = stage_grids(min(shape))
        row, column = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        mirror = (2 * (height // 2) - row) % height * width + (2 * (width // 2) - column) % width
        # A pair is placed by its earlier bin: in the top half, or in the left half of a row.
        first, self.pair_of_bin, self.bins = torch.minimum(row * width + column, mirror).unique(
            return_inverse=True, return_counts=True
        )
        self.pair_of_gain = torch.fft.ifftshift(self.pair_of_bin)[:, : width // 2 + 1].contiguous()
        self.row, self.column = first // width, first % width
        down, across = (self.row - height // 2) / height, (self.column - width // 2) / width
        self.radius: Tensor = 2 * down.hypot(across)  # 1 at Nyquist
        self.pairs = len(first)
        self._down, self._across = down.abs(), across.abs()

    @property
    def paper_coverage(self) -> float:
        return KEEP_PER_STAGE ** len(self.stages)

    def patches(self, cells: int, shifted: bool = False) -> tuple[Tensor, int]:
        """Each pair's patch in the top half of a `cells` × `cells` grid, and how many there are.

        A shifted grid is moved by half a patch. At the finest, each pair is its own patch.
        """
        height, width = self.shape
        if cells >= min(self.shape):
            return torch.arange(self.pairs), self.pairs
        down = (2 * self.row * cells + shifted * height) // (2 * height)
        across = (2 * self.column * cells + shifted * width) // (2 * width)
        rows, columns = cells // 2 + shifted, cells + shifted
        return down.clamp_max(rows - 1) * columns + across, rows * columns

    def sectors(self, count: int) -> tuple[Tensor, int]:
        """Each pair's direction, from horizontal to vertical, with mirror images alike."""
        turn = self._down.atan2(self._across) / (torch.pi / 2)
        return (turn * count).long().clamp_max(count - 1), count

    def axes(self) -> tuple[Tensor, int]:
        """Whether each pair lies on neither axis, one, the other, or both."""
        return (self._down == 0) + 2 * (self._across == 0), 4

    def top(self, scores: Tensor, coverage: float) -> Tensor:
        """The best pairs that together hold at most `coverage` of the bins, and at least one."""
        order = scores.argsort(dim=-1, descending=True, stable=True)
        budget = max(round(coverage * self.shape[0] * self.shape[1]), 2)
        kept = self.bins.to(scores.device)[order].cumsum(-1) <= budget
        return torch.zeros_like(kept).scatter(-1, order, kept)

    def mask(self, values: Tensor) -> Tensor:
        """[..., P] to [..., H, W], with zero frequency in the middle."""
        return values[..., self.pair_of_bin.to(values.device)]

    def gain(self, values: Tensor) -> Tensor:
        """[..., P] to `rfft2`'s layout."""
        return values[..., self.pair_of_gain.to(values.device)]

    def per_pair(self, gains: Tensor) -> Tensor:
        """`rfft2`'s layout to [..., P], averaging where it holds both bins of a pair."""
        index = self.pair_of_gain.flatten().to(gains.device)
        total = gains.new_zeros(*gains.shape[:-2], self.pairs).index_add(
            -1, index, gains.flatten(-2)
        )
        return total.div(index.bincount())

    def low_pass(self, coverage: float) -> Tensor:
        """The [H, W] mask of the lowest frequencies."""
        return self.mask(self.top(-self.radius, coverage))

    def nested(self, scores: Tensor, coverage: float) -> Tensor:
        """[stages, C, H, W]: the top of one ranking at each stage's coverage, then `coverage`."""
        wider = (KEEP_PER_STAGE**stage for stage in range(1, len(self.stages) + 1))
        coverages = [*(share for share in wider if share > 1.05 * coverage), coverage]
        return torch.stack([self.mask(self.top(scores, share)) for share in coverages])
