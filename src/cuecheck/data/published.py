"""Reads Waterbirds, CelebA, ISIC, HAM10000 and UrbanCars into manifests, as they unpack."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data import dicom
from cuecheck.data.columns import is_categorical, is_region, one_hot, unit_heading
from cuecheck.data.files import (
    contents,
    contents_or_nothing,
    files_under,
    parent_of,
    without_case_repeats,
)
from cuecheck.data.image_files import IMAGE_SUFFIXES
from cuecheck.data.manifest import Manifest
from cuecheck.data.request import SPLIT_NAMES, Request, split_of, split_role
from cuecheck.data.tables import Row, Sheet, is_table, lines_of, peek, read_sheet, sheet_of

SPLIT_CODES = {0: "train", 1: "val", 2: "test"}
_PART = re.compile(
    r"isic|ham10000|celeba|waterbird_complete|img|image|jpe?g|mask|segmentation|ground_?truth"
    r"|anno(tations?)?$|eval$|labels?$|meta(data)?$|\d{3}\.",
    re.IGNORECASE,
)

WATERBIRDS_HEADINGS = frozenset({"img_filename", "y", "split", "place"})
_BIRDS = ("landbird", "waterbird")
_PLACES = ("land", "water")

_CELEBA_ID = "image_id"
_CELEBA_TRAINING = 162_770  # images, so a longer table holds those of several splits
_CELEBA_IMAGES = "img_align_celeba"
CELEBA_HEADINGS = frozenset({_CELEBA_ID, "5_o_clock_shadow", "blond_hair"})

_ISIC_DEPTH = 4
_ISIC_MASK = "_segmentation"
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", *dicom.SUFFIXES)
_OF_MASKS = re.compile("ground_?truth|segmentation|mask", re.IGNORECASE)
_OF_METADATA = re.compile("metadata|lesiongroupings", re.IGNORECASE)

ISIC_IDS = ("image", "image_id", "image_name")
_ONE_HOT = frozenset({"mel", "nv", "bcc", "ak", "akiec", "bkl", "df", "vasc", "scc", "unk"})
_OF_2017 = frozenset({"melanoma", "seborrheic_keratosis"})
_OF_2020 = frozenset({"image_name", "patient_id", "target"})
_OF_HAM = frozenset({"image_id", "lesion_id", "dx"})
ISIC_HEADINGS = frozenset(ISIC_IDS) | _ONE_HOT | _OF_2017 | _OF_2020 | _OF_HAM
_SYNONYMS = {
    "site": ("anatom_site_general", "anatom_site_general_challenge", "localization"),
    "age": ("age_approx", "age_approximate"),
}
_METADATA = frozenset(
    {"sex", "patient_id", "lesion_id", *(name for names in _SYNONYMS.values() for name in names)}
)

_CAR_CLASSES = ("urban", "country")
_CAR_RATIO = re.compile(r"bg-[\d.]+_co_occur_obj-[\d.]+")
_CAR_GROUP = re.compile("obj-{0}_bg-{0}_co_occur_obj-{0}".format("(urban|country)"))
_CAR_LABELS = ("label", "background", "co_object")
_CAR_MASKS = {"mask": "_mask.png", "mask_co_object": "_co_occur_obj_mask.png"}


def is_download_folder(folder: Path) -> bool:
    """Whether a folder is named like a part of a download, and so not after a class."""
    return bool(_PART.match(folder.name)) or folder.name.casefold() in SPLIT_NAMES


def read_waterbirds(path: Path, request: Request) -> Manifest:
    """Reads `metadata.csv`, which has codes for the bird, the place and the split."""
    sheet = read_sheet(path, WATERBIRDS_HEADINGS)
    cells = sheet.cells
    added = [
        heading
        for heading, values in cells.items()
        if heading not in (*WATERBIRDS_HEADINGS, "img_id", "place_filename", "path", "label")
        and not is_region(heading)
        and is_categorical(values)
    ]
    orders = {"place": _PLACES}
    # `y` keeps its codes, for anyone who asks for it by name.
    if "label" not in cells and "label" not in request.within(cells).named:
        cells["label"] = sheet.decoded("y", dict(enumerate(_BIRDS)))
        orders["label"] = _BIRDS
    cells.setdefault("path", cells["img_filename"])
    cells["place"] = sheet.decoded("place", dict(enumerate(_PLACES)), optional=True)
    cells["split"] = sheet.decoded("split", SPLIT_CODES)
    note = (
        "Read as Waterbirds: y 0 is landbird and 1 waterbird, place 0 is land and 1 water, "
        "and splits 0, 1 and 2 are train, val and test."
    )
    root = request.root or path.parent
    return Manifest(sheet, root, ["place", *added], orders, SPLIT_CODES, (note,))


def is_celeba(path: Path, headings: set[str]) -> bool:
    # The text file's headings are parted by spaces, so they come as one.
    words = {word for heading in headings for word in heading.split()}
    return _table_stem(path) == "list_attr_celeba" or words >= CELEBA_HEADINGS - {_CELEBA_ID}


def read_celeba(path: Path, request: Request) -> Manifest:
    """Reads the forty attributes of -1 and 1, and joins the files of splits and identities."""
    # All forty columns of 202,599 rows would take several hundred megabytes.
    sheet = _read_attributes(path, {_CELEBA_ID, *request.headings()})
    cells, names = sheet.cells, sheet.filled(_CELEBA_ID, "image's name")
    request = request.within(cells)
    if "label" not in request.named:
        known = [name for heading, name in sheet.spelling.items() if heading != _CELEBA_ID]
        raise InputError(
            f"{path} is CelebA's table, in which any attribute can be the label. "
            f"Choose one with --column label=NAME, from {listing(known, 40)}."
        )
    orders = {}
    roles = {heading for role, heading in request.named.items() if role != "label"}
    for heading in cells.keys() - {_CELEBA_ID, *roles}:
        no, yes = orders[heading] = (f"not {sheet.spelling[heading]}", sheet.spelling[heading])
        cells[heading] = sheet.decoded(heading, {-1: no, 1: yes, 0: no}, optional=True)
    cells.setdefault("path", names)

    notes = ["Read as CelebA: -1 means that an attribute is absent."]
    folders = _celeba_folders(path)
    if partition := _find_table(folders, "list_eval_partition"):
        cells["split"] = _celeba_column(sheet, partition, "partition", SPLIT_CODES)
        notes.append(f"Splits 0, 1 and 2 of {partition.name} are train, val and test.")
    elif "split" not in request.named and not (request.lenient or request.pooled):
        if request.split is None and len(names) > _CELEBA_TRAINING and not request.domains:
            raise InputError(
                f"{path} lists training and test images, and has no list_eval_partition file to "
                "part them. Put that file beside it, or use every row with --split all."
            )
        if split_role(request.split or "all") != "all":
            raise InputError(
                f"{path} has no list_eval_partition file for --split {request.split}. "
                "Put that file beside it, or leave --split out."
            )
        notes.append("No list_eval_partition file was found, so every row is used.")
    if identities := _find_table(folders, "identity_celeba"):
        cells["unit"] = _celeba_column(sheet, identities, "identity")
        notes.append(f"Each person in {identities.name} is a unit.")
    if not request.attributes:
        notes.append("No attribute was chosen; add one as in --column attribute=Male.")
    root = _celeba_images([request.root] if request.root else folders, names[0])
    return Manifest(sheet, root, (), orders, SPLIT_CODES, (*notes,))


def _table_stem(path: Path) -> str:
    return path.name.casefold().partition(".")[0]


def _read_attributes(path: Path, only: set[str]) -> Sheet:
    if _CELEBA_ID in peek(path, {_CELEBA_ID}):
        return read_sheet(path, {_CELEBA_ID}, only)
    rows = _spaced_rows(path)
    line, header = next(rows, (0, []))
    if len(header) == 1 and header[0].isdigit():  # the count, which subsets seldom keep true
        line, header = next(rows, (0, []))
    if not header or "." in header[0] or any("," in word or ";" in word for word in header):
        raise InputError(
            f"{path} does not start with the names of CelebA's attributes. "
            f"Restore its headings; in a CSV file the first is {_CELEBA_ID}."
        )
    header = header if header[0].casefold() == _CELEBA_ID else [_CELEBA_ID, *header]
    return sheet_of(path, header, partial(_of_width, path, len(header), line), only)


def _spaced_rows(path: Path) -> Iterator[Row]:
    lines = enumerate(lines_of(path), 1)
    return ((number, words) for number, line in lines if (words := line.split()))


def _of_width(path: Path, width: int, below: int = 0) -> Iterator[Row]:
    """Yields rows of exactly `width` values, since between spaces a gap would shift the rest."""
    for line, words in (row for row in _spaced_rows(path) if row[0] > below):
        if len(words) != width:
            raise InputError(
                f"{path}, line {line}: {len(words)} values where {width} are due. "
                "Mend that line, or fetch the file again."
            )
        yield line, words


def _celeba_column(
    sheet: Sheet, path: Path, heading: str, codes: Mapping[int, str] | None = None
) -> list[str]:
    if _CELEBA_ID in peek(path, {_CELEBA_ID}):
        other = read_sheet(path, {_CELEBA_ID})
        if len(rest := [name for name in other.cells if name != _CELEBA_ID]) == 1:
            heading = rest[0]
    else:
        other = sheet_of(path, [_CELEBA_ID, heading], partial(_of_width, path, 2), None)
    values = other.column(heading) if codes is None else other.decoded(heading, codes)
    rows = other.rows_by(other.cells[_CELEBA_ID])
    for name in sheet.cells[_CELEBA_ID]:
        if name not in rows:
            raise InputError(
                f"{path} has no line for {name}, which {sheet.path.name} lists. "
                "Take both files from the same copy of CelebA."
            )
    return [values[rows[name]] for name in sheet.cells[_CELEBA_ID]]


def _celeba_folders(table: Path) -> list[Path]:
    """The table's folder, and those of the official download: Anno, Eval and Img."""
    home = table.parent
    top = parent_of(home) if home.resolve().name.casefold() == "anno" else home
    parts = [f for f in contents_or_nothing(top)[0] if f.name.casefold() in ("anno", "eval", "img")]
    return list(dict.fromkeys([home, top, *parts]))


