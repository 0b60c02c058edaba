import foolbox
import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.cues.robustness import attacks
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import TensorImages

import helpers
import scenes


@pytest.fixture
def network():
    layers = nn.Conv2d(3, 8, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(800, 5)
    model = cuecheck.Classifier(nn.Sequential(*layers), size=32, mean=0.5, std=0.25)
    images = torch.rand(200, 3, 32, 32)
    return model, Batch(torch.arange(200), images, model(images).argmax(1))


def theirs(attack, model, batch, epsilon):
    wrapped = foolbox.PyTorchModel(model.eval(), bounds=(0, 1), device="cpu")
    return attack(wrapped, batch.images, batch.labels, epsilons=epsilon)[1:]


def test_fgsm_gives_foolboxs_pixels(network):
    (model, batch), run = network, helpers.quiet_run()
    expected, _ = theirs(foolbox.attacks.FGSM(), model, batch, 8 / 255)
    ours = run.edited(batch, attacks.Fgsm(model, run, 8 / 255)).images
    assert ((ours - expected).abs() < 1e-6).float().mean() > 0.9999


@pytest.mark.parametrize("random_start", [False, True])
def test_pgd_breaks_as_many_as_foolboxs(network, random_start):
    (model, batch), run, epsilon = network, helpers.quiet_run(), 0.5 / 255
    pgd = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=20, random_start=random_start)
    _, broken = theirs(pgd, model, batch, epsilon)
    ours = run.edited(batch, attacks.Pgd(model, run, epsilon, 20, random_start)).images
    assert 0.1 < broken.float().mean() < 0.9
    assert ((model(ours).argmax(1) != batch.labels) != broken).float().mean() <= 0.01
    assert (ours - batch.images).abs().max() <= epsilon + 1e-6
    assert 0 <= ours.min() <= ours.max() <= 1


def graded(count=40):
    """Flat images whose distance from 0.5 is 0.5/255, 1.5/255, … on either side."""
    distance = (torch.arange(count // 2).repeat(2) + 0.5) / 255
    labels = torch.arange(2).repeat_interleave(count // 2)
    images = (0.5 + distance * (2 * labels - 1)).view(-1, 1, 1, 1).repeat(1, 3, 32, 32)
    return TensorImages(images, labels, scenes.CLASSES)


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_linear_model_has_its_exact_robust_accuracy_however_confident(scale):
    model = cuecheck.Classifier(scenes.Linear(scale, scale * 1536), size=32)
    found = scenes.result(model, graded(), "attacks", epsilon="8/255")
    values = scenes.values(found)
    assert values["fgsm_accuracy"] == values["pgd_accuracy"] == pytest.approx(12 / 20)
    assert values["clean_accuracy"] == 1
    assert not found.warnings


class Masked(scenes.Linear):
    """Right in the forward pass, with a gradient that leads nowhere."""

    def forward(self, images):
        decoy = images[:, 0, 0, 0] - images[:, 0, 0, 0].detach()
        return super().forward(images.detach()) + decoy


def test_masked_gradients_are_called_out():
    model = cuecheck.Classifier(Masked(1, 1536), size=32)
    found = scenes.result(model, graded(), "attacks")
    assert found.estimates["pgd_accuracy"].value > 0.9
    assert found.details["masked_gradients"]
    assert "a search without gradients fools it" in found.warnings[0]
    assert "withstand PGD with no limit" in found.warnings[0]


def test_autoattack_runs_on_three_classes_which_are_too_few_for_its_targeted_loss():
    def scores(images):  # the third class is never near
        margin = scenes.Linear(1, 1536)(images)
        return torch.stack([0 * margin, margin, 0 * margin - 999], 1)

    model = cuecheck.Classifier(scores, [*scenes.CLASSES, "other"], size=32)
    found = scenes.result(
        model, graded().select(np.array([0, 7, 20, 27])), "attacks", autoattack=True
    )
    assert found.estimates["autoattack_accuracy"].value == 0


def test_autoattack_runs_on_two_classes_and_finds_the_exact_answer():
    model, state = cuecheck.Classifier(scenes.Linear(1, 1536), size=32), torch.get_rng_state()
    data = graded().select(np.array([0, 7, 8, 27]))
    found = scenes.result(model, data, "attacks", autoattack=True)
    assert found.estimates["autoattack_accuracy"].value == pytest.approx((1 / 3 + 0) / 2)
    assert torch.equal(torch.get_rng_state(), state)
