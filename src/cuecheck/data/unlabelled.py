"""Single images without labels: files, folders of them, PIL images, arrays and tensors."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError
from cuecheck.core.table import Table
from cuecheck.data.decoder import DecodedImage, Decoder
from cuecheck.data.files import names_under
from cuecheck.data.imageset import ListedImages
from cuecheck.data.tables import is_table


class UnlabelledImages(ListedImages):
    """Whatever images were given, in order. A folder stands for all in it but those `ignored`."""

    def __init__(self, given: object, decoder: Decoder, ignored: Collection[Path] = ()) -> None:
        several = isinstance(given, Iterable) and getattr(given, "ndim", 4) == 4
        items = list(given) if several and not isinstance(given, str | bytes) else [given]  # type: ignore[call-overload]
        self._items: dict[str, object] = {}
        for number, item in enumerate(items, 1):
            if isinstance(item, str | os.PathLike):
                files = _files(Path(item).expanduser(), decoder, ignored)
                self._items |= {str(file): file for file in files}
            else:
                self._items[f"image {number}"] = item
        if not self._items:
            raise InputError("No image was given. Give at least one file, folder or array.")
        ids = np.arange(len(self._items), dtype=np.int64)
        paths = np.array(list(self._items), dtype=object)
        table = Table({"id": ids, "label": np.zeros_like(ids), "unit": ids, "path": paths})
        super().__init__("the list", [""], table)
        self.decoder, self.notes = decoder, decoder.notes()

    def place(self, path: str) -> str:
        return path

    def _picture(self, path: str, draft: bool) -> DecodedImage:
        if isinstance(item := self._items[path], Path):
            return self.decoder.read(item, draft)
        return self.decoder.take(item, draft)


def _files(path: Path, decoder: Decoder, ignored: Collection[Path]) -> Iterator[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give image files, or folders of them.")
    if not path.is_dir():
        if is_table(path):
            raise InputError(f"{path} is a table. Give image files, or folders of them.")
        yield path
        return
    found = (path / name for name in names_under(path, decoder.loader is not None, strict=True))
    if not (files := [file for file in found if file.resolve() not in ignored]):
        raise InputError(f"{path} holds no images. Give image files, or folders of them.")
    yield from files
