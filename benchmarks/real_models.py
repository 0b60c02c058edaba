"""The command line on models that nobody planted anything in, as a user would run it.

Two are fitted to X-rays whose classes come from different hospitals, and one to breeds of pets.
"""

import argparse
import csv
import json
import subprocess
import sys

import numpy as np
from PIL import Image
from safetensors.torch import save_file

import common
from zoo import models

SIZE = 160
# The data, its manifest with the columns of paths and labels, the layers tuned, and what to audit.
MODELS = {
    "xray-head": ("xray", "internal.csv", "path", "label", "head", "internal.csv"),
    "xray-all-layers": ("xray", "internal.csv", "path", "label", "all", "internal.csv"),
    "pets-head": ("pets", "labels.csv", "file", "breed", "head", "images"),
}


def _read(folder, manifest, path, label, split=None):
    with (folder / manifest).open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row.get("split") == split]
    return [Image.open(folder / row[path]).convert("RGB") for row in rows], [r[label] for r in rows]


def measured(name):
    data, manifest, path, label, tuned, audited = MODELS[name]
    folder, home = common.unpacked(data), common.OUTPUT / name
    home.mkdir(parents=True, exist_ok=True)
    images, labels = _read(folder, manifest, path, label, "train")
    classes = sorted(set(labels))
    module = models.network("resnet18", len(classes), SIZE)
    weights = models.trained("resnet18", tuned, images, list(map(classes.index, labels)), SIZE)
    module.load_state_dict(weights, strict=False)
    save_file(module.state_dict(), home / f"{name}.safetensors")
    (home / "classes.txt").write_text("\n".join(classes))
    words = (
        f"audit timm:{models.BACKBONES['resnet18'][0]} DATA --split test --classes classes.txt "
        f"--weights {name}.safetensors --size {SIZE} --crop 1 --fail-on shortcut --overwrite"
    ).split()
    words[words.index("DATA")] = str(folder / audited)
    done = subprocess.run([sys.executable, "-m", "cuecheck", *words], cwd=home, stdout=sys.stderr)
    audit = json.loads((home / "cuecheck-audit" / "audit.json").read_text())
    found = {key: audit[key] for key in ("verdict", "shortcuts", "balanced_accuracy")}
    if data == "xray":
        images, labels = _read(folder, "external.csv", path, label)
        answers = np.array(classes)[models.answers("resnet18", tuned, module, images, SIZE)]
        found["elsewhere"] = np.mean([np.mean(answers[np.equal(labels, c)] == c) for c in classes])
    return {"status": done.returncode, **found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    name = parser.parse_args().name
    figures = measured(name)
    print(name, figures["status"], figures["verdict"], [s["probe"] for s in figures["shortcuts"]])
    common.save(name, figures)


if __name__ == "__main__":
    main()
