"""Text for people: counts, durations, and users' text made safe for a terminal or a spreadsheet."""

import re
import unicodedata

FILES = " Files: "  # what follows it in a note is left out of a report without images

_FORMULA = re.compile(r"[=@]|[-+](?![0-9]+(\.[0-9]+)?\Z)")


def harmless(text: str, encoding: str | None = "utf-8") -> str:
    """Spells out control characters in a user's text, and any that the terminal lacks."""
    spelled = "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in text
    )
    if not (encoding := encoding or "ascii").lower().startswith("utf"):
        spelled = spelled.replace("−", "-").replace("–", "-").replace("×", "x")
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def escape_formula(cell: str) -> str:
    """Puts a tab before a cell that a spreadsheet would run as a formula. Our reader strips it."""
    return f"\t{cell}" if _FORMULA.match(cell) else cell


def quote_formula(cell: str) -> str:
    """Puts an apostrophe there instead, which is clearer in a file that only people read."""
    return f"'{cell}" if _FORMULA.match(cell) or cell.startswith(("\t", "\r")) else cell
