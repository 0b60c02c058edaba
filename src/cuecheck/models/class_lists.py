"""Class lists as people save them: lines, tables, JSON, or a printed Python list."""

import ast
import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import read_text

Entry = list[str]  # the names that one output answers to, with its own last

# Where a config file or a checkpoint keeps them.
KEYS = (
    *("id2label", "idx_to_class", "class_to_idx", "label2id", "class_indices"),
    *("class_names", "classes", "label_names", "labels", "categories", "names"),
)

_MOST_BYTES = 20_000_000
_MOST_CELLS_EACH = 20  # on average in the longest list; parsing more would fill memory
_TITLE_ROWS = 8
_SEPARATORS = "\t;|,"
_NAME_HEADINGS = (
    *("classname", "classnames", "labelname", "categoryname", "displayname", "name", "names"),
    *("class", "classes", "label", "labels", "category", "categories"),
)
_INDEX_HEADING = re.compile(r"(class|label|category)?(index|idx|id|number|no)|output|")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)


def read_entries(path: Path, most: int) -> Any:
    """Entries in output order, or a mapping between names and indices."""
    too_large = InputError(
        f"{path} is too large for a class list, which may have {most:,} classes. "
        "Give a file of class names alone."
    )
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise too_large
    text = read_text(path).translate(_INVISIBLE).replace("\xa0", " ")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, with one name a line.")
    if sum(map(text.count, f"\n{_SEPARATORS}")) > _MOST_CELLS_EACH * most:
        raise too_large
    structured = path.suffix.lower() == ".json"
    if structured or text.lstrip().startswith(("[", "{", "(")):
        try:
            return _unwrapped(_literal(text, most, too_large), path)
        except json.JSONDecodeError as error:
            if structured or text.lstrip().startswith(("{", '["', "['", "[\n")):
                raise InputError(f"{path} is not valid JSON: {error}. Mend that line.") from error
    lines = [line for line in text.splitlines() if line.strip(f' "{_SEPARATORS}') or _is_sign(line)]
    lines = [line for line in lines if not re.match(r'\s*(#+\s+\S|"?sep=.|```)', line)]
    if len(lines) > most + _TITLE_ROWS:
        raise too_large
    return _from_lines(lines, path)


def _is_sign(line: str) -> bool:
    """A class may be a comma, but only if it is quoted."""
    return re.fullmatch(f'"[{_SEPARATORS}]"', line.strip()) is not None


def _literal(text: str, most: int, too_large: InputError) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        if text.count(",") > 4 * most:  # Python's parser takes a kilobyte for each item
            raise too_large from error
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            where = getattr(error, "pos", 0)
            raise json.JSONDecodeError(getattr(error, "msg", "Too deep"), text, where) from None


def _unwrapped(content: Any, path: Path) -> Any:
    if isinstance(content, Mapping):
        inner = {
            _heading(key): part for key, part in content.items() if isinstance(part, list | dict)
        }
        if key := next((key for key in map(_heading, KEYS) if key in inner), None):
            return _unwrapped(inner[key], path)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        fields = list(dict.fromkeys(field for row in content for field in row))
        rows = [[str(row.get(field, "")).strip() for field in fields] for row in content]
        return _from_table([_heading(field) for field in fields], rows, path)
    return content


def _from_lines(lines: list[str], path: Path) -> list[Entry]:
    if len(lines) == 1:  # all on one line
        splits = (_cells(lines[0], separator) for separator in _SEPARATORS)
        names = next((row for row in splits if len(row) > 1), lines)
        headings = all(
            h in _NAME_HEADINGS or _INDEX_HEADING.fullmatch(h) for h in map(_heading, names)
        )
        return [] if headings else [[name] for name in names if name]
    for separator in _SEPARATORS:
        rows = [_cells(line, separator) for line in lines]
        if any(len(row) > 1 for row in rows) and (table := _as_table(rows, path)):
            return table
    names = [_whole(line) for line in lines]
    # What stands above a heading is a title.
    headed = [
        n for n, name in enumerate(names[:-2][:_TITLE_ROWS]) if _is_heading(name, first=n == 0)
    ]
    names = names[headed[-1] + 1 :] if headed else names
    if all(name.startswith(("- ", "* ")) for name in names):
        names = [_whole(name[2:]) for name in names]
    return _numbered(names, path) or [_with_synonyms(name) for name in names]


def _cells(line: str, separator: str) -> list[str]:
    try:
        (row,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    except csv.Error:  # too long to be a name
        return [line]
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _whole(line: str) -> str:
    """A line that is one cell, less the quotes and empty cells that a spreadsheet adds."""
    line = line.strip().strip(_SEPARATORS + " ")
    if len(line) > 2 and line[0] == line[-1] in "\"'":
        return line[1:-1].replace('""', '"').strip()
    return line


def _heading(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text).casefold())


def _is_heading(line: str, first: bool) -> bool:
    if line.endswith(":") and len(line) > 2:
        return True
    # Further down, a class may well be called 'label' or 'name'.
    heading = _heading(line)
    return heading in _NAME_HEADINGS and (first or heading.startswith(("class", "labeln")))


