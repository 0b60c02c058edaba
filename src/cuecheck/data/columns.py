"""Works out what a manifest's columns mean: path, label, split, unit, regions and attributes."""

import bisect
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import printable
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
_OF_LABELS = (
    *("class name", "label name", "class id", "label id", "category id", "breed", "species"),
    *("finding labels", "diagnostic"),
)
_RARER_LABELS = frozenset(h.replace(" ", gap) for h in _OF_LABELS for gap in _GAPS)
HEADINGS = frozenset((*PATHS, *LABELS))

_UNITS = ("patient", "subject", "participant", "person", "case", "study", "lesion")
_UNIT = re.compile(
    rf"({'|'.join(_UNITS)})[ _.-]?(id|uid|no|nr|num|number|code|name|identifier|instanceuid|#|)"
)
PATIENT_FOLDER = re.compile(r"(?:^|/)((?:patient|subject|participant|sub)[ _-]?\d+)/", re.I)
_SPLIT_FLAG = re.compile(rf"(?:is[ _]?)({'|'.join(SPLIT_NAMES)})(?:_image)?")
_FLAGS = {"": False, "false": False, "true": True, 0: False, 1: True}

_MOST_VALUES = 20
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")

_CORNERS = ("xmin", "ymin", "xmax", "ymax")

_MISSING = frozenset({"nan", "n/a", "#n/a", "<na>", "null", "nat", "\\n"})
_MISSING_NUMBER = frozenset({"na", "none", "-", "?"})  # elsewhere, NA may be North America
_MANY = 20  # values, above which two can well differ only in case
_STRAY = 0.1  # of the usual spelling's count


def path_heading(headings: Collection[str], request: Request) -> str | None:
    if "path" in request.named:
        return request.named["path"] if request.named["path"] in headings else None
    taken = {heading for role, heading in request.named.items() if role != "unit"}
    return next(
        (heading for heading in PATHS if heading in headings and heading not in taken), None
    )


def label_headings(sheet: Sheet, request: Request, in_class_folders: bool = False) -> list[str]:
    """Returns the label's heading, the several headings of one-hot labels, or none.

    For images `in_class_folders`, a column such as `breed` only describes them.
    """
    if (asked := request.heading("label")) in sheet.cells:
        return [asked]
    if "label" in request.named:
        return [tidy(part) for part in asked.split(",")] if "," in asked else []
    free = [h for h in sheet.cells if h not in (*request.headings(), *ROLES, *PATHS, "fold")]
    usual = [heading for heading in free if heading in LABELS]
    marked = [h for h in free if h not in (*usual, *_RARER_LABELS) and _is_flags(sheet.cells[h])]
    rows = set(zip(*(sheet.cells[heading] for heading in marked), strict=True))
    is_one_hot = len(marked) > 1 and all(sum(map(bool, map(_as_flag, row))) == 1 for row in rows)
    if usual:  # beside a `target`, one-hot columns may be the classes or `male` and `female`
        return usual if len(usual) == 1 and not is_one_hot else []
    rarer = [heading for heading in free if heading in _RARER_LABELS]
    if len(rarer) == 1 and len(marked) < 2 and not in_class_folders:
        return rarer
    if not is_one_hot:  # a column with a stray cell is taken too, so that the error names the cell
        marked = [h for h in free if h in marked or _is_mostly_flags(sheet.cells[h])]
    return marked if len(marked) > 1 else []


def one_hot(sheet: Sheet, headings: Sequence[str], neither: str = "") -> list[str]:
    """Returns the class marked 1 in each row. A row without a 1 gets any `neither`."""
    classes = [sheet.spelling.get(heading, heading) for heading in headings]
    columns = [sheet.column(heading) for heading in headings]
    known: dict[tuple[str, ...], str] = {}
    for row, cells in enumerate(zip(*columns, strict=True)):
        if cells in known:
            continue
        marks = list(map(_as_flag, cells))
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
    return next(iter(unit_headings(sheet, request)), None)


def unit_headings(sheet: Sheet, request: Request) -> list[str]:
    """Returns the column named as the unit, or else those for a patient or lesion, widest first."""
    if (asked := request.heading("unit")) in sheet.cells:
        return [asked]
    found = [
        (_UNITS.index(match[1]), not match[2], heading)
        for heading, values in sheet.cells.items()
        if (match := _UNIT.fullmatch(heading))
        and heading != request.heading("label")
        and any(values)
        and (match[2] or not _is_description(match[1], values))
    ]
    return [heading for *_, heading in sorted(found)]


