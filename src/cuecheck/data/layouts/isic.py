"""ISIC's challenges of 2017 to 2020, and HAM10000: tables that name images by their stem."""

from pathlib import Path

from cuecheck.data import roles
from cuecheck.data.attributes import is_categorical
from cuecheck.data.decode import IMAGE_SUFFIXES
from cuecheck.data.layouts.common import split_of
from cuecheck.data.layouts.isic_files import Found, find_files
from cuecheck.data.manifest import Manifest
from cuecheck.data.regions import is_region
from cuecheck.data.request import Request
from cuecheck.data.tables import Sheet, peek, read_sheet

IDS = ("image", "image_id", "image_name")
_ONE_HOT = frozenset({"mel", "nv", "bcc", "ak", "akiec", "bkl", "df", "vasc", "scc", "unk"})
_OF_2017 = frozenset({"melanoma", "seborrheic_keratosis"})
_OF_2020 = frozenset({"image_name", "patient_id", "target"})
_OF_HAM = frozenset({"image_id", "lesion_id", "dx"})
HEADINGS = frozenset(IDS) | _ONE_HOT | _OF_2017 | _OF_2020 | _OF_HAM
_SYNONYMS = {
    "site": ("anatom_site_general", "anatom_site_general_challenge", "localization"),
    "age": ("age_approx", "age_approximate"),
}
_METADATA = frozenset(
    {"sex", "patient_id", "lesion_id", *(name for names in _SYNONYMS.values() for name in names)}
)


def recognises(headings: set[str]) -> bool:
    one_hot = len(headings & _ONE_HOT) > 1 or headings >= _OF_2017
    return (one_hot and bool(headings & set(IDS))) or headings >= _OF_2020 or headings >= _OF_HAM


def read(path: Path, request: Request) -> Manifest:
    headings = peek(path, HEADINGS)
    key = next(name for name in IDS if name in headings)
    sheet = read_sheet(path, HEADINGS)
    cells, names = sheet.cells, sheet.filled(key, "image's name")
    stems = [_stem(name) for name in names]
    sheet.rows_by(stems)
    named = request.within({*cells, *_METADATA, *_SYNONYMS}).named

    order: tuple[str, ...] = ()
    reading = "each image is found by its name"
    if "label" not in cells and "label" not in named:
        cells["label"], order, meaning = _labels(sheet)
        reading += f", and {meaning}"
    notes = [f"Read as ISIC: {reading}."]

    found = find_files(root := request.root or path.parent, stems)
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
    if "unit" not in named and not roles.unit_heading(sheet, request):
        notes.append("No table names the lesions or patients, so images count as unrelated.")
    if split := split_of(path):
        cells.setdefault("split", [split] * len(stems))
    attributes = [name for name in ("sex", "site") if is_categorical(cells.get(name, ()))]
    return Manifest(sheet, root, attributes, {"label": order}, notes=(*notes,))


def _stem(name: str) -> str:
    file = Path(name.replace("\\", "/"))
    return file.stem if file.suffix.lower() in IMAGE_SUFFIXES else file.name


def _labels(sheet: Sheet) -> tuple[list[str], tuple[str, ...], str]:
    """The labels, the classes in their published order, and how they were read."""
    of_2017 = sheet.cells.keys() >= _OF_2017
    headings = [name for name in sheet.cells if name in (_OF_2017 if of_2017 else _ONE_HOT)]
    if len(headings) < 2 and "dx" in sheet.cells:
        return sheet.filled("dx", "label"), (), "dx is the label"
    if len(headings) < 2:
        labels = sheet.decoded("target", {0: "benign", 1: "malignant"})
        return labels, ("benign", "malignant"), "target 0 is benign and 1 malignant"

    classes = [sheet.spelling[heading] for heading in headings]
    labels = roles.one_hot(sheet, headings, "nevus" if of_2017 else "")
    if of_2017:
        return labels, (*classes, "nevus"), "a row with neither class marked is nevus"
    # UNK has no training rows, so most models have no output for it.
    if classes[-1].casefold() == "unk" and classes[-1] not in labels:
        classes.pop()
    return labels, tuple(classes), "the column marked 1 is the label"


def _join_metadata(sheet: Sheet, stems: list[str], found: Found) -> list[str]:
    """Add the columns of each nearby table that describes these images."""
    notes = []
    for table in found.tables:
        headings = peek(table, {*IDS, *_METADATA})
        key = next((name for name in IDS if name in headings), None)
        news = sorted(headings & _METADATA - sheet.cells.keys())
        if key is None or not news:
            continue
        other = read_sheet(table, {*IDS, *_METADATA})
        keys = [_stem(name) for name in other.cells[key]]
        if not (shared := len(set(keys) & set(stems))):
            continue
        rows = other.rows_by(keys)
        for heading, values in other.cells.items():
            # A role's own heading would quietly take that role.
            if heading not in (*sheet.cells, "path", "label", "split") and not is_region(heading):
                sheet.cells[heading] = [values[rows[s]] if s in rows else "" for s in stems]
        notes.append(f"{table.name} describes {shared:,} of the {len(stems):,} images.")
    return notes
