"""UrbanCars: `bg-R_co_occur_obj-R/SPLIT/obj-A_bg-B_co_occur_obj-C/000.jpg`."""

import re
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.data.layouts.common import look_in
from cuecheck.data.listing import contents
from cuecheck.data.manifest import Manifest
from cuecheck.data.request import SPLIT_NAMES, Request, split_role
from cuecheck.data.tables import Sheet

_ORDER = ("urban", "country")
_RATIO = re.compile(r"bg-[\d.]+_co_occur_obj-[\d.]+")
_GROUP = re.compile("obj-{0}_bg-{0}_co_occur_obj-{0}".format("(urban|country)"))
_LABELS = ("label", "background", "co_object")
_MASKS = {"mask": "_mask.png", "mask_co_object": "_co_occur_obj_mask.png"}


def root_above(folder: Path) -> Path | None:
    """The data set's root, from a folder within it."""
    folder = folder.resolve()
    return next((f.parent for f in (folder, *folder.parents[:2]) if _RATIO.fullmatch(f.name)), None)


def read(folder: Path, request: Request) -> Manifest | None:
    groups = _groups(folder.resolve())
    if not groups:
        return None
    # One root wherever the user starts, so that an image keeps its id.
    root = root_above(folder) or folder.resolve()
    cells: dict[str, list[str]] = {name: [] for name in ("path", "split", *_LABELS, *_MASKS)}
    for group, labels in groups.items():
        files = contents(group)[1]
        names, prefix = {file.name for file in files}, group.relative_to(root)
        for image in files:
            if image.suffix.lower() in (".jpg", ".jpeg"):
                row = {"path": (prefix / image.name).as_posix(), "split": group.parent.name}
                for heading, ending in _MASKS.items():
                    mask = image.stem + ending
                    row[heading] = (prefix / mask).as_posix() if mask in names else ""
                for heading, value in (*row.items(), *zip(_LABELS, labels, strict=True)):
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
    return Manifest(sheet, root, _LABELS[1:], dict.fromkeys(_LABELS, _ORDER), notes=(note,))


def _groups(folder: Path, depth: int = 4) -> dict[Path, tuple[str, ...]]:
    """The folders of images, each with its three labels."""
    if match := _GROUP.fullmatch(folder.name):
        return {folder: match.groups()}
    inner = look_in(folder)[0] if depth else []
    if len(inner) > 1 and not _RATIO.fullmatch(folder.name):  # a lone folder may be a wrapper
        inner = [
            f
            for f in inner
            if _RATIO.fullmatch(f.name) or _GROUP.fullmatch(f.name) or f.name.lower() in SPLIT_NAMES
        ]
    return {group: labels for f in inner for group, labels in _groups(f, depth - 1).items()}


def _refuse_mixed_ratios(folder: Path, groups: list[Path], split: str | None) -> None:
    if split is None:
        return
    homes = {g.parent.parent.name for g in groups if split_role(g.parent.name) == split_role(split)}
    if len(homes) > 1:
        raise InputError(
            f"{folder} has the split '{split}' in {listing(sorted(homes))}. "
            "Name one of those folders."
        )
