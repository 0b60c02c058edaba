"""How often each probe flags a model planted with its cue, and how often it flags the twin.

Even seeds plant in drawn shapes, and odd ones in CIFAR-10. Each twin is trained without the cue,
then audited twice: on clean images, and on the planted ones.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import cuecheck
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.two_cues import TwoCues
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule
from cuecheck.workflows.make import save_benchmark

import common

CUES = ("watermark", "overlay", "colour", "background", "region")
TWO_CUE_PROBES = ("background", "region", "groups")


def trained(images, seed):
    torch.manual_seed(seed)
    names = images.class_names
    model = cuecheck.Classifier(SmallCnn(len(names)), names, size=32, mean=0.5, std=0.25)
    return fit(model, Objective(), images, Schedule(), common.fresh_run(seed)).model


def audited(model, data, probe, seed, **settings):
    audit = cuecheck.audit(
        model, data, probes=[probe], settings={probe: settings}, seed=seed, quiet=True
    )
    result = audit.results[probe]
    judged = [result.judged, *(j.judged for j in result.classes.values())]
    values = [e.value for estimates in judged for e in estimates.values() if e.value is not None]
    flagged = [name for name, j in result.classes.items() if j.verdict == "relies"]
    return {"verdict": result.verdict, "largest": round(max(values), 3), "classes": flagged}


def planted_rows(seed, scratch):
    source, twin = None, None
    names = ("cross", "disc", "frame", "ring", "square", "triangle")
    if seed % 2:
        cifar = common.unpacked("cifar10")
        source = {split: cuecheck.load_images(cifar / split) for split in ("train", "test")}
        names = source["train"].class_names
    for cue in CUES:
        name = str(np.random.default_rng([seed, CUES.index(cue)]).choice(names))
        plan = Planted(cue=cue, classes=(name,))
        made = (plan.make_from(source, seed) if source else plan.make(seed)).in_memory()
        if twin is None or cue == "region":  # only there does the twin have something added
            twin = trained(made.clean["train"], seed)
        model = trained(made.splits["train"], seed)
        variants = {cue: {}}
        if cue == "overlay":
            made.stamp.save(scratch / "stamp.png")
            variants = {cue: {"image": scratch / "stamp.png"}}
        elif cue == "background":
            variants = {"background, proxy": {"masks": "proxy"}, **({} if source else variants)}
        cases = {
            "planted model": (model, made.splits),
            "twin, clean images": (twin, made.clean),
            "twin, planted images": (twin, made.splits),
        }
        for title, settings in variants.items():
            for case, (subject, splits) in cases.items():
                found = audited(subject, splits["test"], cue, seed, **settings)
                data = "cifar10" if source else "shapes"
                yield dict(seed=seed, data=data, probe=title, case=case, planted=name, **found)


def two_cue_rows(seed, scratch):
    """Both models are audited on the biased set, whose training images lend their cues."""
    biased = TwoCues().make(seed).in_memory()
    save_benchmark(biased, scratch / "two-cues")
    fair = TwoCues(0.5, 0.5).make(seed).in_memory()
    for case, made in (("planted model", biased), ("twin, planted images", fair)):
        model = trained(made.splits["train"], seed)
        for probe in TWO_CUE_PROBES:
            found = audited(model, scratch / "two-cues" / "test.csv", probe, seed)
            yield dict(seed=seed, data="two-cues", probe=probe, case=case, **found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=2000, help="tuning used lower ones")
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    rows = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            for source in (planted_rows, two_cue_rows):
                for row in source(seed, Path(scratch)):
                    print(row, flush=True)
                    rows.append(row)
    for key in sorted({(row["probe"], row["data"], row["case"]) for row in rows}):
        some = [row for row in rows if (row["probe"], row["data"], row["case"]) == key]
        largest = [row["largest"] for row in some]
        verdicts = dict(Counter(row["verdict"] for row in some))
        print(f"{key[0]:18}{key[1]:9}{key[2]:22}{min(largest):6} to {max(largest):6} {verdicts}")
    common.save("cues", {"audits": rows})


if __name__ == "__main__":
    main()
