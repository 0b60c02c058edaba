"""A model whose frozen body keeps each image's features on disk.

Head-only runs then pay for an image once, however many heads are trained and audited. The
numbers are the real model's: only repeated passes are saved.
"""

import dataclasses
import hashlib
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

import cuecheck
from cuecheck.engine.run import Run
from cuecheck.models import heads

import common

_BODIES = {}


class Body(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, images):
        body, run, folder = _BODIES[self.name]
        if images.requires_grad:
            return body(images)
        names = [hashlib.sha256(image.contiguous().numpy()).hexdigest() for image in images]
        files = [folder / f"{name[:32]}.npy" for name in names]
        if new := [row for row, file in enumerate(files) if not file.exists()]:
            for row, features in zip(new, run.logits(body, images[new]), strict=True):
                np.save(files[row], features.numpy())
        return torch.from_numpy(np.stack([np.load(file) for file in files]))


def load(name):
    model = cuecheck.load_model(name, crop=1)
    path = heads.find_head(model)
    folder = common.OUTPUT / "features" / name.replace("/", "-").replace(":", "-")
    folder.mkdir(parents=True, exist_ok=True)
    _BODIES[name] = heads.body_of(model, path), Run(device="cpu", cache=False, quiet=True), folder
    module = nn.Sequential(OrderedDict(body=Body(name), head=model.module.get_submodule(path)))
    spec = dataclasses.replace(model.spec, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    kept = model.variant(module=module, spec=spec)
    kept.recipe = None
    return kept
