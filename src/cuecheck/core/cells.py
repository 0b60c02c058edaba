"""Cells that are safe to open in a spreadsheet."""

import re

_FORMULA = re.compile(r"[=@]|[-+](?![0-9]+(\.[0-9]+)?\Z)")


def neutral(cell: str) -> str:
    """A spreadsheet takes nothing after a tab for a formula, and our reader strips the tab."""
    return f"\t{cell}" if _FORMULA.match(cell) else cell


def as_text(cell: str) -> str:
    """For a file that only people read, where a spreadsheet's own mark of text is clearer."""
    return f"'{cell}" if _FORMULA.match(cell) or cell.startswith(("\t", "\r")) else cell
