"""How the default `mitigate` ends on models that nobody planted anything in, as a user runs it.

On `bar`, `object-teacher` then gets half of the unusual images. The other half is only scored.
"""

import argparse
import json
import subprocess
import sys

import numpy as np
from PIL import Image
from safetensors.torch import save_file

import cuecheck

import common
import objects
from zoo import models, tasks

MANIFESTS = {"xray": ("internal.csv", "external.csv"), "bar": ("usual.csv", "unusual.csv")}


def ending(home, out, words, elsewhere):
    command = [sys.executable, "-m", "cuecheck", "mitigate", *words, "--out", out, "--overwrite"]
    subprocess.run(command, cwd=home, stdout=sys.stderr, check=True)
    comparison = json.loads((home / out / "comparison.json").read_text("utf-8"))
    saved = sorted((home / out / "models").iterdir())
    return {
        **{key: comparison[key] for key in ("advice", "advice_reason", "next_step", "recommended")},
        "elsewhere": {one.name: balanced(cuecheck.load_model(one), elsewhere) for one in saved},
    }


def balanced(model, rows):
    images = [Image.open(row["path"]).convert("RGB") for row in rows]
    answers = np.array(model.class_names)[models.answers_of(model, images)]
    labels = np.array([row["label"] for row in rows])
    return np.mean([np.mean(answers[labels == name] == name) for name in np.unique(labels)])


def measured(name):
    folder, home = common.unpacked(name), common.OUTPUT / f"endings-{name}"
    home.mkdir(parents=True, exist_ok=True)
    usual, elsewhere = (
        [{**row, "path": str(folder / row["path"])} for row in tasks.rows_of(name, manifest)]
        for manifest in MANIFESTS[name]
    )
    model = objects.original(usual)
    save_file(model.module.state_dict(), home / "model.safetensors")
    (home / "classes.txt").write_text("\n".join(model.class_names))
    words = [f"timm:{models.BACKBONES['resnet18'][0]}", str(folder / MANIFESTS[name][0])]
    words += f"--weights model.safetensors --classes classes.txt --size {models.SIZE}".split()
    runs = {name: [*words, "--crop", "1"]}
    if name == "bar":
        given, scored = np.array_split(np.random.default_rng(0).permutation(len(elsewhere)), 2)
        objects.written(home / "given.csv", [{"path": elsewhere[row]["path"]} for row in given])
        elsewhere = [elsewhere[row] for row in scored]
        runs["bar-unlabelled"] = [
            *runs[name],
            "--unlabelled",
            "given.csv",
            "--remedy",
            "object-teacher",
        ]
    found = {out: ending(home, out, own, elsewhere) for out, own in runs.items()}
    return {"original": balanced(model, elsewhere), "runs": found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MANIFESTS)
    name = parser.parse_args().name
    figures = measured(name)
    print(json.dumps(figures, indent=1, ensure_ascii=False))
    common.save(f"endings-{name}", figures)


if __name__ == "__main__":
    main()
