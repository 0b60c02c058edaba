"""A tiny run of each probe, remedy and kind of heat map, for setting a device against the CPU.

Each of `CASES` takes a folder from `scenes.write` and `device=`, and returns its findings by name.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck import plugins
from cuecheck.models.builtin import BagNet9
from cuecheck.workflows.mitigation.plan import MitigationPlan
from cuecheck.workflows.mitigation.splits import checked, find_splits
from cuecheck.workflows.mitigation.start import start_from
from cuecheck.workflows.mitigation.trainer import Trainer

import helpers
import photos
import places
import scenes


class TwoParts(torch.nn.Module):
    """Its features are the object and the background, and the background counts for more."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.utils.skip_init(torch.nn.Linear, 2, 1)
        self.head.weight.data, self.head.bias.data = (
            torch.tensor([[1.0, 3.0]]),
            torch.tensor([-2.0]),
        )

    def forward(self, images):
        parts = (scenes.OBJECT, scenes.BACKGROUND)
        return self.head(torch.stack([images[(..., *part)].mean((1, 2, 3)) for part in parts], 1))


def model_for(name):
    if name == "slices":
        return cuecheck.Classifier(TwoParts(), scenes.CLASSES, size=32)
    if name not in ("patches", "replication", "shape-dimensions"):  # need a network
        return scenes.reader("background")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return cuecheck.Classifier(BagNet9(2, width=2, blocks=1), scenes.CLASSES, size=32)


def audit(name, folder, **options):
    if cue := {"border": "frame", "capture": "blur"}.get(name):  # they need photographs
        return photos.audit(cue, photos.images(cue, per_class=30), name, **options)
    if name == "concepts":
        data = places.write(Path("places"), 30)
        return cuecheck.audit(places.reader(water=1), data, probes=[name], quiet=True, **options)
    known = {**scenes.settings(folder), "randomise": {"region": "tag", "permutations": 2}}
    settings = {name: known.get(name, {})}
    return cuecheck.audit(
        model_for(name),
        folder / "test.csv",
        probes=[name],
        settings=settings,
        quiet=True,
        **options,
    )


def findings(made):
    found = {}
    for name, result in made.results.items():
        assert result.status == "ok", result.reason
        found[name] = result.verdict
        found |= {f"{name} {measure}": value for measure, value in scenes.values(result).items()}
    return found


def probe(name, folder, **options):
    return findings(audit(name, folder, **options))


def search(method, folder, **options):
    settings = {"search": method, "budget": "CF-2.10", "steps": 2, "other_images": 10}
    return findings(helpers.quick_audit(None, helpers.striped_images(12), settings, **options))


def splits_of(data, every):
    """To train, to test, to validate, and from production."""
    return [data.select(np.arange(n, len(data), every * (3 if n else 1))) for n in range(4)]


def trained(model, names, sets, settings, **options):
    """What each remedy's model makes of the test images. Auditing each would take far longer."""
    run = helpers.quiet_run(cache=True, **options)
    plan = MitigationPlan(remedies=sorted(names), settings=settings)
    splits = checked(find_splits(*sets), run)
    trainer = Trainer(model, start_from(model, splits, plan.train, run), splits, plan, run)
    images, found = sets[1].load(range(4), model.spec).images, {}
    for name in trainer.runnable(sorted(names), []):
        chances = run.logits(trainer.trained(name, 0), images).softmax(1)[:, 0].tolist()
        found |= {f"{name} {row}": chance for row, chance in enumerate(chances)}
    return found


def network():
    torch.manual_seed(0)
    return cuecheck.Classifier(scenes.network(), scenes.CLASSES, size=32)


def budget(layers):
    """Unlike Adam, SGD does not make a whole step of a gradient that is only rounding."""
    train = {"steps": 2, "layers": layers, "copies": 1, "batch_size": 8, "optimiser": "sgd"}
    return {"train": train | {"schedule": "constant", "learning_rate": 0.05}}


WITH_A_HELPER = {"object-pool", "object-teacher"}
OF_PIXELS = {"adversarial", "augmax", "mixstyle"}  # which no head can train with


def remedies(layers, folder, **options):
    names = plugins.plugins("remedy").keys() - {"auto", *WITH_A_HELPER}
    names -= OF_PIXELS if layers == "head" else set()
    settings = {"overlay.image": folder / "stamp.png", "dfm-x.steps": 1, "ensemble.members": 2}
    sets = splits_of(cuecheck.load_images(folder / "test.csv"), 5)
    return trained(network(), names, sets, settings | budget(layers), **options)


def object_remedies(folder, **options):
    sets = splits_of(cuecheck.load_images(places.write(Path("places"), 32)), 4)
    return trained(places.reader(water=1), WITH_A_HELPER, sets, budget("head"), **options)


def auto(folder, **options):
    """The whole of `mitigate`. The network has no shortcut to find, so one is named."""
    train, test, val, _ = splits_of(cuecheck.load_images(folder / "test.csv"), 5)
    settings = {"auto.rounds": 1, "auto.also": ["colour"], **budget("head")}
    options |= {"probes": ["groups"], "settings": settings, "out": "fixes", "quiet": True}
    rows = cuecheck.mitigate(network(), train, val=val, test=test, **options).rows
    assert rows["auto"].failure is None, rows["auto"].failure
    clean = cuecheck.load_audit("fixes/audits/auto").arrays["tables/clean.npz"]
    return dict(enumerate(clean["confidence"].tolist()))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 8, 8, 8), nn.Linear(8, 3)
        self.blocks = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, images):
        return self.head(self.blocks(self.patches(images).flatten(2).mT).mean(1))


def heat_maps(build, folder, **options):
    torch.manual_seed(0)
    model, images = cuecheck.Classifier(build(), size=32), torch.rand(2, 3, 32, 32)
    heat = cuecheck.explain(model, images, target=0, quiet=True, **options).heat
    return dict(enumerate((heat / np.abs(heat).max())[:, ::4, ::4].ravel().tolist()))


PROBES = {name: partial(probe, name) for name in plugins.plugins("probe")}
OTHERS = {
    **{f"{name} search": partial(search, name) for name in ("surrogate", "hfss")},
    **{f"remedies on {layers}": partial(remedies, layers) for layers in ("all", "head")},
    "object remedies": object_remedies,
    "auto": auto,
    "grad-cam": partial(heat_maps, scenes.network),
    "token gradients": partial(heat_maps, Tokens),
    "occlusion": partial(heat_maps, helpers.Opaque),
}
CASES = PROBES | OTHERS


def outcome(case, folder, device, **options):
    """What a case finds, with a folder and a cache of the device's own."""
    (home := Path(device.partition(":")[0]).resolve()).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("CUECHECK_CACHE", str(home / "cache"))
        return CASES[case](folder, device=device, **options)
