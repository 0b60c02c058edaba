import pytest
import torch

import cuecheck
from cuecheck.models.builtin import ResNet20

import helpers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_tuned_path_agrees_with_the_cpu():
    model, images = cuecheck.Classifier(ResNet20(), size=32), torch.rand(16, 3, 32, 32)
    logits = helpers.quiet_run(device="cuda").logits(model, images)
    torch.testing.assert_close(logits.cpu(), model(images), atol=0.05, rtol=0.05)
    assert next(model.parameters()).device.type == "cpu"


@pytest.mark.parametrize("side", [32, 96])
@pytest.mark.parametrize("search", ["gradient", "surrogate", "hfss", "single"])
def test_every_search_finds_the_stripe(search, side):
    model, data = helpers.stripe_model(size=side), helpers.striped_images(40, (side, side))
    settings = {"search": search, "budget": "CF-2.10"}
    audit = helpers.quick_audit(model, data, settings, device="cuda")
    assert helpers.verdicts(audit)["striped"] == "relies"
