import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import cuecheck
from cuecheck.models import heads
from cuecheck.models.saved import save_model

import helpers


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4)
        self.top = nn.ModuleDict({"out": nn.Linear(68, 3)})
        self.register_buffer("gain", torch.rand(4, 1, 1), persistent=False)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu_() * self.gain
        peaks = x.flatten(2).masked_fill(x.flatten(2) > 9, -torch.inf).max(2).values
        both = torch.cat([x.reshape(x.shape[0], -1), peaks + torch.zeros(x.shape[0], 1)], 1)
        return self.top["out"](both).softmax(1)


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x.mean((2, 3)) if x.sum() > 0 else x.amax((2, 3)))


def assert_alike(one, other):
    for count in (1, 5):
        images = torch.rand(count, 3, *one.spec.shape)
        torch.testing.assert_close(one(images).softmax(1), other(images).softmax(1))


def description(folder):
    return json.loads(Path(folder, "model.json").read_text())


def test_any_module_reloads_without_its_code_and_its_weights_fit_the_original():
    model = cuecheck.Classifier(Unusual(), list("abc"), size=32, mean=0.4, std=0.3, crop=0.9)
    assert save_model(model, Path("saved")) is None
    again = cuecheck.load_model("saved")
    assert description("saved")["built_from"] == "graph"
    assert (again.spec, again.class_names, again.offers) == (
        model.spec,
        ("a", "b", "c"),
        model.offers,
    )
    assert_alike(model, again)
    Unusual().load_state_dict(safetensors.torch.load_file("saved/model.safetensors"))
    path = heads.find_head(again)
    routed = heads.with_head(again, path, heads.RoutedHeads(nn.Linear(68, 3), 2))
    save_model(routed, Path("twice"))
    assert_alike(routed, cuecheck.load_model("twice"))


def test_a_librarys_model_is_built_by_name_with_its_new_head():
    torch.save(timm.create_model("test_resnet").state_dict(), "w.pt")
    model = cuecheck.load_model("timm:test_resnet", weights="w.pt", size=32)
    path = heads.find_head(model)
    head = heads.RoutedHeads(nn.Linear(model.module.fc.in_features, 2), 3)
    save_model(model := heads.with_head(model, path, head, ["no", "yes"]), Path("saved"))
    assert description("saved")["built_from"] == "name"
    assert_alike(model, cuecheck.load_model("saved"))


def test_a_network_that_cannot_be_traced_needs_trust():
    model = cuecheck.load_model(f"{__file__}:Branching", size=32)
    assert "loads only with its code" in save_model(model, Path("saved"))
    with pytest.raises(cuecheck.InputError, match="trust=True"):
        cuecheck.load_model("saved")
    assert_alike(model, cuecheck.load_model("saved", trust=True))


@pytest.fixture
def saved():
    return Path(shutil.copytree(helpers.TESTS / "fixtures" / "model-v1", "saved"))


@pytest.mark.parametrize("kind", ["name", "graph"])
def test_version_1_gives_the_logits_that_it_gave(saved, kind):
    model = cuecheck.load_model(saved / kind)
    expected = json.loads((saved / "logits.json").read_text())[kind]
    images = torch.linspace(0, 1, 3072).view(1, 3, 32, 32)
    assert model(images)[0].tolist() == pytest.approx(expected, abs=1e-5)
    assert (model.remedied.remedy, model.class_names) == ("lle", ("dark", "light"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 9'), "Upgrade"),
        (lambda text: text[:99], "does not describe a model"),
        (lambda text: text.replace('"head"', '"x"', 1), "damaged at 'head'"),
        (lambda text: text.replace("aten.conv2d.default", "aten.save.default"), "not allowed"),
        (lambda text: text.replace("aten.conv2d.default", "eval"), "not allowed"),
    ],
)
def test_a_description_that_cannot_be_used_says_why(saved, change, message):
    file = saved / "graph" / "model.json"
    file.write_text(change(file.read_text()))
    with pytest.raises(cuecheck.InputError, match=message):
        cuecheck.load_model(saved / "graph")
