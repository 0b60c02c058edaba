"""Remedies on textured-shapes: alone, beside a watermark, by style method, and on a new task."""

import argparse
from dataclasses import dataclass

import numpy as np
import torch

import cuecheck
from cuecheck.cues.texture.remedies import texture
from cuecheck.cues.watermark.remedies import watermark
from cuecheck.data.imageset import TensorImages
from cuecheck.plugins import register
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.textured_shapes import TexturedShapes
from cuecheck.training.augmentation import AugmentingRemedy

import common


@register("stacked", revision=1)
@dataclass(frozen=True)
class Stacked(AugmentingRemedy):
    """The edits of stylize and watermark-aug together."""

    def augmentations(self, model, context):
        return [texture(model, context), watermark(model, context)]


def compared(name, splits, remedies, probes, seed, settings=None, model="builtin:small-cnn"):
    out = common.OUTPUT / "shape-planted" / f"{name}-{seed}"
    comparison = cuecheck.mitigate(
        model,
        splits["train"],
        val=splits.get("val"),
        test=splits["test"],
        remedies=remedies,
        probes=probes,
        settings=settings,
        seed=seed,
        out=out,
        overwrite=True,
        quiet=True,
    )
    for remedy, row in comparison.rows.items():
        if row.failure:
            print(f"{name}, seed {seed}, {remedy}: {row.failure}")
            continue
        audit = cuecheck.load_audit(out / "audits" / remedy)
        figures = {"accuracy": audit.accuracy.value}
        for result in audit.results.values():
            figures = {k: e.value for k, e in result.estimates.items() if k in SHOWN} | figures
        if watermark := audit.results.get("watermark"):
            figures["pull"] = watermark.classes["cross"].estimates["pull"].value
        if name.startswith("transfer"):
            figures = {key: e.value for key, e in {"auroc": row.auroc, **row.recall}.items()}
        shown = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
        print(f"{name}, seed {seed}, {remedy}: {shown}", *row.training.notes, flush=True)
    return out


SHOWN = ("shape_bias", "shape_rate", "control_accuracy", "shape_score", "texture_score", "gap")


def shapes(seed, **settings):
    splits = TexturedShapes(**settings).make(seed).in_memory().splits
    return {"train": splits["train"], "test": splits["test"]}


def alone(seed, remedies):
    probes = ["cue-conflict", "shape-dimensions"]
    compared("alone", shapes(seed), remedies or ["stylize", "edge-deformation"], probes, seed)
    compared("twin", shapes(seed, predictive=False), ["erm"], probes, seed)


def watermarked(seed, remedies):
    """Every cross carries a watermark in training. No held-out image does."""
    made = Planted("watermark").make_from(TexturedShapes().make(seed).splits, seed).in_memory()
    splits = {**made.clean, "train": made.splits["train"]}
    remedies = remedies or ["watermark-aug", "stylize", "stacked", "lle", "auto"]
    settings = {"lle.shifts": "texture,watermark"} if "lle" in remedies else {}
    compared("watermarked", splits, remedies, ["cue-conflict", "watermark"], seed, settings)


def methods(seed, names):
    for method in names or ("drape", "fourier", "adain"):
        settings = {"stylize.method": method, "train.copies": 1}
        compared(method, shapes(seed), ["stylize"], ["cue-conflict"], seed, settings)


def lesions(count, seed):
    """A new, imbalanced task. One blob in ten has a ragged outline; its texture is random."""
    draw = torch.Generator().manual_seed(seed)

    def between(low, high, *shape):
        return low + (high - low) * torch.rand(count, *(shape or (1,)), 1, 1, generator=draw)

    labels = (torch.arange(count) % 10 == 0).long()
    axis = torch.linspace(-1, 1, 32)
    x, y = axis - between(-0.15, 0.15), axis[:, None] - between(-0.15, 0.15)
    ragged = between(0, 0.08) + labels.view(-1, 1, 1, 1) * between(0.05, 0.25)
    lobes = between(3, 6).floor() * torch.atan2(y, x) + between(0, 7)
    inside = (16 * (between(0.45, 0.65) * (1 + ragged * lobes.sin()) - x.hypot(y)) + 0.5).clamp(
        0, 1
    )
    turn = between(0, np.pi)
    grain = (between(15, 35) * (x * turn.cos() + y * turn.sin())).sin()
    images = between(0.6, 0.8, 3) + inside * (0.12 * grain - between(0.2, 0.45, 3))
    images += 0.02 * torch.randn(images.shape, generator=draw)
    return TensorImages(images.clamp(0, 1), labels, ("even", "ragged"), f"lesions {seed}")


def transfer(seed, _):
    starts = compared("start", shapes(seed), ["stylize"], ["cue-conflict"], seed) / "models"
    splits = {"train": lesions(600, 2 * seed), "test": lesions(2000, 2 * seed + 1)}
    for start in ("erm", "stylize"):
        for layers in ("head", "all"):
            settings = {"train.layers": layers, "train.balance": "classes"}
            name = f"transfer-{start}-{layers}"
            compared(name, splits, ["erm"], ["texture"], seed, settings, starts / start)


def main():
    parts = {part.__name__: part for part in (alone, watermarked, methods, transfer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help="of remedies, or of style methods")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="tuning used 100")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        parts[arguments.part](seed, arguments.names)


if __name__ == "__main__":
    main()