def _find_table(folders: list[Path], stem: str) -> Path | None:
    files = itertools.chain.from_iterable(contents_or_nothing(folder)[1] for folder in folders)
    return next((file for file in files if _table_stem(file) == stem and is_table(file)), None)


def _celeba_images(folders: list[Path], name: str) -> Path:
    """Finds the folder of CelebA's images, which Kaggle's copy nests twice."""
    places = [
        f / inner
        for f in folders
        for inner in (f"{_CELEBA_IMAGES}/{_CELEBA_IMAGES}", _CELEBA_IMAGES)
    ]
    holding = (place for place in (*places, *folders) if (place / name).is_file())
    return next(itertools.chain(holding, filter(Path.is_dir, places)), folders[0] / _CELEBA_IMAGES)


@dataclass
class _IsicFiles:
    home: Path
    by_stem: dict[str, list[Path]] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)

    def add(self, files: Iterable[Path]) -> None:
        """Indexes files by stem. Those from an earlier call are nearer the table, and win."""
        by_stem = defaultdict(list)
        for file in files:
            if file.suffix.lower() in _SUFFIXES:
                by_stem[file.stem].append(file)
            elif is_table(file) and _OF_METADATA.search(file.name):
                self.tables.append(file)
        self.by_stem = by_stem | self.by_stem

    def images(self, sheet: Sheet, stems: list[str]) -> list[str]:
        paths = [self._only(stem) for stem in stems]
        if "" in paths:
            row = paths.index("")
            raise sheet.error(
                row,
                f"no image named {stems[row]} is in the table's folder or the ISIC folders beside "
                f"it ({paths.count(''):,} of {len(paths):,} are missing). "
                "Unpack the images there, or remove their rows.",
            )
        return paths

    def masks(self, stems: list[str]) -> list[str]:
        return [self._only(stem + _ISIC_MASK) for stem in stems]

    def _only(self, stem: str) -> str:
        found = [os.path.relpath(file, self.home) for file in self.by_stem.get(stem, [])]
        # The images of 2020 come a second time as DICOM.
        files = without_case_repeats(
            self.home, [f for f in found if not dicom.may_be_dicom(f)] or found
        )
        if len(files) > 1:
            raise InputError(
                f"{stem} could be any of {listing(files)}. Keep one, and move the others away."
            )
        return Path(files[0]).as_posix() if files else ""


