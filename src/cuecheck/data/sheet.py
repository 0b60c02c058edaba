"""A table as columns of text, with the line that each row came from."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import printable

NESTED = "[…]"  # stands for a value that no cell can hold
CORNERS = 4  # of a box, which is the one list that a cell can hold


@dataclass(frozen=True)
class Sheet:
    """`cells` goes by tidied heading, and `spelling` has each heading as it was written."""

    path: Path
    lines: list[int]
    cells: dict[str, list[str]]
    spelling: dict[str, str] = field(default_factory=dict)
    noun: str = "line"  # what `lines` count

    def column(self, heading: str) -> list[str]:
        if heading not in self.cells:
            known = self.cells | self.spelling
            raise InputError(f"{self.path} has no column '{heading}'. {choices(heading, known)}")
        return self.cells[heading]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.noun} {self.lines[row]}: {problem}")

    def filled(self, heading: str, role: str) -> list[str]:
        if not self.lines:
            raise InputError(f"{self.path} has headings but no rows. Add a row for each image.")
        if "" in (values := self.column(heading)):
            raise self.error(
                values.index(""), f"the {role} is empty. Fill it in, or remove the row."
            )
        return values

    def rows_by(self, keys: list[str]) -> dict[str, int]:
        """The row of each image's name, which may appear only once."""
        rows: dict[str, int] = {}
        for row, key in enumerate(keys):
            if rows.setdefault(key, row) != row:
                raise InputError(
                    f"{self.path} lists {key} on {self.noun}s {self.lines[rows[key]]} and "
                    f"{self.lines[row]}. Keep one row for each image, with one label."
                )
        return rows

    def decoded(
        self, heading: str, meanings: Mapping[int, str], optional: bool = False
    ) -> list[str]:
        """A column of whole-number codes, in words. The words themselves are accepted too."""
        known: dict[float | str, str] = {"": ""} if optional else {}
        for code, word in meanings.items():
            known[code] = known[tidy(word)] = word
        found: dict[str, str] = {}
        for value in dict.fromkeys(values := self.column(heading)):
            plain = tidy(value) if (parsed := number(value)) is None else parsed
            if plain not in known:
                raise self.error(
                    values.index(value),
                    f"{self.spelling.get(heading, heading)} is '{value}'. "
                    f"Write {' or '.join(map(str, meanings))}.",
                )
            found[value] = known[plain]
        return [found[value] for value in values]


def tidy(heading: str) -> str:
    return heading.strip().casefold()


def number(text: str) -> float | None:
    """A decimal comma is accepted, except in 1,234, which could be read in two ways."""
    try:
        value = float(re.sub(r",(?!\d{3}$)", ".", text))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def cell_of(value: object) -> str:
    """A typed value as the text that a CSV file would hold.

    A column with a gap turns 1 into 1.0 and the gap into NaN, so both are turned back.
    """
    if isinstance(value, str):
        return printable(value).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple) and len(value) in (0, CORNERS):
        numbers = all(isinstance(item, int | float) for item in value)
        return f"[{', '.join(map(str, value))}]" * bool(value) if numbers else NESTED
    return NESTED if isinstance(value, list | tuple | dict | bytes) else str(value)
