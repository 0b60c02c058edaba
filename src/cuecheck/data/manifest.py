"""A CSV or TSV file with a row for each image."""

import csv
import io
import itertools
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.core.files import read_text
from cuecheck.data.imageset import FileImages

ROLES = ("path", "label", "split", "unit", "mask", "attribute", "domain")
_SEPARATORS = (",", ";", "\t", "|")
_HEADER_WITHIN = 20  # rows, to pass over a title
_MOST_ATTRIBUTE_VALUES = 20

Row = tuple[int, list[str]]  # line number, cells


def read_manifest(
    path: Path, columns: Mapping[str, str] | None = None, split: str | None = None
) -> FileImages:
    """`columns` maps a role to a heading; for `attribute`, to headings joined by commas."""
    named = {role.casefold(): heading for role, heading in (columns or {}).items()}
    for role in named.keys() - set(ROLES):
        raise InputError(f"--column has no role '{role}'. {choices(role, ROLES)}")
    heading_of = {role: _tidy(named.get(role, role)) for role in ROLES if role != "attribute"}
    chosen = [_tidy(name) for name in named.get("attribute", "").split(",") if name.strip()]
    required = {role: heading_of[role] for role in ("path", "label", *named) if role in heading_of}

    lines, cells = _read_columns(path, required)
    for heading in chosen:
        if heading not in cells:
            raise InputError(f"{path} has no column '{heading}'. {choices(heading, cells)}")
    for role in ("path", "label"):
        if "" in (values := cells[heading_of[role]]):
            raise InputError(
                f"{path}, line {lines[values.index('')]}: the {role} is empty. "
                "Fill it in, or remove the row."
            )
    files = [posixpath.normpath(file.replace("\\", "/")) for file in cells[heading_of["path"]]]
    _refuse_repeats(path, files, lines)

    attributes = chosen or [
        heading
        for heading, values in cells.items()
        if (heading not in heading_of.values() or heading == heading_of["domain"])
        and not heading.startswith("mask_")
        and 2 <= len(set(values) - {""}) <= _MOST_ATTRIBUTE_VALUES
    ]
    kept = _rows_of_split(path, cells.get(heading_of["split"]), split) or range(len(files))

    def column(heading: str) -> list[str]:
        return [cells[heading][row] for row in kept]

    images = FileImages(
        source=path,
        root=path.parent,
        paths=[files[row] for row in kept],
        labels=column(heading_of["label"]),
        units=column(heading_of["unit"]) if heading_of["unit"] in cells else None,
        attributes={heading: column(heading) for heading in attributes},
    )
    if len(kept) < len(files):  # a mistyped split shows up here
        rest = Counter(map(_tidy, cells[heading_of["split"]]))
        del rest[_tidy(split or "")]
        counts = ", ".join(f"{count:,} in '{name}'" for name, count in rest.most_common(8))
        images.notes = (f"Split '{split}'. Rows left out: {counts}.",)
    return images


def _tidy(heading: str) -> str:
    return heading.strip().casefold()


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Check for a quote that is never closed."
        ) from error


def _find_header(path: Path, required: Mapping[str, str]) -> tuple[list[str], Iterator[Row]]:
    """The separator is the one that reveals the required headings."""
    text = read_text(path)
    wanted = set(required.values())
    best: list[str] = []
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for _, cells in itertools.islice(rows, _HEADER_WITHIN):
            header = [_tidy(cell) for cell in cells]
            if wanted <= set(header):
                return header, rows
            best = max(best, header, key=lambda found: (len(wanted & set(found)), len(found)))
    if not best:
        raise InputError(f"{path} is empty. It needs path and label columns, and a row an image.")
    role, heading = next((role, name) for role, name in required.items() if name not in best)
    raise InputError(
        f"{path} has no column '{heading}'; it has {listing(filter(None, best), 16)}. "
        f"Say which one holds the {role} with --column {role}=NAME."
    )


def _read_columns(
    path: Path, required: Mapping[str, str]
) -> tuple[list[int], dict[str, list[str]]]:
    header, rows = _find_header(path, required)
    for heading in header:
        if heading and header.count(heading) > 1:
            raise InputError(f"{path} has two columns named '{heading}'. Rename one.")
    lines: list[int] = []
    columns: dict[str, list[str]] = {heading: [] for heading in header if heading}
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} headings. "
                "Put quotes around a value that holds the separator."
            )
        if any(
            "\n" in cell for h, cell in zip(header, cells, strict=False) if h in required.values()
        ):
            raise InputError(
                f"{path}, line {line}: a value runs over several lines. "
                "Check for a quote that is never closed."
            )
        lines.append(line)
        for heading, cell in itertools.zip_longest(header, cells[: len(header)], fillvalue=""):
            if heading:
                columns[heading].append(cell)
    if not lines:
        raise InputError(f"{path} has headings but no rows. Add a row for each image.")
    return lines, columns


def _refuse_repeats(path: Path, files: list[str], lines: list[int]) -> None:
    first_line: dict[str, int] = {}
    for file, line in zip(files, lines, strict=True):
        if first_line.setdefault(file, line) != line:
            raise InputError(
                f"{path} lists {file} on lines {first_line[file]} and {line}. "
                "Keep one row for each image, with one label."
            )


def _rows_of_split(path: Path, splits: list[str] | None, split: str | None) -> list[int] | None:
    """None stands for every row."""
    if splits is None:
        if split is not None:
            raise InputError(
                f"{path} has no split column for --split {split}. "
                "Name it with --column split=NAME, or leave --split out."
            )
        return None
    known = sorted({_tidy(value) for value in splits})
    if split is None and len(known) > 1:
        # Mixing in training images would flatter every number.
        raise InputError(
            f"{path} holds the splits {listing(known)}. "
            "Choose one with --split NAME, or use every row with --split all."
        )
    if split is None or (_tidy(split) == "all" and "all" not in known):
        return None
    if _tidy(split) not in known:
        raise InputError(f"{path} has no rows in the split '{split}'. {choices(split, known)}")
    return [row for row, value in enumerate(splits) if _tidy(value) == _tidy(split)]
