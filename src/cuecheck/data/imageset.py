"""Images with stable ids, labels, attributes and units."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError
from cuecheck.core.files import printable
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Rows, Table
from cuecheck.data.batch import Batch
from cuecheck.data.decode import UnreadableError, read_pixels

ATTRIBUTE = "attribute:"


class ImageSet(ABC):
    """`table` has `id`, `label`, `unit` and a column `attribute:NAME` for each attribute.

    It holds no pixels: `load` decodes the rows that it is asked for.
    """

    def __init__(self, source: str, class_names: Sequence[str], table: Table) -> None:
        self.source = source
        self.class_names = tuple(class_names)
        self.table = table
        self.notes: tuple[str, ...] = ()  # what was left out or assumed while listing

    def __len__(self) -> int:
        return self.table.row_count

    def __repr__(self) -> str:
        return f"<{len(self)} images in {len(self.class_names)} classes from {self.source}>"

    def load(self, rows: Rows, spec: InputSpec) -> Batch:
        part = self.table.select(rows)
        attributes = {
            name.removeprefix(ATTRIBUTE): torch.from_numpy(part[name])
            for name in part
            if name.startswith(ATTRIBUTE)
        }
        return Batch(
            ids=torch.from_numpy(part["id"]),
            images=self._pixels(part, spec),
            labels=torch.from_numpy(part["label"]),
            attributes=attributes,
        )

    def select(self, rows: Rows) -> Self:
        return self.with_table(self.table.select(rows))

    def with_table(self, table: Table, class_names: Sequence[str] | None = None) -> Self:
        changed = copy.copy(self)
        changed.table = table
        changed.class_names = self.class_names if class_names is None else tuple(class_names)
        return changed

    def fingerprint(self) -> str:
        """Changes with any pixel, label or unit, but not when the folder is moved."""
        return fingerprint([self.table[name] for name in ("id", "label", "unit", "digest")])

    @abstractmethod
    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor: ...


class FileImages(ImageSet):
    """Images on disk. The table adds `path`, and after the survey `digest`, `height`, `width`."""

    def __init__(
        self,
        source: Path,
        root: Path,
        paths: Sequence[str],
        labels: Sequence[str],
        units: Sequence[str] | None = None,
        attributes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        class_names, label_codes = np.unique([printable(x) for x in labels], return_inverse=True)
        ids = [derive_seed(path) for path in paths]
        unit_ids = [
            derive_seed("unit", unit) if unit else image_id
            for unit, image_id in zip(units or [""] * len(ids), ids, strict=True)
        ]
        columns = {
            "id": np.array(ids, dtype=np.int64),
            "label": label_codes.astype(np.int64),
            "unit": np.array(unit_ids, dtype=np.int64),
            "path": np.array(paths, dtype=object),
        }
        self.attribute_values: dict[str, tuple[str, ...]] = {}
        for name, values in (attributes or {}).items():
            known = self.attribute_values[name] = tuple(sorted(set(values) - {""}))
            codes = {value: code for code, value in enumerate(known)}
            columns[ATTRIBUTE + name] = np.array([codes.get(v, -1) for v in values], np.int64)
        super().__init__(printable(source), class_names.tolist(), Table(columns))
        self.root = root

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        pixels = np.empty((rows.row_count, *spec.shape, 3), dtype=np.float32)
        for row, path in enumerate(rows["path"]):
            try:
                pixels[row] = read_pixels(self.root / path, spec)
            except UnreadableError as error:
                raise InputError(
                    f"{self.root / path} cannot be read: {error}. Replace or remove it."
                ) from error
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)


class TensorImages(ImageSet):
    """Images in memory, [N, 3, H, W] in [0, 1], already at the model's size."""

    def __init__(
        self, images: Tensor, labels: Tensor, class_names: Sequence[str], source: str = "tensors"
    ) -> None:
        ids = np.arange(len(images), dtype=np.int64)
        columns = {
            "id": ids,
            "label": labels.numpy().astype(np.int64),
            "unit": ids,
            "digest": np.array([fingerprint(image.numpy()) for image in images]),
            "height": np.full(len(ids), images.shape[2]),
            "width": np.full(len(ids), images.shape[3]),
        }
        super().__init__(source, class_names, Table(columns))
        self._images = images

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        if tuple(self._images.shape[2:]) != spec.shape:
            raise InputError(
                f"{self.source} holds images of {tuple(self._images.shape[2:])}, "
                f"but the model takes {spec.shape}. Resize them first."
            )
        return self._images[torch.from_numpy(rows["id"])]
