"""Waterbirds: `metadata.csv`, with codes for the bird, the place and the split."""

from pathlib import Path

from cuecheck.data.attributes import is_categorical
from cuecheck.data.layouts.common import SPLIT_CODES
from cuecheck.data.manifest import Manifest
from cuecheck.data.regions import is_region
from cuecheck.data.request import Request
from cuecheck.data.tables import read_sheet

HEADINGS = frozenset({"img_filename", "y", "split", "place"})
_BIRDS = ("landbird", "waterbird")
_PLACES = ("land", "water")


def recognises(headings: set[str]) -> bool:
    return headings >= HEADINGS


def read(path: Path, request: Request) -> Manifest:
    sheet = read_sheet(path, HEADINGS)
    cells = sheet.cells
    added = [
        heading
        for heading, values in cells.items()
        if heading not in (*HEADINGS, "img_id", "place_filename", "path", "label")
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