def _find_isic_files(folder: Path, stems: list[str]) -> _IsicFiles:
    """Look under the table's folder, and then in neighbours named like parts of the download."""
    # Resolved, because `..` from inside a link leads to the parent of its target.
    found = _IsicFiles(home := folder.resolve())
    found.add(files_under(home, _ISIC_DEPTH))
    folders, files = contents_or_nothing(parent_of(home))
    neighbours = [folder for folder in folders if folder != home and is_download_folder(folder)]
    if all(stem in found.by_stem for stem in stems):
        # The neighbours may be other years, which repeat some images.
        neighbours, files = [folder for folder in neighbours if _OF_MASKS.search(folder.name)], []
    found.add(
        [*files, *(file for folder in neighbours for file in files_under(folder, _ISIC_DEPTH))]
    )
    return found


def is_isic(headings: set[str]) -> bool:
    one_hot = len(headings & _ONE_HOT) > 1 or headings >= _OF_2017
    return (
        (one_hot and bool(headings & set(ISIC_IDS))) or headings >= _OF_2020 or headings >= _OF_HAM
    )


def read_isic(path: Path, request: Request) -> Manifest:
    """Reads a table of ISIC 2017 to 2020 or HAM10000, which names its images by their stems."""
    headings = peek(path, ISIC_HEADINGS)
    key = next(name for name in ISIC_IDS if name in headings)
    sheet = read_sheet(path, ISIC_HEADINGS)
    cells, names = sheet.cells, sheet.filled(key, "image's name")
    stems = [_image_stem(name) for name in names]
    sheet.rows_by(stems)
    named = request.within({*cells, *_METADATA, *_SYNONYMS}).named

    order: tuple[str, ...] = ()
    reading = "each image is found by its name"
    if "label" not in cells and "label" not in named:
        cells["label"], order, meaning = _isic_labels(sheet)
        reading += f", and {meaning}"
    notes = [f"Read as ISIC: {reading}."]

    found = _find_isic_files(root := request.root or path.parent, stems)
    if named.get("path") == key and all(Path(name).suffix for name in names):
        cells.setdefault("path", names)  # they are paths already
    elif named.get("path", key) == key and "path" not in cells:
        cells["path"] = cells[key] = found.images(sheet, stems)
    if "mask" not in cells and "mask" not in named and any(masks := found.masks(stems)):
        cells["mask"] = masks
        notes.append(f"{sum(map(bool, masks)):,} images have a _segmentation file as their mask.")
    notes += _join_metadata(sheet, stems, found)
    for name, synonyms in _SYNONYMS.items():
        source = next((s for s in synonyms if any(cells.get(s, ()))), None)
        if source and name not in cells:
            cells[name] = cells[source]
    if "unit" not in named and not unit_heading(sheet, request):
        notes.append("No table names the lesions or patients, so images count as unrelated.")
    if split := split_of(path):
        cells.setdefault("split", [split] * len(stems))
    attributes = [name for name in ("sex", "site") if is_categorical(cells.get(name, ()))]
    return Manifest(sheet, root, attributes, {"label": order}, notes=(*notes,))


