"""Images and labels as arrays in an .npz file, as MedMNIST and Keras publish them."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError
from cuecheck.core.files import read_arrays
from cuecheck.data.decoder import Picture
from cuecheck.data.imageset import FileImages, ListedImages
from cuecheck.data.manifest import Manifest, list_manifest
from cuecheck.data.request import Request
from cuecheck.data.tables import Sheet, cell_of

_IMAGES = re.compile(r"(?:([a-z]+)_)?(images?|imgs?|data|x)(?:_([a-z]+))?", re.IGNORECASE)
_LABELS = ("labels", "label", "y", "targets", "target")


class ArrayImages(ListedImages):
    """`path` holds each image's place in its file, such as `test_images[17]`."""

    def __init__(self, listed: FileImages, arrays: Mapping[str, NDArray[Any]]) -> None:
        super().__init__(listed.source, listed.class_names, listed.table)
        self.notes, self._arrays = listed.notes, arrays

    def place(self, path: str) -> str:
        return f"{self.source}, {path},"

    @property
    def runs_users_code(self) -> bool:
        return False

    def _picture(self, path: str, draft: bool) -> Picture:
        name, _, index = path.removesuffix("]").partition("[")
        return self.decoder.take(self._arrays[name][int(index)])


def image_arrays(source: str | os.PathLike[str]) -> dict[str, tuple[str, str]]:
    """For each array of images in an .npz file, its labels' array and its split."""
    if (path := Path(source).expanduser()).suffix.casefold() != ".npz":
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return {}
    if "vectors" in names:
        return {}
    spelled, found = {name.casefold(): name for name in names}, {}
    for name in names:
        if match := _IMAGES.fullmatch(name):
            wanted = ("_".join(filter(None, (match[1], w, match[3]))).casefold() for w in _LABELS)
            if labels := next(filter(None, map(spelled.get, wanted)), None):
                found[name] = labels, match[1] or match[3] or ""
    return found


def list_arrays(path: Path, request: Request) -> ArrayImages:
    named = image_arrays(path)
    labelled = read_arrays(path, [labels for labels, _ in named.values()])
    cells: dict[str, list[str]] = {"path": [], "label": [], "split": []}
    for name, (labels, split) in named.items():
        own = _labels(path, labels, labelled[labels])
        cells["path"] += [f"{name}[{index}]" for index in range(len(own))]
        cells["label"] += own
        cells["split"] += [split] * len(own)
    if not any(cells["split"]):
        del cells["split"]
    sheet = Sheet(path, list(range(len(cells["path"]))), cells, noun="image")
    listed = list_manifest(Manifest(sheet, path.parent, attributes=()), request)
    arrays = read_arrays(path, {place.partition("[")[0] for place in listed.table["path"]})
    for name, images in arrays.items():
        labels = named[name][0]
        if images.ndim < 3 or len(images) != len(labelled[labels]):
            raise InputError(
                f"{path} has '{name}' of shape {images.shape} for {len(labelled[labels]):,} "
                "labels. Give it one picture for each label, as in [N, H, W] or [N, H, W, 3]."
            )
    return ArrayImages(listed, arrays)


def _labels(path: Path, name: str, labels: NDArray[Any]) -> list[str]:
    if not labels.ndim or not labels.size:
        raise InputError(f"{path} has no labels in '{name}'. Give one for each image.")
    if (rows := labels.reshape(len(labels), -1)).shape[1] == 1:
        words = np.strings.decode(rows, "utf-8", "replace") if rows.dtype.kind == "S" else rows
        return list(map(cell_of, words[:, 0].tolist()))
    if not (((rows == 1).sum(1) == 1) & ((rows == 0).sum(1) == rows.shape[1] - 1)).all():
        raise InputError(
            f"{path} has {rows.shape[1]} labels for each image in '{name}', and multi-label data "
            "is not supported. Save it with one of those columns."
        )
    return list(map(str, rows.argmax(1).tolist()))
