"""Reads .npz files: images as MedMNIST and Keras publish them, or labelled vectors."""

import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays, printable, read_arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table
from cuecheck.data.decoder import DecodedImage
from cuecheck.data.imageset import FileImages, ListedImages
from cuecheck.data.manifest import Manifest, list_manifest
from cuecheck.data.request import Request
from cuecheck.data.splitting import Index
from cuecheck.data.tables import Sheet, cell_of

_IMAGES = re.compile(r"(?:([a-z]+)_)?(images?|imgs?|data|x)(?:_([a-z]+))?", re.IGNORECASE)
_LABELS = ("labels", "label", "y", "targets", "target")

FORMAT_VERSION = 1
_SET = "set_"
_MOST_CLASSES = 100_000


class ArrayImages(ListedImages):
    """Images in an .npz file. `path` holds each one's place, such as `test_images[17]`."""

    def __init__(self, listed: FileImages, arrays: Mapping[str, NDArray[Any]]) -> None:
        super().__init__(listed.source, listed.class_names, listed.table)
        self.notes, self._arrays = listed.notes, arrays

    def _picture(self, path: str, draft: bool) -> DecodedImage:
        name, _, index = path.removesuffix("]").partition("[")
        return self.decoder.take(self._arrays[name][int(index)])


def image_arrays(source: str | os.PathLike[str]) -> dict[str, tuple[str, str]]:
    """Maps each array of images in an .npz file to the name of its labels, and its split."""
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


@dataclass(frozen=True)
class Vectors:
    """Labelled `rows`, which are coordinates times an orthogonal `rotation`. `sets` name some."""

    source: str
    rows: NDArray[np.float32]  # [N, D]
    labels: Index  # output indices
    rotation: NDArray[np.float64] | None
    sets: Mapping[str, Index]

    @property
    def table(self) -> Table:
        ids = np.arange(len(self.rows))
        return Table({"id": ids, "label": self.labels, "unit": ids})

    def fingerprint(self) -> str:
        return fingerprint(self.rows, self.labels, self.rotation, dict(self.sets))

    def coordinates(self, named: str) -> Index:
        """Returns the coordinates of a named set, or of a list such as `0,3-5`."""
        if named in self.sets:
            return self.sets[named]
        spans = [re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,9}))? *", s) for s in named.split(",")]
        ranges = [range(int(s[1]), int(s[2] or s[1]) + 1) if s else range(0) for s in spans]
        if not all(span and span[-1] < self.rows.shape[1] for span in ranges):
            sets = f", or one of its sets: {listing(self.sets)}" if self.sets else ""
            raise InputError(
                f"'{named}' names no coordinates of {self.source}. Set randomise.region to some "
                f"from 0 to {self.rows.shape[1] - 1}, as in 0 or 0,3-5{sets}."
            )
        return np.array(sorted(set().union(*ranges)), np.int64)

    def mixed(self, hosts: Index, donors: Index, coordinates: Index) -> NDArray[np.float32]:
        """Returns the rows `hosts`, with their unrotated `coordinates` taken from `donors`."""
        own, lent = self.rows[hosts], self.rows[donors]
        if self.rotation is None:
            own[:, coordinates] = lent[:, coordinates]
            return own
        axes = self.rotation[coordinates]
        return np.asarray(own + (lent.astype(np.float64) - own) @ axes.T @ axes, np.float32)

    def arrays(self) -> Arrays:
        return {
            "format_version": np.array(FORMAT_VERSION),
            "vectors": self.rows,
            "labels": self.labels,
            **({} if self.rotation is None else {"rotation": self.rotation}),
            **{_SET + name: members for name, members in self.sets.items()},
        }


def is_vector_file(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    return path.suffix.casefold() == ".npz" and not path.is_dir() and not image_arrays(path)


def refuse_vectors(path: Path) -> None:
    """Stops a command that needs images if it was given vectors."""
    made = all((path / name).is_file() for name in ("benchmark.json", "test.npz"))
    if made or (is_vector_file(path) and path.exists()):
        raise InputError(
            f"{path} holds vectors, where images are needed. Train a network on them yourself, "
            f"then run: cuecheck audit FILE.py:FUNCTION {path / 'test.npz' if made else path}"
        )


def read_vectors(source: str | os.PathLike[str]) -> Vectors:
    path = Path(source).expanduser()
    arrays = read_arrays(path)

    def require(holds: Any, fault: str) -> None:
        if not holds:
            raise InputError(f"{path} {fault}. Mend it, or write it again with cuecheck make.")

    def checked(name: str, axes: int, kinds: str, meaning: str) -> NDArray[Any]:
        require(name in arrays, f"has no array '{name}', which should be {meaning}")
        found = arrays[name]
        fits = isinstance(found, np.ndarray) and found.ndim == axes and found.dtype.kind in kinds
        require(fits and found.size, f"has an array '{name}' that is not {meaning}")
        return found

    arrays.setdefault("format_version", np.array(FORMAT_VERSION))
    if (version := int(checked("format_version", 0, "iu", "a whole number"))) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this Cuecheck reads up to "
            f"{FORMAT_VERSION}. Upgrade Cuecheck."
        )
    with np.errstate(over="ignore"):
        rows = checked("vectors", 2, "fiu", "a table of numbers, a vector a row").astype(np.float32)
    labels = checked("labels", 1, "iub", "a list of whole numbers").astype(np.int64)
    count, width = rows.shape
    require(np.isfinite(rows).all(), "has NaN or infinite values in 'vectors'")
    require(len(labels) == count, f"has {count:,} vectors but {len(labels):,} labels")
    numbered = labels.min() >= 0 and labels.max() < _MOST_CLASSES
    require(numbered, "has labels that are no output indices, counted from 0")
    rotation = None
    if "rotation" in arrays:
        rotation = checked("rotation", 2, "fiu", "a matrix").astype(np.float64)
        square = rotation.shape == (width, width) and np.isfinite(rotation).all()
        require(
            square and np.allclose(rotation @ rotation.T, np.eye(width), atol=1e-4),
            f"has a 'rotation' that is not an orthogonal {width}x{width} matrix",
        )
    sets = {}
    for name in (name for name in arrays if name.startswith(_SET)):
        members = np.unique(checked(name, 1, "iu", "a list of coordinates")).astype(np.int64)
        inside = members.min() >= 0 and members.max() < width
        require(inside, f"has coordinates in '{name}' outside 0 to {width - 1}")
        sets[name.removeprefix(_SET)] = members
    return Vectors(printable(path), rows, labels, rotation, sets)
