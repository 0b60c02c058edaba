"""Heads share a backbone's cached features, and get the results that they would without them."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.core import files
from cuecheck.cues.colour.probe import Greyscale, TurnHue
from cuecheck.data.imageset import TensorImages
from cuecheck.engine.engine import outcomes
from cuecheck.engine.launch import launch
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import forked
import helpers

PIXELS = torch.rand(100, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PIXELS *= PIXELS[:, :, 1:2, 1:2].clone()  # a colour of its own for each image
PIXELS[::7, 0, 0, 0] = 0.25  # no fixed picture has this mark
DATA = TensorImages(PIXELS, torch.arange(100) % 3, helpers.CLASSES)
VIEWS = {"clean": None, "hue": TurnHue(), "grey": Greyscale()}
CHECKED = 32 + 8 + 8


class Net(nn.Module):
    def __init__(self, seed, ending=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        torch.manual_seed(seed)
        self.head, self.ending = nn.Linear(8, 3), ending

    def forward(self, x):
        features = self.body(x).mean((2, 3)) * 20 - 3
        if hidden := float(os.environ.get("HIDDEN", 0)):
            features = features + hidden * (x[:, :1, 0, 0] == 0.25)
        logits = self.head(features)
        return self.ending(logits, x) if self.ending else logits


def classifier(seed, ending=None):
    return cuecheck.Classifier(Net(seed, ending).eval(), helpers.CLASSES, size=32)


@pytest.fixture
def passed(monkeypatch):
    """The size of each batch that the engine sends through a model."""
    sizes, call = [], Run._call
    monkeypatch.setattr(Run, "_call", lambda *given: sizes.append(len(given[2])) or call(*given))
    return sizes


def evaluated(model, data=DATA, views=VIEWS, **options):
    run = helpers.quiet_run(**{"cache": True, **options})
    with run.meter() as cost:
        found = run.evaluate(model, data, views)
    return found, cost.forward_images


def assert_is_the_models_own(found, model):
    for name, values in outcomes(model(PIXELS).detach(), torch.arange(100) % 3).items():
        np.testing.assert_allclose(found["clean"][name], values, atol=1e-4)


def test_a_second_head_runs_only_the_checks_and_gets_its_own_results_at_first_price(passed):
    first, _ = evaluated(classifier(1))
    passed.clear()
    second, cost = evaluated(classifier(2))
    assert (sum(passed), cost) == (CHECKED, 300)
    np.testing.assert_equal(second, evaluated(classifier(2), cache=False)[0])
    assert_is_the_models_own(second, classifier(2))
    assert (first["clean"]["prediction"] != second["clean"]["prediction"]).mean() > 0.5


def test_another_subset_runs_only_its_new_images(passed):
    evaluated(classifier(1), DATA.select(np.arange(0, 100, 2)))
    passed.clear()
    backwards = DATA.select(np.arange(100)[::-1].copy())
    found, cost = evaluated(classifier(2), backwards)
    assert (sum(passed), cost) == (150 + CHECKED, 300)
    for name, fresh in evaluated(classifier(2), backwards, cache=False)[0].items():
        np.testing.assert_allclose(found[name]["score"], fresh["score"], atol=1e-5)


def test_small_batches_are_filled_across_views(passed):
    evaluated(classifier(1), DATA.select(np.arange(4)), batch_size=8)
    assert passed == [8, 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.module.body[0].bias.data.add_(1e-3),
        lambda model: setattr(model.module.body[1], "eps", 0.1),
        lambda model: setattr(model, "spec", replace(model.spec, mean=(0.5,) * 3)),
    ],
)
def test_another_backbone_shares_nothing(change, passed):
    evaluated(classifier(1))
    change(other := classifier(2))
    passed.clear()
    assert_is_the_models_own(evaluated(other)[0], other)
    assert sum(passed) == 300


def test_a_backbone_that_changed_unseen_is_found_out_for_every_head(monkeypatch):
    monkeypatch.setenv("HIDDEN", "1e-9")
    for seed in (1, 2):
        run = helpers.quiet_run(cache=True)
        run.evaluate(classifier(seed), DATA, VIEWS)
        run.remember(classifier(seed), "search", lambda: {"old": np.array(True)})
    monkeypatch.setenv("HIDDEN", "5")
    assert_is_the_models_own(evaluated(classifier(3))[0], classifier(3))
    run = helpers.quiet_run(cache=True)
    assert not run.remember(classifier(1), "search", lambda: {"old": np.array(False)})["old"]


@pytest.mark.parametrize(
    ("ending", "separates"),
    [
        (lambda z, x: z.clamp(-200, 200), False),
        (lambda z, x: z.softmax(1), False),
        (lambda z, x: z.mul_(2), False),
        (lambda z, x: z + 9 * (x[:, :1, 0, 0] == 0.25) * torch.eye(3)[0], True),  # seen only late
    ],
)
def test_what_a_model_does_after_its_head_is_never_skipped(ending, separates):
    assert helpers.quiet_run().separates(classifier(1, ending)) is separates
    for seed in (1, 2):
        model = classifier(seed, ending)
        assert_is_the_models_own(evaluated(model)[0], model)


def test_an_edit_that_consults_the_model_is_not_shared():
    @dataclass(frozen=True)
    class Scaled:
        cue = "scaled"
        model: cuecheck.Classifier = field(compare=False)

        def __call__(self, batch, seeds):
            return batch.with_images(batch.images * self.model.module.head.bias.data.abs().max())

    for model in (classifier(1), classifier(2)):
        views = {"scaled": Scaled(model)}
        np.testing.assert_equal(*(evaluated(model, views=views, cache=c) for c in (True, False)))
    assert not stored_features()


def stored_features():
    entries = map(files.read_arrays, Path("cache").rglob("*.npz"))
    return sum(len(entry["features"]) for entry in entries if "features" in entry)


def test_a_thumbnail_is_a_picture_too():
    layers = nn.AdaptiveAvgPool2d(6), nn.Flatten(), nn.Linear(108, 3)
    evaluated(cuecheck.Classifier(nn.Sequential(*layers), size=32), keep_pixels=False)
    assert not stored_features()
    evaluated(classifier(1), keep_pixels=False)
    assert stored_features() == 300


def test_a_run_fills_only_a_share_of_the_cache_with_features(monkeypatch):
    monkeypatch.setenv("CUECHECK_CACHE_LIMIT", "100kB")
    monkeypatch.setattr("cuecheck.engine.cache._SPARE", 0.05)
    evaluated(classifier(1), batch_size=10)
    assert 4000 < stored_features() * 8 * 4 <= 5000


def test_lost_features_are_computed_again():
    evaluated(classifier(1))
    for file in Path("cache").rglob("*.npz"):
        if "features" in files.read_arrays(file):
            file.write_bytes(b"")
    np.testing.assert_equal(evaluated(classifier(2)), evaluated(classifier(2), cache=False))


def test_training_a_head_and_scoring_it_use_an_audits_features(passed):
    run, model = helpers.quiet_run(cache=True), classifier(1)
    run.predict(model, DATA)
    passed.clear()
    trained = fit(model, Objective(), DATA, Schedule(5, 10, layers="head"), run).model
    routed = heads.with_head(trained, "head", heads.RoutedHeads(trained.module.head, 2))
    assert not passed
    for other in (trained, routed):
        assert_is_the_models_own({"clean": run.predict(other, DATA)}, other)
    assert sum(passed) == 2 * 8  # each new head's check of what this run has cached


@forked.linux_only
def test_processes_share_the_features_that_each_of_them_computed():
    def work(run):
        run.evaluate(classifier(1), DATA, VIEWS)
        before = run.costs.own_images
        found = run.evaluate(classifier(2), DATA, VIEWS), run.features(classifier(3), DATA, VIEWS)
        return found, run.world.each("test", lambda: run.costs.own_images - before)

    (found, features), computed = launch(work, 2, batch_size=10, device="cpu", quiet=True)
    assert computed == [0, 0]
    np.testing.assert_equal(found, evaluated(classifier(2), cache=False, batch_size=10)[0])
    body = heads.body_of(classifier(3), "head")
    np.testing.assert_allclose(features["clean"], body(PIXELS).detach(), atol=1e-4)


def test_a_second_heads_audit_is_the_one_that_an_empty_cache_gives(passed, monkeypatch):
    data, first, second = helpers.striped_images(60), classifier(1), classifier(2)
    probes, found = ["watermark", "colour", "texture", "border", "capture"], []
    for cache, model in (("shared", first), ("shared", second), ("empty", second)):
        monkeypatch.setenv("CUECHECK_CACHE", cache)
        model.keep_order = True
        passed.clear()
        audit = cuecheck.audit(model, data, probes=probes, quiet=True)
        costs = {name: result.cost.forward_images for name, result in audit.results.items()}
        found.append(((audit.arrays, costs), sum(passed)))
    np.testing.assert_equal(found[1][0], found[2][0])
    assert found[1][1] < found[2][1] / 5


def test_images_that_an_edit_leaves_alone_keep_their_features(passed):
    def brighten(batch):
        return batch.with_images(batch.images + 0.1 * (batch.ids < 30)[:, None, None, None])

    run, model = helpers.quiet_run(cache=True), classifier(1)
    run.predict(model, DATA)
    passed.clear()
    found = run.predict(model, DATA.edited(brighten, "brighter", np.arange(30)))
    assert sum(passed) == 30
    whole = run.predict(model, DATA.edited(brighten, "brighter"))
    np.testing.assert_allclose(found["score"], whole["score"], atol=1e-5)
