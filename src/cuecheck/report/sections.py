"""What each probe's template needs besides its result."""

from typing import Any

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.report import artefacts, frequency, published, slices
from cuecheck.report.numbers import Titles
from cuecheck.report.pictures import heat_picture, numbered, picture
from cuecheck.report.samples import sample_size
from cuecheck.report.sentences import SENTENCES, group_title
from cuecheck.report.views import VIEWS
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

_GROUPS_SHOWN = 50


def section(name: str, audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
    """A probe without a `template` gets a table of its estimates."""
    if name in VIEWS:
        own = VIEWS[name].section(audit, result, pictured)
        examples = _examples(audit, result) if pictured else []
        return {"template": f"{VIEWS[name].package}:section.html", "examples": examples, **own}
    if name == "frequency":
        return {"template": "frequency.html", **frequency.section(audit, result, pictured)}
    if name not in SENTENCES:
        return {"template": None}
    if name == "slices":
        return slices.section(audit, result, pictured)
    if name == "artefacts":
        found = artefacts.section(audit, result, pictured)
        for card in (*found["cards"], *found["varying"]):
            card["examples"] = _cells(card["shown"], Titles(audit)) if card["shown"] else []
        return {"template": "artefacts.html", **found}
    if name == "patches":
        return {"template": "patches.html", "maps": _heat_maps(audit, result) if pictured else []}
    view: dict[str, Any] = {
        "template": f"{name}.html",
        "examples": _examples(audit, result) if pictured else [],
    }
    view["sample"] = sample_size(audit, result)
    if name == "groups":
        return view | _groups(audit, result)
    if name == "cue-conflict":
        ranked = sorted(
            result.classes.items(), key=lambda c: -(c[1].estimates["shape_bias"].value or 0)
        )
        return view | {"ranked": ranked, "published": published}
    return view


def changed_answers(audit: AuditRecord, number: int) -> list[list[dict[str, Any]]]:
    """For the shortcut at that place, images before and after the edit that equalises it."""
    shown = numbered(audit.arrays.get(audit.shortcut_examples or "", {}), number)
    return _cells(shown, Titles(audit)) if shown else []


def _examples(audit: AuditRecord, result: ProbeResult) -> list[list[dict[str, Any]]]:
    if EXAMPLES not in result.exhibits:
        return []
    return _cells(audit.arrays[result.exhibits[EXAMPLES]], Titles(audit))


def _cells(shown: Arrays, titles: Titles) -> list[list[dict[str, Any]]]:
    """For each image, a cell for each condition."""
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


def _heat_maps(audit: AuditRecord, result: ProbeResult) -> list[dict[str, Any]]:
    if EXAMPLES not in result.exhibits:
        return []
    shown, titles = audit.arrays[result.exhibits[EXAMPLES]], Titles(audit)
    side, step, rows = result.details["patch"], result.details["step"], []
    for row, (pixels, heat) in enumerate(zip(shown["images"], shown["heat"], strict=True)):
        label, answer, rival = (str(shown[key][row]) for key in ("labels", "answers", "rivals"))
        top, left = (step * int(at) for at in np.unravel_index(heat[0].argmax(), heat[0].shape))
        scaled = heat / max(np.abs(heat).max(), 1e-12)
        rows.append(
            {
                "condition": "unchanged",
                "picture": picture(pixels),
                "label": titles[label],
                "answer": titles[answer],
                "right": answer == label,
                "heat": [
                    (titles[name], heat_picture(pixels, one, side, step))
                    for name, one in zip((label, rival), scaled, strict=True)
                ],
                "best": picture(pixels[top : top + side, left : left + side]),
            }
        )
    return rows


def _groups(audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
    groups = result.details["groups"]
    filled = sorted((g for g in groups if g["images"]), key=lambda g: g["accuracy"]["value"])
    shown = [*filled, *(group for group in groups if not group["images"])][:_GROUPS_SHOWN]
    return {
        "groups": [{**group, "accuracy": Estimate(**group["accuracy"])} for group in shown],
        "worst": group_title(audit, groups[result.details["worst_group"]]),
    }
