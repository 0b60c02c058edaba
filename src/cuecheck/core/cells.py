"""Cells that are safe to open in a spreadsheet."""

import re

_FORMULA = re.compile(r"[=@]|[-+](?![0-9]+(\.[0-9]+)?\Z)")


def neutral(cell: str) -> str:
    """A spreadsheet takes nothing after a tab for a formula, and our reader strips the tab."""
    return f"\t{cell}" if _FORMULA.match(cell) else cell
