import pytest
import torch

import cuecheck
from cuecheck.models.builtin import ResNet20
from cuecheck.synthetic.textured_shapes import TexturedShapes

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


@pytest.mark.parametrize(
    "remedy", ["stylize", "edge-deformation", "adversarial", "mixstyle", "pixmix", "augmax"]
)
def test_the_remedies_for_shape_train(remedy):
    splits = TexturedShapes(train=96, val=24, test=24).make(0).in_memory().splits
    comparison = cuecheck.mitigate(
        "builtin:small-cnn",
        splits["train"],
        test=splits["test"],
        remedies=[remedy],
        probes=["shape-dimensions"],
        settings={"train.steps": 3},
        device="cuda",
        quiet=True,
    )
    assert comparison.rows[remedy].failure is None
    assert not comparison.rows[remedy].failed_probes
