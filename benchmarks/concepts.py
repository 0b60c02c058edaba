"""The `concepts` probe on the zoo's companions and places, and on the actions of `bar`.

It audits every planted model whose true pull is 0.25 or more, the twin of each on the same images,
and an innocent model of each task and backbone on unedited images.
"""

import argparse
import csv
import re
import time
from dataclasses import replace

import numpy as np
from PIL import Image
from safetensors.torch import save_file

import cuecheck

import common
import zoo
from realistic import chosen
from zoo import models, tasks


def audited(model, data, out=None, **settings):
    began = time.process_time()
    audit = cuecheck.audit(
        model,
        data,
        probes=["concepts"],
        settings={"concepts": settings},
        device="cpu",
        quiet=True,
        out=out,
        overwrite=True,
    )
    result = audit.results["concepts"]
    assert result.status == "ok", result.reason
    found = [
        {
            **{key: one[key] for key in ("id", "name", "class_name", "role", "verdict")},
            **{key: one["estimates"][key]["value"] for key in ("excess", "loss")},
        }
        for one in result.details["concepts"]
    ]
    return {
        "concepts": found,
        "passes": (result.cost.forward_images + sum(s.edited for s in audit.shortcuts))
        / audit.images.used,
        "seconds": round(time.process_time() - began),
    }


def on_the_plant(case, manifest, concept):
    """The share of the concept's masks that lies on what was planted."""
    with manifest.open(encoding="utf-8") as file:
        files = [row[f"mask_{concept}"] for row in csv.DictReader(file)]
    inside = marked = 0
    for number, file in enumerate(files):
        if (mask := np.asarray(Image.open(manifest.parent / file))).any():
            area = Image.fromarray(case.context_area(number)).resize(mask.shape[::-1])
            inside, marked = inside + (mask & np.asarray(area)).sum(), marked + mask.sum()
    return float(inside / marked)


def row(case):
    """A concept is the planted one if it is of that class, and most of its masks lie on it."""
    out = common.OUTPUT / "audits" / case.name
    found = audited(case.model(), case.manifest(), out, names=False)
    flagged = [one for one in found["concepts"] if one["verdict"] == "relies"]
    for one in flagged if case.cue else ():
        one["on_plant"] = on_the_plant(case, out / "concepts" / "audited.csv", one["id"])
    first = flagged[0] if flagged else {}
    right = first.get("class_name") == case.target and first.get("on_plant", 0) > 0.5
    about = {name: getattr(case, name) for name in ("name", "role", "task", "backbone", "cue")}
    return {**about, "truth": case.truth(), "flagged": len(flagged), "right": right, **found}


def cases(part):
    planted = zoo.context_cases(part)
    innocents = dict.fromkeys(replace(c, cue=None, twin=False, sure=True) for c in planted)
    return [*planted, *innocents]


def bar():
    """A logistic head on a frozen ResNet-18, fitted to the actions in their usual places."""
    folder = common.unpacked("bar")
    rows = [row for row in tasks.rows_of("bar", "usual.csv") if row["split"] == "train"]
    classes = sorted({row["label"] for row in rows})
    images = [Image.open(folder / row["path"]).convert("RGB") for row in rows]
    module = models.network("resnet18", len(classes))
    weights = models.trained("resnet18", "head", images, [classes.index(r["label"]) for r in rows])
    module.load_state_dict(weights, strict=False)
    save_file(module.state_dict(), common.OUTPUT / "bar.safetensors")
    data = cuecheck.load_images(folder / "usual.csv", split="test")
    data.origin = None  # so that no manifest is written for the training images
    return audited(models.classifier(module, classes), data, common.OUTPUT / "audits" / "bar")


def _line(found):
    keys = ("id", "name", "role", "verdict", "excess", "loss", "on_plant")
    each = ([one[key] for key in keys if one.get(key)] for one in found["concepts"])
    return "; ".join(" ".join(f"{v:.2f}" if type(v) is float else v for v in one) for one in each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("tuning", "confirming", "bar"))
    parser.add_argument("pattern", nargs="?", default="", help="only the cases with such names")
    options, rows = parser.parse_args(), []
    if options.part == "bar":
        print(_line(found := bar()))
        return common.save("concepts-bar", found)
    for case in cases(options.part):
        if re.search(options.pattern, case.name) and chosen(case):
            rows.append(found := row(case))
            figures = f"{found['truth']['pull']:.2f} {found['passes']:.1f} {found['seconds']}s"
            print(case.name, figures, found["right"], _line(found), flush=True)
    name = re.sub(r"\W+", "-", f"concepts {options.part} {options.pattern}".strip())
    return common.save(name, {"audits": rows})


if __name__ == "__main__":
    main()
