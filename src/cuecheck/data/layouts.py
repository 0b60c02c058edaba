"""Finds the table that describes a folder: that of a published data set, or one of its own."""

import dataclasses
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.data import columns, published
from cuecheck.data.files import contents_or_nothing, files_under, names_under
from cuecheck.data.image_files import IMAGE_SUFFIXES
from cuecheck.data.manifest import Manifest, read_manifest
from cuecheck.data.published import is_download_folder
from cuecheck.data.request import SPLIT_NAMES, Request, find_split, split_of, split_role
from cuecheck.data.tables import is_table, peek

Reader = Callable[[Path, Request], Manifest]
_NAMES = ("img_filename", *published.ISIC_IDS)  # the headings under which layouts name their images
_HEADINGS = (
    frozenset({"path", "label"})
    | published.WATERBIRDS_HEADINGS
    | published.CELEBA_HEADINGS
    | published.ISIC_HEADINGS
)

_MOST_TABLES = 24  # more are a caption for each image
_NO_MANIFEST = re.compile("submission|predict|result", re.IGNORECASE)
_STORE = re.compile(
    rf"(?<![a-z])(images?|imgs?|jpe?g|png|part|batch|shard|data|{'|'.join(SPLIT_NAMES)})(?![a-z])",
    re.IGNORECASE,
)


def layout_of_table(path: Path, request: Request) -> Manifest | None:
    """Reads a table as a published data set, or returns None if it is an ordinary manifest."""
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
    """Reads a folder by its published layout or its own table, if it has either."""
    if cars := published.read_urbancars(folder, request):
        return cars
    files = () if _has_class_folders(folder) else files_under(folder, 2, _may_hold_tables)
    readers = {
        file: reader
        for file in files
        if _may_be_published(file) and (reader := _reader(file, peek(file, _HEADINGS)))
    }
    if not readers:
        if manifest := _table_beside_images(folder, request):
            return manifest
        inner = contents_or_nothing(folder)[0]  # a lone folder may be a wrapper, as archives unpack
        wrapped = len(inner) == 1 and not inner[0].is_symlink()
        return layout_of_folder(inner[0], request) if wrapped else None
    tables = list(readers)
    if set(readers.values()) == {published.read_isic}:
        tables = [choose_table(folder, tables, request.split)]
    elif len({(table.parent, table.name.partition(".")[0]) for table in tables}) > 1:
        # One name with several endings is one table in several forms.
        names = listing(table.relative_to(folder) for table in tables)
        raise InputError(f"{folder} holds the tables {names}. Name the one to use.")
    return readers[tables[0]](tables[0], request)


def _reader(path: Path, headings: set[str]) -> Reader | None:
    if {"path", "label"} <= headings:
        return None
    if headings >= published.WATERBIRDS_HEADINGS:
        return published.read_waterbirds
    if published.is_celeba(path, headings):
        return published.read_celeba
    return published.read_isic if published.is_isic(headings) else None


def _may_be_published(file: Path) -> bool:
    """Whether a file could be a published table. Images' own text files are not worth opening."""
    name = file.name.casefold()
    return is_table(file) and (".txt" not in name or name.startswith("list_attr"))


def _may_hold_tables(folder: Path) -> bool:
    """Whether to search a folder for tables, which CelebA's 202,599 faces are not worth."""
    return is_download_folder(folder) and not folder.name.casefold().startswith(
        ("img", *"0123456789")
    )


def _has_class_folders(folder: Path, depth: int = 2) -> bool:
    """Whether the images were sorted into class folders, which outrank a published table."""
    folders = contents_or_nothing(folder)[0]
    classes = (
        inner
        for inner in folders
        if not is_download_folder(inner)
        and any(f.suffix.lower() in IMAGE_SUFFIXES for f in contents_or_nothing(inner)[1])
    )
    if next(classes, None) and next(classes, None):
        return True
    inner_parts = filter(_may_hold_tables, folders) if depth else ()
    return any(_has_class_folders(inner, depth - 1) for inner in inner_parts)


def is_metadata(file: Path) -> bool:
    return file.name.casefold().partition(".")[0] == "metadata" and is_table(file)


def tables_in(folder: Path, request: Request) -> list[Path]:
    """Returns the folder's tables that have a column for images."""
    files = [
        f for f in contents_or_nothing(folder)[1] if is_table(f) and not _NO_MANIFEST.search(f.name)
    ]
    if len(files) > _MOST_TABLES:
        files = [file for file in files if file.suffix.lower() != ".txt"][:_MOST_TABLES]
    headings = {file: peek(file, columns.HEADINGS | request.headings()) for file in files}
    return [
        f for f, found in headings.items() if columns.path_heading(found, request.within(found))
    ]


