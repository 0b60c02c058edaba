"""Reads images from production: those without labels, and those handed back with some."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.hashing import derive_seed
from cuecheck.core.table import Table
from cuecheck.data import columns
from cuecheck.data.decoder import Decoder
from cuecheck.data.folders import images_under
from cuecheck.data.imageset import ATTRIBUTE, MASK, FileImages, ImageSet, ListedImages
from cuecheck.data.joining import JoinedImages
from cuecheck.data.layouts import is_metadata, tables_in
from cuecheck.data.loading import Source, load_like, with_patients
from cuecheck.data.manifest import list_manifest, manifest_of
from cuecheck.data.request import Request
from cuecheck.data.tables import Sheet, is_table, number, read_sheet

NO_LABEL = "unlabelled"


def load_unlabelled(source: Source, like: ImageSet) -> ImageSet:
    """Lists every image of a folder, a manifest or other DATA, as `like` was read.

    All have label 0. Attributes, masks and boxes go with the labels, which they could give away.
    """
    if not (path := _path_of(source)):
        return _stripped(load_like(source, like))
    decoder, request = _reading(like)
    path = _own_table(path, request) or path
    if path.is_dir():
        files = images_under(path, request.any_file)
        images = FileImages(path, path, files, [NO_LABEL] * len(files))
        return _stripped(_decoded(images, request, decoder))
    if not (path.exists() and is_table(path)):
        return _stripped(load_like(path, like))
    sheet = _sheet(path, request)
    return _stripped(_listed(sheet, [NO_LABEL] * len(sheet.lines), request, decoder))


def load_labelled(source: Source, like: ImageSet) -> tuple[ImageSet, ImageSet | None]:
    """Lists the images that have one of `like`'s classes, and any whose label was left blank."""
    path = _path_of(source)
    if not (path and path.is_file() and is_table(path)):
        images = load_like(source, like)
        names = [_class_for(name, like, f"{images.source}: ") for name in images.class_names]
        return _in_classes(images, names, like), None
    decoder, request = _reading(like)
    sheet = _sheet(path, request)
    if len(headings := columns.label_headings(sheet, request.within(sheet.cells))) != 1:
        raise columns.no_column(sheet, "label", "label")
    cells = sheet.column(headings[0])
    blank = columns.missing_words(cells, of_names=True) - set(like.class_names) | {""}
    classes = {
        cell: _class_for(cell, like, str(sheet.error(cells.index(cell), "")))
        for cell in dict.fromkeys(cells)
        if cell not in blank
    }
    images = _listed(sheet, [NO_LABEL] * len(cells), request, decoder)
    if not classes:
        raise InputError(
            f"{path} has no label filled in. Write the class of some images in its column "
            f"'{headings[0]}' and save it, or give it as --unlabelled."
        )
    labels = np.array([like.class_names.index(classes[c]) if c in classes else -1 for c in cells])
    known = images.with_table(images.table.with_columns(label=labels), like.class_names)
    rest = _stripped(images.select(labels < 0)) if (labels < 0).any() else None
    return known.select(labels >= 0), rest


def by_content(data: ImageSet) -> ImageSet:
    """Orders checked images by their pixels and drops copies, so that no file's name matters."""
    data = data.select(np.unique(data.table["digest"], return_index=True)[1])
    if not isinstance(data, ListedImages):  # ids are places in memory there, and tell nothing
        return data
    table = data.table
    ids = np.array([derive_seed("production", digest) for digest in table["digest"].tolist()])
    units = np.where(table["unit"] == table["id"], ids, table["unit"])
    return data.with_table(table.with_columns(id=ids, unit=units))


def files_of(data: ImageSet) -> list[str]:
    """Returns each image's absolute path, or "" if it is no file."""
    if isinstance(data, JoinedImages):
        files = [files_of(part) for part in data.parts]
        return [files[part][row] for part, row in data.places()]
    if not isinstance(data, FileImages):
        return [""] * len(data)
    root = data.root.resolve()
    return [(root / path).as_posix() for path in data.table["path"]]


def _path_of(source: Source) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def _reading(like: ImageSet) -> tuple[Decoder, Request]:
    """Returns the decoder and the columns of `like`, in a request for every row of a table."""
    known = like if isinstance(like, ListedImages) else None
    decoder, origin = (known.decoder, known.origin) if known else (Decoder(), None)
    request = Request.of(None, origin.columns if origin else {}, lenient=True)
    return decoder, dataclasses.replace(
        request,
        attributes=(),
        pooled=True,
        root=origin.root if origin else None,
        any_file=bool(decoder.loader),
    )


def _own_table(folder: Path, request: Request) -> Path | None:
    """Finds a folder's manifest, since that may name patients that the test set has too."""
    tables = tables_in(folder, request) if folder.is_dir() else []
    tables = [table for table in tables if is_metadata(table)] or [
        table for table in tables if columns.unit_headings(_sheet(table, request), request)
    ]
    if len(tables) > 1:
        names = listing(table.name for table in tables)
        raise InputError(f"{folder} holds the tables {names}. Name the one to use.")
    return tables[0] if tables else None


def _sheet(path: Path, request: Request) -> Sheet:
    return read_sheet(path, columns.HEADINGS | request.headings())


def _listed(sheet: Sheet, labels: list[str], request: Request, decoder: Decoder) -> FileImages:
    """Lists a table's files and units with `labels`, and reads none of its other columns."""
    request = request.within(sheet.cells)
    if (key := columns.path_heading(sheet.cells, request)) is None:
        raise columns.no_column(sheet, "path", request.heading("path"))
    cells = {heading: sheet.cells[heading] for heading in columns.unit_headings(sheet, request)}
    bare = dataclasses.replace(sheet, cells={**cells, key: sheet.cells[key], "label": labels})
    named = {role: heading for role, heading in request.named.items() if role in ("path", "unit")}
    request = dataclasses.replace(request, named=named)
    return _decoded(list_manifest(manifest_of(bare, request), request), request, decoder)


def _decoded(images: FileImages, request: Request, decoder: Decoder) -> FileImages:
    images.decoder = decoder
    return with_patients(images, request)


def _class_for(label: str, like: ImageSet, where: str) -> str:
    """Returns the class that a label spells, whatever its case."""
    key = columns.spelling_key(label)
    found = [name for name in like.class_names if columns.spelling_key(name) == key]
    if not found and (value := number(label)) is not None:  # a spreadsheet turns 01 into 1
        found = [name for name in like.class_names if number(name) == value]
    if label not in found and len(found) != 1:
        raise InputError(
            f"{where}'{label}' is no class of {like.source}. {choices(label, like.class_names)} "
            "Leave it blank for an image of no class."
        )
    return label if label in found else found[0]


def _in_classes(images: ImageSet, names: Sequence[str], like: ImageSet) -> ImageSet:
    codes = np.array([like.class_names.index(name) for name in names])
    labels = codes[images.table["label"]]
    return images.with_table(images.table.with_columns(label=labels), like.class_names)


def _stripped(images: ImageSet) -> ImageSet:
    table = images.without_masks().table
    kept = {n: table[n] for n in table if not n.startswith((ATTRIBUTE, MASK)) and n != "box"}
    bare = images.with_table(Table({**kept, "label": np.zeros(len(images), np.int64)}), [NO_LABEL])
    bare.attribute_values, bare.class_order = {}, ()
    return bare
