"""Models whose behaviour is known by construction, and images for them."""

import os
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import cuecheck
from cuecheck.cli import app
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import TensorImages
from cuecheck.engine.run import Run
from cuecheck.synthetic.planted import AddGratings, plant

TESTS = Path(__file__).resolve().parent
REFERENCE_DATA = Path(os.environ.get("CUECHECK_DATA", TESTS.parents[1] / "shared" / "data"))
CLASSES = ("coarse", "plain", "striped")
STRIPE = (5, 9)  # cycles down, cycles across
MODEL = f"{TESTS / 'helpers.py'}:StripeReader"


class StripeReader(nn.Module):
    """Says 'striped' from one frequency, and 'coarse' from the strength of broadband noise."""

    def forward(self, images):
        grey = images.mean(1)
        stripe = torch.fft.fft2(grey, norm="forward")[:, STRIPE[0], STRIPE[1]].abs()
        roughness = (grey.flatten(1).var(1) + 1e-9).sqrt()
        return torch.stack([100 * (roughness - 0.085), 0 * stripe, 600 * (stripe - 0.014)], 1)


class Opaque(StripeReader):
    def forward(self, images):
        return torch.from_numpy(super().forward(images).detach().cpu().numpy()).to(images.device)


def striped_images(per_class, shape=(32, 32), seed=0):
    labels = torch.arange(3).repeat_interleave(per_class)
    noise = torch.randn(len(labels), 1, *shape, generator=torch.Generator().manual_seed(seed))
    strength = torch.tensor([0.12, 0.04, 0.04])[labels, None, None, None]
    data = TensorImages((0.5 + strength * noise).clamp(0, 1).repeat(1, 3, 1, 1), labels, CLASSES)
    return plant(data, {2: AddGratings((STRIPE,), 0.06)}, InputSpec(shape), seed)


def stripe_model(module=None, size=32):
    return cuecheck.Classifier(module or StripeReader(), CLASSES, size=size)


def write_images(folder, data):
    spec = InputSpec((data.table["height"][0], data.table["width"][0]))
    for row, label in enumerate(data.table["label"]):
        pixels = data.load([row], spec).images[0].permute(1, 2, 0)
        path = folder / data.class_names[label] / f"{row:05}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255).round().byte().numpy()).save(path)
    return folder


def edited(edit, images, **masks):
    ids = torch.arange(len(images))
    return edit(Batch(ids, images, ids, masks=masks), ids).images


def quiet_run(**options):
    return Run(**{"device": "cpu", "quiet": True, "cache": False, **options})


def quick_audit(model=None, data=None, settings=None, **options):
    return cuecheck.audit(
        model or stripe_model(),
        striped_images(40) if data is None else data,
        settings={"frequency": {"steps": 10, **(settings or {})}},
        **{"probes": ["frequency"], "quiet": True, "device": "cpu", **options},
    )


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def audit_command(data, *words):
    """Runs the frequency probe, and any others that `words` name."""
    return command("audit", MODEL, data, "--probe=frequency", "--set=frequency.steps=10", *words)


def verdicts(audit):
    return {name: found.verdict for name, found in audit.results["frequency"].classes.items()}
