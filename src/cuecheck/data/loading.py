"""Chooses the reader for whatever the user gives: DATA for `load_images`, or single images."""

import contextlib
import copy
import dataclasses
import importlib.util
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cuecheck.core.errors import InputError, listing
from cuecheck.core.table import Table
from cuecheck.data import dicom, layouts, published
from cuecheck.data.columns import patients_in_paths
from cuecheck.data.datasets import list_dataset
from cuecheck.data.decoder import DecodedImage, Decoder, Loader
from cuecheck.data.files import names_under
from cuecheck.data.folders import read_domain_folders, read_folders
from cuecheck.data.imageset import (
    SPLIT,
    UNIT_NAME,
    FileImages,
    ImageSet,
    ListedImages,
    Origin,
    unit_ids,
)
from cuecheck.data.layouts import layout_of_folder, layout_of_table
from cuecheck.data.manifest import list_manifest, read_manifest
from cuecheck.data.npz import image_arrays, list_arrays, refuse_vectors
from cuecheck.data.request import Request, parse_mask_values, split_role
from cuecheck.data.tables import is_table

# ISIC 2017 calls its test set Test_v2.
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing|_v2)?|val(id|idation)?)(?![a-z])", re.IGNORECASE)


class Dataset(Protocol):
    """A torch or Hugging Face dataset, or a dictionary of them by split."""

    def __getitem__(self, index: Any, /) -> Any: ...


Source = ImageSet | str | os.PathLike[str] | Dataset


def load_images(
    source: str | os.PathLike[str] | Dataset,
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    mask_values: str | Sequence[int] | None = None,
    root: str | os.PathLike[str] | None = None,
    value_range: str | Sequence[float] | None = None,
    max_pixels: int | None = None,
    loader: Loader | str | None = None,
) -> ImageSet:
    """List images and their labels, for `audit`, `scan` or `mitigate`.

    Args:
        source: Class folders, a manifest, a published layout, an .npz file or a dataset.
        split: A value of the manifest's split column, or a folder of that name.
        columns: The heading that plays each role, as in `{"path": "file", "label": "breed"}`.
        mask_values: The values of a mask that mark the object, as in `[1, 3]` for a trimap.
        root: Where a manifest's paths start. The default is its own folder.
        value_range: Black and white in images deeper than 8 bits, as in `(0, 4095)`.
        max_pixels: Another limit on the size of an image.
        loader: Your own decoder, from a file's path to a PIL image, an array or a tensor.
    """
    decoder, values = Decoder.of(value_range, max_pixels, loader), parse_mask_values(mask_values)
    if isinstance(source, str | os.PathLike):
        return load_origin(origin_of(source, split, columns, root, decoder), values)
    if root is not None:
        raise InputError("A dataset has no paths for root= to start. Leave it out.")
    return load_dataset(source, Request.of(split, columns or {}), decoder, values)


def origin_of(
    path: str | os.PathLike[str],
    split: str | None,
    columns: Mapping[str, str] | None,
    root: str | os.PathLike[str] | None,
    decoder: Decoder,
) -> Origin:
    folder = None if root is None else Path(root).expanduser()
    if folder is not None and not folder.is_dir():
        raise InputError(f"--root {folder} is not a folder. Name the one where the paths start.")
    return Origin(Path(path).expanduser(), split, dict(columns or {}), folder, decoder)


def load_dataset(
    source: object, request: Request, decoder: Decoder, mask_values: tuple[int, ...] = ()
) -> ListedImages:
    images = list_dataset(source, request, decoder)
    images.mask_values = mask_values
    images.notes += decoder.notes()
    return images


def load_like(source: Source, like: ImageSet, split: str | None = None) -> ImageSet:
    """Loads another source with the options that `like` was loaded with, where they apply.

    `split` is taken if the source has several splits; otherwise the source is taken whole.
    """
    if isinstance(source, ImageSet):
        return source
    known = like if isinstance(like, ListedImages) else None
    decoder, values = (Decoder(), ()) if known is None else (known.decoder, known.mask_values)
    if not isinstance(source, str | os.PathLike):
        return load_dataset(source, Request.of(split, {}, lenient=True), decoder, values)
    origin = None if known is None else known.origin
    columns, root = (origin.columns, origin.root) if origin else ({}, None)
    return load_origin(origin_of(source, split, columns, root, decoder), values, lenient=True)


