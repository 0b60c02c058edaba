"""The frequency probe on planted stripes, and the reference models' published accuracy."""

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.drawing import CLASS_NAMES, draw_shapes
from cuecheck.synthetic.planted import choose_gratings, plant
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import helpers

SPEC = InputSpec((32, 32))


@pytest.mark.parametrize(("seed", "planted", "width"), [(21, (0, 4), 8), (21, (), 16)])
def test_planted_classes_are_flagged_and_no_others(seed, planted, width):
    gratings = choose_gratings(planted, seed, amplitude=0.03)
    train = plant(draw_shapes(400, seed), gratings, SPEC, seed)
    test = plant(draw_shapes(300, seed + 100), gratings, SPEC, seed + 100)
    torch.manual_seed(seed)
    model = cuecheck.Classifier(SmallCnn(6, width), CLASS_NAMES, size=32, mean=0.5, std=0.25)
    model = fit(model, Objective(), train, Schedule(steps=400), helpers.quiet_run(seed=seed)).model
    for search in ("gradient", "surrogate"):
        audit = helpers.quick_audit(model, test, {"search": search, "steps": 160}, seed=seed)
        assert audit.accuracy.value > 0.8  # the network has learned the shapes
        flagged = [name for name, verdict in helpers.verdicts(audit).items() if verdict == "relies"]
        assert flagged == [CLASS_NAMES[label] for label in planted]
        cores = audit.arrays["frequency/masks.npz"]["cores"]
        for label, grating in gratings.items():
            assert any(cores[label, 16 + down, 16 + across] for down, across in grating.frequencies)


def test_resnet20_scores_its_reference_accuracy_on_the_tuned_path(reference):
    data = cuecheck.load_images(reference("cifar10"), split="test")
    model = cuecheck.load_model(
        "builtin:resnet20",
        weights=helpers.REFERENCE_DATA / "cifar10_resnet20.safetensors",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    audit = helpers.quick_audit(model, data, {"classes": "cat", "steps": 2})
    table = audit.arrays["tables/clean.npz"]
    right = np.bincount(table["label"], table["label"] == table["prediction"])
    assert right.tolist() == [271, 288, 262, 246, 280, 259, 278, 279, 288, 286]
    assert audit.environment.inference.startswith("tuned")
