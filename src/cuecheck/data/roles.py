"""Which columns hold the path, the label and the unit, where the user has not said."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence

from cuecheck.core.errors import InputError, listing
from cuecheck.data.attributes import is_categorical
from cuecheck.data.request import ROLES, SPLIT_NAMES, Request
from cuecheck.data.tables import Sheet, number, tidy

# The surest come first.
_OF_PATHS = (
    *("path", "file path", "image path", "img path", "relative path", "file name", "file"),
    *("image file", "image file name", "img file name", "fname", "image", "img", "image name"),
    *("img name", "image id", "img id", "image index", "isic id", "file id", "id code"),
    *("paths", "file paths", "image paths", "file names", "files", "images"),
    *("photo", "picture", "dicom id", "sop instance uid", "image uid", "id"),
)
_GAPS = ("_", "", " ", "-")
PATHS = tuple(dict.fromkeys(h.replace(" ", gap) for h in _OF_PATHS for gap in _GAPS))
LABELS = ("label", "labels", "class", "class_name", "category", "target", "diagnosis")
_OF_LABELS = ("class name", "label name", "class id", "label id", "category id", "breed", "species")
_RARER_LABELS = frozenset(h.replace(" ", gap) for h in _OF_LABELS for gap in _GAPS)
HEADINGS = frozenset((*PATHS, *LABELS))

_UNITS = ("patient", "subject", "participant", "person", "case", "study", "lesion")
_UNIT = re.compile(
    rf"({'|'.join(_UNITS)})[ _.-]?(id|uid|no|nr|num|number|code|name|identifier|instanceuid|#|)"
)
_PATIENT_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|participant|sub)[ _-]?\d+)/", re.I)
_SPLIT_FLAG = re.compile(rf"(?:is[ _]?)({'|'.join(SPLIT_NAMES)})(?:_image)?")
_MARKS = {"": False, "false": False, "true": True, 0: False, 1: True}


def path_heading(headings: Collection[str], request: Request) -> str | None:
    if "path" in request.named:
        return request.named["path"] if request.named["path"] in headings else None
    taken = {heading for role, heading in request.named.items() if role != "unit"}
    return next(
        (heading for heading in PATHS if heading in headings and heading not in taken), None
    )


def label_headings(sheet: Sheet, request: Request) -> list[str]:
    """One heading, the several of one-hot labels, or none."""
    if (asked := request.heading("label")) in sheet.cells:
        return [asked]
    if "label" in request.named:
        return [tidy(part) for part in asked.split(",")] if "," in asked else []
    free = [h for h in sheet.cells if h not in (*request.headings(), *ROLES, *PATHS, "fold")]
    usual = [heading for heading in free if heading in LABELS]
    marked = [h for h in free if h not in usual and _is_marks(sheet.cells[h])]
    rows = set(zip(*(sheet.cells[heading] for heading in marked), strict=True))
    is_one_hot = len(marked) > 1 and all(sum(map(bool, map(_mark, row))) == 1 for row in rows)
    if usual:  # beside a `target`, one-hot columns may be the classes or `male` and `female`
        return usual if len(usual) == 1 and not is_one_hot else []
    if not is_one_hot and len(rarer := [h for h in free if h in _RARER_LABELS]) == 1:
        return rarer
    if not is_one_hot:  # a column with a stray cell is taken too, so that the error names the cell
        marked = [h for h in free if h in marked or _is_nearly_marks(sheet.cells[h])]
    return marked if len(marked) > 1 else []


def one_hot(sheet: Sheet, headings: Sequence[str], neither: str = "") -> list[str]:
    """The class that each row marks. `neither`, if given, is that of a row with no mark."""
    classes = [sheet.spelling.get(heading, heading) for heading in headings]
    columns = [sheet.column(heading) for heading in headings]
    known: dict[tuple[str, ...], str] = {}
    for row, cells in enumerate(zip(*columns, strict=True)):
        if cells in known:
            continue
        marks = list(map(_mark, cells))
        if None in marks:
            odd = marks.index(None)
            raise sheet.error(row, f"{classes[odd]} is '{cells[odd]}'. Write 0 or 1.")
        hot = [name for name, mark in zip(classes, marks, strict=True) if mark]
        if len(hot) > 1 or not (hot or neither):
            raise sheet.error(
                row,
                f"{listing(hot) or 'no class'} {'are' if hot else 'is'} marked 1. Mark exactly one "
                "class, since multi-label data is not supported. If not all of "
                f"{listing(classes)} are classes, name those that are with "
                "--column label=NAME,NAME.",
            )
        known[cells] = hot[0] if hot else neither
    return [known[cells] for cells in zip(*columns, strict=True)]


def unit_heading(sheet: Sheet, request: Request) -> str | None:
    """The column that was named, or else the widest of patient, subject, case and lesion."""
    if (asked := request.heading("unit")) in sheet.cells:
        return asked
    found = [
        (_UNITS.index(match[1]), not match[2], heading)
        for heading, values in sheet.cells.items()
        if (match := _UNIT.fullmatch(heading))
        and heading != request.heading("label")
        and any(values)
        and (match[2] or not _is_description(match[1], values))
    ]
    return min(found)[2] if found else None


def patients_in_paths(paths: Sequence[str]) -> list[str] | None:
    """Each image's folder such as `patient00001` or `sub-01`, if all have one and they differ."""
    found = list(itertools.takewhile(bool, map(_PATIENT_FOLDER.search, paths)))
    patients = [match[1] for match in found if match]
    return patients if len(patients) == len(paths) and len(set(patients)) > 1 else None


