"""A table that lies beside its images, such as Hugging Face's `metadata.csv`."""

import dataclasses
import posixpath
import re
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data import roles
from cuecheck.data.layouts.common import choose_table, look_in, split_of
from cuecheck.data.listing import names_under
from cuecheck.data.manifest import Manifest, read_manifest
from cuecheck.data.request import SPLIT_NAMES, Request, find_split, split_role
from cuecheck.data.spelling import folded
from cuecheck.data.tables import is_table, peek

_MOST_TABLES = 24  # more are a caption for each image
_NO_MANIFEST = re.compile("submission|predict|result", re.IGNORECASE)
_STORE = re.compile(
    rf"(?<![a-z])(images?|imgs?|jpe?g|png|part|batch|shard|data|{'|'.join(SPLIT_NAMES)})(?![a-z])",
    re.IGNORECASE,
)


def is_metadata(file: Path) -> bool:
    return file.name.casefold().partition(".")[0] == "metadata" and is_table(file)


def tables_in(folder: Path, request: Request) -> list[Path]:
    """The tables that have a column for images."""
    files = [f for f in look_in(folder)[1] if is_table(f) and not _NO_MANIFEST.search(f.name)]
    if len(files) > _MOST_TABLES:
        files = [file for file in files if file.suffix.lower() != ".txt"][:_MOST_TABLES]
    headings = {file: peek(file, roles.HEADINGS | request.headings()) for file in files}
    return [f for f, found in headings.items() if roles.path_heading(found, request.within(found))]


def read(folder: Path, request: Request) -> Manifest | None:
    """None if the folder has no table, or if its class folders say all that its tables do."""
    inner = {one.name: one for one in look_in(folder)[0]}
    tables = tables_in(folder, request)
    own = [table for table in tables if is_metadata(table)]
    chosen = request.split and not own and find_split(request.split, inner)
    if chosen and (found := read(inner[chosen], dataclasses.replace(request, split=None))):
        return _of_split(found, chosen, request)
    if request.split and split_role(request.split) in SPLIT_NAMES:
        tables = [t for t in tables if split_of(t) in (None, split_role(request.split))]
    manifests = {}
    for table in own[:1] or tables:
        if manifest := _manifest(table, folder, request, bool(own), len(tables) == 1):
            manifests[table] = manifest
    if not manifests:
        return None
    table = choose_table(folder, list(manifests), request.split)
    manifest = _of_split(manifests[table], split_of(table), request)
    return dataclasses.replace(manifest, notes=(f"Read from {table.name}.", *manifest.notes))


def _of_split(manifest: Manifest, split: str | None, request: Request) -> Manifest:
    """A table without a split column is of the split that it or its folder is named for."""
    if split:
        heading = request.within(manifest.sheet.cells).heading("split")
        manifest.sheet.cells.setdefault(heading, [split] * len(manifest.sheet.lines))
    return manifest


def _manifest(
    table: Path, folder: Path, request: Request, is_own: bool, alone: bool
) -> Manifest | None:
    """`is_own` marks the folder's `metadata` table, whose labels outrank the folders' names."""
    try:
        manifest = read_manifest(table, request, label_needed=False)
    except InputError:
        if is_own or request.named or not _has_classes(folder, request):
            raise
        return None
    cells, request = manifest.sheet.cells, request.within(manifest.sheet.cells)
    paths = cells[request.heading("path")]
    if not any((manifest.root / path).is_file() for path in paths):
        return None  # it describes other images
    homes, labels = _homes(paths), cells.get(request.heading("label"))
    classes = sorted({home for home in homes if home and not _STORE.search(home)})
    if labels is not None:
        pairs = set(zip(homes, map(folded, labels), strict=True))
        # The table agrees with the folders if each has one label, and each label one folder.
        mixed = any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))
        if is_own or request.named or not _has_classes(folder, request):
            return manifest
        if mixed and len(classes) > 1:
            raise InputError(
                f"{folder} has the class folders {listing(classes, 4)}, but {table.name} labels "
                "their images in another way. Name that table to use it, or move it out."
            )
        if mixed:
            return manifest
    elif len(classes) < 2 or not all(homes):
        if is_own and not _has_classes(folder, request):
            raise roles.no_column(manifest.sheet, "label", "label")
        return None
    # The folders are the classes. The table is used if it ties all their images to patients.
    adds = is_own or request.named or (alone and roles.unit_heading(manifest.sheet, request))
    if not (adds and set(paths) >= set(names_under(folder, request.any_file))):
        return None
    cells[request.heading("label")] = homes
    return dataclasses.replace(manifest, orders={})


def _homes(paths: list[str]) -> list[str]:
    """Each image's outermost folder below its split's and any that all of them share."""
    folders = {
        folder: [part for part in folder.split("/") if part.casefold() not in SPLIT_NAMES]
        for folder in set(map(posixpath.dirname, paths))
    }
    shared = len(posixpath.commonprefix(list(folders.values())))
    return ["".join(folders[posixpath.dirname(path)][shared:][:1]) for path in paths]


def _has_classes(folder: Path, request: Request, depth: int = 2) -> bool:
    """Whether two folders of images are named like classes, here or inside a split or `images`."""
    inner = [f for f in look_in(folder)[0] if any(names_under(f, request.any_file))]
    stores = [one for one in inner if len(inner) == 1 or _STORE.search(one.name)]
    if len(inner) - len(stores) > 1:
        return True
    return depth > 0 and any(_has_classes(one, request, depth - 1) for one in stores)