def _table_beside_images(folder: Path, request: Request) -> Manifest | None:
    """Reads a table such as `metadata.csv`, unless the class folders say all that it does."""
    inner = {one.name: one for one in contents_or_nothing(folder)[0]}
    tables = tables_in(folder, request)
    own = [table for table in tables if is_metadata(table)]
    chosen = request.split and not own and find_split(request.split, inner)
    if chosen and (
        found := _table_beside_images(inner[chosen], dataclasses.replace(request, split=None))
    ):
        return _with_split(found, chosen, request)
    if request.split and split_role(request.split) in SPLIT_NAMES:
        tables = [t for t in tables if split_of(t) in (None, split_role(request.split))]
    read: dict[Path, Manifest | InputError] = {}
    for table in own[:1] or tables:
        try:
            if manifest := _as_manifest(table, folder, request, bool(own), len(tables) == 1):
                read[table] = manifest
        except InputError as error:  # it matters only if this is the table that is meant
            read[table] = error
    if not read:
        return None
    table = choose_table(folder, list(read), request.split)
    if isinstance(outcome := read[table], InputError):
        raise outcome
    manifest = _with_split(outcome, split_of(table), request)
    return dataclasses.replace(manifest, notes=(f"Read from {table.name}.", *manifest.notes))


def _with_split(manifest: Manifest, split: str | None, request: Request) -> Manifest:
    """Gives a table without a split column the split that it or its folder is named for."""
    if split:
        heading = request.within(manifest.sheet.cells).heading("split")
        manifest.sheet.cells.setdefault(heading, [split] * len(manifest.sheet.lines))
    return manifest


def _as_manifest(
    table: Path, folder: Path, request: Request, is_own: bool, alone: bool
) -> Manifest | None:
    """Reads a table if it describes this folder. With `is_own`, its labels outrank the folders'."""
    has_classes = _has_classes(folder, request)
    try:
        manifest = read_manifest(table, request, label_needed=False, in_class_folders=has_classes)
    except InputError:
        if is_own or request.named or not has_classes:
            raise
        return None
    cells, request = manifest.sheet.cells, request.within(manifest.sheet.cells)
    paths = cells[request.heading("path")]
    if not any((manifest.root / path).is_file() for path in paths):
        return None  # it describes other images
    homes, labels = _class_folders(paths), cells.get(request.heading("label"))
    stores = {h for h in set(homes) if _STORE.search(h) or columns.PATIENT_FOLDER.search(f"{h}/")}
    classes = sorted(set(homes) - stores - {""})
    if labels is not None:
        # DomainNet's `real_test.txt` picks a split out of class folders that have none.
        split = request.split and split_of(table)
        lists_split = split and not find_split(split, {path.partition("/")[0] for path in paths})
        pairs = set(zip(homes, map(columns.spelling_key, labels), strict=True))
        # The table agrees with the folders if each has one label, and each label one folder.
        mixed = any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))
        if is_own or request.named or not has_classes:
            return manifest
        if mixed and len(classes) > 1:
            raise InputError(
                f"{folder} has the class folders {listing(classes, 4)}, but {table.name} labels "
                "their images in another way. Name that table to use it, or move it out."
            )
        if mixed or lists_split:
            return manifest
    elif (
        cells.get(columns.unit_heading(manifest.sheet, request) or "") == homes
    ):  # folders of patients
        raise columns.no_column(manifest.sheet, "label", "label")
    elif len(classes) < 2 or not all(homes):
        stored = stores or _STORE.search(posixpath.dirname(paths[0]))
        if (is_own or (alone and stored)) and not has_classes:
            raise columns.no_column(manifest.sheet, "label", "label")
        return None
    # The folders are the classes. The table is used if it ties all their images to patients.
    adds = is_own or request.named or (alone and columns.unit_heading(manifest.sheet, request))
    if not (adds and set(paths) >= set(names_under(folder, request.any_file))):
        return None
    cells[request.heading("label")] = homes
    return dataclasses.replace(manifest, orders={})


def _class_folders(paths: list[str]) -> list[str]:
    """Returns each image's outermost folder, apart from splits and folders that all share."""
    folders = {
        folder: [part for part in folder.split("/") if part.casefold() not in SPLIT_NAMES]
        for folder in set(map(posixpath.dirname, paths))
    }
    shared = len(posixpath.commonprefix(list(folders.values())))
    return ["".join(folders[posixpath.dirname(path)][shared:][:1]) for path in paths]


def _has_classes(folder: Path, request: Request, depth: int = 2) -> bool:
    """Whether two folders of images are named like classes, here or inside a split or `images`."""
    inner = [f for f in contents_or_nothing(folder)[0] if any(names_under(f, request.any_file))]
    inner = [one for one in inner if not columns.PATIENT_FOLDER.search(f"{one.name}/")]
    stores = [one for one in inner if len(inner) == 1 or _STORE.search(one.name)]
    if len(inner) - len(stores) > 1:
        return True
    return depth > 0 and any(_has_classes(one, request, depth - 1) for one in stores)


def choose_table(folder: Path, tables: list[Path], split: str | None) -> Path:
    """Picks one of a folder's tables, by the split in its name if there are several."""
    splits = sorted({name for table in tables if (name := split_of(table))})
    if len(splits) > 1:
        if split is None or split_role(split) == "all":
            raise InputError(
                f"{folder} holds the splits {listing(splits)}, in a table each. "
                "Choose one with --split NAME, or name its table."
            )
        tables = [table for table in tables if split_of(table) == split_role(split)]
        if not tables:
            raise InputError(f"{folder} has no table for --split {split}. {choices(split, splits)}")
    if len(tables) > 1:
        names = listing(table.relative_to(folder) for table in tables)
        raise InputError(f"{folder} holds the tables {names}. Name the one to use.")
    return tables[0]
