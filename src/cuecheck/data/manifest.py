"""Reads a manifest, which is a table with a row for each image, and lists its images."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import printable
from cuecheck.data import columns
from cuecheck.data.files import Locator, posix
from cuecheck.data.groups import TEXTURE_LABEL
from cuecheck.data.imageset import SPLIT, UNIT_NAME, FileImages
from cuecheck.data.request import DOMAIN, ROLES, Request, find_split
from cuecheck.data.tables import NESTED, Sheet, read_sheet, tidy

_EXCEL_DAMAGE = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!)|\d[.,]\d+E\+\d\d")
_SEVERAL = re.compile(r"\s*[|;,]\s*")
_ROW_NUMBERS = re.compile(r"unnamed: \d+|__index_level_\d+__")  # as pandas names them


@dataclass(frozen=True)
class Manifest:
    """A table of images. Published layouts become one too, so --column and --split act alike."""

    sheet: Sheet
    root: Path
    attributes: Sequence[str] | None = None  # the default ones; None finds them
    orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by heading
    split_codes: Mapping[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def read_manifest(
    path: Path, request: Request, label_needed: bool = True, in_class_folders: bool = False
) -> Manifest:
    """Reads a table, finds its files, and puts paths and labels under the headings of `request`."""
    sheet = read_sheet(path, columns.HEADINGS | request.headings())
    return manifest_of(sheet, request, label_needed, in_class_folders)


def manifest_of(
    sheet: Sheet, request: Request, label_needed: bool = True, in_class_folders: bool = False
) -> Manifest:
    path, cells, request = sheet.path, sheet.cells, request.within(sheet.cells)
    if (key := columns.path_heading(cells, request)) is None:
        raise columns.no_column(sheet, "path", request.heading("path"))
    _check_single_values(sheet, key, "path")
    headings, label = (
        columns.label_headings(sheet, request, in_class_folders),
        request.heading("label"),
    )
    notes, orders = [], {}
    if len(headings) > 1:
        labels = columns.one_hot(sheet, headings)
        orders[label] = tuple(sheet.spelling[heading] for heading in headings)
        notes.append("The column marked 1 is the label.")
    elif headings:
        labels = cells[headings[0]]
        notes += [f"The column {headings[0]} is the label."] * (headings[0] != label)
    elif label_needed:
        raise columns.no_column(sheet, "label", label)
    if headings:
        for heading in set(headings) - {label}:
            del cells[heading]
        cells[label] = labels
    notes += columns.add_split_column(sheet, request)

    root = request.root or path.parent
    files = (locator := Locator(root, request.any_file)).images(sheet, key)
    # A root that was given for other data need not be this manifest's.
    if request.root and request.lenient and not os.path.exists(root / files[0]):  # noqa: PTH110
        files = (locator := Locator(root := path.parent, request.any_file)).images(sheet, key)
    elif request.root:
        notes.insert(0, f"Paths are taken from {printable(root)}.")
    if key not in request.headings():
        del cells[key]
    cells[request.heading("path")] = files
    free = [heading for heading in cells if heading not in request.headings()]
    for heading in columns.mask_headings(sheet, request, free).values():
        cells[heading] = columns.blank_missing(sheet.column(heading), of_names=True)
        cells[heading] = locator.masks(sheet, heading, files)
    return Manifest(sheet, root, orders=orders, notes=(*notes, *map(printable, locator.notes)))


def has_labels(path: Path, request: Request) -> bool:
    """Whether a table has labels, which a competition's test table lacks."""
    try:
        sheet = read_sheet(path, columns.HEADINGS | request.headings())
    except InputError:
        return True  # reading it as a manifest will say what is wrong
    return bool(columns.label_headings(sheet, request))


def list_manifest(manifest: Manifest, request: Request) -> FileImages:
    """Checks a manifest, and lists the images of the split that was asked for."""
    sheet = manifest.sheet
    request = request.within(sheet.cells)
    for role in request.named.keys() - {"box"}:
        sheet.column(request.named[role])
    files = [posix(file) for file in sheet.filled(request.heading("path"), "path")]
    here = posix(str(manifest.root.absolute())) + "/"
    sheet.rows_by([file.removeprefix(here) for file in files])
    order = manifest.orders.get(request.heading("label"), ())
    labels, respelled = _labels(sheet, request.heading("label"), order)
    unit = columns.unit_heading(sheet, request)
    units = None if unit is None else _units(sheet, unit)
    for narrower in columns.unit_headings(sheet, request)[1:]:
        if units and "" in units:  # an unknown patient's images may still share a lesion
            pairs = zip(units, _units(sheet, narrower), strict=True)
            units = [own or (other and f"{narrower} {other}") for own, other in pairs]

    # A column called `mask` is no mask once it is given another role.
    free = [heading for heading in sheet.cells if heading not in request.headings()]
    masks = columns.mask_headings(sheet, request, free)
    boxes = columns.read_boxes(sheet, columns.box_headings(sheet, request, free))
    attributes = dict(columns.read_attribute(sheet, asked) for asked in request.attributes) or {
        heading: sheet.cells[heading]
        for heading in _default_attributes(manifest, request)
        if heading != unit
    }
    for name, values in attributes.items():
        attributes[name], changed = columns.unify_spelling(name, columns.blank_missing(values))
        respelled += changed
    if request.domains:
        attributes[request.heading(DOMAIN)] = columns.unify_spelling(
            DOMAIN, _domains(sheet, request)
        )[0]
    kept, notes = _rows_of_split(manifest, request)

    def rows(values: list[str]) -> list[str]:
        return [values[row] for row in kept]

    mask_files = {name: rows(sheet.cells[heading]) for name, heading in masks.items()}
    images = FileImages(
        source=sheet.path,
        root=manifest.root,
        paths=rows(files),
        labels=rows(labels),
        units=None if units is None else rows(units),
        attributes={name: rows(values) for name, values in attributes.items()},
        masks={name: list(map(posix, paths)) for name, paths in mask_files.items() if any(paths)},
        boxes=None if boxes is None else boxes[kept],
    )
    if request.pooled:
        blank = [""] * len(files)
        splits = map(tidy, sheet.cells.get(request.heading("split"), blank))
        names = {SPLIT: rows(list(splits)), UNIT_NAME: rows(units or blank)}
        images.table = images.table.with_columns(**{k: np.array(v) for k, v in names.items()})
    if order:
        named = listing(order, 16)
        notes = (f"Outputs are taken in the order {named}, unless the model names them.", *notes)
    if unit not in (None, request.heading("unit")):
        notes += (f"Each {unit} is a unit.",)
    images.class_order, images.notes = order, (*manifest.notes, *notes, *respelled)
    return images


