"""The intervention that applies one corruption at one severity."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cuecheck.core.errors import InputError, choices
from cuecheck.core.hashing import derive_seed
from cuecheck.data.batch import Batch
from cuecheck.interventions.corruptions.canvas import Canvas
from cuecheck.interventions.corruptions.catalogue import EDITS
from cuecheck.interventions.corruptions.filters import truncate_
from cuecheck.interventions.corruptions.severities import table_for

# Most edits pass over their images many times, so a CPU takes as many as stay in its cache.
CPU_PIXELS = 220_000


@dataclass(frozen=True)
class Corrupt:
    """Apply the corruption `name` at a `severity` from 1 to 5."""

    cue: ClassVar[str] = "corruptions"
    name: str
    severity: int

    def __post_init__(self) -> None:
        if self.name not in EDITS:
            raise InputError(f"Unknown corruption '{self.name}'. " + choices(self.name, EDITS))
        if self.severity not in range(1, 6):
            raise InputError(f"Severity {self.severity!r} does not exist. Use 1, 2, 3, 4 or 5.")

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images.detach()
        count, _, height, width = images.shape
        if len(seeds) != count:
            raise ValueError(f"{count} images need as many seeds, not {len(seeds)}.")
        table, scale = table_for((height, width))
        constants = table[self.name][int(self.severity) - 1]
        purpose = derive_seed(self.name, int(self.severity))
        step = max(1, CPU_PIXELS // (height * width) if images.is_cpu else count)
        corrupted = torch.empty_like(images, dtype=torch.float32)
        with torch.autocast(images.device.type, enabled=False):
            for start in range(0, count, step):
                part = slice(start, start + step)
                canvas = Canvas((height, width), scale, seeds[part].tolist(), purpose)
                edited = EDITS[self.name](images[part].float().contiguous(), canvas, *constants)
                corrupted[part] = truncate_(edited)
        return batch.with_images(corrupted)
