"""The `slices` probe in words and pictures, and what to do with its manifests."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

from cuecheck.core.text import counted
from cuecheck.report.numbers import Titles, effect, percent, quoted
from cuecheck.report.pictures import picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

_ESTIMATES = ("accuracy", "rest_accuracy", "gap", "dip", "lack", "pull", "cost")
_ROWS = 50


def sentences(audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
    details, titles = result.details, Titles(audit)
    flagged = [titles[name] for name, j in result.classes.items() if j.verdict == "relies"]
    if flagged:
        headline = f"The model relies on something that only some images of {quoted(flagged)} have."
    elif harmed := [titles[name] for name in _classes_with(result, "harmed")]:
        headline = (
            f"Something unusual makes the model fail on some images of {quoted(harmed)}, but no "
            "shortcut is shown."
        )
    elif result.verdict == "clear":
        weak = [titles[name] for name in _classes_with(result, "weak")]
        but = f", but the model does worse on some images of {quoted(weak)}" if weak else ""
        headline = f"No part of any class points to a shortcut{but}."
    else:
        headline = "It is not settled whether any part of a class points to a shortcut."
    words = [
        "The search looked within each class for slices: groups of images that the model treats "
        "differently from the rest."
    ]
    if details["tested"]:
        words.append(
            f"Of {counted(details['tested'], 'slice')} tested, {details['weak']:,} had clearly "
            f"more errors than the rest of the class, and {details['distinct']:,} stood clearly "
            "apart from it."
        )
    elif details["searched"]:
        words.append("It found none.")
    if details["shown"]:
        top = _entries(result)[0]
        words.append(
            f"Slice {top['slice']} of “{titles[top['class']]}” holds {percent(top['share'])} of "
            f"that class. The model gets {percent(top['accuracy'].value)} of the slice right, and "
            f"{percent(top['rest_accuracy'].value)} of the rest."
        )
        if top.get("harmed"):
            words.append("Few images of other classes are like this slice.")
        elif top["distinct"] and top["pull"].value is not None:
            words.append(
                "Giving other classes' images the trait that divides this class "
                f"{effect(top['pull'], 'the share mistaken for it')}."
            )
    if details["too_small"]:
        words.append(
            f"There are too few images to search {counted(details['too_small'], 'class')}."
        )
    return headline, " ".join(words)


def section(audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
    entries, titles = _entries(result)[:_ROWS], Titles(audit)
    for entry in entries:
        entry["members"], entry["rest"] = [], []
    if pictured and EXAMPLES in result.exhibits:
        shown = audit.arrays[result.exhibits[EXAMPLES]]
        columns = (shown[name] for name in ("images", "answers", "gallery", "inside"))
        for pixels, answer, place, inside in zip(*columns, strict=True):
            entry = entries[place]
            entry["members" if inside else "rest"].append(
                {
                    "picture": picture(pixels),
                    "condition": f"{'in' if inside else 'outside'} slice {entry['slice']}",
                    "label": titles[entry["class"]],
                    "answer": titles[str(answer)],
                    "right": answer == entry["class"],
                }
            )
    unsettled = [(name, j) for name, j in result.classes.items() if j.verdict == "inconclusive"]
    return {"template": "slices.html", "slices": entries, "unsettled": unsettled[:_ROWS]}


def next_fix(audit: AuditRecord, again: Callable[[], str]) -> tuple[str, str] | None:
    """Advice and a command, if only slices call for any. `again` gives this audit's own command."""
    wanting = audit.probes_with(["relies"]) or audit.probes_with(["inconclusive"])
    if audit.failed_probes() or wanting != ["slices"]:
        return None
    result = audit.results["slices"]
    if result.verdict != "relies" and not _classes_with(result, "harmed"):
        return None
    files, look = result.files, "Look at the galleries for what sets a slice apart"
    if "slices/train.csv" not in files or "slices/audited.csv" not in files:
        return None
    # A record does not know its folder, so the command writes the manifests again, from the cache.
    first = again()
    if audit.environment.command is None:
        out = first.rpartition("out='")[2].partition("'")[0]
        second = (
            f"; cuecheck.mitigate(model, '{out}/slices/train.csv', test='{out}/slices/audited.csv',"
            " remedies=['group-dro'], settings={'group-dro.attributes': ['slice']}"
            + (f", allow={audit.plan.allowed!r})" if audit.plan.allowed else ")")
        )
    else:
        words = shlex.split(first)
        out = words[words.index("--out") + 1]
        _, _, model, _, *options = audit.environment.command
        second = " && " + shlex.join(
            [
                *("cuecheck", "mitigate", model, f"{out}/slices/train.csv"),
                *("--test", f"{out}/slices/audited.csv", *_for_manifests(options)),
                *("--remedy", "group-dro", "--set", "group-dro.attributes=slice"),
            ]
        )
    return f"{look}. If it should not matter, train with the slices as groups.", first + second


def _for_manifests(options: Sequence[str]) -> list[str]:
    """Without those that the exported files have already applied, or that `mitigate` lacks."""
    kept, words = [], iter(options)
    for word in words:
        if word in ("--column", "--split"):
            next(words)
        elif word != "--only-present-classes":
            kept.append(word)
    return kept


def _classes_with(result: ProbeResult, trait: str) -> list[str]:
    return list(dict.fromkeys(one["class"] for one in result.details["slices"] if one.get(trait)))


def _entries(result: ProbeResult) -> list[dict[str, Any]]:
    return [
        {**entry, **{name: Estimate(**entry.get(name, {})) for name in _ESTIMATES}}
        for entry in result.details["slices"]
    ]
