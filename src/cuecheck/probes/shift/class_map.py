"""Which of the model's classes each look-alike class stands for."""

import csv
import io
import json
import re
from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import read_text


def read_class_map(path: Path) -> dict[str, str]:
    """JSON {label: class}, or a line `label,class` for each."""
    text = read_text(path)
    mend = "Write a line such as 'fighter jet,airliner' for each class."
    try:
        if text.lstrip().startswith(("{", "[")):
            rows = [[str(cell) for cell in pair] for pair in dict(json.loads(text)).items()]
        else:
            separator = max(
                "\t;,", key=lambda mark: sum(mark in line for line in text.splitlines())
            )
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            rows = _named_columns([[" ".join(cell.split()) for cell in row] for row in reader])
    except (ValueError, TypeError, csv.Error) as error:
        raise InputError(f"{path} is not a class map ({error}). {mend}") from error
    while rows and (len(rows[0]) == 1 or _is_heading(rows[0])):  # a title, a header
        del rows[0]
    mapping: dict[str, str] = {}
    for row in rows:
        if len(row) != 2 or mapping.setdefault(row[0], row[1]) != row[1]:
            raise InputError(f"{path}: {listing(row)} does not give one label one class. {mend}")
    if not mapping:
        raise InputError(f"{path} maps no class. {mend}")
    return mapping


def _named_columns(rows: list[list[str]]) -> list[list[str]]:
    """Under the headings `label` and `class`, wherever they stand; else every filled cell."""
    for number, row in enumerate(rows):
        headings = [cell.casefold() for cell in row]
        if {"label", "class"} <= set(headings):
            places = headings.index("label"), headings.index("class")
            rows = [[cells[p] for p in places if p < len(cells)] for cells in rows[number + 1 :]]
            break
    return [filled for row in rows if (filled := [cell for cell in row if cell])]


def _is_heading(row: list[str]) -> bool:
    words = r"(label|class|from|to|source|target|name|folder|model|test|[ _])+"
    return all(re.fullmatch(words, cell.casefold()) for cell in row)
