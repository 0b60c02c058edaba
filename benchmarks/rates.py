"""Each judging probe's verdicts on one seed's planted models and twins, with default settings.

The truth needs no probe. For a cue in one class, `reliance` is the rise in the share of other
classes' test images that are taken for it once they carry the very cue. For a co-object in every
class, it is the accuracy lost when co-objects are dealt at random. Never tune on seeds from 9000:
the strengths were chosen on seed 8000, by reliance alone.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import torch

import cuecheck
from cuecheck.data.imageset import TensorImages
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.planted import Planted
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import common
from rate_scenes import SIDE, scenes

LEVELS = ("weak", "medium", "strong")
WIDTH, SCHEDULE = 8, Schedule(steps=250, batch_size=32, learning_rate=0.01)


@dataclasses.dataclass(frozen=True)
class Family:
    """A cue, its opacity or amplitude at each level, and the probes that should find it."""

    cue: str
    strengths: tuple[float, float, float]
    probes: tuple[str, ...]
    share: float = 1.0

    def recipe(self, strength, names, seed):
        target = str(np.random.default_rng([seed, FAMILIES.index(self)]).choice(names))
        classes = tuple(names) if self.cue == "region" else (target,)
        return Planted(self.cue, classes, self.share, strength)


FAMILIES = (
    Family("frequency", (0.035, 0.045, 0.06), ("frequency",)),
    Family("watermark", (0.35, 0.5, 1.0), ("watermark",)),
    Family("overlay", (0.65, 0.8, 1.0), ("overlay", "artefacts")),
    Family("colour", (0.05, 0.1, 0.3), ("colour",)),
    Family("background", (0.2, 0.3, 0.6), ("background",)),
    Family("region", (0.35, 0.5, 1.0), ("region", "groups", "randomise")),
    Family("background", (0.3, 0.5, 1.0), ("slices",), share=0.5),
)


def trained(images, seed):
    torch.manual_seed(seed)
    names = images.class_names
    model = cuecheck.Classifier(SmallCnn(len(names), WIDTH), names, size=SIDE, mean=0.5, std=0.25)
    return fit(model, Objective(), images, SCHEDULE, common.fresh_run(seed)).model


def planted(recipe, splits, seed):
    spare = splits["train"].select(np.arange(0, len(splits["train"]), 100))
    return recipe.make_from({**splits, "val": spare}, seed).in_memory()


def answers(model, data):
    return common.fresh_run().predict(model, data)["prediction"]


def reliance(model, made, seed):
    test, recipe = made.clean["test"], made.recipe
    if recipe.cue == "region":
        right = [
            answers(model, data) == test.table["label"] for data in (made.splits["test"], test)
        ]
        return right[0].mean() - right[1].mean()
    target = test.class_names.index(recipe.classes[0])
    others = test.table["label"] != target
    # The same seed draws the same cue, and false labels put it on the other classes.
    rows = range(len(test))
    swapped = TensorImages(
        test.load(rows, model.spec).images,
        torch.from_numpy(~others).long(),
        ("carries", "spared"),
        masks={name: test.masks(rows, model.spec, name) for name in test.mask_names},
    )
    everywhere = dataclasses.replace(recipe, classes=("carries",), share=1.0)
    moved = everywhere.make_from(dict.fromkeys(made.splits, swapped), seed).splits["test"]
    taken = [answers(model, data.select(others)) == target for data in (moved, test)]
    return taken[0].mean() - taken[1].mean()


def audited(model, data, probe, made, seed):
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "overlay": {"image": Path(scratch, "stamp.png")},
            "randomise": {"region": "co_object"},
            "groups": {"attributes": "co_object"},
        }.get(probe, {})
        if probe == "overlay":
            made.stamp.save(settings["image"])
        audit = cuecheck.audit(
            model, data, probes=[probe], settings={probe: settings}, seed=seed, quiet=True
        )
    result = audit.results[probe]
    if result.status != "ok":
        raise SystemExit(f"{probe} on seed {seed}: {result.reason}")
    return {
        "probe": probe,
        "verdict": result.verdict,
        "flagged": [name for name, found in result.classes.items() if found.verdict == "relies"],
        "accuracy": round(audit.accuracy.value, 3),
    }


def trials(seed):
    splits = scenes(seed)
    names, twins = splits["train"].class_names, {}
    for family in FAMILIES:
        for level, strength in zip(LEVELS, family.strengths, strict=True):
            made = planted(family.recipe(strength, names, seed), splits, seed)
            marked, clean = made.splits["test"], made.clean["test"]
            subjects = {level: trained(made.splits["train"], seed)}
            if level == LEVELS[-1]:
                kind = family.cue == "region"  # only there does the twin have something added
                if kind not in twins:
                    twins[kind] = trained(made.clean["train"], seed)
                subjects |= dict.fromkeys(("twin", "twin with cue"), twins[kind])
            for case, model in subjects.items():
                about = {"case": case, "planted": made.recipe.classes, "strength": strength}
                about["reliance"] = round(float(reliance(model, made, seed)), 3)
                for probe in family.probes:
                    # Groups need images in conflict, which the biased split lacks.
                    if probe == "groups" and case == "twin with cue":
                        continue
                    data = clean if case == "twin" or probe == "groups" else marked
                    yield audited(model, data, probe, made, seed) | about


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    seed = parser.parse_args().seed
    common.save(f"rates-{seed}", {"seed": seed, "audits": list(trials(seed))})


if __name__ == "__main__":
    main()
