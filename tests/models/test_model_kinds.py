"""Networks that take grey, return several things, close with sigmoids, or are TorchScript."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import functional

import cuecheck
from cuecheck import Classifier, InputError, load_model
from cuecheck.engine.loading import check_images
from cuecheck.models.builtin import SmallCnn
from cuecheck.models.saved import save_model
from cuecheck.probing.binding import bind
from cuecheck.probing.features import body_of
from cuecheck.training.schedule import TrainSettings
from cuecheck.workflows.mitigation.splits import Splits
from cuecheck.workflows.mitigation.start import start_from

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


def test_a_checkpoint_with_a_grey_first_convolution_fits_the_librarys_network():
    module = SmallCnn(3).eval()
    module.body[0] = nn.Conv2d(1, 16, 3, 1, 1, bias=False)
    torch.save(module.state_dict(), "grey.pt")
    close(
        (model := load_model("builtin:small-cnn", weights="grey.pt", size=32))(IMAGES), module(GREY)
    )
    save_model(model, Path("saved"))
    close(load_model("saved")(IMAGES), module(GREY))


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
        lambda _, z: (z, z),
        lambda _, z: (100 * z.softmax(1), z),
        lambda f, z: ({"logits": z}, f),
        lambda f, z: ((f, z), None),
        lambda f, z: SimpleNamespace(features=f, scores=z),
        lambda f, z: {"aux": f[:, :2].detach(), "out": z},
        lambda f, z: (z, nn.functional.normalize(f), z.softmax(1).amax(1)),
    ],
)
def test_the_logits_are_found_among_several_outputs(returning):
    module = Several(returning)
    close(Classifier(module)(IMAGES), module.head(module.body(IMAGES)))


@pytest.mark.parametrize(
    "returning", [lambda z: [z], lambda z: [z.softmax(1), z.softmax(1).amax(1), z]]
)
def test_a_function_may_return_a_list_of_arrays_as_onnx_runtime_does(returning):
    module = small()
    model = Classifier(lambda x: [part.numpy() for part in returning(module(x).detach())])
    close(model(IMAGES), module(IMAGES))


def test_a_program_that_returns_its_features_too_gives_its_logits():
    module = Several(lambda f, z: (f, z)).eval()
    program = torch.export.export(module, (IMAGES,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, "m.pt2")
    close(load_model("m.pt2", trust=True)(IMAGES), module(IMAGES)[1])


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_scores_that_depend_on_the_batch_are_refused():
    training = small(3, nn.BatchNorm1d(3)).train()
    for module in (small(3, nn.Softmax(0)), torch.jit.trace(training, IMAGES, check_trace=False)):
        with pytest.raises(InputError, match="differently in another batch"):
            Classifier(module)(IMAGES)


def test_two_heads_are_told_apart_only_by_the_class_names():
    module = Several(lambda f, z: (z, module.body(IMAGES[: len(z)].flip(1))))
    with pytest.raises(InputError, match="logits cannot be told"):
        Classifier(module)(IMAGES)
    assert Classifier(module, ["a", "b"])(IMAGES).shape == (5, 2)


@pytest.mark.parametrize(
    "closing",
    [
        torch.sigmoid,
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: z.sigmoid().detach().numpy(),
        lambda z: 100 * z.sigmoid(),
        nn.functional.logsigmoid,
    ],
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
    "compiled",
    [
        lambda m: torch.jit.trace(m, IMAGES),
        lambda m: nn.Sequential(torch.jit.script(m)),
        lambda m: torch.jit.freeze(torch.jit.script(m)),
    ],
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


class Brightness(nn.Module):
    """The trainable form of the model in `numbered`."""

    def __init__(self, classes):
        super().__init__()
        self.head, levels = nn.Linear(1, classes), 10 + 20 * torch.arange(classes)
        self.head.weight.data, self.head.bias.data = levels[:, None] / 10, -(levels**2) / 20

    def forward(self, x):
        return self.head(x.mean((1, 2, 3))[:, None] * 255)


def started(classes, **options):
    run = helpers.quiet_run()
    data, _ = check_images(cuecheck.load_images("data"), False, run.cache, run.progress)
    splits = Splits(data, None, data)
    return start_from(Classifier(Brightness(classes), **options), splits, TrainSettings(), run)


@pytest.mark.parametrize(("names", "order"), [(FROM_1, FROM_1), (FROM_0, sorted(FROM_0))])
def test_training_takes_the_order_that_an_audit_takes(names, order):
    numbered(names, order)
    start = started(12)
    assert list(start.model.class_names) == list(start.train.class_names) == order
    assert start.knows_task


def test_training_stops_if_the_answers_fit_another_order():
    numbered(names := list("abcdefghijkl"), names[::-1])
    with pytest.raises(InputError, match=r"another order.*'a' is output 11"):
        started(12)
    assert list(started(12, keep_order=True).train.class_names) == names


def test_numbered_classes_that_fit_neither_order_ask_for_a_list():
    with pytest.raises(InputError, match=r"bear out neither.*--classes"):
        bound(numbered(FROM_1, FROM_1[::-1]))
