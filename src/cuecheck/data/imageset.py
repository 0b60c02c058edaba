"""`ImageSet`: images with stable ids, labels, attributes, masks and units."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError
from cuecheck.core.files import printable
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Rows, Table
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.decoder import DecodedImage, Decoder, ScaleError
from cuecheck.data.image_files import UnreadableError, as_floats
from cuecheck.data.masks import MaskArray, box_mask, read_mask

if TYPE_CHECKING:
    from torch import Tensor

ATTRIBUTE, MASK, MASK_DIGEST = "attribute:", "mask:", "mask digest:"
SPLIT, UNIT_NAME = "split", "unit name"  # columns of text, where all splits are listed together
_EDITS = "edits"

MaskMaker = Callable[[Table, InputSpec], "Tensor"]  # boolean [N, 1, H, W] for some rows

_MOST_BYTES = 192 * 2**20


class PixelCache:
    """Keeps the first images that fit. Passes read a set in order, so evicting would not help."""

    def __init__(self, room: int = _MOST_BYTES) -> None:
        self._room = room
        self._held: dict[Hashable, NDArray[Any]] = {}

    def get(self, key: Hashable, read: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        if (pixels := self._held.get(key)) is None:
            pixels = read()
            if pixels.nbytes <= self._room:
                self._room -= pixels.nbytes
                self._held[key] = pixels = pixels.copy()  # a crop would keep its whole image alive
        return pixels


@dataclass(frozen=True)
class Origin:
    """The arguments of `load_images`, kept so that another split can be read in the same way."""

    path: Path
    split: str | None
    columns: Mapping[str, str]
    root: Path | None = None
    decoder: Decoder = field(default_factory=Decoder)


class ImageSet(ABC):
    """Labelled images. It holds no pixels: `load` decodes the rows that it is asked for.

    `table` has `id`, `label`, `unit` and a column `attribute:NAME` for each attribute.
    """

    def __init__(self, source: str, class_names: Sequence[str], table: Table) -> None:
        self.source = source
        self.class_names = tuple(class_names)
        self.table = table
        self.notes: tuple[str, ...] = ()  # what was left out or assumed while listing
        self.class_order: tuple[str, ...] = ()  # where a published layout numbers its classes
        self.attribute_values: dict[str, tuple[str, ...]] = {}  # what the codes stand for
        self.trained_on: ImageSet | None = None  # the training images, where a caller knows them
        self.training_listings: dict[Path, ListedImages] | None = None  # shared by its copies
        self._makers: dict[str, MaskMaker] = {}
        self._edits: tuple[Callable[[Batch], Batch], ...] = ()

    def __len__(self) -> int:
        return self.table.row_count

    def __repr__(self) -> str:
        return f"<{len(self)} images in {len(self.class_names)} classes from {self.source}>"

    @property
    def mask_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self._given_masks(), *self._makers)))

    def masks(self, rows: Rows, spec: InputSpec, name: str) -> Tensor:
        """Returns the masks called `name` as boolean [N, 1, H, W], blank where there is none."""
        return self._marked(self.table.select(rows), spec, name)

    def with_mask(self, name: str, digests: NDArray[Any], maker: MaskMaker | None = None) -> Self:
        """Returns a copy whose batches hold the mask `name`. `digests` has a hash of each mask."""
        changed = self.with_table(self.table.with_columns(**{MASK_DIGEST + name: digests}))
        changed._makers = {**self._makers, name: maker} if maker else self._makers
        return changed

    def without_masks(self) -> Self:
        """Returns a copy whose batches hold no masks."""
        kept = {name: self.table[name] for name in self.table if not name.startswith(MASK_DIGEST)}
        return self.with_table(Table(kept))

    @property
    def is_edited(self) -> bool:
        return bool(self._edits)

    def edited(self, edit: Callable[[Batch], Batch], key: str, only: Rows | None = None) -> Self:
        """Returns a copy whose images pass through `edit` as they load. `key` identifies it.

        If it changes `only` some rows, the others keep their fingerprints and cached features.
        """
        keys = self.table.get(_EDITS, np.full(len(self), "")).astype(object)
        rows = slice(None) if only is None else only
        after = {earlier: fingerprint(key, earlier) for earlier in set(keys)}
        keys[rows] = [after[earlier] for earlier in keys[rows]]
        changed = self.with_table(self.table.with_columns(**{_EDITS: keys.astype(str)}))
        changed._edits = (*self._edits, edit)
        return changed

    def unedited(self) -> Self:
        """Returns a copy whose images load as they are on disk."""
        changed = self.with_table(Table({n: self.table[n] for n in self.table if n != _EDITS}))
        changed._edits = ()
        return changed

    def load(self, rows: Rows, spec: InputSpec) -> Batch:
        part = self.table.select(rows)
        batch = Batch(
            ids=_tensor(part["id"]),
            images=self._pixels(part, spec),
            labels=_tensor(part["label"]),
            attributes={n: _tensor(part[ATTRIBUTE + n]) for n in _named(part, ATTRIBUTE)},
            masks={name: self._marked(part, spec, name) for name in _named(part, MASK_DIGEST)},
        )
        for edit in self._edits:
            batch = edit(batch)
        return batch

    def select(self, rows: Rows) -> Self:
        return self.with_table(self.table.select(rows))

    def with_table(self, table: Table, class_names: Sequence[str] | None = None) -> Self:
        changed = copy.copy(self)
        changed.table = table
        changed.class_names = self.class_names if class_names is None else tuple(class_names)
        return changed

    def fingerprint(self) -> str:
        """Hashes the pixels, labels, units and loaded masks. Moving the folder changes nothing."""
        return fingerprint([self.table[name] for name in self._fingerprinted()])

    def row_fingerprints(self) -> NDArray[np.bytes_]:
        """Hashes all that a batch holds of each image, so that any subset gives the same hashes."""
        names = [*self._fingerprinted(), *(n for n in self.table if n.startswith(ATTRIBUTE))]
        names = [name for name in names if name != _EDITS]
        rows = zip(*(self.table[name].tolist() for name in names), strict=True)
        salt, edits = fingerprint(names), self.table.get(_EDITS, [""] * len(self))
        texts = (f"{salt}{row}{edit}" for row, edit in zip(rows, edits, strict=True))
        hashes = (hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts)
        return np.fromiter(hashes, "S32", len(self))

    def _fingerprinted(self) -> list[str]:
        masks = [MASK_DIGEST + name for name in _named(self.table, MASK_DIGEST)]
        return ["id", "label", "unit", "digest", *masks, *[_EDITS] * bool(self._edits)]

    def _marked(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        maker = self._makers.get(name)
        return maker(rows, spec) if maker else self._masks(rows, spec, name)

    def _add_attributes(self, attributes: Mapping[str, Sequence[str]]) -> None:
        for name, values in attributes.items():
            known = self.attribute_values[name] = tuple(sorted(set(values) - {""}))
            codes = {value: code for code, value in enumerate(known)}
            column = np.array([codes.get(value, -1) for value in values], np.int64)
            self.table = self.table.with_columns(**{ATTRIBUTE + name: column})

    @abstractmethod
    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor: ...

    def _given_masks(self) -> Sequence[str]:
        return ()

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        raise KeyError(name)


def unit_ids(units: Sequence[str], ids: Sequence[int]) -> NDArray[np.int64]:
    """Gives each unit a stable number. An image without a unit keeps its own id."""
    known = {unit: derive_seed("unit", unit) for unit in set(units) if unit}
    return np.array([known.get(unit, own) for unit, own in zip(units, ids, strict=True)], np.int64)


def _tensor(values: NDArray[Any]) -> Tensor:
    import torch  # only here, so that a scan lists images without it

    return torch.from_numpy(values)


def _named(table: Table, prefix: str) -> list[str]:
    return [column.removeprefix(prefix) for column in table if column.startswith(prefix)]


class ListedImages(ImageSet):
    """Images decoded on demand. `table` adds `path`, and once checked `digest` and the size."""

    def __init__(self, source: str, class_names: Sequence[str], table: Table) -> None:
        super().__init__(source, class_names, table)
        self.mask_values: tuple[int, ...] = ()
        self.origin: Origin | None = None
        self.decoder = Decoder()
        self.pixel_cache = PixelCache(0)  # an audit sets its own, so changed files are read anew

    def place(self, path: str) -> str:
        """Names an image for an error message."""
        return f"{self.source}, {path},"

    @property
    def runs_users_code(self) -> bool:
        """Whether a loader or dataset decodes, so that only the pixels can show a change."""
        return False

    def picture(self, path: str, draft: bool = False) -> DecodedImage:
        """Decodes one image, or raises `UnreadableError`."""
        try:
            return self._picture(path, draft)
        except ScaleError as error:
            raise InputError(f"{self.place(path)} {error}") from error

    def digest(self, path: str, picture: DecodedImage) -> str:
        return picture.digest

    def unstable_error(self, path: str) -> InputError:
        return InputError(
            f"{self.place(path)} differs from one read to the next, so an edit's effect could not "
            "be told from chance. Take random crops, flips and other augmentation out."
        )

    @abstractmethod
    def _picture(self, path: str, draft: bool) -> DecodedImage: ...

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        pixels = np.empty((rows.row_count, *spec.shape, 3), dtype=np.float32)
        for row, path in enumerate(rows["path"]):
            try:
                read = partial(self._levels, rows, row, spec)
                pixels[row] = as_floats(self.pixel_cache.get((path, spec), read))
            except UnreadableError as error:
                raise InputError(
                    f"{self.place(path)} cannot be read: {error}. Replace or remove it."
                ) from error
        return _tensor(pixels).permute(0, 3, 1, 2)

    def _levels(self, rows: Table, row: int, spec: InputSpec) -> NDArray[Any]:
        picture = self.picture(path := rows["path"][row])
        checked = self.runs_users_code and "digest" in rows
        if checked and self.digest(path, picture) != rows["digest"][row]:
            raise self.unstable_error(path)
        return picture.levels(spec)


class FileImages(ListedImages):
    """Images on disk.

    `masks` gives each region a file for each image, or "". `boxes` is [N, 4], or NaN, and stands
    for the object where it has no mask.
    """

    def __init__(
        self,
        source: Path,
        root: Path,
        paths: Sequence[str],
        labels: Sequence[str],
        units: Sequence[str] | None = None,
        attributes: Mapping[str, Sequence[str]] | None = None,
        masks: Mapping[str, Sequence[str]] | None = None,
        boxes: NDArray[Any] | None = None,
    ) -> None:
        class_names, label_codes = np.unique([printable(x) for x in labels], return_inverse=True)
        ids = [derive_seed(path) for path in paths]
        columns = {
            "id": np.array(ids, dtype=np.int64),
            "label": label_codes.astype(np.int64),
            "unit": unit_ids(units or [""] * len(ids), ids),
            "path": np.array(paths, dtype=object),
        }
        if boxes is not None:
            columns |= {"box": np.asarray(boxes, np.float64), MASK + OBJECT: np.full(len(ids), "")}
        for name, files in (masks or {}).items():
            columns[MASK + name] = np.array(files, dtype=object)
        super().__init__(printable(source), class_names.tolist(), Table(columns))
        self._add_attributes(attributes or {})
        self.root = root

    def place(self, path: str) -> str:
        return str(self.root / path)

    @property
    def runs_users_code(self) -> bool:
        return self.decoder.loader is not None

    def _picture(self, path: str, draft: bool) -> DecodedImage:
        return self.decoder.read(self.root / path, draft)

    def mask_of(self, rows: Table, row: int, spec: InputSpec, name: str) -> MaskArray | None:
        """Reads one image's mask or box, if it has either. Raises `UnreadableError`."""
        image = self.root / rows["path"][row]
        if file := rows[MASK + name][row]:
            how = spec, self.mask_values, name == OBJECT, self.decoder
            read = partial(read_mask, self.root / file, image, *how)
            return self.pixel_cache.get((rows["path"][row], name, spec), read)
        if name == OBJECT and "box" in rows and np.isfinite(rows["box"][row]).all():
            return box_mask(rows["box"][row].tolist(), image, spec, self.decoder)
        return None

    def mask_file(self, rows: Table, row: int, name: str) -> Path:
        """Returns the mask's file for an error message, or the image's if the mask is a box."""
        return self.root / str(rows[MASK + name][row] or rows["path"][row])

    def _given_masks(self) -> Sequence[str]:
        return _named(self.table, MASK)

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        marked = np.zeros((rows.row_count, 1, *spec.shape), dtype=bool)
        for row in range(rows.row_count):
            try:
                if (mask := self.mask_of(rows, row, spec, name)) is not None:
                    marked[row, 0] = mask
            except UnreadableError as error:
                raise InputError(
                    f"{self.mask_file(rows, row, name)} cannot be used as a mask: {error}. "
                    "Replace it, or leave its cell empty."
                ) from error
        return _tensor(marked)


class TensorImages(ImageSet):
    """Images in memory, [N, 3, H, W] in [0, 1], already at the model's size."""

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        class_names: Sequence[str],
        source: str = "tensors",
        masks: Mapping[str, Tensor] | None = None,
        attributes: Mapping[str, Sequence[str]] | None = None,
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
        self._add_attributes(attributes or {})
        self._images, self._held_masks = images, dict(masks or {})

    def _given_masks(self) -> Sequence[str]:
        return list(self._held_masks)

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        return self._held_masks[name][_tensor(rows["id"])]

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        if tuple(self._images.shape[2:]) != spec.shape:
            raise InputError(
                f"{self.source} holds images of {tuple(self._images.shape[2:])}, "
                f"but the model takes {spec.shape}. Resize them first."
            )
        return self._images[_tensor(rows["id"])]