def _as_table(rows: list[list[str]], path: Path) -> list[Entry] | None:
    """None unless it has headings or a column of numbers, since names have commas too."""
    for place, row in enumerate(rows[:-2][:_TITLE_ROWS]):
        headings = [_heading(cell) for cell in row]
        if len(row) > 1 and set(headings) & set(_NAME_HEADINGS) and not _numbers(row):
            return _from_table(headings, rows[place + 1 :], path)
    for column in (0, -1):
        numbered = [len(row) > 1 and _numbers([row[column]]) and bool(row[0]) for row in rows]
        start = numbered.index(True) if True in numbered else len(rows)
        if start < _TITLE_ROWS and sum(numbered) > max((len(rows) - start) / 2, 1):
            if not all(numbered[start:]):
                odd = rows[numbered.index(False, start)]
                raise InputError(
                    f"{path} numbers its classes, but has the row {listing(odd)}. "
                    "Give every row a number and a name."
                )
            entries = [_entry(row[1:] if column == 0 else row[:-1]) for row in rows[start:]]
            return _ordered([row[column] for row in rows[start:]], entries, path)
    return None


def _numbers(cells: Sequence[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in cells)


def _entry(cells: list[str]) -> Entry:
    """Named by the first cell that is not a code."""
    name = next((cell for cell in cells if not re.fullmatch(r"n?\d*", cell)), cells[0])
    return [*(cell for cell in cells if cell and cell != name), *_with_synonyms(name)]


def _from_table(headings: list[str], rows: list[list[str]], path: Path) -> list[Entry]:
    columns = {
        heading: [row[place] if place < len(row) else "" for row in rows]
        for place, heading in enumerate(headings)
    }
    numeric = [key for key, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))]
    named = sorted((key for key in _NAME_HEADINGS if key in columns), key=numeric.__contains__)
    if not named:
        raise InputError(f"{path} has no 'name' among {listing(headings)}. Call that field name.")
    indices = [key for key in columns if _INDEX_HEADING.fullmatch(key) and key in numeric]
    indices = sorted(indices + [key for key in named[1:] if key in numeric], key=lambda k: not k)
    for key in columns.keys() - numeric:
        if key and _INDEX_HEADING.fullmatch(key) and _numbers(columns[key]):
            odd = next(cell for cell in columns[key] if not _NUMBER.fullmatch(cell))
            raise InputError(f"{path} has '{odd}' under '{key}'. Give every class its number.")
    others = [cells for key, cells in columns.items() if key not in (*numeric, named[0])]
    entries = [
        [*(cells[place] for cells in others if cells[place]), *_with_synonyms(name)]
        for place, name in enumerate(columns[named[0]])
    ]
    stated = {tuple(np.argsort(np.array(columns[key], float))) for key in indices if key}
    if len(stated) > 1:
        raise InputError(
            f"{path} orders its classes in two ways, by {listing(filter(None, indices))}. "
            "Keep only the column that holds the model's outputs."
        )
    return _ordered(columns[indices[0]], entries, path) if indices else entries


def _numbered(lines: list[str], path: Path) -> list[Entry] | None:
    """Lines such as `0: cat`, `1. cat` or `0 cat`."""
    found = [
        m for line in lines if (m := re.fullmatch(r"(\d{1,9})(\s*[:=]\s*|[.)]?\s+)(\S.*)", line))
    ]
    if not found or len(found) < len(lines):
        return None
    entries = [[m[0], *_with_synonyms(_whole(m[3]))] for m in found]
    numbers = [int(m[1]) for m in found]
    if all(re.fullmatch(r"\s*:\s+|\s*=\s*", m[2]) for m in found):
        return _ordered([m[1] for m in found], entries, path)
    # The number may be part of the name, as in '2 euros', so here it never moves a line.
    counting = numbers == list(range(numbers[0], numbers[0] + len(numbers))) and numbers[0] < 2
    return entries if counting and len({m[3] for m in found}) > len(found) / 2 else None


def _ordered(indices: list[str], entries: list[Entry], path: Path) -> list[Entry]:
    numbers = [int(float(index)) for index in indices]
    first = min(*numbers, 1)
    if lacking := sorted(set(range(first, first + len(numbers))) - set(numbers)):
        raise InputError(
            f"{path} is not a class list: of its {len(numbers):,} rows, none has the number "
            f"{lacking[0]}. Number each output once, from zero, or give only the names."
        )
    return [entry for _, entry in sorted(zip(numbers, entries, strict=True))]


def _with_synonyms(name: str) -> Entry:
    """ImageNet's own list has lines such as `n01440764 tench, Tinca tinca`."""
    wnid = re.fullmatch(r"(n\d{8})[\s,;:|]+(.+)", name)
    name = wnid[2] if wnid else name
    synonyms = name.split(", ") if ", " in name else []
    return [*([wnid[1]] if wnid else []), *synonyms, name]
