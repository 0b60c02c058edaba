"""FGSM and PGD against Foolbox's, with ResNet-20 on CIFAR-10.

Foolbox gets float64 logits: in float32 its loss rounds away on confident images, which weakens it.
"""

import argparse

import foolbox
import torch

import cuecheck
from cuecheck.cues.robustness.attacks import Fgsm, Pgd
from cuecheck.probing import paired

import common


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=300)
    model = cuecheck.load_model("builtin:resnet20", **common.RESNET20)
    model, data = common.bound(model, common.unpacked("cifar10") / "test")
    run = common.fresh_run()
    rows = paired.sampled(data, parser.parse_args().images, run, "reference")
    batch = data.load(rows, model.spec)
    precise = model.variant()
    precise.forward = lambda images: model(images).double()
    wrapped = foolbox.PyTorchModel(precise.eval(), bounds=(0, 1), device="cpu")
    torch.manual_seed(0)
    pgd = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=20)
    for levels in (1, 2):
        epsilon = levels / 255
        pairs = {"FGSM": (Fgsm, foolbox.attacks.FGSM()), "PGD": (Pgd, pgd)}
        for name, (kind, reference) in pairs.items():
            attacked = run.edited(batch, kind(model, run, epsilon)).images
            ours = run.logits(model, attacked).argmax(1) == batch.labels
            parts = zip(batch.images.contiguous().split(50), batch.labels.split(50), strict=True)
            theirs = ~torch.cat([reference(wrapped, *part, epsilons=epsilon)[2] for part in parts])
            print(
                f"{name:5}{levels}/255: accuracy {ours.float().mean():.3f}, Foolbox "
                f"{theirs.float().mean():.3f}; {int((ours != theirs).sum())} images differ",
                flush=True,
            )


if __name__ == "__main__":
    main()
