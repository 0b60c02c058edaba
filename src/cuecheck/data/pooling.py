"""Lists every split of DATA in one set, so that a scan can find what the splits share."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import printable
from cuecheck.data import layouts
from cuecheck.data.columns import is_categorical, unify_spelling
from cuecheck.data.files import contents
from cuecheck.data.imageset import (
    ATTRIBUTE,
    SPLIT,
    UNIT_NAME,
    FileImages,
    ImageSet,
    ListedImages,
    Origin,
)
from cuecheck.data.loading import as_files, list_source, request_of
from cuecheck.data.manifest import has_labels
from cuecheck.data.request import SPLIT_NAMES, Request, find_split, split_role
from cuecheck.data.tables import tidy

ALL = "all"


@dataclass(frozen=True)
class Pool:
    """All splits in one set, whose table adds the text columns `SPLIT` and `UNIT_NAME`."""

    images: ListedImages
    addresses: Mapping[str, list[str]]  # for each split, the words that give it to `audit`

    def named(self, *roles: str) -> str | None:
        """Returns the name of the first split that has one of these roles, such as `test`."""
        found = (name for role in roles for name in self.addresses if split_role(name) == role)
        return next(found, None)

    @property
    def held_out(self) -> str:
        """The split that a model would be audited on."""
        others = [name for name in self.addresses if split_role(name) != "train"]
        return self.named("test", "val") or [*self.addresses, *others][-1]


def load_pool(origin: Origin) -> Pool:
    """Lists every split, or only the one that `origin` names."""
    pool = _listed(origin)
    pool.images.decoder = origin.decoder
    pool.images.notes += origin.decoder.notes()
    return pool


def _listed(origin: Origin) -> Pool:
    path, split = origin.path, None if tidy(origin.split or ALL) == ALL else origin.split
    request = dataclasses.replace(request_of(origin), split=None, pooled=True)
    sources, notes = _split_sources(path, request)
    if not sources:
        return _one_source(path, dataclasses.replace(request, split=split), origin)
    if split is not None:
        if (chosen := find_split(split, sources)) is None:
            raise InputError(f"{path} has no split '{split}'. {choices(split, sources)}")
        sources = {chosen: sources[chosen]}
    parts = {name: list_source(source, request) for name, source in sources.items()}
    images = _joined(path, parts, request)
    images.notes += notes
    return Pool(
        images, {name: _cli_arguments(source, None, origin) for name, source in sources.items()}
    )


def pool_of(images: ListedImages) -> Pool:
    """Wraps a set that is already listed as a pool of one split."""
    table, origin = images.table, images.origin
    _, units, counts = np.unique(table["unit"], return_inverse=True, return_counts=True)
    names = np.where(counts[units] > 1, np.strings.add("unit ", units.astype(str)), "")
    table = table.with_columns(**{SPLIT: np.full(len(images), ""), UNIT_NAME: names})
    address = _cli_arguments(origin.path, origin.split, origin) if origin else [images.source]
    return Pool(images.with_table(table), {"": address})


def _one_source(path: Path, request: Request, origin: Origin) -> Pool:
    try:
        images = list_source(path, request)
    except InputError:
        parts = {}  # a published layout may keep a table for each split
        for name in ("train", "val", "test") if path.is_dir() and not request.split else ():
            with contextlib.suppress(InputError):
                parts[name] = list_source(path, dataclasses.replace(request, split=name))
        if len(parts) < 2:
            raise
        images = _joined(path, parts, request)
    if SPLIT not in images.table:
        blank = np.full(len(images), "")
        images.table = images.table.with_columns(**{SPLIT: blank, UNIT_NAME: blank})
    splits = np.unique(images.table[SPLIT]).tolist()
    asked = {name: request.split if len(splits) == 1 else name or ALL for name in splits}
    return Pool(images, {name: _cli_arguments(path, asked[name], origin) for name in splits})


def _split_sources(path: Path, request: Request) -> tuple[dict[str, Path], tuple[str, ...]]:
    """The manifests or else the folders that are named as splits, and a note of other folders."""
    if not path.is_dir():
        return {}, ()
    folders, tables = contents(path)[0], layouts.tables_in(path, request)
    if any(map(layouts.is_metadata, tables)):
        return {}, ()
    manifests = {
        name: file
        for file in tables
        if (name := tidy(file.name.partition(".")[0])) in SPLIT_NAMES and has_labels(file, request)
    }
    if len(manifests) > 1:
        return manifests, ()
    if len(folders) == 1 and not folders[0].is_symlink():  # a wrapper, as archives unpack
        return _split_sources(folders[0], request)
    named = {tidy(folder.name): folder for folder in folders if tidy(folder.name) in SPLIT_NAMES}
    # A split that holds no class folders belongs to a published layout, or is a class itself.
    if len(named) < 2 or not any(
        contents(folder)[0] or layouts.tables_in(folder, request) for folder in named.values()
    ):
        return {}, ()
    if any(inner.name.startswith("obj-") for f in named.values() for inner in contents(f)[0]):
        return {}, ()  # UrbanCars, whose folders are groups
    others = [printable(folder.name) for folder in folders if folder not in named.values()]
    return named, (f"Left out {listing(others)}, not named as splits.",) if others else ()


def _joined(source: Path, parts: Mapping[str, ListedImages], request: Request) -> FileImages:
    sets = [as_files(one) for one in parts.values()]
    root = Path(os.path.commonpath([one.root.absolute() for one in sets]))
    paths: list[str] = []
    for one in sets:
        inner = one.root.absolute().relative_to(root).as_posix()
        paths += [path if inner == "." else f"{inner}/{path}" for path in one.table["path"]]
    unnamed = [np.full(len(one), "") for one in sets]
    units = np.concatenate([s.table.get(UNIT_NAME, u) for s, u in zip(sets, unnamed, strict=True)])
    attributes = {
        name: [value for one in sets for value in values_of(one, name)]
        for name in dict.fromkeys(name for one in sets for name in one.attribute_values)
    }
    labels = [one.class_names[label] for one in sets for label in one.table["label"].tolist()]
    labels, respelled = unify_spelling("the labels", labels)
    for name, values in attributes.items():
        attributes[name], changed = unify_spelling(name, values)
        respelled += changed
    images = FileImages(
        source,
        root,
        paths,
        labels,
        units.tolist(),
        {name: v for name, v in attributes.items() if request.attributes or is_categorical(v)},
    )
    splits = np.repeat(list(parts), [len(one) for one in sets])
    images.table = images.table.with_columns(**{SPLIT: splits, UNIT_NAME: units})
    images.notes = tuple(dict.fromkeys(note for one in sets for note in one.notes)) + respelled
    return images


def values_of(images: ImageSet, attribute: str) -> list[str]:
    """Returns each image's value of an attribute as text, or an empty string if it has none."""
    if attribute not in images.attribute_values:
        return [""] * len(images)
    words = (*images.attribute_values[attribute], "")
    return [words[code] for code in images.table[ATTRIBUTE + attribute].tolist()]


def _cli_arguments(path: Path, split: str | None, origin: Origin) -> list[str]:
    words = [printable(path), *(("--split", split) if split else ())]
    words += [word for pair in origin.columns.items() for word in ("--column", "=".join(pair))]
    return words + (["--root", printable(origin.root)] if origin.root else [])
