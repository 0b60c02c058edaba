"""A table with a row for each image."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import printable
from cuecheck.data.attributes import is_categorical, look_alikes, read_attribute
from cuecheck.data.imageset import SPLIT, UNIT_NAME, FileImages
from cuecheck.data.regions import box_headings, is_region, mask_headings, read_boxes
from cuecheck.data.request import DOMAIN, ROLES, Request, find_split
from cuecheck.data.sheet import Sheet, peek, read_sheet, tidy
from cuecheck.data.stimuli import TEXTURE_LABEL
from cuecheck.data.typed_tables import NESTED

_SPOILT = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!)|\d[.,]\d+E\+\d\d")
_SEVERAL = re.compile(r"\s*[|;,]\s*")
_ROW_NUMBERS = re.compile(r"unnamed: \d+|__index_level_\d+__")  # as pandas names them


@dataclass(frozen=True)
class Manifest:
    """A published layout is read into one of these too, so --column and --split act alike."""

    sheet: Sheet
    root: Path
    attributes: Sequence[str] | None = None  # the default ones; None finds them
    orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by heading
    split_codes: Mapping[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def read_manifest(path: Path, request: Request) -> Manifest:
    if request.lenient:
        request = request.within(peek(path, {"path", "label", *request.headings()}))
    roles = [role for role in ("path", "label", *request.named) if role != "box"]
    sheet = read_sheet(path, {role: request.heading(role) for role in roles})
    root, first = request.root, _posix(sheet.cells[request.heading("path")][0])
    # A root that was given for other data need not be this manifest's.
    if root is None or (request.lenient and not os.path.exists(root / first)):  # noqa: PTH110
        return Manifest(sheet, path.parent)
    return Manifest(sheet, root, notes=(f"Paths are taken from {printable(root)}.",))


def list_manifest(manifest: Manifest, request: Request) -> FileImages:
    sheet = manifest.sheet
    request = request.within(sheet.cells)
    for role in request.named.keys() - {"box"}:
        sheet.column(request.named[role])
    files = [_posix(file) for file in sheet.filled(request.heading("path"), "path")]
    labels = sheet.filled(request.heading("label"), "label")
    here = _posix(str(manifest.root.absolute())) + "/"
    sheet.rows_by([file.removeprefix(here) for file in files])
    _check_single_labels(sheet, labels)
    for role in ("label", "unit"):
        _check_unspoilt(sheet, request.heading(role), role)

    # A column called `mask` is no mask once it is given another role.
    free = [heading for heading in sheet.cells if heading not in request.headings()]
    masks = mask_headings(sheet, request, free)
    boxes = read_boxes(sheet, box_headings(sheet, request, free))
    attributes = dict(read_attribute(sheet, asked) for asked in request.attributes) or {
        heading: sheet.cells[heading] for heading in _default_attributes(manifest, request)
    }
    if request.domains:
        attributes[request.heading(DOMAIN)] = _domains(sheet, request.heading(DOMAIN))
    kept, notes = _rows_of_split(manifest, request)

    def rows(values: list[str]) -> list[str]:
        return [values[row] for row in kept]

    mask_files = {name: rows(sheet.cells[heading]) for name, heading in masks.items()}
    units = sheet.cells.get(request.heading("unit"))
    # A column with a gap is saved as 17.0, which is the 17 of another split's file.
    units = units and [unit[:-2] if re.fullmatch(r"\d+\.0", unit) else unit for unit in units]
    images = FileImages(
        source=sheet.path,
        root=manifest.root,
        paths=rows(files),
        labels=rows(labels),
        units=None if units is None else rows(units),
        attributes={name: rows(values) for name, values in attributes.items()},
        masks={name: list(map(_posix, paths)) for name, paths in mask_files.items() if any(paths)},
        boxes=None if boxes is None else boxes[kept],
    )
    if request.pooled:
        blank = [""] * len(files)
        splits = map(tidy, sheet.cells.get(request.heading("split"), blank))
        names = {SPLIT: rows(list(splits)), UNIT_NAME: rows(units or blank)}
        images.table = images.table.with_columns(**{k: np.array(v) for k, v in names.items()})
    images.class_order = manifest.orders.get(request.heading("label"), ())
    if images.class_order:
        order = listing(images.class_order, 16)
        notes = (f"Outputs are taken in the order {order}, unless the model names them.", *notes)
    groups = {"the labels": images.class_names, **images.attribute_values}
    doubts = [note for name, values in groups.items() for note in look_alikes(name, values)]
    images.notes = (*manifest.notes, *notes, *doubts)
    return images


def _check_single_labels(sheet: Sheet, labels: list[str]) -> None:
    known = dict.fromkeys(labels)
    for label in known:
        parts = _SEVERAL.split(label.strip("[]"))
        joined = len(parts) > 1 and all(part in known for part in parts)
        if joined or re.fullmatch(r"\[(['\"].*,.*['\"]|[\d.]+(, ?[\d.]+)+)\]", label):
            raise sheet.error(
                labels.index(label),
                f"'{label}' is several labels, and multi-label data is not supported. Keep one "
                "label an image, or give the combination a name of its own.",
            )


def _check_unspoilt(sheet: Sheet, heading: str, role: str) -> None:
    """Excel rounds a long number to 1.23457E+11, which would merge patients."""
    values = sheet.cells.get(heading, [])
    for value in filter(_SPOILT.fullmatch, dict.fromkeys(values)):
        raise sheet.error(
            values.index(value),
            f"the {role} is '{value}', which a spreadsheet has put in the place of the real one. "
            "Restore the column, and keep it formatted as text.",
        )


def _domains(sheet: Sheet, heading: str) -> list[str]:
    if heading not in sheet.cells:
        raise InputError(
            f"{sheet.path} has no column '{heading}'. Name the one that holds each image's domain "
            f"with --column domain=NAME. It has {listing(sheet.cells, 16)}."
        )
    return sheet.filled(heading, DOMAIN)


def _posix(file: str) -> str:
    return file and posixpath.normpath(file.replace("\\", "/"))


def _default_attributes(manifest: Manifest, request: Request) -> list[str]:
    cells = manifest.sheet.cells
    taken = {
        request.heading(role) for role in ROLES if role not in ("attribute", "mask", "box")
    } | request.headings()
    domain = request.heading(DOMAIN)
    if manifest.attributes is not None:
        own = [heading for heading in manifest.attributes if heading not in taken]
        return [*own, domain] if is_categorical(cells.get(domain, ())) else own
    return [
        heading
        for heading, values in cells.items()
        if (heading not in taken or heading == domain)
        and not _ROW_NUMBERS.fullmatch(heading)
        and not is_region(heading, values)
        and NESTED not in values
        and (is_categorical(values, 1 if request.pooled else 2) or heading == TEXTURE_LABEL)
    ]


def _rows_of_split(manifest: Manifest, request: Request) -> tuple[list[int], tuple[str, ...]]:
    """The rows, and a note of those left out, where a mistyped split shows up."""
    path, split = manifest.sheet.path, request.split
    every_row = list(range(len(manifest.sheet.lines)))
    splits = [tidy(value) for value in manifest.sheet.cells.get(request.heading("split"), ())]
    known = sorted(set(splits))
    if request.domains:
        return every_row, (f"Pooled from the splits {listing(known)}.",) * (len(known) > 1)
    if request.pooled and split is None:
        return every_row, ()
    if len(known) <= 1 and (split is None or request.lenient):
        return every_row, ()
    if split is None:
        # Mixing in training images would flatter every number.
        raise InputError(
            f"{path} holds the splits {listing(known)}. "
            "Choose one with --split NAME, or use every row with --split all."
        )
    if not known:
        raise InputError(
            f"{path} has no split column for --split {split}. "
            "Name it with --column split=NAME, or leave --split out."
        )
    words = {str(code): word for code, word in manifest.split_codes.items()}
    chosen = find_split(split, known) or find_split(words.get(tidy(split), split), known)
    if chosen is None and tidy(split) == "all":
        return every_row, ()
    if chosen is None:
        raise InputError(f"{path} has no rows in the split '{split}'. {choices(split, known)}")
    rest = Counter(value for value in splits if value != chosen)
    counts = ", ".join(f"{count:,} in '{name}'" for name, count in rest.most_common(8))
    notes = (f"Split '{chosen}'. Rows left out: {counts}.",) if rest else ()
    return [row for row in every_row if splits[row] == chosen], notes
