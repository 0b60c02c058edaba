"""The edit that probes and remedies share."""

from typing import ClassVar, Protocol

from torch import Tensor

from cuecheck.data.batch import Batch


class Intervention(Protocol):
    """A frozen dataclass whose fields settle the edit, since they go into the cache key.

    `seeds` holds one seed for each image, so that batching cannot change any edit.
    """

    cue: ClassVar[str]

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch: ...
