"""Cleanlab's Datalab and `cuecheck scan` on the same images and labels, with default settings.

The sets are the test images of the zoo's confirming part, with each cue and unedited, and two real
data sets. Neither tool sees a model.
"""

import argparse
import contextlib
import csv
import io
import re
import resource
from importlib import metadata

import datasets
import numpy as np
from cleanlab import Datalab

import cuecheck

import common
import zoo
from scan import LEARNED

REAL = {"xray": "internal.csv", "bar": "usual.csv"}


def image_sets(part):
    """Each set's description and manifest."""
    for case in {(case.task, case.cue): case for case in zoo.cases(part)}.values():
        yield {"task": case.task, "cue": case.cue, "target": case.target}, case.manifest
    for name, manifest in REAL.items() if part == "confirming" else ():
        file = common.unpacked(name) / manifest
        yield {"task": name, "cue": "real", "target": None}, lambda file=file: file


def by_datalab(manifest):
    with manifest.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    classes, labels = np.unique([row["label"] for row in rows], return_inverse=True)
    columns = {"image": [str(manifest.parent / row["path"]) for row in rows], "label": labels}
    data = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    # It prints its errors and goes on, but `get_info` then raises.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        lab = Datalab(data, label_name="label", image_key="image")
        lab.find_issues()
    found = lab.get_info("spurious_correlations")
    scores = {
        name.removesuffix("_score"): float(score) for name, score in found["correlations_df"].values
    }
    marked = {name: lab.issues[f"is_{name}_issue"].to_numpy() for name in scores}
    return {
        "images": len(rows),
        "classes": len(classes),
        "scores": scores,
        "flagged": [name for name, score in scores.items() if score < found["threshold"]],
        "marked": {
            name: {label: each[labels == n].mean() for n, label in enumerate(classes.tolist())}
            for name, each in marked.items()
            if each.any()
        },
    }


def by_scan(manifest):
    scan = cuecheck.scan(manifest, scans=LEARNED, quiet=True, no_images=True)
    assert len(scan.ranking) == len(LEARNED), "A scan failed."
    return {
        name: {
            "verdict": scan.results[name].verdict,
            "accuracy": scan.results[name].estimates["balanced_accuracy"].value,
            "flagged": {
                label: found.estimates["balanced_accuracy"].value
                for label, found in scan.results[name].classes.items()
                if found.verdict == "relies"
            },
        }
        for name in scan.ranking
    }


def cpu_seconds():
    """With those of Datalab's worker processes."""
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return sum(sum(resource.getrusage(who)[:2]) for who in whose)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("tuning", "confirming"))
    parser.add_argument("pattern", nargs="?", default="", help="only the sets named TASK-CUE")
    options, rows = parser.parse_args(), []
    for row, built in image_sets(options.part):
        if re.search(options.pattern, name := f"{row['task']}-{row['cue'] or 'unedited'}"):
            manifest, row["seconds"] = built(), {}
            for tool, examine in (("datalab", by_datalab), ("scan", by_scan)):
                began = cpu_seconds()
                row[tool] = examine(manifest)
                row["seconds"][tool] = cpu_seconds() - began
            rows.append(row)
            print(name, row["datalab"]["flagged"], next(iter(row["scan"].items())), flush=True)
    common.save("datalab", {"version": metadata.version("cleanlab"), "sets": rows})


if __name__ == "__main__":
    main()
