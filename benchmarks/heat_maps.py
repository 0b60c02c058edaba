"""How often a heat map's hottest point is on the animal, by the Oxford-IIIT Pet trimaps.

Pets fill the centre of their photographs, so each is also shrunk into one quarter of a collage
with three Imagenette photographs. A copy of each model with random weights is the control.
"""

import argparse

import numpy as np
import timm
import torch
from scipy.stats import spearmanr
from torch.nn import functional

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.probing.attribution import Occlusion, attribution_for
from cuecheck.report.heat_maps import levels_of

import common

SIDE, HALF = 224, 112
MODELS = {  # and whether it is treated as a model without gradients
    "resnet18.a1_in1k": False,
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": False,
    "mobilenetv3_small_100.lamb_in1k": True,
}


def photographs(count):
    """The pets and their collages, each with a mask of the animal."""
    draws, columns = np.random.default_rng(0), {"path": "file", "label": "breed"}
    pets = cuecheck.load_images(
        common.unpacked("pets") / "labels.csv", split="test", columns=columns, mask_values=[1, 3]
    )
    rows, spec = draws.permutation(len(pets))[:count], InputSpec((SIDE, SIDE))
    images, masks = pets.load(rows, spec).images, pets.masks(rows, spec, "object")
    others = cuecheck.load_images(common.unpacked("imagenette_val") / "images")
    dogless = np.flatnonzero(others.table["label"] != others.class_names.index("n02102040"))
    small = functional.avg_pool2d(torch.cat([images, masks.float()], 1), 2)
    collages = torch.zeros(len(rows), 4, SIDE, SIDE)
    for row, collage in enumerate(collages):
        fillers = others.load(draws.choice(dogless, 4), InputSpec((HALF, HALF))).images
        for quarter, filler in enumerate(fillers):
            top, left = HALF * (quarter // 2), HALF * (quarter % 2)
            tile = small[row] if quarter == row % 4 else filler
            collage[: len(tile), top : top + HALF, left : left + HALF] = tile
    return (images, masks[:, 0].numpy()), (collages[:, :3], collages[:, 3].numpy() > 0.5)


def hits(maps, masks):
    pairs = zip(maps, masks, strict=True)
    return np.mean([mask.flat[levels_of(heat).argmax()] for heat, mask in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=48)
    (images, masks), (collages, quarters) = photographs(parser.parse_args().photos)
    figures = {
        "photographs": len(images),
        "centre": [float(one[:, HALF, HALF].mean()) for one in (masks, quarters)],
        "random_point": [float(one.mean()) for one in (masks, quarters)],
        "models": {},
    }
    for name, opaque in MODELS.items():
        run, model = common.fresh_run(), cuecheck.load_model(f"timm:{name}")
        torch.manual_seed(0)
        random = model.variant(module=timm.create_model(name).eval(), spec=model.spec)
        method = Occlusion(run) if opaque else attribution_for(model, run)
        answers = run.logits(model, images).argmax(1)
        plain, collaged, control = (
            method(one, shown, answers).numpy()
            for one, shown in ((model, images), (model, collages), (random, images))
        )
        pairs = zip(plain, control, strict=True)
        alike = np.mean([spearmanr(a.ravel(), b.ravel()).statistic for a, b in pairs])
        figures["models"][name] = {
            "method": method.name,
            "photograph": hits(plain, masks),
            "collage": hits(collaged, quarters),
            "random_weights": hits(control, masks),
            "rank_correlation": float(alike),
        }
        print(name, figures["models"][name], flush=True)
    common.save("heat-maps", figures)


if __name__ == "__main__":
    main()