def add_split_column(sheet: Sheet, request: Request) -> list[str]:
    """Renames a column of `train` and `test`, or one like `is_valid`, to `split`. Returns notes."""
    cells = sheet.cells
    if "split" in cells or "split" in request.named:
        return []
    taken = {*request.headings(), request.heading("label"), request.heading("path")}
    for heading in [heading for heading in cells if heading not in taken]:
        values = {tidy(value) for value in set(cells[heading])} - {""}
        if len({SPLIT_NAMES[value] for value in values & SPLIT_NAMES.keys()}) > 1:
            cells["split"] = cells.pop(heading)
        elif (flag := _SPLIT_FLAG.fullmatch(heading)) and _is_marks(cells[heading]):
            on = SPLIT_NAMES[flag[1]]
            off = "test" if on == "train" else "train"
            cells["split"] = [on if _mark(cell) else off for cell in cells.pop(heading)]
        else:
            continue
        return [f"The column {heading} gives the split."]
    return []


def no_column(sheet: Sheet, role: str, heading: str) -> InputError:
    return InputError(
        f"{sheet.path} has no column '{heading}'; it has {listing(sheet.cells, 16)}. "
        f"Say which one holds the {role} with --column {role}=NAME."
    )


def _is_description(word: str, values: Sequence[str]) -> bool:
    """A `case` of 0 and 1, or a `lesion` of a few kinds, identifies nobody."""
    if _is_marks(values) or {*map(tidy, values)} <= {"yes", "no", ""}:
        return True
    worded = not any(re.search(r"\d", value) or len(value) == 1 for value in set(values))
    return word in ("case", "study", "lesion") and worded and is_categorical(values, 1)


def _mark(cell: str) -> bool | None:
    value = number(cell)
    return _MARKS.get(tidy(cell) if value is None else value)


def _is_marks(values: Sequence[str]) -> bool:
    return any(values) and all(_mark(value) is not None for value in set(values))


def _is_nearly_marks(values: Sequence[str]) -> bool:
    counts = Counter(values)
    return 2 * sum(n for cell, n in counts.items() if cell and _mark(cell) is not None) > len(
        values
    )
