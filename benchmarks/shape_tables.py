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
STEPS, TRAINING, TESTING, CORRUPTED, ATTACKED = 400, 5000, 2000, 200, 200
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
    """Yields each row's name, its audit and its saved model."""
    out = common.OUTPUT / "shape-tables" / name
    rows = cuecheck.mitigate(
        "builtin:small-cnn",
        splits["train"],
        val=splits["val"],
        test=splits["test"],
        remedies=remedies,
        probes=probes,
        settings={"train.steps": STEPS, "train.copies": 2, **settings},
        out=out,
        overwrite=True,
        quiet=True,
    ).rows
    for remedy, row in rows.items():
        if row.failure:
            raise RuntimeError(f"{remedy}: {row.failure}")
        yield remedy, cuecheck.load_audit(out / "audits" / remedy), out / "models" / remedy


def robustness(name, splits, remedies, epsilon, settings=None):
    settings = {
        "attacks": {"epsilon": epsilon, "images": ATTACKED},
        "corruptions": {"images": CORRUPTED, "names": BENCHMARK},
        **(settings or {}),
    }
    probes = ["corruptions", "attacks"]
    for remedy, audit, model in compared(name, splits, remedies, probes, settings):
        attacks = audit.results["attacks"]
        figures = {
            "clean": audit.accuracy.value,
            "corrupted": 1 - audit.results["corruptions"].estimates["mean_error"].value,
            "pgd": attacks.estimates["pgd_accuracy"].value,
            "masked": attacks.details["masked_gradients"],
        }
        print(name, remedy, figures, flush=True)
        yield remedy, figures, model


def fashion(folder):
    rows = robustness("fashion", fashion_splits(folder), [EDGES], 25 / 255)
    common.save("fashion", {"rows": {remedy: figures for remedy, figures, _ in rows}})


def augmenting(folder):
    settings = {f"{EDGES}.pipeline": False}
    rows = robustness("augmenting", fashion_splits(folder), [EDGES], 25 / 255, settings)
    common.save("augmenting", {"rows": {remedy: figures for remedy, figures, _ in rows}})


def backdoor(folder):
    splits, target = fashion_splits(folder), GARMENTS[1]
    poisoning = Planted("backdoor", target=target, strength=FAINT, poisoned=POISONED)
    splits["train"] = poisoning.make_from(splits).in_memory().splits["train"]
    settings, rows = {"backdoor": {"target": target, "strength": FAINT}}, {}
    for remedy, audit, _ in compared("backdoor", splits, [EDGES], ["backdoor"], settings):
        found = audit.results["backdoor"].estimates
        rows[remedy] = {key: found[key].value for key in ("success_rate", "clean_rate")}
        rows[remedy]["clean"] = audit.accuracy.value
        print("backdoor", remedy, rows[remedy], flush=True)
    common.save("backdoor", {"rows": rows})


def cifar(_):
    splits = cifar_splits()
    found = list(robustness("cifar", splits, ON_CIFAR, 8 / 255))
    for method in ("drape", "adain"):  # stylize trains on the first, so the second is its test
        made = CueConflict(method=method).make_from({k: splits[k] for k in ("train", "test")})
        images = made.in_memory().splits["test"]
        for remedy, figures, model in found:
            audit = cuecheck.audit(model, images, probes=["cue-conflict"], quiet=True)
            estimates = audit.results["cue-conflict"].estimates
            figures[method] = {key: estimates[key].value for key in ("shape_bias", "shape_rate")}
            print(method, remedy, figures[method], flush=True)
    common.save("cifar", {"rows": {remedy: figures for remedy, figures, _ in found}})


def main():
    parts = {part.__name__: part for part in (fashion, augmenting, backdoor, cifar)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--fashion", type=Path, default=common.FASHION)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.fashion)


if __name__ == "__main__":
    main()
