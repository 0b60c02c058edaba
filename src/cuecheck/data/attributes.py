"""Columns as attributes: a few named values each, with numbers put in bins."""

import bisect
import itertools
import re
from collections.abc import Sequence

from cuecheck.core.errors import InputError
from cuecheck.data.tables import Sheet, number, tidy

_MOST_VALUES = 20
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def is_categorical(values: Sequence[str], fewest: int = 2) -> bool:
    return fewest <= len(set(values) - {""}) <= _MOST_VALUES


def read_attribute(sheet: Sheet, asked: str) -> tuple[str, list[str]]:
    """The name and values for `site`, or for `age:40:60`."""
    heading, *edges = [asked] if asked in sheet.cells else map(tidy, asked.split(":"))
    values = sheet.column(heading)
    if edges:
        return heading, _binned(sheet, heading, edges)
    numbers = sum(bool(_NUMBER.fullmatch(value)) for value in set(values))
    if numbers > _MOST_VALUES:
        raise InputError(
            f"{sheet.path}: '{heading}' holds {numbers:,} different numbers, too many for groups. "
            f"Give the edges of bins, as in --column attribute={heading}:40:60."
        )
    return heading, values


def _binned(sheet: Sheet, heading: str, written: list[str]) -> list[str]:
    edges = [edge for edge in map(number, written) if edge is not None]
    if len(edges) < len(written) or edges != sorted(set(edges)):
        raise InputError(
            f"--column attribute={heading}:{':'.join(written)} does not give bins. "
            f"Write rising numbers between colons, as in {heading}:40:60."
        )
    between = [f"{low}-{high}" for low, high in itertools.pairwise(written)]
    names = [f"<{written[0]}", *between, f">={written[-1]}"]
    binned = []
    for row, text in enumerate(sheet.cells[heading]):
        value = number(text)
        if value is None and any(map(str.isdigit, text)):
            raise sheet.error(
                row, f"{heading} is '{text}', which fits no bin. Write a number such as 42.5."
            )
        # A word such as NaN or unknown is a missing number.
        binned.append("" if value is None else names[bisect.bisect_right(edges, value)])
    return binned
