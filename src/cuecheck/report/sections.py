"""What each probe's template needs besides its result."""

from typing import Any

from cuecheck.report import frequency, published
from cuecheck.report.numbers import Titles
from cuecheck.report.pictures import picture
from cuecheck.report.sentences import SENTENCES, group_title
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

_GROUPS_SHOWN = 50


def section(name: str, audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
    """A probe without a `template` gets a table of its estimates."""
    if name == "frequency":
        return {"template": "frequency.html", **frequency.section(audit, result, pictured)}
    if name not in SENTENCES:
        return {"template": None}
    view = {"template": f"{name}.html", "examples": _examples(audit, result) if pictured else []}
    if name == "groups":
        return view | _groups(audit, result)
    if name == "cue-conflict":
        ranked = sorted(
            result.classes.items(), key=lambda c: -(c[1].estimates["shape_bias"].value or 0)
        )
        return view | {"ranked": ranked, "published": published}
    return view


def _examples(audit: AuditRecord, result: ProbeResult) -> list[list[dict[str, Any]]]:
    """For each image, a cell for each condition."""
    if EXAMPLES not in result.exhibits:
        return []
    shown, titles = audit.arrays[result.exhibits[EXAMPLES]], Titles(audit)
    return [
        [
            {
                "condition": condition,
                "picture": picture(shown["images"][column, row]),
                "label": titles[label],
                "answer": titles[answer := str(shown["answers"][column, row])],
                "right": answer == label,
                "origin": str(shown["origins"][row]) if "origins" in shown else "",
            }
            for column, condition in enumerate(shown["conditions"].tolist())
        ]
        for row, label in enumerate(shown["labels"].tolist())
    ]


def _groups(audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
    groups = result.details["groups"]
    filled = sorted((g for g in groups if g["images"]), key=lambda g: g["accuracy"]["value"])
    shown = [*filled, *(group for group in groups if not group["images"])][:_GROUPS_SHOWN]
    return {
        "groups": [{**group, "accuracy": Estimate(**group["accuracy"])} for group in shown],
        "worst": group_title(audit, groups[result.details["worst_group"]]),
    }