def _image_stem(name: str) -> str:
    file = Path(name.replace("\\", "/"))
    return file.stem if file.suffix.lower() in IMAGE_SUFFIXES else file.name


def _isic_labels(sheet: Sheet) -> tuple[list[str], tuple[str, ...], str]:
    """The labels, the classes in their published order, and how they were read."""
    of_2017 = sheet.cells.keys() >= _OF_2017
    headings = [name for name in sheet.cells if name in (_OF_2017 if of_2017 else _ONE_HOT)]
    if len(headings) < 2 and "dx" in sheet.cells:
        return sheet.filled("dx", "label"), (), "dx is the label"
    if len(headings) < 2:
        labels = sheet.decoded("target", {0: "benign", 1: "malignant"})
        return labels, ("benign", "malignant"), "target 0 is benign and 1 malignant"

    classes = [sheet.spelling[heading] for heading in headings]
    labels = one_hot(sheet, headings, "nevus" if of_2017 else "")
    if of_2017:
        return labels, (*classes, "nevus"), "a row with neither class marked is nevus"
    # UNK has no training rows, so most models have no output for it.
    if classes[-1].casefold() == "unk" and classes[-1] not in labels:
        classes.pop()
    return labels, tuple(classes), "the column marked 1 is the label"


def _join_metadata(sheet: Sheet, stems: list[str], found: _IsicFiles) -> list[str]:
    """Add the columns of each nearby table that describes these images."""
    notes = []
    for table in found.tables:
        headings = peek(table, {*ISIC_IDS, *_METADATA})
        key = next((name for name in ISIC_IDS if name in headings), None)
        news = sorted(headings & _METADATA - sheet.cells.keys())
        if key is None or not news:
            continue
        other = read_sheet(table, {*ISIC_IDS, *_METADATA})
        keys = [_image_stem(name) for name in other.cells[key]]
        if not (shared := len(set(keys) & set(stems))):
            continue
        rows = other.rows_by(keys)
        for heading, values in other.cells.items():
            # A role's own heading would quietly take that role.
            if heading not in (*sheet.cells, "path", "label", "split") and not is_region(heading):
                sheet.cells[heading] = [values[rows[s]] if s in rows else "" for s in stems]
        notes.append(f"{table.name} describes {shared:,} of the {len(stems):,} images.")
    return notes


