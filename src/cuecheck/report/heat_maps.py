"""Showing heat maps: over an image, in an audit's report, and as the output of `explain`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from cuecheck.core.files import Arrays
from cuecheck.report.numbers import Titles, percent
from cuecheck.report.pictures import picture
from cuecheck.report.terminal import Printer
from cuecheck.results.explanation import ExplainedImage, ExplanationRecord, Scored
from cuecheck.results.record import AuditRecord

# Ever lighter, so that it needs no colour vision.
_RAMP = np.array([(10, 10, 50), (110, 25, 110), (215, 60, 60), (250, 150, 20), (255, 250, 130)])
_OPACITY = 0.6
_QUALITY = 70  # of the JPEGs in an audit's report, which holds up to 80 of them
_BLUR = 0.03  # of the shorter side, which hides the edges of a map's cells
_THIRDS = (("top", "", "bottom"), ("left", "", "right"))


def levels_of(heat: NDArray[Any]) -> NDArray[np.float32]:
    """One map [H, W], smoothed, from 0 to 1. What speaks against the class counts as 0.

    The scale is the strongest heat of either sign, so that a class which is absent stays dark.
    """
    smooth = gaussian_filter(heat.astype(np.float32), _BLUR * min(heat.shape), mode="nearest")
    levels: NDArray[np.float32] = smooth.clip(0) / max(np.abs(smooth).max(), np.float32(1e-30))
    return levels


def overlay(pixels: NDArray[np.uint8], levels: NDArray[Any]) -> NDArray[np.uint8]:
    """The image [H, W, 3] under its heat map, whose `levels` run from 0 to 1."""
    stops = np.linspace(0, 1, len(_RAMP))
    colours = np.stack([np.interp(levels, stops, channel) for channel in _RAMP.T], 2)
    grey = pixels.mean(2, keepdims=True)  # or a yellow object would look hot
    blended: NDArray[np.uint8] = (grey + _OPACITY * (colours - grey)).round().astype(np.uint8)
    return blended


def galleries(audit: AuditRecord) -> dict[str, list[dict[str, Any]]]:
    """For each class that has heat maps, by its title, the cells of its gallery."""
    shown: Arrays = audit.arrays.get(audit.heat_maps or "", {})
    titles = Titles(audit)
    found: dict[str, list[dict[str, Any]]] = {}
    for row, label in enumerate(shown["labels"].tolist() if shown else ()):
        pixels, answer = shown["images"][row], str(shown["answers"][row])
        cell = {
            "picture": picture(pixels, _QUALITY),
            "heat": picture(overlay(pixels, shown["heat"][row] / 255), _QUALITY),
            "answer": titles[answer],
            "right": answer == label,
        }
        found.setdefault(titles[label], []).append(cell)
    return found


def place_of(image: ExplainedImage) -> str:
    """Where the map is hottest, such as `top left`."""
    if image.peak is None:
        return "nowhere"
    words = (names[int(3 * at)] for names, at in zip(_THIRDS, image.peak[::-1], strict=True))
    return " ".join(filter(None, words)) or "centre"


def audit_finding(image: ExplainedImage) -> str:
    """What the audit says of this image's answer, in a sentence."""
    if image.shortcuts is None:
        return "The audit did not include this image, so it cannot say what the answer turns on."
    if not image.shortcuts:
        return "The audit found no shortcut."
    if turning := [one.key for one in image.shortcuts if one.turns_on]:
        return f"The answer turns on {', '.join(turning)}."
    if untold := [one.key for one in image.shortcuts if one.turns_on is None]:
        return f"The audit could not tell whether the answer turns on {', '.join(untold)}."
    return "The answer turns on none of the audit's shortcuts."


def print_explanation(record: ExplanationRecord, page: Path) -> None:
    out, images = Printer(), record.images
    columns = {
        "Image": [one.path for one in images],
        "Answer": [_with_probability(one.answers[0]) for one in images],
        "Map for": [_with_probability(one.explained) for one in images],
        "Hottest": [place_of(one) for one in images],
    }
    if columns["Map for"] == columns["Answer"]:
        del columns["Map for"]
    out.line(f"{record.model}, by {record.method}")
    rows = [[out.text(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
    out.table(list(columns), rows, wrapped=0)
    if record.audit is not None:
        for image in images:
            turning = any(one.turns_on for one in image.shortcuts or ())
            out.line(f"{image.path}: {audit_finding(image)}", "bold red" if turning else "")
        out.line()
    for note in record.notes:
        out.line(note)
    out.line(f"Heat maps: {page}", "bold")


def _with_probability(scored: Scored) -> str:
    return f"{scored.name} {percent(scored.probability)}"
