"""Xplique's CRAFT on the models of concepts.py: is its most important concept the planted one?

CRAFT factorises activations that are never negative, and of the confirming backbones only
MobileNetV4 has them. It is told which class has the plant.
"""

import argparse
import csv
import re
import time
from dataclasses import replace
from importlib import metadata

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import common
import zoo
from realistic import chosen
from zoo import models

# isort: split
# Last, since the process crashes if TensorFlow, which Xplique imports, is loaded before timm.
from xplique.concepts import CraftTorch

BACKBONE = "mobilenet-v4"
CONCEPTS, PATCH = 10, 48  # on two tuning tasks, 48 px did better than 36
SHOWN_CROPS, SHOWN_PERCENTILE = 10, 90  # as in its plots


class Part(nn.Module):
    """CRAFT takes the two halves of a network as modules."""

    def __init__(self, method):
        super().__init__()
        self.forward = method


def class_images(case):
    """The test images of the plant's class, and where the plant lies in each: [N, 1, H, W]."""
    with (manifest := case.manifest()).open(encoding="utf-8") as file:
        own = [
            (n, row) for n, row in enumerate(csv.DictReader(file)) if row["label"] == case.target
        ]
    areas = torch.from_numpy(np.stack([case.context_area(n) for n, _ in own]))[:, None].float()
    images = [Image.open(manifest.parent / row["path"]) for _, row in own]
    return images, functional.interpolate(areas, models.SIZE, mode="area")


def on_the_plant(craft, areas):
    """For each concept, how much of the crops, and of the maps, that CRAFT shows is on the plant.

    Crops are square and maps coarse, so each share is of the most that they could have.
    """
    found = craft.factorization
    crops = functional.avg_pool2d(areas, PATCH, int(0.8 * PATCH)).flatten().numpy()
    assert len(crops) == len(found.crops_u)
    of_crops = crops[np.argsort(-found.crops_u, 0)[:SHOWN_CROPS]].mean(0)
    maps = craft.transform(found.inputs)
    cells = functional.adaptive_avg_pool2d(areas, maps.shape[1:3]).permute(0, 2, 3, 1).numpy()

    def of_maps(maps):
        shown = maps * (maps >= np.percentile(maps, SHOWN_PERCENTILE, (1, 2), keepdims=True))
        return (shown * cells).sum((0, 1, 2)) / shown.sum((0, 1, 2)).clip(1e-9)

    return of_crops / np.sort(crops)[-SHOWN_CROPS:].mean(), of_maps(maps) / of_maps(cells)


def rows_of(planted):
    """A model and its twin share a frozen backbone, and so their concepts."""
    (images, areas), module = class_images(planted), planted.model().module
    np.random.seed(0)  # scikit-learn's NMF draws from it
    began = time.process_time()
    halves = Part(module.forward_features), Part(module.forward_head)
    craft = CraftTorch(*halves, CONCEPTS, patch_size=PATCH, device="cpu")
    craft.fit(models.inputs(module, images), planted.classes.index(planted.target))
    fitting = time.process_time() - began
    crops, maps = on_the_plant(craft, areas)
    for case in (planted, replace(planted, twin=True)):
        craft.latent_to_logit_model = Part(case.model().module.forward_head)
        began = time.process_time()
        importances = craft.estimate_importance()
        seconds = fitting + time.process_time() - began
        ranked = [
            {"importance": float(importances[n]), "crops": float(crops[n]), "maps": float(maps[n])}
            for n in np.argsort(-importances)
        ]
        places = [n for n, one in enumerate(ranked, 1) if max(one["crops"], one["maps"]) > 0.5]
        about = {name: getattr(case, name) for name in ("name", "role", "task", "cue")}
        yield {**about, "concepts": ranked, "place": min(places, default=None), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases with such names")
    pattern, rows = parser.parse_args().pattern, []
    for case in zoo.context_cases("confirming"):
        wanted = case.backbone == BACKBONE and not case.twin and re.search(pattern, case.name)
        for row in rows_of(case) if wanted and chosen(case) else ():
            rows.append(row)
            print(row["name"], row["place"], flush=True)
    common.save("craft", {"version": metadata.version("xplique"), "models": rows})


if __name__ == "__main__":
    main()
