"""The model that edge deformation saves, with its edges and generator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.core.spec import framed_pixels
from cuecheck.cues.texture import edge_maps
from cuecheck.cues.texture.edge_generator import EdgeExtractor, Generator, standardised
from cuecheck.cues.texture.pipeline import Repainter, behind
from cuecheck.data.imageset import TensorImages
from cuecheck.models.saved import save_model

import helpers
import scenes

SIZE = 29, 35


def network(planes=3):
    layers = nn.Conv2d(planes, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 14 * 17, 3)
    return nn.Sequential(*layers)


def repainter(textured=True):
    return Repainter(EdgeExtractor(0.3, True, True), Generator(2, textured))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A pipeline that sees nothing but edges, and its folder."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("pipeline")
    model = behind(repainter(False), cuecheck.Classifier(network(), size=SIZE, mean=0.5, std=0.1))
    assert save_model(model, folder) is None
    return model, folder


@pytest.mark.parametrize(("channels", "planes"), [("rgb", 3), ("bgr", 3), ("grey", 1)])
def test_the_network_gets_the_repainted_image_with_its_own_preprocessing(channels, planes):
    front, images = repainter(), torch.rand(3, 3, *SIZE)
    model = cuecheck.Classifier(network(planes), size=SIZE, mean=0.4, std=0.2, channels=channels)
    torch.testing.assert_close(
        behind(front, model)(images), model(front(images)), atol=1e-4, rtol=0
    )


def test_the_pipeline_pads_with_the_colour_that_it_was_trained_on():
    model = cuecheck.Classifier(network(), size=SIZE, mean=(0.2, 0.4, 0.6), std=0.2)
    model = model.variant(spec=replace(model.spec, pad=True, squash=False))
    front, images = repainter(), torch.rand(3, 3, *SIZE)
    whole = behind(front, model)
    assert framed_pixels(Image.new("RGB", (35, 9)), whole.spec)[0, 0].tolist() == [51, 102, 153]
    torch.testing.assert_close(whole(images), model(front(images)), atol=1e-4, rtol=0)


def test_standardising_removes_tint_and_contrast_and_leaves_a_flat_image_flat():
    images = torch.rand(3, 3, *SIZE)
    washed = 0.6 * images + torch.tensor([0.4, 0.1, 0.0]).view(3, 1, 1)
    torch.testing.assert_close(standardised(washed), standardised(images), atol=0.005, rtol=0)
    assert not repainter().extractor(torch.full((1, 3, *SIZE), 0.3)).edges.any()


def test_the_saved_pipeline_has_the_same_logits_and_surrogate_gradient(saved):
    images = torch.rand(5, 3, *SIZE, requires_grad=True)
    ours, again = (model(images) for model in (saved[0], cuecheck.load_model(saved[1])))
    torch.testing.assert_close(again, ours, atol=1e-3, rtol=0)
    wanted, found = (torch.autograd.grad(logits[:, 0].sum(), images)[0] for logits in (ours, again))
    assert (wanted != 0).float().mean() > 0.9
    assert (found.sign() == wanted.sign()).float().mean() > 0.99


def test_attacks_get_through_the_edges_only_by_the_surrogate(saved, monkeypatch):
    model, images = saved[0], torch.rand(24, 3, *SIZE)
    data = TensorImages(images, model(images).argmax(1), ["a", "b", "c"])

    def withstanding(model):
        found = scenes.result(model, data, "attacks", epsilon="2/255", steps=10)
        return found.estimates["pgd_accuracy"].value

    assert withstanding(cuecheck.load_model(saved[1])) < 0.2
    step = edge_maps._step  # the same edges, with a gradient that tells nothing

    def blind(margin):
        return step(margin).detach() + (margin - margin.detach()).flip(2, 3)

    monkeypatch.setattr(edge_maps, "_step", blind)
    assert withstanding(model) > 0.5


def test_mitigate_saves_a_pipeline_that_audits_alike_and_exports(tmp_path):
    data, images = helpers.striped_images(8, SIZE), torch.rand(6, 3, *SIZE)
    comparison = cuecheck.mitigate(
        cuecheck.Classifier(network(), size=SIZE, mean=0.5, std=0.25),
        data.select(np.arange(0, len(data), 2)),
        test=data.select(np.arange(1, len(data), 2)),
        remedies=["edge-deformation"],
        probes=["texture"],
        settings={"train": {"steps": 3, "batch_size": 8}, "edge-deformation.width": 2},
        out=tmp_path,
        quiet=True,
    )
    assert "surrogate gradient" in comparison.rows["edge-deformation"].training.notes[-1]
    model = cuecheck.load_model(tmp_path / "models" / "edge-deformation")
    audited = cuecheck.load_audit(tmp_path / "audits" / "edge-deformation")
    tested = data.load(np.arange(1, len(data), 2), model.spec).images
    confidence = model(tested).softmax(1).amax(1).detach()
    np.testing.assert_allclose(
        confidence, audited.arrays["tables/clean.npz"]["confidence"], atol=1e-3
    )
    cuecheck.export(model, tmp_path / "model.onnx")
    exported = cuecheck.load_model(tmp_path / "model.onnx")
    torch.testing.assert_close(exported(images), model(images), atol=2e-3, rtol=0)
