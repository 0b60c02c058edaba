"""Training the last stage on the frozen layers' activations."""

import pytest
import timm
import torch
from torch import nn

import cuecheck
from cuecheck.models import heads
from cuecheck.models.saved import save_model
from cuecheck.training import feeds
from cuecheck.training.fit import fit
from cuecheck.training.last_stage import last_stage, split
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import helpers


def resnet():
    torch.manual_seed(0)
    blocks = timm.models.resnet.BasicBlock, (1, 1, 2, 2)
    return timm.models.ResNet(*blocks, channels=(4, 4, 8, 8), num_classes=3, zero_init_last=False)


def vit():
    return timm.models.VisionTransformer(32, 8, num_classes=3, embed_dim=12, depth=4, num_heads=2)


class Branching(nn.Sequential):
    def forward(self, images):
        return super().forward(images if images.mean() > 0 else -images)


def body_with_last_stage(module):
    model = cuecheck.Classifier(module.eval(), size=32, mean=0.5, std=0.2)
    stage = last_stage(model)
    model.requires_grad_(False)
    nn.ParameterList(stage).requires_grad_(True)
    return heads.body_of(model, heads.find_head(model))


@pytest.mark.parametrize(("build", "shape"), [(resnet, (8, 2, 2)), (vit, (17, 12))])
def test_a_body_is_cut_below_the_first_block_that_learns(build, shape):
    body, images = body_with_last_stage(build()), torch.rand(2, 3, 32, 32)
    parts = split(body)
    assert parts.shape == shape
    assert not any(weight.requires_grad for weight in parts.frozen.parameters())
    torch.testing.assert_close(parts(parts.activations(images)), body(images))


def test_a_body_that_cannot_be_traced_stays_whole():
    layers = nn.Conv2d(3, 4, 32), nn.Flatten(), *(nn.Linear(4, 4) for _ in range(7))
    assert split(body_with_last_stage(nn.Sequential(*layers)))
    assert split(body_with_last_stage(Branching(*layers))) is None


def test_held_activations_train_as_pixels_do_and_are_computed_once(monkeypatch):
    def trained():
        schedule = Schedule(6, 8, 0.05, optimiser="sgd", layers="last-stage")
        return fit(model, Objective(), data, schedule, helpers.quiet_run()).model.state_dict()

    model, data = cuecheck.Classifier(resnet().eval(), size=32), helpers.striped_images(4)
    seen, encoded = [], feeds.ActivationFeed.encoded
    monkeypatch.setattr(
        feeds.ActivationFeed, "encoded", lambda *a: seen.append(len(a[1])) or encoded(*a)
    )
    held = trained()
    assert sum(seen) == len(data)
    monkeypatch.setattr("cuecheck.training.fit.split", lambda body: None)
    torch.testing.assert_close(held, trained())
    changed = {name for name, was in model.state_dict().items() if not was.equal(held[name])}
    assert {name.split(".")[1] for name in changed} == {"layer4", "fc"}
    assert not any("running" in name for name in changed)


def test_a_saved_graph_trains_the_same_last_stage_as_its_network(tmp_path):
    model, data = cuecheck.Classifier(resnet().eval(), size=32), helpers.striped_images(4)
    save_model(model, tmp_path)
    graph = cuecheck.load_model(tmp_path)
    schedule = Schedule(2, 8, 0.05, optimiser="sgd", layers="last-stage")
    wanted, found = (
        fit(one, Objective(), data, schedule, helpers.quiet_run()).model.state_dict()
        for one in (model, graph)
    )
    torch.testing.assert_close(found, wanted)
    changed = {name for name, was in graph.state_dict().items() if not was.equal(found[name])}
    assert {name.split(".")[1] for name in changed} == {"layer4", "fc"}
