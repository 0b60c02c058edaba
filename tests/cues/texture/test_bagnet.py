"""BagNets, and their heat maps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d
from torchvision.models import resnet50

import cuecheck
from cuecheck.data.imageset import TensorImages
from cuecheck.models.builtin import BagNet9, BagNet17, BagNet33
from cuecheck.models.saved import save_model
from cuecheck.report.pictures import heat_picture

import helpers
import scenes

SLIM = {"width": 4, "blocks": 1}
EACH = pytest.mark.parametrize(("build", "side"), [(BagNet9, 9), (BagNet17, 17), (BagNet33, 33)])


@EACH
def test_a_position_sees_exactly_its_patch(build, side):
    images = torch.rand(8, 3, 60, 75, requires_grad=True)
    features = build(width=8, blocks=[2, 1, 2, 1]).eval().patch_features(images)
    (gradient,) = torch.autograd.grad(features[:, :, 1, 2].sum(), images)
    expected = torch.zeros(60, 75, dtype=torch.bool)
    expected[8 : 8 + side, 16 : 16 + side] = True
    assert torch.equal(gradient.abs().sum((0, 1)) > 0, expected)


@EACH
@pytest.mark.parametrize("shape", [(33, 33), (47, 58)])
def test_the_logits_are_the_mean_of_each_patch_alone(build, side, shape):
    network, images = build(5, **SLIM).double(), torch.rand(4, 3, *shape).double()
    network(images)  # so that the norms are not the identity
    network.eval()
    tops, lefts = (range(0, length - side + 1, 8) for length in shape)
    alone = [network(images[..., y : y + side, x : x + side]) for y in tops for x in lefts]
    torch.testing.assert_close(torch.stack(alone).mean(0), network(images))


def test_the_layers_are_a_resnet_50s_but_for_the_stem_and_the_kernels():
    with torch.device("meta"):
        ours, theirs = BagNet17(1000).state_dict(), resnet50().state_dict()
    assert ours.keys() == theirs.keys() | {"conv2.weight"}
    assert all(ours[key].shape[:2] == value.shape[:2] for key, value in theirs.items())
    wide = [key for key, value in ours.items() if value.shape[2:] == (3, 3)]
    assert wide == ["conv2.weight", *(f"layer{stage}.0.conv2.weight" for stage in (1, 2, 3))]


@pytest.mark.parametrize(("stage", "kernel"), [("layer2", 3), ("layer3", 1)])
def test_a_block_is_strided_convolutions_with_the_skip_path_cropped_at_the_end(stage, kernel):
    block = BagNet9(**SLIM).eval().get_submodule(stage)[0]
    x = torch.randn(2, block.conv1.in_channels, 12, 15)
    inner = conv2d(block.bn1(block.conv1(x)).relu(), block.conv2.weight, stride=2)
    inner = block.bn3(block.conv3(block.bn2(inner).relu()))
    skip = block.downsample[1](conv2d(x, block.downsample[0].weight, stride=2))
    assert block.conv2.kernel_size == (kernel, kernel)
    expected = inner + skip[:, :, : inner.shape[2], : inner.shape[3]]
    torch.testing.assert_close(block(x), expected.relu())


def test_weights_set_the_number_of_classes():
    network = BagNet17(7, **SLIM).eval()
    torch.save(network.state_dict(), "weights.pth.tar")
    model = cuecheck.load_model(
        "builtin:bagnet17", weights="weights.pth.tar", size=32, arguments=SLIM
    )
    torch.testing.assert_close(model(model.fixed_input()), network(model.fixed_input()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["builtin:bagnet33", "--model-arg", "width=2"], "Use a --size of at least 33"),
        (["builtin:bagnet9", "--model-arg", "blocks=[1,1]"], "cannot have width=64 and blocks"),
        (["builtin:bagnet9", "--model-arg", "width=0"], "cannot have width=0"),
        (["builtin:small-cnn", "--model-arg", "num_classes=3", "--probe", "patches"], "a BagNet"),
    ],
)
def test_bad_input_gives_one_message(striped_folder, words, message):
    done = helpers.command("audit", words[0], striped_folder, *words[1:])
    assert (done.exit_code, done.stderr.count("Error:")) == (2, 1)
    assert message in done.stderr


def test_a_bagnet_trains_and_is_a_bagnet_when_loaded_again():
    start = cuecheck.load_model("builtin:bagnet9", arguments=SLIM, mean=0.5, std=0.1)
    train, test = (helpers.striped_images(40, seed=seed) for seed in (0, 1))
    settings = {"train.steps": 80, "train.batch_size": 16, "patches.images": 1}
    options = {"remedies": ["erm"], "probes": ["patches"], "settings": settings}
    cuecheck.mitigate(start, train, test=test, out="out", quiet=True, **options)
    first = cuecheck.load_audit("out/audits/erm")
    again = cuecheck.audit("out/models/erm", test, probes=["patches"], quiet=True)
    assert first.accuracy.value > 0.6
    assert scenes.values(again.results["patches"]) == scenes.values(first.results["patches"])


def test_a_bagnet_built_in_python_is_saved_without_its_code():
    model = cuecheck.Classifier(BagNet9(3, **SLIM), size=32)
    assert save_model(model, Path("saved")) is None
    images = model.fixed_input()
    torch.testing.assert_close(cuecheck.load_model("saved")(images), model(images))


def test_heat_maps_hold_each_positions_logits_and_leave_with_the_images():
    network, images = BagNet17(3, **SLIM).eval(), torch.rand(3, 3, 33, 41)
    data, model = TensorImages(images, torch.arange(3), "abc"), cuecheck.Classifier(network)
    audit = cuecheck.audit(model, data, probes=["patches"], out="shown", quiet=True)
    shown = audit.arrays["patches/examples.npz"]
    with torch.no_grad():
        logits = network.fc(network.patch_features(images).movedim(1, -1))
    evidence = (logits - logits.mean(-1, keepdim=True)).numpy()
    for row, rival in enumerate(shown["rivals"]):
        expected = [evidence[row, ..., index] for index in (row, "abc".index(rival))]
        np.testing.assert_allclose(shown["heat"][row, :, ::8, ::8], expected, atol=1e-5)
    assert not (shown["rivals"] == shown["labels"]).any()
    assert Path("shown/report.html").read_text("utf-8").count("<img") == 3 * (4 + 2)  # and Grad-CAM

    bare = cuecheck.audit(model, data, probes=["patches"], out="bare", no_images=True, quiet=True)
    assert bare.results["patches"].exhibits == {}
    assert "<img" not in Path("bare/report.html").read_text("utf-8")


def test_heat_is_drawn_at_the_centre_of_its_patch(monkeypatch):
    monkeypatch.setattr("cuecheck.report.pictures.picture", lambda pixels: pixels.astype(int))
    heat = np.zeros((24, 24))
    heat[2, 5], heat[23, 0] = 1, -1
    drawn = heat_picture(np.zeros((32, 32, 3), np.uint8), heat, 9, 1)
    assert np.argwhere(drawn[..., 0] > drawn[..., 2]).tolist() == [[6, 9]]
    assert np.argwhere(drawn[..., 0] < drawn[..., 2]).tolist() == [[27, 4]]
