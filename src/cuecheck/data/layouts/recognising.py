"""Telling which published layout a table or a folder is, or which table describes a folder."""

from collections.abc import Callable
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data.decode import IMAGE_SUFFIXES
from cuecheck.data.layouts import beside, celeba, isic, urbancars, waterbirds
from cuecheck.data.layouts.common import choose_table, files_under, is_part, look_in
from cuecheck.data.manifest import Manifest
from cuecheck.data.request import Request
from cuecheck.data.tables import is_table, peek

Reader = Callable[[Path, Request], Manifest]
_NAMES = ("img_filename", *isic.IDS)  # the headings under which layouts name their images
_HEADINGS = frozenset({"path", "label"}) | waterbirds.HEADINGS | celeba.HEADINGS | isic.HEADINGS


def layout_of_table(path: Path, request: Request) -> Manifest | None:
    headings = peek(path, _HEADINGS)
    complete = {request.heading("path"), request.heading("label")} <= headings
    if complete and request.heading("path") not in _NAMES:
        return None  # the user has added paths, so it is their own manifest
    reader = _reader(path, headings)
    try:
        return reader(path, request) if reader else None
    except InputError:
        if complete:
            return None  # a manifest of the user's own, under borrowed headings
        raise


def layout_of_folder(folder: Path, request: Request) -> Manifest | None:
    if cars := urbancars.read(folder, request):
        return cars
    files = () if _has_class_folders(folder) else files_under(folder, 2, _may_hold_tables)
    readers = {
        file: reader
        for file in files
        if _may_be_published(file) and (reader := _reader(file, peek(file, _HEADINGS)))
    }
    if not readers:
        if manifest := beside.read(folder, request):
            return manifest
        inner = look_in(folder)[0]  # a lone folder may be a wrapper, as archives unpack
        wrapped = len(inner) == 1 and not inner[0].is_symlink()
        return layout_of_folder(inner[0], request) if wrapped else None
    tables = list(readers)
    if set(readers.values()) == {isic.read}:
        tables = [choose_table(folder, tables, request.split)]
    elif len({(table.parent, table.name.partition(".")[0]) for table in tables}) > 1:
        # One name with several endings is one table in several forms.
        names = listing(table.relative_to(folder) for table in tables)
        raise InputError(f"{folder} holds the tables {names}. Name the one to use.")
    return readers[tables[0]](tables[0], request)


def _reader(path: Path, headings: set[str]) -> Reader | None:
    if {"path", "label"} <= headings:
        return None
    if waterbirds.recognises(headings):
        return waterbirds.read
    if celeba.recognises(path, headings):
        return celeba.read
    return isic.read if isic.recognises(headings) else None


def _may_be_published(file: Path) -> bool:
    """A folder of images may have a text file for each, and those are not worth opening."""
    name = file.name.casefold()
    return is_table(file) and (".txt" not in name or name.startswith("list_attr"))


def _may_hold_tables(folder: Path) -> bool:
    """Not the species of Waterbirds, nor the 202,599 faces of CelebA."""
    return is_part(folder) and not folder.name.casefold().startswith(("img", *"0123456789"))


def _has_class_folders(folder: Path, depth: int = 2) -> bool:
    """Images that someone has sorted stay so, even with the published table left beside them."""
    folders = look_in(folder)[0]
    classes = (
        inner
        for inner in folders
        if not is_part(inner) and any(f.suffix.lower() in IMAGE_SUFFIXES for f in look_in(inner)[1])
    )
    if next(classes, None) and next(classes, None):
        return True
    inner_parts = filter(_may_hold_tables, folders) if depth else ()
    return any(_has_class_folders(inner, depth - 1) for inner in inner_parts)
