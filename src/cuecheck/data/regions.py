"""The columns of a manifest that say where things are: mask files and boxes."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, listing
from cuecheck.data.attributes import is_categorical
from cuecheck.data.request import Request
from cuecheck.data.tables import Sheet, number, tidy

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_region(heading: str, cells: Sequence[str] = ()) -> bool:
    """A `mask` of yes and no, or a `box` of A and B, is an attribute."""
    few = is_categorical(cells)
    if heading == "box":
        return not few or any(len(re.findall(r"[\d.]+", cell)) > 1 for cell in cells)
    if heading == "mask" or heading.startswith("mask_"):
        return not few or any(re.search(r"[/\\]|\.[A-Za-z]", cell) for cell in cells)
    return _bare(heading) in _CORNERS


def mask_headings(sheet: Sheet, request: Request, free: Collection[str]) -> dict[str, str]:
    """The heading of each region. Only `free` headings, which have no other role, count."""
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
    """One heading, four, or none."""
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
    """[N, 4] corners in pixels, NaN where a row has none; None if no row has one."""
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
