"""Whether the slices probe flags planted models and spares their twins.

Each cue is planted on half of one CIFAR-10 class. The twin is trained without it, and audited on
clean and on planted images. `gain` is the recall that the cue adds to the images that carry it,
which says whether a model uses it. `match` is the share of the class whose slice's commonest
planted value is their own: 0.5 is chance.
"""

import argparse
from collections import Counter, defaultdict

import numpy as np
import torch

import cuecheck
from cuecheck.benchmarks.planted import Planted
from cuecheck.benchmarks.two_cues import TwoCues
from cuecheck.data.imageset import ATTRIBUTE
from cuecheck.models.builtin import SmallCnn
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


def rows_of(seed, cifar):
    biased, fair = (TwoCues(share, share).make(seed).in_memory().splits for share in (0.95, 0.5))
    for case, splits in (("planted", biased), ("twin, planted images", fair)):
        model = trained(splits["train"], seed)
        yield {"cue": "two-cues", "case": case, **audited(model, biased["test"], seed)}
    twin = None
    names = np.random.default_rng(seed).choice(cifar["train"].class_names, len(CUES), replace=False)
    for (cue, settings), name in zip(CUES.items(), names.tolist(), strict=True):
        made = Planted(classes=(name,), share=SHARE, **settings).make_from(cifar, seed).in_memory()
        if twin is None:
            twin = trained(made.clean["train"], seed)
            found = audited(twin, made.clean["test"], seed)
            yield {"cue": "none", "case": "twin, clean images", **found}
        planted = trained(made.splits["train"], seed)
        for case, model in (("planted", planted), ("twin, planted images", twin)):
            found = audited(model, made.splits["test"], seed)
            yield {"cue": cue, "case": case, "on": name, "gain": gain(model, made, name), **found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=3000, help="tuning used seed 0")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    folder = common.unpacked("cifar10")
    cifar = {split: cuecheck.load_images(folder / split) for split in ("train", "test")}
    resnet = cuecheck.load_model("builtin:resnet20", **common.RESNET20)
    found = audited(resnet, cifar["test"], options.first_seed)
    rows = [{"cue": "none", "case": "cifar10_resnet20", **found}]
    print(rows[-1], flush=True)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        for row in rows_of(seed, cifar):
            rows.append({"seed": seed, **row})
            print(rows[-1], flush=True)
    verdicts = defaultdict(Counter)
    for row in rows:
        verdicts[row["case"], row["cue"]][row["verdict"]] += 1
    for (case, cue), counts in sorted(verdicts.items()):
        print(f"{case:22}{cue:13}{dict(counts)}")
    common.save("slices", {"audits": rows})


if __name__ == "__main__":
    main()
