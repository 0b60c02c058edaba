"""Class lists as people save them: lines, tables, JSON, YAML, or a printed Python list."""

import ast
import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from cuecheck.core.errors import InputError, brief, listing
from cuecheck.core.files import read_text

Entry = list[str]  # the names that one output answers to, with its own last

# Where a config file or a checkpoint keeps them.
KEYS = (
    *("id2label", "idx_to_class", "class_to_idx", "label2id", "class_indices"),
    *("class_names", "classes", "label_names", "labels", "categories", "names"),
)

_MOST_BYTES = 20_000_000
_TITLE_ROWS = 8
_SEPARATORS = "\t;|,"
_NAME_HEADINGS = (
    *("classname", "classnames", "labelname", "categoryname", "displayname", "name", "names"),
    *("class", "classes", "label", "labels", "category", "categories"),
)
_INDEX_HEADING = re.compile(r"(class|label|category)?(index|idx|id|number|no)|output|")
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)
_COMMENT = re.compile(r'^[ \t]*(#+ +\S|"?sep=.|```).*\n?', re.MULTILINE)
_YAML = re.compile(r"\A\s*- |^\w+: *(\[|\n+( +\S+:| *-) )", re.MULTILINE)


def read_entries(path: Path, most: int) -> Any:
    """Entries in output order, or a mapping between names and indices."""
    too_large = InputError(
        f"{path} is too large for a class list, which may have {most:,} classes. "
        "Give a file of class names alone."
    )
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise too_large
    text = re.sub("[\ufeff\u200b\x1a]", "", read_text(path)).replace("\xa0", " ")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, with one name a line.")
    if sum(map(text.count, f"\n{_SEPARATORS}")) > 20 * most:  # parsing more would fill memory
        raise too_large
    text = _COMMENT.sub("", text).strip("\n")
    if path.suffix.lower() == ".json" or re.match(r"""\s*(\{|[\[(]\s*["'\[({\d])""", text):
        try:
            return _unwrapped(json.loads(text), path)
        except (json.JSONDecodeError, RecursionError) as error:
            if text.count(",") > 4 * most:  # Python's parser takes a kilobyte for each item
                raise too_large from error
            try:
                content = ast.literal_eval(text.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                raise InputError(f"{path} is not valid JSON: {error}. Mend that line.") from error
            return _unwrapped(content, path)
    if len(re.findall(r"\w.*", text)) > most + _TITLE_ROWS:
        raise too_large
    try:
        if _YAML.search(text):  # the base loader builds only text, so a class `no` stays a word
            return _unwrapped(yaml.load(text, yaml.BaseLoader), path)
        return _from_text(text.splitlines(), path)
    except (yaml.YAMLError, csv.Error, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({brief(error)}). Mend that line.") from error


def _unwrapped(content: Any, path: Path) -> Any:
    if isinstance(content, Mapping):
        inner = {_heading(k): part for k, part in content.items() if isinstance(part, list | dict)}
        if key := next((key for key in map(_heading, KEYS) if key in inner), None):
            return _unwrapped(inner[key], path)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        fields = list(dict.fromkeys(field for row in content for field in row))
        rows = [[str(row.get(field, "")).strip() for field in fields] for row in content]
        return _from_table([_heading(field) for field in fields], rows, path)
    return content


def _from_text(every_line: list[str], path: Path) -> list[Entry]:
    lines = [line for line in every_line if _whole(line)]
    for separator in _SEPARATORS:
        rows = [_cells(line, separator) for line in lines]
        if len(rows) == 1 < len(rows[0]):  # all on one line
            return [] if all(map(_is_heading, rows[0])) else [[name] for name in rows[0] if name]
        if table := _as_table(rows, path):
            return table
    names = _below_heading([_whole(line) for line in every_line], path)
    return _numbered(names, path) or [_with_synonyms(name) for name in names]


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.rstrip(f" {separator}")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _whole(line: str) -> str:
    """A line that is one cell, less the quotes and empty cells that a spreadsheet adds."""
    line = re.sub(rf'^([\s{_SEPARATORS}]|""(?!"))+$', "", line).strip(_SEPARATORS + " ")
    quoted = len(line) > 2 and line[0] == line[-1] in "\"'"
    return line[1:-1].replace('""', '"').strip() if quoted else line


def _heading(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text).casefold())


def _is_heading(cell: str) -> bool:
    return _heading(cell) in _NAME_HEADINGS or bool(_INDEX_HEADING.fullmatch(_heading(cell)))


def _below_heading(lines: list[str], path: Path) -> list[str]:
    """The names of a single column. A title is passed over only if an empty line sets it off."""
    names = list(filter(None, lines))
    for place, name in enumerate(names[:-2][:_TITLE_ROWS]):
        if _heading(name) in _NAME_HEADINGS:
            at = lines.index(name)
            titled = " " in names[0] and not lines[at - 1] and lines[at + 1]
            if place == 0 or titled:
                return names[place + 1 :]
            if _heading(name).startswith(("class", "labeln")) or name.endswith(":"):
                raise InputError(
                    f"{path} has '{name}' below '{names[0]}', so it could be a class or a heading. "
                    "If it is a heading, delete the lines above it. Otherwise write the names as "
                    'JSON, as in ["cat", "class", "dog"].'
                )
    return names


def _as_table(rows: list[list[str]], path: Path) -> list[Entry] | None:
    """None unless it has headings or a column of numbers, since names have commas too."""
    for place, row in enumerate(rows[:-2][:_TITLE_ROWS]):
        headings = [_heading(cell) for cell in row]
        named = len(row) > 1 and {*headings} & {*_NAME_HEADINGS}
        # Further down, `label, tag` may be a class with its synonym.
        sure = sum(map(_is_heading, row)) > 1 or min(map(len, rows[place:])) > len(rows[0]) == 1
        if named and (sure or place == 0) and not any(map(_NUMBER.fullmatch, row)):
            return _from_table(headings, rows[place + 1 :], path)
    for column in (0, -1):
        numbered = [
            len(row) > 1 and bool(row[0] and _NUMBER.fullmatch(row[column])) for row in rows
        ]
        start = [*numbered, True].index(True)
        if start < _TITLE_ROWS and sum(numbered) > max((len(rows) - start) / 2, 1):
            # Above a count from one, a lone name may be the class that has lost its zero.
            if start and len(rows[start - 1]) == 1 and all(row[column] != "0" for row in rows):
                start -= 1
            if not all(numbered[start:]):
                raise InputError(
                    f"{path} numbers its classes, but has the row "
                    f"{listing(rows[numbered.index(False, start)])}. "
                    "Give every row a number and a name."
                )
            entries = [_entry(row[1:] if column == 0 else row[:-1]) for row in rows[start:]]
            return _ordered([row[column] for row in rows[start:]], entries, path)
    return None


def _entry(cells: list[str]) -> Entry:
    """Named by the first cell that is not a code."""
    name = next((cell for cell in cells if not re.fullmatch(r"n?\d*", cell)), cells[0])
    return [*(cell for cell in cells if cell and cell != name), *_with_synonyms(name)]


def _from_table(headings: list[str], rows: list[list[str]], path: Path) -> list[Entry]:
    columns = {key: ["".join(row[at : at + 1]) for row in rows] for at, key in enumerate(headings)}
    numeric = [key for key, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))]
    named = sorted((key for key in _NAME_HEADINGS if key in columns), key=numeric.__contains__)
    if not named:
        raise InputError(f"{path} has no 'name' among {listing(headings)}. Call that field name.")
    indices = [key for key in columns if key and key != named[0] and _is_heading(key)]
    for key in {*indices} - {*numeric, *named}:
        if any(map(_NUMBER.fullmatch, columns[key])):
            odd = next(cell for cell in columns[key] if not _NUMBER.fullmatch(cell))
            raise InputError(f"{path} has '{odd}' under '{key}'. Give every class its number.")
    # The column without a heading is pandas' own count, which any other outranks.
    indices = [key for key in indices if key in numeric] or [""] * ("" in numeric)
    if len({tuple(_order(columns[key])) for key in indices}) > 1:
        raise InputError(
            f"{path} orders its classes in two ways, by {listing(indices)}. "
            "Keep only the column that holds the model's outputs."
        )
    others = [cells for key, cells in columns.items() if key not in (*numeric, named[0])]
    entries = [
        [*(cells[place] for cells in others if cells[place]), *_with_synonyms(name)]
        for place, name in enumerate(columns[named[0]])
    ]
    return _ordered(columns[indices[0]], entries, path) if indices else entries


