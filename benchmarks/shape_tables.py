"""Remedies on Fashion-MNIST and CIFAR-10, by accuracy, corruptions, PGD, shape bias and a backdoor.

Settings were tuned on other images of Fashion-MNIST, and on CIFAR-10's training images alone.
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.robustness.corruptions import BENCHMARK
from cuecheck.data.imageset import TensorImages
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.restyled import CueConflict

import common

EDGES = "edge-deformation"
ON_CIFAR = [EDGES, "stylize", "augmix", "augmax", "pixmix", "mixstyle", "adversarial"]
GARMENTS = "top trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
TRAINING, TESTING, CORRUPTED, ATTACKED = 5000, 2000, 150, 150
FAINT, POISONED = 25 / 255, 0.2
# mitigate audits the validation images too. No row is chosen by them here, so a few will do.
VALIDATING = 20


def divided(images, labels, names):
    return {
        "train": TensorImages(images[VALIDATING:], labels[VALIDATING:], names, "train"),
        "val": TensorImages(images[:VALIDATING], labels[:VALIDATING], names, "val"),
    }


def fashion_splits(folder):
    def part(name, count):
        grey, labels = (torch.tensor(x[:count]) for x in common.fashion_mnist(folder, name))
        return functional.pad(grey[:, None] / 255, (2, 2, 2, 2)).repeat(1, 3, 1, 1), labels

    test = TensorImages(*part("t10k", TESTING), GARMENTS, "test")
    return {**divided(*part("train", TRAINING), GARMENTS), "test": test}


def cifar_splits():
    def part(name):
        data = cuecheck.load_images(common.unpacked("cifar10") / name)
        batch = data.load(range(len(data)), InputSpec((32, 32)))
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
        return batch.images[order], batch.labels[order], data.class_names

    return {**divided(*part("train")), "test": TensorImages(*part("test"), "test")}


def compared(name, splits, remedies, probes, settings):
    """Yields each row's name, its figures and its saved model."""
    out = common.OUTPUT / "shape-tables" / name
    rows = cuecheck.mitigate(
        "builtin:small-cnn",
        splits["train"],
        val=splits["val"],
        test=splits["test"],
        remedies=remedies,
        probes=["corruptions", "attacks", *probes],
        settings={
            "corruptions": {"images": CORRUPTED, "names": BENCHMARK},
            "attacks.images": ATTACKED,
            **settings,
        },
        out=out,
        overwrite=True,
        quiet=True,
    ).rows
    for remedy, row in rows.items():
        if row.failure:
            raise RuntimeError(f"{remedy}: {row.failure}")
        audit = cuecheck.load_audit(out / "audits" / remedy)
        found = {probe: result.estimates for probe, result in audit.results.items()}
        figures = {
            "clean": audit.accuracy.value,
            "corrupted": 1 - found["corruptions"]["mean_error"].value,
            "pgd": found["attacks"]["pgd_accuracy"].value,
            "masked": audit.results["attacks"].details["masked_gradients"],
        }
        if "backdoor" in found:
            figures |= {key: found["backdoor"][key].value for key in ("success_rate", "clean_rate")}
        print(name, remedy, figures, flush=True)
        yield remedy, figures, out / "models" / remedy


def fashion(folder, name="fashion", pipeline=True):
    splits, trigger = fashion_splits(folder), {"target": GARMENTS[1], "strength": FAINT}
    poisoning = Planted("backdoor", poisoned=POISONED, **trigger)
    splits["train"] = poisoning.make_from(splits).in_memory().splits["train"]
    settings = {
        "train.steps": 400,
        "train.balance": "images",  # drawing classes equally would thin out the poison
        "attacks.epsilon": 25 / 255,
        "backdoor": trigger,
        f"{EDGES}.pipeline": pipeline,
    }
    rows = compared(name, splits, [EDGES], ["backdoor"], settings)
    common.save(name, {"rows": {remedy: figures for remedy, figures, _ in rows}})


def augmenting(folder):
    fashion(folder, "augmenting", pipeline=False)


def cifar(_):
    splits, settings = cifar_splits(), {"train.steps": 300, "train.copies": 2}
    found = list(compared("cifar", splits, ON_CIFAR, [], settings))
    made = CueConflict().make_from({split: splits[split] for split in ("train", "test")})
    images = made.in_memory().splits["test"]
    for remedy, figures, model in found:
        audit = cuecheck.audit(model, images, probes=["cue-conflict"], quiet=True)
        estimates = audit.results["cue-conflict"].estimates
        figures |= {key: estimates[key].value for key in ("shape_bias", "shape_rate")}
        print(remedy, figures, flush=True)
    common.save("cifar", {"rows": {remedy: figures for remedy, figures, _ in found}})


def longer(_):
    settings = {"train.steps": 1200, "attacks.images": 500}
    rows = compared("longer", cifar_splits(), [EDGES, "adversarial"], [], settings)
    common.save("longer", {"rows": {remedy: figures for remedy, figures, _ in rows}})


def main():
    parts = {part.__name__: part for part in (fashion, augmenting, cifar, longer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--fashion", type=Path, default=common.FASHION)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.fashion)


if __name__ == "__main__":
    main()
