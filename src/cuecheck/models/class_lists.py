"""Reads a class list with `json`, `ast`, `yaml` or `csv`, and puts its names in output order."""

import ast
import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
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
_HEADING = re.compile(
    rf"{'|'.join(_NAME_HEADINGS)}|(class|label|category)?(index|idx|id|number|no)|output|"
)
_NUMBER = re.compile(r"\d{1,9}(\.0+)?", re.ASCII)
_NUMBERED = re.compile(r"(\d{1,9})(?:(\s*:\s+|\s*=\s*)|\s*:|[.)]?\s+)\s*(\S.*)")
_COMMENT = re.compile(r'^[ \t]*(#+ +\S|"?sep=.|```).*\n?', re.MULTILINE)
_LITERAL = re.compile(r"""\s*(\{|[\[(]\s*["'\[({\d])""")
_YAML = re.compile(r"\A\s*- |\A[^\W\d].*: \d+\n.+: \d+$|^\w+: *(\[|\n+( +\S+:| *-) )", re.MULTILINE)


def read_entries(path: Path, most: int) -> Any:
    """Returns the entries in output order, or a mapping between names and indices."""

    def limit(count: int, allowed: int) -> None:  # checked first, as parsing could fill memory
        if count > allowed:
            raise InputError(
                f"{path} is too large for a class list, which may have {most:,} classes. "
                "Give a file of class names alone."
            )

    limit(path.stat().st_size if path.is_file() else 0, _MOST_BYTES)
    text = re.sub("[\ufeff\u200b\x1a]", "", read_text(path)).replace("\xa0", " ")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, with one name a line.")
    limit(sum(map(text.count, f"\n{_SEPARATORS}")), 20 * most)
    text = _COMMENT.sub("", text).strip("\n")
    if path.suffix.lower() == ".json" or _LITERAL.match(text):
        try:
            return _unwrapped(json.loads(text), path)
        except (json.JSONDecodeError, RecursionError) as error:
            limit(text.count(","), 4 * most)  # Python's parser takes a kilobyte for each item
            try:
                content = ast.literal_eval(text.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                raise InputError(f"{path} is not valid JSON: {error}. Mend that line.") from error
            return _unwrapped(content, path)
    limit(len(re.findall(r"\w.*", text)), most + _TITLE_ROWS)
    try:
        if _YAML.search(text):  # the base loader builds only text, so a class `no` stays a word
            return _unwrapped(yaml.load(text, yaml.BaseLoader), path)
        lines = [_unquoted(line) for line in text.splitlines()]
        return _from_csv(text.splitlines(), path) or _from_lines(lines, path)
    except (yaml.YAMLError, csv.Error, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({brief(error)}). Mend that line.") from error


def _unwrapped(content: Any, path: Path) -> Any:
    """Finds the names in parsed JSON or YAML: under one of `KEYS`, or in a list of records."""
    if isinstance(content, Mapping):
        inner = {_bare(k): part for k, part in content.items() if isinstance(part, list | dict)}
        if key := next((key for key in map(_bare, KEYS) if key in inner), None):
            return _unwrapped(inner[key], path)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        fields = list(dict.fromkeys(field for row in content for field in row))
        rows = [[str(row.get(field, "")).strip() for field in fields] for row in content]
        return _from_table(fields, rows, path)
    return content


def _from_csv(lines: list[str], path: Path) -> list[Entry] | None:
    """Reads one row, or a table with headings or numbers. Names can have commas of their own."""
    for separator in _SEPARATORS:
        rows = [_cells(line, separator) for line in lines if _unquoted(line)]
        if len(rows) == 1 < len(rows[0]) and not all(map(_is_heading, rows[0])):
            return [[name] for name in rows[0] if name]
        for at, row in enumerate(rows[:-2][:_TITLE_ROWS]):
            named = len(row) > 1 and {*map(_bare, row)} & {*_NAME_HEADINGS}
            # Further down, `label, tag` may be a class with its synonym.
            sure = sum(map(_is_heading, row)) > 1 or min(map(len, rows[at:])) > len(rows[0]) == 1
            if named and (sure or at == 0) and not any(map(_NUMBER.fullmatch, row)):
                return _from_table(row, rows[at + 1 :], path)
        for column, rest in ((0, slice(1, None)), (-1, slice(-1))):
            numbered = [bool(row[1:] and row[0] and _NUMBER.fullmatch(row[column])) for row in rows]
            start = [*numbered, True].index(True)
            if start >= _TITLE_ROWS or sum(numbered) <= max((len(rows) - start) / 2, 1):
                continue
            # Above a count from one, a row may be the class that has lost its zero.
            if start and all(row[column] != "0" for row in rows):
                start -= not any(map(_is_heading, filter(None, rows[start - 1])))
            if not all(numbered[start:]):
                raise InputError(
                    f"{path} numbers its classes, but has the row "
                    f"{listing(rows[numbered.index(False, start)])}. Number it, or delete it."
                )
            return _ordered([(row[column], _entry(*row[rest])) for row in rows[start:]], path)
    return None


def _from_table(headings: list[str], rows: list[list[str]], path: Path) -> list[Entry]:
    """Takes the names from the column headed as such, and their order from one of numbers."""
    columns = {_bare(h): ["".join(r[at : at + 1]) for r in rows] for at, h in enumerate(headings)}
    numeric = [key for key, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))]
    named = sorted((key for key in _NAME_HEADINGS if key in columns), key=numeric.__contains__)
    if not named:
        raise InputError(f"{path} has no 'name' among {listing(columns)}. Call that field name.")
    indices = [key for key in columns if key and key != named[0] and _is_heading(key)]
    for key in {*indices} - {*numeric, *named}:
        if any(map(_NUMBER.fullmatch, columns[key])):
            odd = next(cell for cell in columns[key] if not _NUMBER.fullmatch(cell))
            raise InputError(f"{path} has '{odd}' under '{key}'. Give every class its number.")
    # The column without a heading is pandas' own count, which any other outranks.
    indices = [key for key in indices if key in numeric] or [""] * ("" in numeric)
    if len({tuple(np.argsort(np.array(columns[key], float))) for key in indices}) > 1:
        raise InputError(
            f"{path} orders its classes in two ways, by {listing(indices)}. "
            "Keep only the column that holds the model's outputs."
        )
    others = [cells for key, cells in columns.items() if key not in (*numeric, named[0])]
    cells = zip(columns[named[0]], *others, strict=True)
    entries = [[*filter(None, aliases), *_entry(name)] for name, *aliases in cells]
    return _ordered([*zip(columns[indices[0]], entries, strict=True)], path) if indices else entries


