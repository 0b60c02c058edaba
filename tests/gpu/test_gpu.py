"""For a real GPU. `python benchmarks/gpu.py` runs these, and so does `pytest -n0 tests/gpu`."""

import pytest
import torch

import cuecheck
from cuecheck.engine.devices import pick_device
from cuecheck.models.builtin import ResNet20

import helpers
import tiny

DEVICE = str(pick_device("auto"))
PRECISIONS = ["auto", "fp16"]  # so that a newer GPU also takes the path of a T4
pytestmark = [
    pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU, and tests/gpu to be run alone"),
    pytest.mark.usefixtures("colour_helper"),
]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_tuned_path_agrees_with_the_cpu(precision):
    model, images = cuecheck.Classifier(ResNet20(), size=32), torch.rand(16, 3, 32, 32)
    logits = helpers.quiet_run(device=DEVICE, precision=precision).logits(model, images)
    torch.testing.assert_close(logits.cpu(), model(images), atol=0.05, rtol=0.05)
    assert next(model.parameters()).device.type == "cpu"


@pytest.mark.parametrize("side", [32, 96])
@pytest.mark.parametrize("search", ["gradient", "surrogate", "hfss", "single"])
def test_every_search_finds_the_stripe(search, side):
    model, data = helpers.stripe_model(size=side), helpers.striped_images(40, (side, side))
    settings = {"search": search, "budget": "CF-2.10"}
    audit = helpers.quick_audit(model, data, settings, device=DEVICE)
    assert helpers.verdicts(audit)["striped"] == "relies"


@pytest.mark.parametrize("case", tiny.CASES)
def test_a_gpu_agrees_with_the_cpu(case, scene_folder):
    expected = tiny.outcome(case, scene_folder, "cpu")
    found = tiny.outcome(case, scene_folder, DEVICE, precision="fp32")
    assert found == pytest.approx(expected, abs=0.05)  # rounding can change an image's answer


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_remedy_trains_in_mixed_precision(precision, scene_folder):
    expected = tiny.outcome("remedies on all", scene_folder, "cpu")
    found = tiny.outcome("remedies on all", scene_folder, DEVICE, precision=precision)
    assert found == pytest.approx(expected, abs=0.1)
