"""What a scan found, in plain sentences."""

import shlex

from cuecheck.core.text import counted
from cuecheck.report.numbers import VERDICT_ORDER, Headline, outcome, percent, quoted
from cuecheck.results.record import Judgement, ProbeResult
from cuecheck.results.scan import ScanRecord

ACCURACY = "balanced_accuracy"
CAVEAT = "A cue is “on offer” if it gives the label away. A model may or may not use it."
SHARED = {
    "copies_across_splits": "a copy in another split",
    "copies_across_labels": "a copy with another label",
    "units_across_splits": "a unit (such as a patient) that is in several splits",
    "units_across_labels": "a unit with several labels",
    "copies": "a copy of any kind",
}
_CUES = {
    "borders": "the borders of the images",
    "file-properties": "file properties",
    "colour-statistics": "overall colour",
    "noise": "grain and sharpness",
    "spectrum": "patterns of stripes and texture",
    "attributes": "the manifest's attributes",
}


def shown(verdict: str) -> str:
    """No model is involved, so nothing relies on anything yet."""
    return "on offer" if verdict == "relies" else verdict


def command(result: ProbeResult) -> str:
    return shlex.join(result.details["audit"])


def is_open(result: ProbeResult) -> bool:
    """Whether there is something for an audit to settle."""
    return result.verdict == "relies" or (
        result.verdict == "inconclusive" and result.rule is not None
    )


def why_open(found: Judgement | ProbeResult) -> str:
    """For a row that is inconclusive."""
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
    """Strongest first."""
    return [
        Headline(outcome(result), *_sentences(name, result), name)
        for name, result in scan.results.items()
    ]


def _sentences(name: str, result: ProbeResult) -> tuple[str, str]:
    if result.status != "ok":
        ending = "failed" if result.status == "failed" else "was skipped"
        return f"The {name} scan {ending}.", result.reason or ""
    if name == "duplicates":
        return _duplicates(result)
    cue, classes = _CUES.get(name, name), ranked_classes(result)
    flagged = [label for label, judgement in classes if judgement.verdict == "relies"]
    text = {
        "relies": f"{quoted(flagged) if flagged else 'Classes'} can be picked out by {cue} alone.",
        "inconclusive": f"It is not settled whether classes can be picked out by {cue}.",
        "clear": f"No class can be picked out by {cue}.",
        "measured": f"The {name} scan's cue is allowed, so it is only measured.",
    }[outcome(result)]
    detail = []
    if "chance" in result.details:
        whole, control = (result.estimates[key].value for key in (ACCURACY, f"control_{ACCURACY}"))
        detail.append(
            f"From this cue alone, a simple classifier labels {percent(whole, 1)} of the images "
            "correctly, with classes weighted equally. Guessing would get "
            f"{percent(result.details['chance'], 1)}, and the same classifier gets "
            f"{percent(control, 1)} when the labels are shuffled."
        )
    if flagged and (trait := result.details["traits"].get(flagged[0])):
        accuracy = percent(classes[0][1].estimates[ACCURACY].value, 1)
        detail.append(
            f"It tells {quoted(flagged[:1])} from the other classes {accuracy} of the time. "
            f"What differs most in that class: {trait}."
        )
    if result.verdict == "inconclusive":
        detail += _wants(result, classes)
    return text, " ".join(detail)


def _wants(result: ProbeResult, classes: list[tuple[str, Judgement]]) -> list[str]:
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


def _duplicates(result: ProbeResult) -> tuple[str, str]:
    counts, held_out = result.details["images"], result.details["held_out"]
    text = {
        "relies": "The same images or subjects appear in more than one split, or under two labels.",
        "measured": "Duplicates are allowed, so they are only counted.",
    }.get(
        outcome(result),
        "No leak through copied images or shared subjects was found.",
    )
    if result.verdict == "clear" and any(counts[name] for name in result.judged):
        text = "Some images are shared across splits or labels, but no more than the tolerance."
    detail = " ".join(
        f"{counted(count, 'image')} {'has' if count == 1 else 'have'} {words}."
        for name, words in SHARED.items()
        if (count := counts[name])
    )
    if held_out["shared"]:
        detail += (
            f" This affects {held_out['shared']:,} of the {counted(held_out['images'], 'image')} "
            f"in {quoted([held_out['split']])}."
        )
    return text, detail
