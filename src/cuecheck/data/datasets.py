"""A torch or Hugging Face dataset as an image set."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data import decode, items
from cuecheck.data.arrays import as_array
from cuecheck.data.batch import OBJECT
from cuecheck.data.decode import UnreadableError
from cuecheck.data.decoder import Decoder, Picture
from cuecheck.data.imageset import FileImages, ListedImages
from cuecheck.data.items import Items
from cuecheck.data.manifest import Manifest, list_manifest
from cuecheck.data.masks import fitted_mask
from cuecheck.data.request import Request, find_split
from cuecheck.data.tables import Sheet

if TYPE_CHECKING:
    from torch import Tensor


class DatasetImages(ListedImages):
    """Items are read as they are needed. `path` holds a name for each, such as `item 17`."""

    def __init__(self, listed: FileImages, held: Items) -> None:
        super().__init__(listed.source, listed.class_names, listed.table)
        self.notes, self.attribute_values = listed.notes, listed.attribute_values
        self._items = held
        self._places = {name: place for place, name in enumerate(held.names)}

    def place(self, path: str) -> str:
        return f"{self.source}, {path},"

    @property
    def runs_users_code(self) -> bool:
        return True

    def digest(self, path: str, picture: Picture) -> str:
        if not self._items.masks:
            return picture.digest
        masks = [None if mask is None else np.asarray(mask) for mask in self._stored_masks(path)]
        return fingerprint(picture.digest, masks)

    def _picture(self, path: str, draft: bool) -> Picture:
        image = self._items.read(self._places[path])[self._items.image]
        if isinstance(image, Path):
            return self.decoder.read(image, draft)
        return self.decoder.take(image, draft)

    def _given_masks(self) -> Sequence[str]:
        return list(self._items.masks)

    def _stored_masks(self, path: str) -> list[Image.Image | None]:
        fields = self._items.read(self._places[path])
        return [self._as_mask(fields.get(heading)) for heading in self._items.masks.values()]

    def _as_mask(self, given: object) -> Image.Image | None:
        if given is None or isinstance(given, Image.Image):
            return given
        if isinstance(given, Path):
            return decode.loaded(given, self.decoder.max_pixels)
        if isinstance(given, bytes):
            return self.decoder.take(given).stored
        values = as_array(given)
        if values.ndim == 3:
            return Image.fromarray(values.astype(np.uint8))
        return Image.fromarray(values.astype(np.float32))

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        import torch

        marked = np.zeros((rows.row_count, 1, *spec.shape), dtype=bool)
        for row, path in enumerate(rows["path"]):
            what = f"The {name} mask of {self.place(path)}"
            try:
                if mask := self._stored_masks(path)[self._given_masks().index(name)]:
                    picture, own_turn = self.picture(path), decode.geometry_of(mask)[1]
                    image = picture.size, decode.geometry_of(picture.stored)[1]
                    how = spec, self.mask_values, name == OBJECT
                    marked[row, 0] = fitted_mask(what, mask, own_turn, image, *how)
            except UnreadableError as error:
                raise InputError(f"{what} cannot be used: {error}. Mend it.") from error
        return torch.from_numpy(marked)


def splits_of(source: object) -> Mapping[str, Any]:
    """Those of a dictionary of datasets, such as a `DatasetDict`."""
    return source if isinstance(source, Mapping) else {}


def list_dataset(source: object, request: Request, decoder: Decoder) -> ListedImages:
    name = type(source).__name__
    if splits := splits_of(source):
        known = list(map(str, splits))
        if request.split is None and len(known) > 1:
            raise InputError(f"The {name} holds the splits {listing(known)}. Choose with split=.")
        if (chosen := find_split(request.split or known[0], known)) is None:
            mend = choices(str(request.split), known)
            raise InputError(f"The {name} has no split '{request.split}'. {mend}")
        source, name = list(splits.values())[known.index(chosen)], f"{name} '{chosen}'"
        request = dataclasses.replace(request, split=None)
    held = items.items_of(source, name, request)
    # The image's own heading stands for no column of text.
    named = {role: word for role, word in request.named.items() if role not in ("path", "mask")}
    request = dataclasses.replace(request, named={**named, "label": held.label})
    cells = {**held.cells, "path": held.names}
    sheet = Sheet(Path(name), list(range(len(held.names))), cells, noun="item")
    orders = {held.label: held.order}
    listed = list_manifest(Manifest(sheet, held.root or Path(), orders=orders), request)
    if "box" in listed.table:
        raise InputError(f"{name} has boxes, which are read only from manifests. Give masks.")
    images = listed if held.root else DatasetImages(listed, held)
    images.class_order, images.decoder = held.order, decoder
    if held.root:
        images.source = f"{name} of {held.root}"
    return images