def _from_lines(lines: list[str], path: Path) -> list[Entry]:
    """Reads one name a line, or lines such as `0: cat`, `1. cat` and `0 cat`."""
    names = list(filter(None, lines))
    for place, name in enumerate(names[:-2][:_TITLE_ROWS]):
        if _bare(name) in _NAME_HEADINGS:
            at = lines.index(name)  # a title is passed over only if an empty line sets it off
            if place == 0 or (" " in names[0] and not lines[at - 1] and lines[at + 1]):
                names = names[place + 1 :]
                break
            if _bare(name).startswith(("class", "labeln")) or name.endswith(":"):
                raise InputError(
                    f"{path} has '{name}' below '{names[0]}', so it could be a class or a heading. "
                    "If it is a heading, delete the lines above it. Otherwise write the names as "
                    'JSON, as in ["cat", "class", "dog"].'
                )
    if len(found := [m for name in names if (m := _NUMBERED.fullmatch(name))]) == len(names):
        entries = [(m[1], [m[0], *_entry(_unquoted(m[3]))]) for m in found]
        # Without a colon the number may be part of the name, as in '2 euros', and moves no line.
        counting = {int(m[1]) - place for place, m in enumerate(found)} in ({0}, {1})
        if all(m[2] for m in found) or (counting and len({m[3] for m in found}) > len(found) / 2):
            return _ordered(entries, path)
    pairs = {name.rpartition(" ")[0].strip(): name for name in names}  # Places' `/a/airfield 0`
    if all(pairs) and {n.rpartition(" ")[2] for n in pairs.values()} == {
        *map(str, range(len(names)))
    }:
        return _ordered(
            [(line.rpartition(" ")[2], [line, name]) for name, line in pairs.items()], path
        )
    return [_entry(name) for name in names]


def _ordered(numbered: list[tuple[str, Entry]], path: Path) -> list[Entry]:
    """Sorts entries by their numbers, which must count from zero or one without a gap."""
    entries = {int(float(number)): entry for number, entry in numbered}
    due = range(first := min([*entries, 1]), first + len(numbered))
    if lacking := set(due) - set(entries):
        raise InputError(
            f"{path} is not a class list: of its {len(numbered):,} rows, none has the number "
            f"{min(lacking)}. Number each output once, from zero, or give only the names."
        )
    return [entries[number] for number in due]


def _entry(*cells: str) -> Entry:
    """Names a class by its first cell that is no code, as in `n01440764 tench, Tinca tinca`."""
    name = next((cell for cell in cells if not re.fullmatch(r"n?\d*", cell)), cells[0])
    aliases = [cell for cell in cells if cell and cell != name]
    if wnid := re.fullmatch(r"(n\d{8})[\s,;:|]+(.+)", name):
        aliases, name = [*aliases, wnid[1]], wnid[2]
    return [*aliases, *(name.split(", ") if ", " in name else []), name]


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.rstrip(f" {separator}")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _unquoted(line: str) -> str:
    """Strips a line of the quotes and empty cells that a spreadsheet adds."""
    line = re.sub(rf'^([\s{_SEPARATORS}]|""(?!"))+$', "", line).strip(_SEPARATORS + " ")
    quoted = len(line) > 2 and line[0] == line[-1] in "\"'"
    return line[1:-1].replace('""', '"').strip() if quoted else line


def _bare(heading: object) -> str:
    return re.sub(r"[\W_]", "", str(heading).casefold())


def _is_heading(cell: str) -> bool:
    return bool(_HEADING.fullmatch(_bare(cell)))
