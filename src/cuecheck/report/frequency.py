"""What the frequency probe's section of the page shows."""

import itertools
from typing import Any

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.report.charts import Chart, line_chart
from cuecheck.report.numbers import worst_first
from cuecheck.report.pictures import mask_picture, picture
from cuecheck.results.record import AuditRecord, ProbeResult

_X_LABELS = {
    "gradient": "step",
    "surrogate": "round",
    "hfss": "candidates drawn",
    "single": "frequencies removed singly, ranked",
}


def section(audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
    files = {name: audit.arrays[file] for name, file in result.exhibits.items()}
    return {
        "gallery": _gallery(result, files["masks"], files["examples"]),
        "charts": _charts(result.details, files["curves"]),
    }


def _gallery(result: ProbeResult, masks: Arrays, examples: Arrays) -> list[dict[str, Any]]:
    place = {name: index for index, name in enumerate(masks["class_names"].tolist())}
    pictured = {name: index for index, name in enumerate(examples["class_names"].tolist())}
    cards = []
    for name, judgement in worst_first(result):
        if name not in pictured:
            continue
        shown = {
            kind: [picture(image) for image in images[pictured[name]]]
            for kind, images in examples.items()
            if kind != "class_names"
        }
        trials = [
            {
                "mask": mask_picture(mask),
                "image": shown[f"trial_{number}" if number > 1 else "mask"][0],
                "tpr": judgement.estimates[f"trial_{number}_tpr" if number > 1 else "tpr"],
            }
            for number, mask in enumerate(masks["trials"][:, place[name]], 1)
        ]
        cards.append(
            {
                "name": name,
                "judgement": judgement,
                "core": mask_picture(masks["cores"][place[name]]),
                "images": shown,
                "trials": trials,
            }
        )
    return cards


def _charts(details: dict[str, Any], curves: Arrays) -> list[Chart]:
    charts = []
    if curves["masks"].size:
        ends = list(itertools.accumulate(details["budgets"] or ()))[:-1]
        label = _X_LABELS[details["search"]]
        charts.append(
            line_chart(f"Masks ({details['search']})", label, curves["masks"].mean(1), ends)
        )
    for name, title in (("cores", "Cores"), ("wrong_label_cores", "Wrong-label control")):
        method = details["core_search"]
        mean = np.mean(curves[name], axis=0, keepdims=True)
        charts.append(line_chart(f"{title} ({method})", _X_LABELS[method], mean))
    return charts