def _labels(sheet: Sheet, heading: str, order: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Returns the checked labels, and a note of any respelled. Classes with an `order` stay."""
    labels = sheet.filled(heading, "label")
    _check_single_values(sheet, heading, "label")
    _check_single_labels(sheet, labels)
    _check_excel_damage(sheet, heading, "label")
    if order:
        return labels, ()
    counts = Counter(labels)
    for word in sorted(words := columns.missing_words(labels)):
        if all(counts[word] < count for name, count in counts.items() if name not in words):
            raise sheet.error(
                labels.index(word),
                f"the label is '{word}', which stands for none. Fill it in, or remove the row.",
            )
    return columns.unify_spelling("the labels", labels)


def _units(sheet: Sheet, heading: str) -> list[str]:
    _check_excel_damage(sheet, heading, "unit")
    # A column with a gap is saved as 17.0, which is the 17 of another split's file.
    units = [u[:-2] if re.fullmatch(r"\d+\.0", u) else u for u in sheet.cells[heading]]
    units, usual = columns.blank_missing(units, of_names=True), dict[str, str]()
    return [usual.setdefault(unit.casefold(), unit) for unit in units]


def _check_single_values(sheet: Sheet, heading: str, role: str) -> None:
    if NESTED in (values := sheet.cells[heading]):
        mend = {
            "label": "Multi-label data is not supported.",
            "path": "Load a file that holds its images as a Hugging Face dataset.",
        }[role]
        raise sheet.error(values.index(NESTED), f"the {role} is not a single value. {mend}")
    for row in (row for row, value in enumerate(values) if "\n" in value):
        raise sheet.error(
            row, f"the {role} runs over several lines. Check for a quote that is never closed."
        )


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


def _check_excel_damage(sheet: Sheet, heading: str, role: str) -> None:
    """Refuses values such as 1.23457E+11, to which Excel rounds long ids, merging patients."""
    values = sheet.cells.get(heading, [])
    for value in filter(_EXCEL_DAMAGE.fullmatch, dict.fromkeys(values)):
        raise sheet.error(
            values.index(value),
            f"the {role} is '{value}', which a spreadsheet has put in the place of the real one. "
            "Restore the column, and keep it formatted as text.",
        )


def _domains(sheet: Sheet, request: Request) -> list[str]:
    if (heading := request.heading(DOMAIN)) not in sheet.cells:
        raise InputError(
            f"{sheet.path} has no column '{heading}'. Name the one that holds each image's domain "
            f"with --column domain=NAME. It has {listing(sheet.cells, 16)}."
        )
    return sheet.filled(heading, DOMAIN)


def _default_attributes(manifest: Manifest, request: Request) -> list[str]:
    cells = manifest.sheet.cells
    taken = {
        request.heading(role) for role in ROLES if role not in ("attribute", "mask", "box")
    } | request.headings()
    domain = request.heading(DOMAIN)
    if manifest.attributes is not None:
        own = [heading for heading in manifest.attributes if heading not in taken]
        return [*own, domain] if columns.is_categorical(cells.get(domain, ())) else own
    return [
        heading
        for heading, values in cells.items()
        if (heading not in taken or heading == domain)
        and not _ROW_NUMBERS.fullmatch(heading)
        and not columns.is_region(heading, values)
        and NESTED not in values
        and (columns.is_categorical(values, 1 if request.pooled else 2) or heading == TEXTURE_LABEL)
    ]


def _rows_of_split(manifest: Manifest, request: Request) -> tuple[list[int], tuple[str, ...]]:
    """Returns the rows of the chosen split, and a note that counts the others by value."""
    path, split = manifest.sheet.path, request.split
    every_row = list(range(len(manifest.sheet.lines)))
    splits = [tidy(value) for value in manifest.sheet.cells.get(request.heading("split"), ())]
    known = sorted(set(splits))
    if request.domains:
        return every_row, (f"Pooled from the splits {listing(known)}.",) * (len(known) > 1)
    if request.pooled and split is None:
        return every_row, ()
    if len(known) <= 1 and (split is None or request.lenient or tidy(split) == "all"):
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
