"""Pretrained backbones under a fitted head, or with their last stage or all layers tuned too."""

import functools

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

import cuecheck

SIZE = 128
# timm's name, and the parameters that make up the last stage.
BACKBONES = {
    "resnet18": ("resnet18.a1_in1k", ("layer4.",)),
    "mobilenet-small": ("mobilenetv3_small_100.lamb_in1k", ("blocks.4.", "blocks.5.", "conv_head")),
    "vit-tiny": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", ("blocks.11.", "norm.")),
    "mobilenet-large": ("mobilenetv3_large_100.ra_in1k", ("blocks.5.", "blocks.6.", "conv_head")),
    "deit-tiny": ("deit_tiny_patch16_224.fb_in1k", ("blocks.11.", "norm.")),
    "mobilenet-v4": ("mobilenetv4_conv_small.e2400_r224_in1k", ("blocks.3.", "blocks.4.")),
}
_EPOCHS, _BATCH = 4, 16


def network(backbone, classes, size=SIZE):
    name = BACKBONES[backbone][0]
    sized = {"img_size": size} if "patch16" in name else {}
    return timm.create_model(name, pretrained=True, num_classes=classes, **sized).eval()


def classifier(module, names, size=SIZE):
    config = module.pretrained_cfg
    return cuecheck.Classifier(module, names, size=size, mean=config["mean"], std=config["std"])


def inputs(module, images, size=SIZE):
    """Normalised, from Pillow images."""
    pixels = np.stack([image.resize((size, size), Image.Resampling.BILINEAR) for image in images])
    mean, std = (np.float32(module.pretrained_cfg[key]) for key in ("mean", "std"))
    return torch.from_numpy((pixels / np.float32(255) - mean) / std).permute(0, 3, 1, 2)


@functools.cache
def _frozen(backbone, size):
    return network(backbone, 0, size), {}


@torch.no_grad()
def features(backbone, images, size=SIZE):
    """Of the frozen backbone. Models that share an image share its features."""
    module, known = _frozen(backbone, size)
    keys = [hash(image.tobytes()) for image in images]
    new = [n for n, key in enumerate(keys) if key not in known]
    for start in range(0, len(new), _BATCH):
        rows = new[start : start + _BATCH]
        found = module(inputs(module, [images[n] for n in rows], size))
        known.update(zip((keys[n] for n in rows), found, strict=True))
    return torch.stack([known[key] for key in keys])


def trained(backbone, tuned, images, labels, size=SIZE):
    """The parameters that training changed. `tuned` is `head`, `last-stage` or `all`."""
    module = network(backbone, max(labels) + 1, size)
    head = module.get_classifier()
    if tuned == "head":
        fit = LogisticRegression(max_iter=500).fit(features(backbone, images, size).numpy(), labels)
        weight, bias = torch.tensor(fit.coef_), torch.tensor(fit.intercept_)
        if len(weight) == 1:
            weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
        head.load_state_dict({"weight": weight, "bias": bias})
    stage = {"head": (), "last-stage": BACKBONES[backbone][1], "all": ("",)}[tuned]
    body = [p for name, p in module.named_parameters() if name.startswith(stage)]
    body = [p for p in body if all(p is not own for own in head.parameters())]
    module.requires_grad_(False)
    for parameter in (*body, *head.parameters()):
        parameter.requires_grad_()
    if body:
        _tune(module, body, head, inputs(module, images, size), torch.tensor(labels))
    return {
        name: p.detach().contiguous() for name, p in module.named_parameters() if p.requires_grad
    }


def _tune(module, body, head, pixels, labels):
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    draw = torch.Generator().manual_seed(0)
    optimiser = torch.optim.AdamW([{"params": body}, {"params": head.parameters()}])
    steps = _EPOCHS * -(-len(labels) // _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, [3e-4, 3e-3], total_steps=steps)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(labels), generator=draw).split(_BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(pixels[rows]), labels[rows]).backward()
            optimiser.step()
            schedule.step()


@torch.no_grad()
def answers(backbone, tuned, module, images, size=SIZE):
    if tuned == "head":
        return module.get_classifier()(features(backbone, images, size)).argmax(1).numpy()
    parts = inputs(module, images, size).split(_BATCH)
    return torch.cat([module(part).argmax(1) for part in parts]).numpy()


@torch.no_grad()
def answers_of(classifier, images):
    size = classifier.spec.shape[::-1]
    pixels = np.stack([image.resize(size, Image.Resampling.BILINEAR) for image in images])
    parts = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).split(_BATCH)
    return torch.cat([classifier(part).argmax(1) for part in parts]).numpy()