def _numbered(lines: list[str], path: Path) -> list[Entry] | None:
    """Lines such as `0: cat`, `1. cat` or `0 cat`."""
    pattern = re.compile(r"(\d{1,9})(\s*[:=]\s*|[.)]?\s+)(\S.*)")
    found = [match for line in lines if (match := pattern.fullmatch(line))]
    if not found or len(found) < len(lines):
        return None
    entries = [[m[0], *_with_synonyms(_whole(m[3]))] for m in found]
    if all(re.fullmatch(r"\s*:\s+|\s*=\s*", m[2]) for m in found):
        return _ordered([m[1] for m in found], entries, path)
    # The number may be part of the name, as in '2 euros', so here it never moves a line.
    counting = {int(m[1]) - place for place, m in enumerate(found)} in ({0}, {1})
    return entries if counting and len({m[3] for m in found}) > len(found) / 2 else None


def _order(indices: list[str]) -> list[int]:
    return sorted(range(len(indices)), key=lambda row: float(indices[row]))


def _ordered(indices: list[str], entries: list[Entry], path: Path) -> list[Entry]:
    numbers = [int(float(index)) for index in indices]
    first = min([*numbers, 1])
    if lacking := set(range(first, first + len(numbers))) - set(numbers):
        raise InputError(
            f"{path} is not a class list: of its {len(numbers):,} rows, none has the number "
            f"{min(lacking)}. Number each output once, from zero, or give only the names."
        )
    return [entries[row] for row in _order(indices)]


def _with_synonyms(name: str) -> Entry:
    """ImageNet's own list has lines such as `n01440764 tench, Tinca tinca`."""
    wnid = re.fullmatch(r"(n\d{8})[\s,;:|]+(.+)", name)
    name = wnid[2] if wnid else name
    synonyms = name.split(", ") if ", " in name else []
    return [*([wnid[1]] if wnid else []), *synonyms, name]
