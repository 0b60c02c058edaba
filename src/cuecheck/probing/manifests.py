"""Image sets as manifests with further columns, which read back the same from any folder."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, listing
from cuecheck.core.text import counted, escape_formula
from cuecheck.data.batch import OBJECT
from cuecheck.data.columns import is_region
from cuecheck.data.imageset import ATTRIBUTE, MASK, FileImages, ImageSet
from cuecheck.data.layouts import layout_of_folder, layout_of_table
from cuecheck.data.loading import request_of
from cuecheck.data.manifest import Manifest, read_manifest
from cuecheck.data.request import Request
from cuecheck.engine.run import Run
from cuecheck.probing.donors import by_name, checked, training_set

Columns = dict[str, list[str]]

UNLISTABLE = re.compile(r"[\n\r\\\ud800-\udfff]|^\s|\s$")  # in a path or a label


@dataclass(frozen=True)
class Listing:
    """The columns of a manifest to export. They have the usual headings, so need no --column."""

    columns: Columns
    listable: list[bool]

    def with_columns(self, added: Columns) -> bytes:
        """Returns the CSV file with more columns. An existing one of the same name is renamed."""
        columns = _joined(added, self.columns)
        order = [*(name for name in columns if name not in added), *added]
        rows = zip(*(columns[name] for name in order), strict=True)
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(map(escape_formula, order))
        writer.writerows(
            map(escape_formula, row) for row, fits in zip(rows, self.listable, strict=True) if fits
        )
        return text.getvalue().encode("utf-8", "backslashreplace")


Export = tuple[FileImages, Listing]


def exports_of(
    probe: str, asked: Path | None, data: ImageSet, run: Run, most_unasked: int
) -> tuple[dict[str, Export], list[str]]:
    """Finds the sets to write manifests for, the audited and the training images, with notes."""
    sets = {"audited": data}
    notes: list[str] = []
    mend = f"For the training images' {probe}, add --set {probe}.train=DATA."
    try:
        train = training_set(asked, data)
        if train is None or (len(train) > most_unasked and not asked):
            notes.append(mend)
        else:
            by_name(train, data)  # refuses a set that shares no class
            sets["train"], notes = checked(train.without_masks(), run)
            notes.append(f"The training images are those of {train.source}.")
    except InputError as error:
        if asked:
            raise
        notes.append(f"The training images get no {probe}: {error}")
    exports = {}
    for name, one in sets.items():
        if not isinstance(one, FileImages):
            notes.append(f"{one.source} is not a set of files, so it gets no manifest.")
            continue
        exports[name] = one, listing_of(one)
        if lost := exports[name][1].listable.count(False):
            notes.append(f"{name}.csv lacks {counted(lost, 'image')} that no CSV can name.")
    if list(data.class_order) != sorted(data.class_order):
        order = listing(data.class_order, 16)
        notes.append(f"A manifest has no class order, so give it with --classes: {order}.")
    return exports, notes


def listing_of(data: FileImages) -> Listing:
    table, root = data.table, data.root.resolve()

    def whole(files: Sequence[str]) -> list[str]:
        return [file and (root / file).as_posix() for file in files]

    ours = {
        "path": whole(table["path"].tolist()),
        "label": [data.class_names[label] for label in table["label"]],
    }
    if "box" in table:
        ours["box"] = [
            " ".join(map(repr, box.tolist())) if np.isfinite(box).all() else ""
            for box in table["box"]
        ]
    for column in (column for column in table if column.startswith(MASK)):
        if any(files := table[column].tolist()):
            name = column.removeprefix(MASK)
            ours["mask" if name == OBJECT else f"mask_{name}"] = whole(files)
    roles, others = _source_columns(data)
    attributes = {
        name: np.array([*values, ""], object)[table[ATTRIBUTE + name]].tolist()
        for name, values in data.attribute_values.items()
    }
    pairs = zip(ours["path"], ours["label"], strict=True)
    return Listing(
        _joined(_joined({**ours, **roles}, attributes), others),
        [not any(map(UNLISTABLE.search, pair)) for pair in pairs],
    )


def _joined(first: Columns, more: Mapping[str, list[str]]) -> Columns:
    """Adds columns, and prefixes `original_` to a heading that is taken by other values."""
    joined = dict(first)
    for heading, values in more.items():
        if joined.get(heading) != values:
            while heading in joined:
                heading = f"original_{heading}"
            joined[heading] = values
    return joined


def _source_columns(data: FileImages) -> tuple[Columns, Columns]:
    """Reads the unit and split from the source manifest, and then the columns left unused."""
    if data.origin is None:
        return {}, {}
    request = request_of(data.origin, lenient=True)
    if (manifest := _manifest(data, request)) is None:
        return {}, {}
    cells = manifest.sheet.cells
    request = request.within(cells)
    files = cells[request.heading("path")]
    row_of = {_key(file): row for row, file in enumerate(files)}
    rows = [row_of[_key(file)] for file in data.table["path"]]

    def column(heading: str) -> list[str]:
        return [cells[heading][row] for row in rows]

    roles = {
        r: column(request.heading(r)) for r in ("unit", "split") if request.heading(r) in cells
    }
    taken = {request.heading(role) for role in ("path", "label", *roles)}
    taken |= {request.named.get("mask", ""), *(["box"] if "box" in data.table else [])}
    taken |= {name for name in cells if name.startswith("mask") and is_region(name, cells[name])}
    return roles, {heading: column(heading) for heading in cells if heading not in taken}


def _manifest(data: FileImages, request: Request) -> Manifest | None:
    assert data.origin
    if (path := data.origin.path).is_dir():
        return layout_of_folder(path, request)
    return layout_of_table(path, request) or read_manifest(path, request)


def _key(file: str) -> str:
    return os.path.normpath(file.replace("\\", "/"))
