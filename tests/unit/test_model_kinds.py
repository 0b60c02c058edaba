"""Networks that take grey, return several things, close with sigmoids, or are TorchScript."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import functional

import cuecheck
from cuecheck import Classifier, InputError, load_model
from cuecheck.evidence.binding import bind
from cuecheck.evidence.features import body_of
from cuecheck.models.saved import save_model
from cuecheck.runtime.loading import check_images

import helpers

IMAGES = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
GREY = functional.rgb_to_grayscale(IMAGES)
FIXTURES = helpers.TESTS / "fixtures"


def small(planes=3, *last):
    layers = nn.Conv2d(planes, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*layers, *last).eval()


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


class Flat(nn.Linear):
    """As in MNIST tutorials, where three channels would pass for three images."""

    def forward(self, x):
        return super().forward(x.reshape(-1, 1024))


@pytest.mark.parametrize("build", [lambda: small(1), lambda: Flat(1024, 3)])
def test_a_grey_network_is_recognised_and_given_the_luma(build):
    model = Classifier(module := build(), size=32, mean=0.4, std=0.5)
    close(model(IMAGES), module((GREY - 0.4) / 0.5))
    assert model.grey
    with pytest.raises(InputError, match="one --mean"):
        Classifier(module, mean="0.4,0.5,0.6")(IMAGES)


def test_stated_channels_are_never_changed():
    model = Classifier(module := small(3), size=32, channels="gray")
    close(model(IMAGES), module(GREY.repeat(1, 3, 1, 1)))
    assert not Classifier(module, size=32).grey
    with pytest.raises(InputError, match=r"fails on RGB.*--channels"):
        Classifier(small(1), channels="rgb")(IMAGES)


def test_a_grey_network_is_remedied_saved_and_exported(striped_folder):
    runtime = pytest.importorskip("onnxruntime")
    cuecheck.mitigate(
        Classifier(small(1), mean=0.4), striped_folder, test=helpers.striped_images(8, seed=1),
        remedies=["erm"], probes=["texture"], settings={"train.steps": 2}, out="fixes", quiet=True,
    )  # fmt: skip
    saved = json.loads(Path("fixes/models/erm/model.json").read_text())
    assert (saved["schema_version"], saved["built_from"]) == (2, "graph")
    model = load_model("fixes/models/erm")
    close(model(IMAGES), model.module(GREY - 0.4))
    cuecheck.export(model, "m.onnx")
    (logits,) = runtime.InferenceSession("m.onnx").run(None, {"images": IMAGES.numpy()})
    close(torch.from_numpy(logits), model(IMAGES))
    assert load_model("m.onnx").grey


@pytest.mark.parametrize("path", ["model-v2", "export-v2/model.onnx"])
def test_version_2_gives_the_logits_that_it_gave(path):
    pytest.importorskip("onnxruntime")
    model = load_model(FIXTURES / path)
    expected = json.loads((FIXTURES / "model-v2" / "logits.json").read_text())
    images = torch.linspace(0, 1, 3072).view(1, 3, 32, 32)
    assert model(images)[0].tolist() == pytest.approx(expected, abs=1e-5)
    assert (model.spec.channels, model.spec.pad) == ("bgr", True)


def test_a_model_that_version_1_can_describe_is_saved_as_that():
    model = Classifier(small(), size=32, resize=37)
    for version, spec in ((1, model.spec), (2, replace(model.spec, crop=1.1))):
        save_model(model.variant(spec=spec), Path("saved"))
        assert json.loads(Path("saved/model.json").read_text())["schema_version"] == version
        assert load_model("saved").spec == spec


class Several(nn.Module):
    def __init__(self, returning):
        super().__init__()
        self.body, self.head, self.returning = small(), nn.Linear(3, 2), returning

    def forward(self, x):
        return self.returning(features := self.body(x), self.head(features))


@pytest.mark.parametrize(
    "returning",
    [
        lambda _, z: (z.softmax(1), z),
        lambda _, z: (z, z.sigmoid(), z.argmax(1)),
        lambda _, z: {"log": z.log_softmax(1), "raw": z},
        lambda f, z: (f, z),
        lambda f, z: (z, nn.functional.normalize(f), z.softmax(1).amax(1)),
    ],
)
def test_the_logits_are_found_among_several_outputs(returning):
    module = Several(returning)
    close(Classifier(module)(IMAGES), module.head(module.body(IMAGES)))


def test_two_heads_are_told_apart_only_by_the_class_names():
    module = Several(lambda f, z: (z, module.body(IMAGES[: len(z)].flip(1))))
    with pytest.raises(InputError, match="logits cannot be told"):
        Classifier(module)(IMAGES)
    assert Classifier(module, ["a", "b"])(IMAGES).shape == (5, 2)


@pytest.mark.parametrize(
    "closing",
    [torch.sigmoid, lambda z: 1 / (1 + (-z).exp()), lambda z: z.sigmoid().detach().numpy()],
)
def test_a_sigmoid_for_each_class_is_undone(closing):
    module = small()
    close(Classifier(lambda x: closing(module(x)))(IMAGES), module(IMAGES))


def test_percentages_are_undone_and_small_logits_and_features_are_not():
    module = small()
    percent = Classifier(lambda x: 100 * module(x).softmax(1))
    close(percent(IMAGES).softmax(1), module(IMAGES).softmax(1))
    bounded = small(3, nn.Sigmoid(), last := nn.Linear(3, 2))
    nn.init.uniform_(last.weight, 0, 0.2), nn.init.zeros_(last.bias)
    close((model := Classifier(bounded, size=32))(IMAGES), bounded(IMAGES))
    close(body_of(model)(IMAGES), bounded[:-1](IMAGES))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "compiled", [lambda m: torch.jit.trace(m, IMAGES), lambda m: nn.Sequential(torch.jit.script(m))]
)
def test_torchscript_is_audited_and_at_once_refused_for_the_rest(compiled, striped_folder):
    pytest.importorskip("onnxruntime")
    model = Classifier(compiled(module := small()), size=32)
    close(helpers.quiet_run().logits(model, IMAGES), module(IMAGES).detach())
    with pytest.raises(InputError, match=r"TorchScript.*weights="):
        cuecheck.mitigate(
            model,
            striped_folder,
            test=helpers.striped_images(8, seed=1),
            remedies=["erm"],
            quiet=True,
        )
    with pytest.raises(InputError, match=r"TorchScript.*weights="):
        cuecheck.export(model, "m.onnx")


def numbered(names, order):
    """Images whose brightness is the place of their class in `order`, and a model that reads it."""
    for name in names:
        Path("data", name).mkdir(parents=True)
        for copy in range(2):
            level = 10 + 20 * order.index(name) + copy
            Image.new("L", (28, 28), level).save(f"data/{name}/{copy}.png")
    levels = 10 + 20 * torch.arange(len(order))
    return Classifier(lambda x: -(x.mean((1, 2, 3))[:, None] * 255 - levels).abs())


def bound(model):
    run = helpers.quiet_run()
    data, _ = check_images(cuecheck.load_images("data"), False, run.cache, run.progress)
    return bind(model, data, False)


FROM_1, FROM_0 = [str(n) for n in range(1, 13)], [str(n) for n in range(12)]
GRADES = [f"grade_{n}" for n in FROM_1]


@pytest.mark.parametrize(
    ("names", "order", "method"),
    [
        (FROM_1, FROM_1, "number order"),
        (FROM_1, sorted(FROM_1), "sorted name"),
        (FROM_0, FROM_0, "index"),
        (FROM_0, sorted(FROM_0), "sorted name"),
        (GRADES, GRADES, "number order"),
        (FROM_1[:8], FROM_1, "number from 1"),
        (["ant", "bee", "cow", "Dog"], ["ant", "bee", "cow", "Dog"], "caseless name"),
    ],
)
def test_unnamed_outputs_take_the_order_that_is_plainly_right(names, order, method):
    subject = bound(numbered(names, order)).subject
    assert [(one.name, one.output) for one in subject.classes] == [
        (name, output) for output, name in enumerate(order) if name in names
    ]
    assert subject.matched_by == method
    assert f"100% by {method}" in subject.model.notes[-1]


def test_numbered_classes_that_fit_neither_order_ask_for_a_list():
    with pytest.raises(InputError, match=r"bear out neither.*--classes"):
        bound(numbered(FROM_1, FROM_1[::-1]))
