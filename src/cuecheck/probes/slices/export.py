"""An image set as a manifest that reads back the same from any folder."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cuecheck.core.cells import neutral
from cuecheck.data.batch import OBJECT
from cuecheck.data.columns import is_region
from cuecheck.data.imageset import ATTRIBUTE, MASK, FileImages
from cuecheck.data.layouts import layout_of_folder, layout_of_table
from cuecheck.data.loading import request_of
from cuecheck.data.manifest import Manifest, read_manifest
from cuecheck.data.request import Request

Columns = dict[str, list[str]]

_UNLISTABLE = re.compile(r"[\n\r\\\ud800-\udfff]|^\s|\s$")  # in a path or a label


@dataclass(frozen=True)
class Listing:
    """Each role is under its usual heading, so the file needs no --column."""

    columns: Columns
    listable: list[bool]

    def with_column(self, heading: str, values: Sequence[str]) -> bytes:
        """The CSV file. A column that had that heading gets another."""
        columns = _joined({heading: list(values)}, self.columns)
        order = [*(name for name in columns if name != heading), heading]
        rows = zip(*(columns[name] for name in order), strict=True)
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(map(neutral, order))
        writer.writerows(
            map(neutral, row) for row, fits in zip(rows, self.listable, strict=True) if fits
        )
        return text.getvalue().encode("utf-8", "backslashreplace")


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
        [not any(map(_UNLISTABLE.search, pair)) for pair in pairs],
    )


def _joined(first: Columns, more: Mapping[str, list[str]]) -> Columns:
    joined = dict(first)
    for heading, values in more.items():
        if joined.get(heading) != values:
            while heading in joined:
                heading = f"original_{heading}"
            joined[heading] = values
    return joined


def _source_columns(data: FileImages) -> tuple[Columns, Columns]:
    """The unit and the split, and then every column that the image set did not take in."""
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
