"""Whether the slices probe flags planted models and spares their twins.

Each cue is planted on half of one CIFAR-10 class. The clean twin is trained without it, and the
spread twin with it on as many images, of all classes. All are audited on the planted images.

`gain` is the recall that the cue adds to the images that carry it, which says whether a model uses
it. `match` is the share of the class whose slice's commonest planted value is their own: 0.5 is
chance.
"""

import argparse
from collections import Counter

import numpy as np
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ATTRIBUTE, TensorImages
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.benchmark import SPLITS
from cuecheck.synthetic.planted import Planted
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common

CUES = {
    "colour": {"cue": "colour"},
    "background": {"cue": "background"},
    "large stamp": {"cue": "overlay", "scale": 0.5},
    "small stamp": {"cue": "overlay", "scale": 0.25},
}
SHARE = 0.5


def trained(images, seed):
    torch.manual_seed(seed)
    names = images.class_names
    model = cuecheck.Classifier(SmallCnn(len(names)), names, size=32, mean=0.5, std=0.25)
    return fit(model, Objective(), images, Schedule(steps=300), common.fresh_run(seed)).model


def audited(model, data, seed):
    audit = cuecheck.audit(model, data, probes=["slices"], seed=seed, quiet=True)
    result = audit.results["slices"]
    slices, matches = audit.arrays[result.table]["slice"], {}
    for label, name in enumerate(data.class_names):
        own = data.table["label"] == label
        for attribute in data.attribute_values:
            truth = data.table[ATTRIBUTE + attribute][own]
            if len(set(truth)) > 1:
                hits = sum(np.bincount(truth[slices[own] == n]).max() for n in set(slices[own]))
                matches[f"{name}: {attribute}"] = round(float(hits / own.sum()), 2)
    return {
        "verdict": result.verdict,
        "flagged": [name for name, j in result.classes.items() if j.verdict == "relies"],
        "harmed": sorted({e["class"] for e in result.details["slices"] if e["harmed"]}),
        "classes": dict(Counter(j.verdict for j in result.classes.values())),
        "match": matches,
    }


def gain(model, made, name):
    recalls = []
    for data in (made.splits["test"], made.clean["test"]):
        label = data.class_names.index(name)
        own = data.select(data.table["label"] == label)
        recalls.append((common.fresh_run().predict(model, own)["prediction"] == label).mean())
    return round(float(recalls[0] - recalls[1]) / SHARE, 2)


def spread(settings, data, share, seed):
    """The cue on that share of all images, whatever their class: it is planted by false labels."""
    images, names = data.load(range(len(data)), InputSpec((32, 32))).images, data.class_names
    spared = torch.from_numpy(np.random.default_rng(seed).random(len(data)) >= share).long()
    splits = dict.fromkeys(SPLITS, TensorImages(images, spared, ("carries", "spared")))
    made = Planted(classes=("carries",), **settings).make_from(splits, seed).splits["train"]
    images = made.load(range(len(data)), InputSpec((32, 32))).images
    return TensorImages(images, torch.from_numpy(data.table["label"]), names)


def cases(seed, cifar):
    """Each case's description, model and images."""
    twin = None
    names = np.random.default_rng(seed).choice(cifar["train"].class_names, len(CUES), replace=False)
    for (cue, settings), name in zip(CUES.items(), names.tolist(), strict=True):
        made = Planted(classes=(name,), share=SHARE, **settings).make_from(cifar, seed).in_memory()
        if twin is None:
            twin = trained(made.clean["train"], seed)
        mixed = spread(settings, made.clean["train"], SHARE / len(twin.class_names), seed)
        models = {
            "planted": trained(made.splits["train"], seed),
            "clean twin": twin,
            "spread twin": trained(mixed, seed),
        }
        for case, model in models.items():
            about = {"cue": cue, "case": case, "on": name, "gain": gain(model, made, name)}
            yield about, model, made.splits["test"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, help="tuning used seeds 0 and 1")
    seed, folder, rows = parser.parse_args().seed, common.unpacked("cifar10"), []
    cifar = {split: cuecheck.load_images(folder / split) for split in ("train", "test")}
    for about, model, data in cases(seed, cifar):
        rows.append({"seed": seed, **about, **audited(model, data, seed)})
        print(rows[-1], flush=True)
    common.save(f"slices-{seed}", {"audits": rows})


if __name__ == "__main__":
    main()