def patients_in_paths(paths: Sequence[str]) -> list[str] | None:
    """Returns each path's folder such as `patient01`, if all have one and some differ."""
    found = list(itertools.takewhile(bool, map(PATIENT_FOLDER.search, paths)))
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
        elif (flag := _SPLIT_FLAG.fullmatch(heading)) and _is_flags(cells[heading]):
            on = SPLIT_NAMES[flag[1]]
            off = "test" if on == "train" else "train"
            cells["split"] = [on if _as_flag(cell) else off for cell in cells.pop(heading)]
        else:
            continue
        return [f"The column {heading} gives the split."]
    return []


def no_column(sheet: Sheet, role: str, heading: str) -> InputError:
    if role == "path" and len(sheet.cells) == 1:
        return InputError(
            f"{sheet.path} has no column '{heading}', but only {listing(sheet.cells)}. Give it "
            "headings such as path,label, with commas or tabs between the columns."
        )
    return InputError(
        f"{sheet.path} has no column '{heading}'; it has {listing(sheet.cells, 16)}. "
        f"Say which one holds the {role} with --column {role}=NAME."
    )


def _is_description(word: str, values: Sequence[str]) -> bool:
    """Whether a column describes and does not identify, as a `case` of 0 and 1 does."""
    if _is_flags(values) or {*map(tidy, values)} <= {"yes", "no", ""}:
        return True
    worded = not any(re.search(r"\d", value) or len(value) == 1 for value in set(values))
    return word in ("case", "study", "lesion") and worded and is_categorical(values, 1)


def _as_flag(cell: str) -> bool | None:
    value = number(cell)
    return _FLAGS.get(tidy(cell) if value is None else value)


def _is_flags(values: Sequence[str]) -> bool:
    return any(values) and all(_as_flag(value) is not None for value in set(values))


def _is_mostly_flags(values: Sequence[str]) -> bool:
    counts = Counter(values)
    return 2 * sum(n for cell, n in counts.items() if cell and _as_flag(cell) is not None) > len(
        values
    )


def is_categorical(values: Sequence[str], fewest: int = 2) -> bool:
    return fewest <= len(set(values) - {""}) <= _MOST_VALUES


def read_attribute(sheet: Sheet, asked: str) -> tuple[str, list[str]]:
    """Returns the name and values of an attribute such as `site`, or in bins `age:40:60`."""
    heading, *edges = [asked] if asked in sheet.cells else map(tidy, asked.split(":"))
    values = sheet.column(heading)
    if edges:
        return heading, _binned(sheet, heading, edges)
    numbers = sum(bool(_NUMBER.fullmatch(value)) for value in set(values))
    if numbers > _MOST_VALUES:
        raise InputError(
            f"{sheet.path}: '{heading}' holds {numbers:,} different numbers, too many for groups. "
            f"Give the edges of bins, as in --column attribute={heading}:40:60."
        )
    return heading, values


def _binned(sheet: Sheet, heading: str, written: list[str]) -> list[str]:
    edges = [edge for edge in map(number, written) if edge is not None]
    if len(edges) < len(written) or edges != sorted(set(edges)):
        raise InputError(
            f"--column attribute={heading}:{':'.join(written)} does not give bins. "
            f"Write rising numbers between colons, as in {heading}:40:60."
        )
    between = [f"{low}-{high}" for low, high in itertools.pairwise(written)]
    names = [f"<{written[0]}", *between, f">={written[-1]}"]
    binned = []
    for row, text in enumerate(sheet.cells[heading]):
        value = number(text)
        if value is None and any(map(str.isdigit, text)):
            raise sheet.error(
                row, f"{heading} is '{text}', which fits no bin. Write a number such as 42.5."
            )
        # A word such as NaN or unknown is a missing number.
        binned.append("" if value is None else names[bisect.bisect_right(edges, value)])
    return binned


def is_region(heading: str, cells: Sequence[str] = ()) -> bool:
    """Whether a column holds mask files or boxes. A `mask` of yes and no is an attribute."""
    few = is_categorical(cells)
    if heading == "box":
        return not few or any(len(re.findall(r"[\d.]+", cell)) > 1 for cell in cells)
    if heading == "mask" or heading.startswith("mask_"):
        return not few or any(re.search(r"[/\\]|\.[A-Za-z]", cell) for cell in cells)
    return _bare(heading) in _CORNERS


def mask_headings(sheet: Sheet, request: Request, free: Collection[str]) -> dict[str, str]:
    """Maps each region's name to its column, among the `free` ones that have no other role."""
    free = [heading for heading in free if is_region(heading, sheet.cells[heading])]
    found = {h.removeprefix("mask_"): h for h in free if h.startswith("mask_") and h != "mask_"}
    if "mask" in request.named:
        found["object"] = request.named["mask"]
    elif "mask" in free and found.setdefault("object", "mask") != "mask":
        raise InputError(
            f"{sheet.path} has both 'mask' and 'mask_object'. "
            "Say which one holds the object with --column mask=NAME."
        )
    return {name: found[name] for name in sorted(found, key=lambda name: name != "object")}


