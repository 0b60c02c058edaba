"""CelebA: forty attributes of -1 and 1, with splits and identities in files of their own."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data.layouts.common import SPLIT_CODES, above, look_in
from cuecheck.data.manifest import Manifest
from cuecheck.data.request import Request, split_role
from cuecheck.data.tables import Row, Sheet, is_table, lines_of, peek, read_sheet, sheet_of

_ID = "image_id"
_TRAINING = 162_770  # images, so a longer table holds those of several splits
_IMAGES = "img_align_celeba"
HEADINGS = frozenset({_ID, "5_o_clock_shadow", "blond_hair"})


def recognises(path: Path, headings: set[str]) -> bool:
    # The text file's headings are parted by spaces, so they come as one.
    words = {word for heading in headings for word in heading.split()}
    return _stem(path) == "list_attr_celeba" or words >= HEADINGS - {_ID}


def read(path: Path, request: Request) -> Manifest:
    # All forty columns of 202,599 rows would take several hundred megabytes.
    sheet = _read_attributes(path, {_ID, *request.headings()})
    cells, names = sheet.cells, sheet.filled(_ID, "image's name")
    request = request.within(cells)
    if "label" not in request.named:
        known = [name for heading, name in sheet.spelling.items() if heading != _ID]
        raise InputError(
            f"{path} is CelebA's table, in which any attribute can be the label. "
            f"Choose one with --column label=NAME, from {listing(known, 40)}."
        )
    orders = {}
    roles = {heading for role, heading in request.named.items() if role != "label"}
    for heading in cells.keys() - {_ID, *roles}:
        no, yes = orders[heading] = (f"not {sheet.spelling[heading]}", sheet.spelling[heading])
        cells[heading] = sheet.decoded(heading, {-1: no, 1: yes, 0: no}, optional=True)
    cells.setdefault("path", names)

    notes = ["Read as CelebA: -1 means that an attribute is absent."]
    folders = _folders(path)
    if partition := _find(folders, "list_eval_partition"):
        cells["split"] = _joined(sheet, partition, "partition", SPLIT_CODES)
        notes.append(f"Splits 0, 1 and 2 of {partition.name} are train, val and test.")
    elif "split" not in request.named and not (request.lenient or request.pooled):
        if request.split is None and len(names) > _TRAINING and not request.domains:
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
    if identities := _find(folders, "identity_celeba"):
        cells["unit"] = _joined(sheet, identities, "identity")
        notes.append(f"Each person in {identities.name} is a unit.")
    if not request.attributes:
        notes.append("No attribute was chosen; add one as in --column attribute=Male.")
    root = _image_folder([request.root] if request.root else folders, names[0])
    return Manifest(sheet, root, (), orders, SPLIT_CODES, (*notes,))


def _stem(path: Path) -> str:
    return path.name.casefold().partition(".")[0]


def _read_attributes(path: Path, only: set[str]) -> Sheet:
    if _ID in peek(path, {_ID}):
        return read_sheet(path, {_ID}, only)
    rows = _spaced_rows(path)
    line, header = next(rows, (0, []))
    if len(header) == 1 and header[0].isdigit():  # the count, which subsets seldom keep true
        line, header = next(rows, (0, []))
    if not header or "." in header[0] or any("," in word or ";" in word for word in header):
        raise InputError(
            f"{path} does not start with the names of CelebA's attributes. "
            f"Restore its headings; in a CSV file the first is {_ID}."
        )
    header = header if header[0].casefold() == _ID else [_ID, *header]
    return sheet_of(path, header, partial(_of_width, path, len(header), line), only)


def _spaced_rows(path: Path) -> Iterator[Row]:
    lines = enumerate(lines_of(path), 1)
    return ((number, words) for number, line in lines if (words := line.split()))


def _of_width(path: Path, width: int, below: int = 0) -> Iterator[Row]:
    """Between spaces, one missing value would shift all that follow it."""
    for line, words in (row for row in _spaced_rows(path) if row[0] > below):
        if len(words) != width:
            raise InputError(
                f"{path}, line {line}: {len(words)} values where {width} are due. "
                "Mend that line, or fetch the file again."
            )
        yield line, words


def _joined(
    sheet: Sheet, path: Path, heading: str, codes: Mapping[int, str] | None = None
) -> list[str]:
    if _ID in peek(path, {_ID}):
        other = read_sheet(path, {_ID})
        if len(rest := [name for name in other.cells if name != _ID]) == 1:
            heading = rest[0]
    else:
        other = sheet_of(path, [_ID, heading], partial(_of_width, path, 2), None)
    values = other.column(heading) if codes is None else other.decoded(heading, codes)
    rows = other.rows_by(other.cells[_ID])
    for name in sheet.cells[_ID]:
        if name not in rows:
            raise InputError(
                f"{path} has no line for {name}, which {sheet.path.name} lists. "
                "Take both files from the same copy of CelebA."
            )
    return [values[rows[name]] for name in sheet.cells[_ID]]


def _folders(table: Path) -> list[Path]:
    """The table's folder, and those of the official download: Anno, Eval and Img."""
    home = table.parent
    top = above(home) if home.resolve().name.casefold() == "anno" else home
    parts = [f for f in look_in(top)[0] if f.name.casefold() in ("anno", "eval", "img")]
    return list(dict.fromkeys([home, top, *parts]))


def _find(folders: list[Path], stem: str) -> Path | None:
    files = itertools.chain.from_iterable(look_in(folder)[1] for folder in folders)
    return next((file for file in files if _stem(file) == stem and is_table(file)), None)


def _image_folder(folders: list[Path], name: str) -> Path:
    """Kaggle's copy nests the folder twice. A table without its images can still be counted."""
    places = [f / inner for f in folders for inner in (f"{_IMAGES}/{_IMAGES}", _IMAGES)]
    holding = (place for place in (*places, *folders) if (place / name).is_file())
    return next(itertools.chain(holding, filter(Path.is_dir, places)), folders[0] / _IMAGES)
