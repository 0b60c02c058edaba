"""Checking masks before they are used, and accounting for the images that have none."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError, listing
from cuecheck.core.files import Arrays, printable
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table, joined
from cuecheck.core.text import FILES, counted
from cuecheck.data.batch import OBJECT
from cuecheck.data.checking import file_stamp
from cuecheck.data.datasets import DatasetImages
from cuecheck.data.image_files import UnreadableError
from cuecheck.data.imageset import MASK, FileImages, ImageSet
from cuecheck.data.masks import MaskArray
from cuecheck.data.splitting import chunks
from cuecheck.engine import loading
from cuecheck.engine.cache import code_fingerprint
from cuecheck.engine.run import Run

_BLOCK = 128
_TOO_MANY = 0.2  # of the images, left out
_FULL = 0.99  # an object that covers more leaves no background


@dataclass(frozen=True)
class Masked:
    """The images whose masks can be used, carrying them."""

    data: ImageSet
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # why finding nothing would prove nothing


def regions_of(data: ImageSet) -> list[str]:
    """The names of the data's masks, other than the object's."""
    return [name for name in data.mask_names if name != OBJECT]


def masks_fingerprint(data: ImageSet) -> str:
    """A fingerprint of the mask files and boxes as they are given, without decoding any."""
    if isinstance(data, DatasetImages):  # each image's digest covers its masks
        return fingerprint(data.mask_names, data.mask_values)
    if not isinstance(data, FileImages):
        return fingerprint(data.mask_names)
    named = {name: data.table[name].tolist() for name in data.table if name.startswith(MASK)}
    contents = hashlib.sha256()
    for file in sorted({file for files in named.values() for file in files if file}):
        with suppress(OSError):  # a probe or remedy that needs it will say so
            contents.update((data.root / file).read_bytes())
    return fingerprint(named, contents.hexdigest(), data.table.get("box"), data.mask_values)


def with_masks(
    data: ImageSet, name: str, spec: InputSpec, run: Run, optional: bool = False
) -> Masked:
    """Checks the masks called `name`, and returns the images that can be used, carrying them.

    An image with no object mask is left out, unless that is `optional`. One with no mask for
    another region does not have that region.
    """
    blocks = [data.select(rows) for rows in chunks(np.arange(len(data)), _BLOCK)]
    found = joined(
        list(loading.in_order(lambda b: _survey(b, name, spec, run), blocks, ahead=True))
    )
    bad = np.flatnonzero(found["problem"] != "")
    if len(bad) and not run.skip_unreadable:
        assert isinstance(data, FileImages)
        more = f" Nor can {counted(len(bad) - 1, 'other mask')}." if len(bad) > 1 else ""
        raise InputError(
            f"{data.mask_file(data.table, bad[0], name)} cannot be used as a mask: "
            f"{found['problem'][bad[0]]}.{more} Mend it, leave its cell in the manifest empty, "
            "or add --skip-unreadable."
        )
    carrying = data.with_mask(name, found["digest"])
    return usable(carrying, name, found["coverage"], found["problem"] != "", optional)


def usable(
    data: ImageSet,
    name: str,
    coverage: NDArray[Any],
    unreadable: MaskArray | None = None,
    optional: bool = False,
) -> Masked:
    """Leaves out the images whose mask cannot be used, and says which and why.

    `coverage` is the share of each image that its mask marks, or NaN where it has none.
    """
    unreadable = np.zeros(len(data), dtype=bool) if unreadable is None else unreadable
    missing, faults = np.isnan(coverage) & ~unreadable, {"unreadable": unreadable}
    if name == OBJECT and not optional:
        faults |= {"missing": missing, "empty": coverage == 0, "the whole image": coverage > _FULL}
    notes = [
        _note(f"Left out {{}} whose {name} mask is {fault}.", data.table, rows)
        for fault, rows in faults.items()
        if rows.any()
    ]
    kept = ~np.any(list(faults.values()), 0)
    if not (kept & (optional | (coverage > 0))).any():
        cause = " ".join(note.partition(FILES)[0] for note in notes) or "All are empty or missing."
        raise UnmetNeedError(
            f"{data.source} has no usable {name} mask. {cause} Check the masks, and --mask-values."
        )
    doubts = []
    if name != OBJECT and not optional:
        if (absent := missing | (coverage == 0)).any():
            text = f"The {name} mask is empty or missing in {{}}, taken to mean that there is none."
            notes.append(_note(text, data.table, absent))
        if missing.any():
            doubts.append(
                f"No {name} mask is given for {counted(int(missing.sum()), 'image')}, and a region "
                "that is not marked is not swapped. Give an empty mask where there is none."
            )
    lost = np.setdiff1d(data.table["label"], data.table["label"][kept])
    if len(lost) or 1 - kept.mean() > _TOO_MANY:
        classes = f", and all of {listing(data.class_names[label] for label in lost)}"
        doubts.append(
            f"For want of {name} masks, {1 - kept.mean():.0%} of the images are left out"
            f"{classes if len(lost) else ''}. Nothing is known of those."
        )
    return Masked(data.select(kept), tuple(notes), tuple(doubts))


def with_centres(data: ImageSet, share: float) -> ImageSet:
    """Gives every image a central box, `share` of each side, as a proxy for its object mask."""

    def maker(rows: Table, spec: InputSpec) -> Tensor:
        masks = torch.zeros(rows.row_count, 1, *spec.shape, dtype=torch.bool)
        top, left = (max(round(side * (1 - share) / 2), 1) for side in spec.shape)
        masks[..., top:-top, left:-left] = True
        return masks

    return data.with_mask(OBJECT, np.full(len(data), f"centre {share}"), maker)


def _note(text: str, table: Table, rows: MaskArray) -> str:
    files = f"{FILES}{listing(map(printable, table['path'][rows]), 3)}." if "path" in table else ""
    return text.replace("{}", counted(int(rows.sum()), "image")) + files


def _survey(data: ImageSet, name: str, spec: InputSpec, run: Run) -> Arrays:
    """Reads each image's mask, and returns its coverage, its digest and any problem."""
    if not isinstance(data, FileImages):
        masks = data.masks(range(len(data)), spec, name).numpy()
        return _columns([(float(mask.mean()), fingerprint(mask), "") for mask in masks])
    table = data.table
    files = [file_stamp(data.root / file) for file in table[MASK + name] if file]
    framing = spec.framing()
    given = table["digest"], table[MASK + name].tolist(), table.get("box"), data.mask_values
    key = fingerprint(
        "masks", code_fingerprint(), name, framing, files, given, data.decoder.options()
    )
    if (known := run.cache.get(key)) is not None:
        return known
    rows = []
    for row in range(len(data)):
        try:
            mask = data.mask_of(table, row, spec, name)
            rows.append((np.nan if mask is None else float(mask.mean()), fingerprint(mask), ""))
        except UnreadableError as error:
            rows.append((np.nan, "", printable(str(error))))
    run.cache.put(key, found := _columns(rows))
    return found


def _columns(rows: list[tuple[float, str, str]]) -> Arrays:
    names = "coverage", "digest", "problem"
    return {
        name: np.array(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)
    }