def urbancars_root(folder: Path) -> Path | None:
    """Returns the root of UrbanCars from a folder within it."""
    folder = folder.resolve()
    return next(
        (f.parent for f in (folder, *folder.parents[:2]) if _CAR_RATIO.fullmatch(f.name)), None
    )


def read_urbancars(folder: Path, request: Request) -> Manifest | None:
    """Reads `bg-R_co_occur_obj-R/SPLIT/obj-A_bg-B_co_occur_obj-C/000.jpg`, or returns None."""
    groups = _car_folders(folder.resolve())
    if not groups:
        return None
    # One root wherever the user starts, so that an image keeps its id.
    root = urbancars_root(folder) or folder.resolve()
    cells: dict[str, list[str]] = {
        name: [] for name in ("path", "split", *_CAR_LABELS, *_CAR_MASKS)
    }
    for group, labels in groups.items():
        files = contents(group)[1]
        names, prefix = {file.name for file in files}, group.relative_to(root)
        for image in files:
            if image.suffix.lower() in (".jpg", ".jpeg"):
                row = {"path": (prefix / image.name).as_posix(), "split": group.parent.name}
                for heading, ending in _CAR_MASKS.items():
                    mask = image.stem + ending
                    row[heading] = (prefix / mask).as_posix() if mask in names else ""
                for heading, value in (*row.items(), *zip(_CAR_LABELS, labels, strict=True)):
                    cells[heading].append(value)
    if not cells["path"]:
        raise InputError(
            f"{folder} has the folders of UrbanCars, but no .jpg images. Generate them first."
        )
    _refuse_mixed_ratios(folder, list(groups), request.split)
    note = (
        "Read as UrbanCars: folder names give the car, the background and the co-occurring "
        "object, and the _mask.png files are their masks."
    )
    sheet = Sheet(folder, list(range(1, len(cells["path"]) + 1)), cells)
    return Manifest(
        sheet, root, _CAR_LABELS[1:], dict.fromkeys(_CAR_LABELS, _CAR_CLASSES), notes=(note,)
    )


def _car_folders(folder: Path, depth: int = 4) -> dict[Path, tuple[str, ...]]:
    """The folders of images, each with its three labels."""
    if match := _CAR_GROUP.fullmatch(folder.name):
        return {folder: match.groups()}
    inner = contents_or_nothing(folder)[0] if depth else []
    if len(inner) > 1 and not _CAR_RATIO.fullmatch(folder.name):  # a lone folder may be a wrapper
        inner = [
            f
            for f in inner
            if _CAR_RATIO.fullmatch(f.name)
            or _CAR_GROUP.fullmatch(f.name)
            or f.name.lower() in SPLIT_NAMES
        ]
    return {group: labels for f in inner for group, labels in _car_folders(f, depth - 1).items()}


def _refuse_mixed_ratios(folder: Path, groups: list[Path], split: str | None) -> None:
    if split is None:
        return
    homes = {g.parent.parent.name for g in groups if split_role(g.parent.name) == split_role(split)}
    if len(homes) > 1:
        raise InputError(
            f"{folder} has the split '{split}' in {listing(sorted(homes))}. "
            "Name one of those folders."
        )
