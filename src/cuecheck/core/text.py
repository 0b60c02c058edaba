"""Wording shared by the terminal and the report."""

import unicodedata

FILES = " Files: "  # what follows it in a note is left out of a report without images


def harmless(text: str, encoding: str | None = "utf-8") -> str:
    """Users' text with its control characters spelled out, in characters the terminal has."""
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
