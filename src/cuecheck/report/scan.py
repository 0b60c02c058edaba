"""What a scan found: in plain sentences, as one HTML file, and in the terminal."""

import shlex
from pathlib import Path
from typing import Any

from cuecheck.core.text import FILES, counted
from cuecheck.plugins import scan_view_of, template_of
from cuecheck.report.numbers import VERDICT_ORDER, outcome, percent, quoted
from cuecheck.report.page import template
from cuecheck.report.pictures import picture
from cuecheck.report.terminal import STYLES, Printer
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import Judgement, ProbeResult, ScanDetails, ScanRecord
from cuecheck.results.views import Headline

ACCURACY = "balanced_accuracy"
CAVEAT = "A cue is “on offer” if it gives the label away. A model may or may not use it."

_MOST_CLASSES = 50


def shown(verdict: str) -> str:
    """Says “on offer” for `relies`, since a scan has no model to rely on anything."""
    return "on offer" if verdict == "relies" else verdict


def command(result: ProbeResult) -> str:
    return shlex.join(ScanDetails.model_validate(result.details).audit)


def is_open(result: ProbeResult) -> bool:
    """Whether there is something for an audit to settle."""
    return result.verdict == "relies" or (
        result.verdict == "inconclusive" and result.rule is not None
    )


def why_open(found: Judgement | ProbeResult) -> str:
    """Says why a row is inconclusive."""
    low = found.judged[ACCURACY].low
    if found.images_needed:
        return f"About {found.images_needed:,} more images would settle it."
    if low is None:
        return "It could not be tested."
    control = found.estimates[f"control_{ACCURACY}"].value or 0
    if control >= low:
        return "The score is about as high with shuffled labels, so it may be luck."
    return "The score is too close to the tolerance to call."


def ranked_classes(result: ProbeResult) -> list[tuple[str, Judgement]]:
    def rank(item: tuple[str, Judgement]) -> tuple[int, float]:
        return VERDICT_ORDER.index(item[1].verdict), -(item[1].estimates[ACCURACY].value or 0)

    return sorted(result.classes.items(), key=rank)


def headlines(scan: ScanRecord) -> list[Headline]:
    """Returns each scan's headline, strongest first."""
    return [
        Headline(outcome(result), *_sentences(name, result), name)
        for name, result in scan.results.items()
    ]


def _sentences(name: str, result: ProbeResult) -> tuple[str, str]:
    if result.status != "ok":
        ending = "failed" if result.status == "failed" else "was skipped"
        return f"The {name} scan {ending}.", result.reason or ""
    view = scan_view_of(name)
    if own := view.sentences(result):
        return own
    cue, classes = view.subject, ranked_classes(result)
    flagged = [label for label, judgement in classes if judgement.verdict == "relies"]
    text = {
        "relies": f"{quoted(flagged) if flagged else 'Classes'} can be picked out by {cue} alone.",
        "inconclusive": f"It is not settled whether classes can be picked out by {cue}.",
        "clear": f"No class can be picked out by {cue}.",
        "measured": f"The {name} scan's cue is allowed, so it is only measured.",
    }[outcome(result)]
    detail, details = [], view.read(result)
    if details.chance is not None:
        whole, control = (result.estimates[key].value for key in (ACCURACY, f"control_{ACCURACY}"))
        detail.append(
            f"From this cue alone, a simple classifier labels {percent(whole, 1)} of the images "
            "correctly, with classes weighted equally. Guessing would get "
            f"{percent(details.chance, 1)}, and the same classifier gets "
            f"{percent(control, 1)} when the labels are shuffled."
        )
    if flagged and (trait := details.traits.get(flagged[0])):
        accuracy = percent(classes[0][1].estimates[ACCURACY].value, 1)
        detail.append(
            f"It tells {quoted(flagged[:1])} from the other classes {accuracy} of the time. "
            f"What differs most in that class: {trait}."
        )
    if result.verdict == "inconclusive":
        detail += _images_wanted(result, classes)
    return text, " ".join(detail)


def _images_wanted(result: ProbeResult, classes: list[tuple[str, Judgement]]) -> list[str]:
    needs = {name: j for name, j in classes if j.images_needed}
    small = [name for name, j in needs.items() if j.estimates[ACCURACY].value is None]
    if small:
        more = counted(max(needs[name].images_needed or 0 for name in small), "more image")
        verb = "needs" if len(small) == 1 else "each need up to"
        return [f"{quoted(small)} {verb} {more} to be tested."]
    if counts := sorted(j.images_needed or 0 for j in needs.values()):
        middle = counts[len(counts) // 2]
        return [f"About {middle:,} more images would settle a typical undecided class."]
    return [f"About {n:,} more images would settle it."] if (n := result.images_needed) else []


def render_scan(scan: ScanRecord) -> str:
    ran = {name: scan.results[name] for name in scan.ranking}
    return template("scan.html").render(
        scan=scan,
        shown=shown,
        why_open=why_open,
        is_open=is_open,
        command=command,
        ranked_classes=ranked_classes,
        caveat=CAVEAT,
        headlines=headlines(scan),
        pictured=scan.pictured,
        files=FILES,
        most_classes=_MOST_CLASSES,
        galleries={name: _gallery(scan, result) for name, result in ran.items() if scan.pictured},
        part_names={name: scan_view_of(name).part for name in ran},
        sections={name: _section(name, scan, result) for name, result in ran.items()},
    )


def _section(name: str, scan: ScanRecord, result: ProbeResult) -> dict[str, Any]:
    view = scan_view_of(name)
    own = view.section(scan, result)
    return {"template": template_of(name), "details": view.read(result), **own}


def _gallery(scan: ScanRecord, result: ProbeResult) -> dict[str, Any]:
    """Returns pictures of the class with the plainest cue, and as many of other classes."""
    arrays = scan.arrays.get(result.exhibits.get(EXAMPLES, ""), {})
    if not {"images", "class"} <= arrays.keys():
        return {}
    pictures = [picture(pixels) for pixels in arrays["images"]]
    half = len(pictures) // 2
    return {"name": str(arrays["class"]), "own": pictures[:half], "others": pictures[half:]}


def print_scan(scan: ScanRecord, report: Path) -> None:
    out, indent = Printer(), " " * 13
    classes = counted(len(scan.subject.classes), "class")
    out.line()
    out.line(f"Scanned {counted(scan.images.used, 'image')} in {classes}.")
    for warning in scan.warnings:
        out.line(f"Warning: {warning}", "yellow")
    out.line()
    for headline in headlines(scan):
        out.line(f"{shown(headline.verdict):<13}{headline.text}", STYLES.get(headline.verdict, ""))
        if headline.detail and headline.verdict != "clear":
            out.line(indent + headline.detail)
        if headline.verdict == "relies":
            out.line(f"{indent}Test: {command(scan.results[headline.probe])}")
    out.line()
    out.line(f"{CAVEAT} Audit your model to find out.")
    out.line(f"Report: {report}", "bold")