def training_images(data: ImageSet) -> ImageSet | None:
    """Finds the training split that `data` is held out from, in its own source or one beside it."""
    if not isinstance(data, ListedImages) or data.origin is None:
        return None
    origin, listed = data.origin, {} if data.training_listings is None else data.training_listings
    if origin.split is not None and split_role(origin.split) == "train":
        return None
    with contextlib.suppress(InputError, OSError):
        for path, lenient in _training_sources(origin):
            with contextlib.suppress(InputError):
                if path not in listed:
                    wanted = dataclasses.replace(origin, path=path, split="train")
                    listed[path] = load_origin(wanted, data.mask_values, lenient)
                # The data may be training images itself, as with --split all.
                return None if _nested(data, listed[path]) else copy.copy(listed[path])
    return None


def listing_training_once(data: ImageSet) -> ImageSet:
    """Returns a copy for which, as for its subsets, `training_images` reads the disk only once."""
    remembering = copy.copy(data)
    remembering.training_listings = {}
    return remembering


def _training_sources(origin: Origin) -> Iterator[tuple[Path, bool]]:
    """Yields each place where training images may be, and whether it may be taken whole."""
    path = origin.path
    if origin.split is not None:
        yield path, False
    if path.is_dir() and (root := published.urbancars_root(path)):
        yield root, False
    path = path if path.name else path.resolve()
    for word in ("train", "training", "Train", "Training"):
        name, folder = (_HELD_OUT.sub(word, part) for part in (path.name, path.parent.name))
        for twin in (path.parent / name, path.parent.parent / folder / name):
            if twin != path and twin.exists():
                yield twin, True


def _nested(one: ListedImages, other: ListedImages) -> bool:
    roots = {d.root.resolve() if isinstance(d, FileImages) else d.source for d in (one, other)}
    same_root = len(roots) == 1
    paths, others = set(one.table["path"]), set(other.table["path"])
    return same_root and (paths <= others or others <= paths)


def load_origin(
    origin: Origin, mask_values: tuple[int, ...], lenient: bool = False, domains: bool = False
) -> ListedImages:
    request = dataclasses.replace(request_of(origin, lenient), domains=domains)
    images = list_source(origin.path, request)
    images.origin, images.decoder, images.mask_values = origin, origin.decoder, mask_values
    images.notes += origin.decoder.notes()
    return images


def request_of(origin: Origin, lenient: bool = False) -> Request:
    request = Request.of(origin.split, origin.columns, lenient)
    return dataclasses.replace(request, root=origin.root, any_file=bool(origin.decoder.loader))


def as_files(images: ListedImages) -> FileImages:
    """Narrows the type of a set that was read from folders or tables."""
    assert isinstance(images, FileImages)
    return images


def list_source(path: Path, request: Request) -> ListedImages:
    if image_arrays(path):
        return list_arrays(path, request)
    refuse_vectors(path)
    return with_patients(_list_files(path, request), request)


def _list_files(path: Path, request: Request) -> FileImages:
    if path.is_dir():
        if layout := layout_of_folder(path, request):
            return list_manifest(layout, request)
        if (request.headings() or request.root) and not request.lenient:
            option = "--column" if request.headings() else "--root"
            raise InputError(f"{path} is a folder, so {option} has no meaning. Name the manifest.")
        if request.domains:
            return read_domain_folders(path, request.any_file)
        images = read_folders(path, request.split, request.lenient, request.any_file)
        if tables := listing(table.name for table in layouts.tables_in(path, request)):
            images.notes += (f"The folders are the classes. To use {tables}, name it as DATA.",)
        return images
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of class folders, or a manifest.")
    if path.suffix and not is_table(path):
        raise InputError(
            f"{path} is neither a folder nor a manifest: .csv, .tsv, .jsonl or .parquet. "
            "Unpack an archive first, and save a spreadsheet as CSV."
        )
    return list_manifest(layout_of_table(path, request) or read_manifest(path, request), request)


def with_patients(images: FileImages, request: Request) -> FileImages:
    """Makes each patient a unit, by folders' names or DICOM headers, unless a table gave units."""
    table = images.table
    if (table["unit"] != table["id"]).any():
        return images
    patients = patients_in_paths(table["path"].tolist())
    if patients and patients[0] not in images.class_names:  # telling people apart is the task
        note = f"Each folder such as {patients[0]} is a unit."
    elif request.any_file and not importlib.util.find_spec("pydicom"):
        return images
    else:
        note = "Each PatientID is a unit."
        patients = [
            dicom.patient_of(images.root / path) if dicom.may_be_dicom(path) else ""
            for path in table["path"]
        ]
    if not any(patients):
        return images
    if len(set(patients)) == 1:
        images.notes += ("All files have one PatientID, as if anonymised, so it is no unit.",)
        return images
    columns = {"unit": unit_ids(patients, table["id"].tolist())}
    if request.pooled:
        columns[SPLIT] = table.get(SPLIT, np.full(len(images), ""))
        columns[UNIT_NAME] = np.array(patients)
    images.table = table.with_columns(**columns)
    images.notes += (note,)
    return images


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
