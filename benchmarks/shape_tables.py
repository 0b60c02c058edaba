"""Remedies on Fashion-MNIST and CIFAR-10, by accuracy, shape bias, corruptions, PGD and backdoors.

Each remedy is trained twice: on clean images, and with 5% of them poisoned.
"""

import argparse
import json
from pathlib import Path

import torch
from torch.nn import functional

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import TensorImages
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.restyled import CueConflict

import common

EDGES = "edge-deformation"
ROWS = {
    "plain": ("erm", {}),
    "augmix": ("augmix", {}),
    "augmax": ("augmax", {}),
    "pixmix": ("pixmix", {}),
    "stylize": ("stylize", {}),
    "mixed": ("stylize", {"chance": 0.5}),
    "online": (EDGES, {}),
    "offline": (EDGES, {"mode": "offline"}),
    "mixstyle": ("mixstyle", {}),
    "adversarial": ("adversarial", {}),
}
ABLATIONS = {
    "warp the image": (EDGES, {"generator": "none"}),
    "canny alone": (EDGES, {"edges": "canny"}),
    "pix2pix": (EDGES, {"generator": "pix2pix"}),
    "lambda 0": (EDGES, {"strength": 0}),
    "lambda 0.1": (EDGES, {"strength": 0.1}),
    "lambda 0.2": (EDGES, {"strength": 0.2}),
    "grid 2": (EDGES, {"grid": 2}),
    "no edge loss": (EDGES, {"edge_weight": 0}),
    "with pgd": (EDGES, {"pgd_steps": 3, "epsilon": 25 / 255}),
}
GARMENTS = "top trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
STEPS, TRAINING, TESTING = 600, 5000, 2000


def fashion(folder):
    """Padded to 32 px. The outlines serve as masks, from inside which textures are cut."""

    def part(name, count):
        grey, labels = (torch.tensor(x[:count]) for x in common.fashion_mnist(folder, name))
        grey = functional.pad(grey[:, None] / 255, (2, 2, 2, 2))
        return TensorImages(
            grey.repeat(1, 3, 1, 1), labels, GARMENTS, name, {"object": grey > 0.04}
        )

    return part("train", TRAINING), part("t10k", TESTING)


def cifar(_):
    def part(name):
        data = cuecheck.load_images(common.unpacked("cifar10") / name)
        batch = data.load(range(len(data)), InputSpec((32, 32)))
        return TensorImages(batch.images, batch.labels, data.class_names, name)

    return part("train"), part("test")


class Table:
    def __init__(self, name, train, test, decoder):
        self.name, self.train, self.test = name, train, test
        self.target, splits = train.class_names[1], {"train": train, "val": test, "test": test}
        poisoning = Planted("backdoor", target=self.target)
        self.poisoned = poisoning.make_from(splits).in_memory().splits["train"]
        # drape is what stylize trains on, so adain is the fair test of it.
        recipes = {
            "adain": CueConflict(method="adain", decoder=decoder),
            "drape": CueConflict(),
        }
        self.conflicts = {}
        for method, recipe in recipes.items():
            made = recipe.make_from({"train": train, "test": test}).in_memory()
            self.conflicts[method] = made.splits["test"]
            print(name, method, *made.notes, flush=True)

    def audited(self, train, remedy, own, probes, settings):
        out = common.OUTPUT / "shape-tables" / self.name / remedy
        row = cuecheck.mitigate(
            "builtin:small-cnn",
            train,
            test=self.test,
            remedies=[remedy],
            probes=probes,
            settings={
                "train.steps": STEPS,
                "backdoor.target": self.target,
                remedy: own,
                **settings,
            },
            out=out,
            overwrite=True,
            quiet=True,
        ).rows[remedy]
        if row.failure:
            raise RuntimeError(row.failure)
        return cuecheck.load_audit(out / "audits" / remedy), out / "models" / remedy

    def row(self, remedy, own, poison):
        epsilon = (25 if self.name == "fashion" else 8) / 255
        own = {**own, "epsilon": epsilon} if remedy == "adversarial" else own
        settings = {"attacks.epsilon": epsilon, "attacks.images": 500, "corruptions.images": 300}
        probes = ["corruptions", "attacks", "backdoor"]
        audit, model = self.audited(self.train, remedy, own, probes, settings)
        found = {name: result.estimates for name, result in audit.results.items()}
        figures = {
            "clean": audit.accuracy.value,
            "corrupted": 1 - found["corruptions"]["mean_error"].value,
            "pgd": found["attacks"]["pgd_accuracy"].value,
            "unpoisoned": found["backdoor"]["success_rate"].value,
        }
        for method, images in self.conflicts.items():
            result = cuecheck.audit(model, images, probes=["cue-conflict"], quiet=True).results
            for key in ("shape_bias", "shape_rate"):
                figures[f"{key} {method}"] = result["cue-conflict"].estimates[key].value
        if poison:
            audit, _ = self.audited(self.poisoned, remedy, own, ["backdoor"], {})
            figures["backdoor"] = audit.results["backdoor"].estimates["success_rate"].value
        return {key: round(100 * value, 1) for key, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=("fashion", "cifar"))
    parser.add_argument("rows", nargs="*", default=list(ROWS), help="or: ablations")
    parser.add_argument("--fashion", type=Path, default=common.FASHION)
    parser.add_argument("--decoder", type=Path, help="AdaIN's. Default: trained on the data")
    arguments = parser.parse_args()
    sets = {"fashion": fashion, "cifar": cifar}[arguments.data](arguments.fashion)
    table = Table(arguments.data, *sets, arguments.decoder)
    for title in ABLATIONS if arguments.rows == ["ablations"] else arguments.rows:
        figures = table.row(*{**ROWS, **ABLATIONS}[title], poison=title in ROWS)
        print(arguments.data, title, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