def box_headings(sheet: Sheet, request: Request, free: Collection[str]) -> list[str]:
    """Returns the one or four headings that hold the object's box, or none."""
    if (asked := request.named.get("box")) is not None:
        headings = [asked] if asked in sheet.cells else [tidy(h) for h in asked.split(",")]
        if len(headings) not in (1, 4):
            raise InputError(
                f"--column box={asked} names {len(headings)} columns. "
                "Name one, or four in the order x0,y0,x1,y1."
            )
        return headings
    written = {_bare(heading): heading for heading in free}
    absent = [corner for corner in _CORNERS if corner not in written]
    if not absent:
        return [written[corner] for corner in _CORNERS]
    if len(absent) == 1 and absent[0] not in map(_bare, sheet.cells):
        raise InputError(
            f"{sheet.path} has part of a box, without {listing(absent)}. "
            "Add that column, or name all four with --column box=X0,Y0,X1,Y1."
        )
    return ["box"] if "box" in free and is_region("box", sheet.cells["box"]) else []


def read_boxes(sheet: Sheet, headings: list[str]) -> NDArray[np.float64] | None:
    """Returns [N, 4] corners in pixels, NaN in a row without a box, or None if no row has one."""
    boxes = np.full((len(sheet.lines), 4), np.nan)
    for row, cells in enumerate(zip(*map(sheet.column, headings), strict=True)):
        if not any(cells):
            continue
        words = cells if len(cells) > 1 else re.split(r"[\s,;]+", cells[0].strip("[]() "))
        corners = [value for value in map(number, words) if value is not None]
        if not len(corners) == len(words) == 4:
            raise sheet.error(
                row,
                f"the box {listing(cells)} is not four numbers. "
                "Write x0 y0 x1 y1 in pixels, as in 10 20 110.5 90, or leave it empty.",
            )
        if corners[0] >= corners[2] or corners[1] >= corners[3]:
            raise sheet.error(
                row,
                f"the box {listing(cells)} is inverted or has no area. Give the top left corner "
                "and then the bottom right, not a width and height.",
            )
        boxes[row] = corners
    if np.isnan(boxes).all():
        return None
    if np.nanmax(boxes) <= 1:
        raise InputError(
            f"{sheet.path}: every box lies between 0 and 1, so they are not pixels. "
            "Multiply x by the image's width and y by its height."
        )
    return boxes


def _bare(heading: str) -> str:
    return re.sub("[ _-]", "", heading)


def spelling_key(value: str) -> str:
    plain = unicodedata.normalize("NFKC", value).casefold()
    plain = re.sub(r"(?<=[^\W\d])_(?=[^\W\d])|(?<=\d)[.,]0+\Z|(?<=\w)\.\Z", " ", plain)
    return re.sub(" +", " ", plain).strip()


def missing_words(values: Sequence[str], of_names: bool = False) -> set[str]:
    """Returns the values that mean "missing". Among numbers or names, `NA` and `-` do too."""
    found = set(values) - {""}
    words = {v for v in found if v.casefold() in _MISSING or v.casefold() in _MISSING_NUMBER}
    rest = found - words
    if of_names or (rest and all(number(value) is not None for value in rest)):
        return words
    return {word for word in words if word.casefold() in _MISSING}


def blank_missing(values: list[str], of_names: bool = False) -> list[str]:
    words = missing_words(values, of_names)
    return ["" if value in words else value for value in values] if words else values


def unify_spelling(name: str, values: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Returns each value in its commonest spelling, with a note of what changed.

    Letters such as `A` and `a`, and ImageNet's `Cardigan` and `cardigan`, stay apart if both are
    in real use.
    """
    counts, groups = Counter(values), defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], len(value), value.swapcase())):
        groups[spelling_key(value)].append(value)
    usual = {}
    for key, (first, *others) in groups.items():
        for other in others:
            in_use = counts[other] == counts[first] or counts[other] > max(
                _STRAY * counts[first], 1
            )
            by_case = other.casefold() == first.casefold()
            if not (by_case and in_use and (len(key) == 1 or len(groups) > _MANY)):
                usual[other] = first
    if not usual:
        return values, ()
    changes = [f"'{other}' is read as '{first}'" for other, first in usual.items()]
    more = f", and so on for {len(changes) - 3:,} more" if len(changes) > 3 else ""
    note = printable(f"In {name}, {', '.join(changes[:3])}{more}.")
    return [usual.get(value, value) for value in values], (note,)
