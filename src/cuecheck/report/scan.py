"""A scan, as one HTML file and in the terminal."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from cuecheck.core.text import FILES, counted
from cuecheck.report import scan_words as words
from cuecheck.report.page import templates
from cuecheck.report.pictures import picture, signed_picture
from cuecheck.report.terminal import _STYLES, _Printer
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import ProbeResult
from cuecheck.results.scan import ScanRecord

_MOST_MAPS = 12
_MOST_CLASSES = 50


def render_scan(scan: ScanRecord) -> str:
    pictured = scan.pictured
    ran = {name: scan.results[name] for name in scan.ranking}
    return _template().render(
        scan=scan,
        words=words,
        pictured=pictured,
        files=FILES,
        most_classes=_MOST_CLASSES,
        galleries={name: _gallery(scan, result) for name, result in ran.items() if pictured},
        maps={name: _maps(scan, result) for name, result in ran.items()},
    )


@functools.cache
def _template() -> jinja2.Template:
    return templates().get_template("scan.html")


def _gallery(scan: ScanRecord, result: ProbeResult) -> dict[str, Any]:
    arrays = scan.arrays.get(result.exhibits.get(EXAMPLES, ""), {})
    if "images" not in arrays:
        return {}
    pictures = [picture(pixels) for pixels in arrays["images"]]
    if "rows" not in arrays:
        half = len(pictures) // 2
        return {"name": str(arrays["class"]), "own": pictures[:half], "others": pictures[half:]}
    table = scan.arrays[scan.table]
    entries = [
        {
            "picture": shown,
            "path": str(table["path"][row]),
            "label": str(table["class_names"][table["label"][row]]),
            "split": str(table["split"][row]),
        }
        for row, shown in zip(arrays["rows"], pictures, strict=True)
    ]
    return {"pairs": list(zip(entries[::2], entries[1::2], strict=True))}


def _maps(scan: ScanRecord, result: ProbeResult) -> dict[str, list[tuple[str, str]]]:
    """The ADCS maps of the strongest classes, for each view."""
    arrays = scan.arrays.get(result.exhibits.get("adcs", ""))
    if arrays is None or len(arrays["class_names"]) < 2:
        return {}
    index = {name: row for row, name in enumerate(arrays["class_names"].tolist())}
    names = [name for name, _ in words.ranked_classes(result) if name in index][:_MOST_MAPS]
    return {
        view: [
            (name, signed_picture(arrays[view][index[name]] / (len(index) - 1))) for name in names
        ]
        for view in ("whole", "patch")
        if view in arrays
    }


def print_scan(scan: ScanRecord, report: Path) -> None:
    out, indent = _Printer(), " " * 13
    classes = counted(len(scan.subject.classes), "class")
    out.line()
    out.line(f"Scanned {counted(scan.images.used, 'image')} in {classes}.")
    for warning in scan.warnings:
        out.line(f"Warning: {warning}", "yellow")
    out.line()
    for headline in words.headlines(scan):
        style = _STYLES.get(headline.verdict, "dim" if headline.verdict == "skipped" else "")
        out.line(f"{words.shown(headline.verdict):<13}{headline.text}", style)
        if headline.detail and headline.verdict != "clear":
            out.line(indent + headline.detail)
        if headline.verdict == "relies":
            out.line(f"{indent}Test: {words.command(scan.results[headline.probe])}")
    out.line()
    out.line(f"{words.CAVEAT} Audit your model to find out.")
    out.line(f"Report: {report}", "bold")
