"""The parts of `adversarial`, `mixstyle`, `pixmix` and `augmax`."""

import copy
import math

import numpy as np
import pytest
import timm
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck.cues.robustness import remedies
from cuecheck.models.builtin import ResNet20, SmallCnn
from cuecheck.remedies import mixing
from cuecheck.remedies.mixing import escape_steps, fractals
from cuecheck.training.adversarial import perturbed
from cuecheck.training.feeds import PixelFeed
from cuecheck.training.fit import fit
from cuecheck.training.objective import Step, TrainableModel
from cuecheck.training.schedule import Schedule

import helpers


@pytest.fixture(scope="module")
def data():
    return helpers.striped_images(4)


@pytest.fixture
def model():
    return cuecheck.Classifier(SmallCnn(3, width=2), size=32)


@pytest.fixture
def step(model, data):
    feed = PixelFeed(data, model.spec, helpers.quiet_run(), torch.contiguous_format)
    return Step(feed, np.arange(12), 0)


def linear_student(weights):
    """Its one logit, for class 1, is the weighted sum of the pixels."""
    head = nn.Linear(weights.numel(), 1, bias=False)
    head.weight.data = weights.reshape(1, -1)
    return TrainableModel(nn.Flatten(), head)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (ResNet20, "layer1 layer2 layer3"),
        (SmallCnn, "body.2 body.5 body.8 body"),
        # A bottleneck's first layers keep the resolution, but belong to the next stage.
        (lambda: timm.create_model("test_resnet"), "act1 layer1 layer2 layer3 layer4"),
        (lambda: timm.create_model("test_vit", img_size=64), "patch_embed.proj"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 2)), ""),
    ],
)
def test_stages_are_each_resolutions_last_map(build, expected):
    module = build()
    before, names = copy.deepcopy(module.state_dict()), {m: n for n, m in module.named_modules()}
    with torch.inference_mode():
        stages = cuecheck.Classifier(module, size=64).train().stages()
    assert [names[stage] for stage in stages] == expected.split()
    torch.testing.assert_close(module.state_dict(), before)
    assert all(part.training and not part._forward_hooks for part in names)


@pytest.mark.parametrize("steps", [2, 3, 10])
def test_pgd_reaches_a_linear_models_worst_corner(steps):
    weights, images = torch.randn(3, 4, 4), torch.rand(6, 3, 4, 4)
    labels = torch.arange(6) % 2
    away = (1 - 2 * labels)[:, None, None, None] * weights.sign()
    found = perturbed(linear_student(weights), images, labels, 0.1, steps)
    torch.testing.assert_close(found, (images + 0.1 * away).clamp(0, 1))


def test_pgd_leaves_the_student_as_it_was(model, step):
    student = TrainableModel(model, nn.Identity()).train()
    model.module.body[1].eval()
    before, modes = copy.deepcopy(student.state_dict()), [m.training for m in student.modules()]
    assert not perturbed(student, step.inputs(), step.labels, 0.03, 2).requires_grad
    torch.testing.assert_close(student.state_dict(), before)
    assert [part.training for part in student.modules()] == modes
    assert all(weight.grad is None for weight in student.parameters())


def test_the_adversarial_loss_is_the_margin_less_epsilon_times_the_weights_sum(step):
    step.labels, weights = step.labels % 2, torch.randn(3, 32, 32) / 100
    margins = (2 * step.labels - 1) * (step.inputs() * weights).sum((1, 2, 3))
    expected = functional.softplus(0.01 * weights.abs().sum() - margins).mean()
    found = remedies.AdversarialLoss(0.01, 3)(linear_student(weights), step)
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)


def test_mixstyle_moves_means_and_deviations_but_passes_no_gradient_through_them():
    maps = torch.tensor([[1.0, 3.0], [14.0, 6.0]]).view(2, 1, 1, 2).requires_grad_()
    # Means of 2 and 10, and deviations of 1 and 4.
    found = mixing.restyled(maps, torch.tensor([1, 0]), torch.tensor([0.25, 1.0]))
    assert found.flatten().tolist() == pytest.approx([8 - 3.25, 8 + 3.25, 14, 6], abs=1e-4)
    found.sum().backward()
    assert maps.grad.flatten().tolist() == pytest.approx([3.25, 3.25, 1, 1], abs=1e-4)


def test_mixstyle_acts_only_inside_its_own_pass(model, data, step):
    student, objective = TrainableModel(model, nn.Identity()), mixing.MixStyleLoss(1.0, 10.0)
    objective.start(student)
    assert objective.stages == (model.module.body[2], model.module.body[5])
    plain = functional.cross_entropy(student(step.inputs()), step.labels)
    assert objective(student, step) != plain
    assert functional.cross_entropy(student(step.inputs()), step.labels) == plain
    trained = fit(model, objective, data, Schedule(steps=2), helpers.quiet_run()).model
    assert not any(part._forward_hooks for part in trained.modules())


def test_pixmix_by_hand():
    image, other = torch.tensor([0.75, 0.0, 1.0]), torch.tensor([0.25, 0.0, 0.0])
    own, others = torch.tensor([0.8, 1.0, 1.5]), torch.tensor([0.4, 0.5, -0.5])
    assert mixing.added(image, other, own, others).tolist() == pytest.approx([0.6, 0, 1])
    expected = [1.5**0.8 * 0.5**0.4 / 2, 0, 1]
    assert mixing.multiplied(image, other, own, others).tolist() == pytest.approx(expected)


def test_pixmix_weights_follow_their_beta_distributions():
    own, other = mixing.mixing_weights(np.random.default_rng(0), 4000, 3).numpy()
    away = other < 0
    assert away.mean() == pytest.approx(0.5, abs=0.03)
    samples = own[~away], other[~away], own[away] - 1, -other[away]
    for sample, shape in zip(samples, [(3, 1), (1, 3), (1, 3), (1, 3)], strict=True):
        assert stats.kstest(sample, stats.beta(*shape).cdf).statistic < 0.05


@pytest.mark.parametrize("count", [1, 300])
def test_pixmix_spares_a_fifth_of_the_images_and_its_input(count):
    images = torch.rand(count, 3, 9, 14)
    before = images.clone()
    mixed = mixing.PixMixLoss((9, 14), 4, 3, 3).mixed(images, np.random.default_rng(0))
    assert torch.equal(images, before)
    assert 0 <= mixed.min() < mixed.max() <= 1
    spared = (mixed == images).flatten(1).all(1).sum().item()
    assert spared == pytest.approx(count / 5, abs=1 + count / 15)


def test_fractals_have_detail_and_depend_on_their_own_seed():
    pictures = fractals(torch.arange(24), (24, 32))
    assert 0 <= pictures.min() < pictures.max() <= 1
    assert pictures.std((2, 3)).mean(1).min() > 0.05
    torch.testing.assert_close(
        fractals(torch.tensor([7]), (24, 32))[0], pictures[7], atol=0.02, rtol=0
    )
    # With c = 0, z passes 16 after log2(log 16 / log z) squarings.
    found = escape_steps(torch.tensor([2 + 0j, 3j]), torch.tensor(0j))
    assert found.tolist() == pytest.approx([2, math.log2(math.log(16) / math.log(3))], abs=1e-5)


def test_augmax_turns_to_the_chain_that_hurts():
    images, chains = torch.full((1, 3, 1, 1), 0.6), torch.tensor([0.9, 0.1]).view(2, 1, 1, 1, 1)
    start = torch.tensor([[0.25], [math.log(3)], [0.0]])
    blend = mixing.blended(images, chains, start)
    assert blend.mean().item() == pytest.approx(0.25 * 0.6 + 0.75 * (0.75 * 0.9 + 0.25 * 0.1))
    student = linear_student(torch.ones(3))  # so class 0 suffers from brightness
    found = mixing.hardened(student, images, chains, torch.tensor([0]), start, 3)
    assert found.flatten().tolist() == pytest.approx([0, math.log(3) + 0.3, -0.3])


def test_the_augmax_loss_is_clean_entropy_and_the_views_divergence(step, monkeypatch):
    step.labels, student = step.labels % 2, linear_student(torch.randn(3, 32, 32))
    # Every blend is then black, where this student is undecided.
    monkeypatch.setattr(mixing, "blended", lambda images, chains, mix: 0 * mix.sum() * images)
    logits = student(step.inputs()).detach().double()
    chances, even = logits.softmax(1).numpy(), np.full((12, 2), 0.5)
    mixture = (chances + 2 * even) / 3
    divergence = stats.entropy(chances, mixture, axis=1) + 2 * stats.entropy(even, mixture, axis=1)
    expected = functional.cross_entropy(logits, step.labels).item() + 10 * divergence.mean() / 3
    assert mixing.AugMaxLoss(3, 10, 1)(student, step).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("remedy", "options", "message"),
    [
        ("adversarial", {"settings": {"train.layers": "head"}}, '"train.layers": "all"'),
        ("augmax", {"settings": {"train.layers": "head"}}, '"train.layers": "all"'),
        ("adversarial", {"settings": {"adversarial.epsilon": "8"}}, "adversarial.epsilon"),
        ("mixstyle", {"settings": {"train.layers": "all"}}, "two or more resolutions"),
    ],
)
def test_what_cannot_work_is_refused(data, remedy, options, message):
    flat = cuecheck.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(3072, 3)), helpers.CLASSES)
    with pytest.raises(cuecheck.InputError, match=message):
        cuecheck.mitigate(
            flat,
            data,
            test=helpers.striped_images(4, seed=1),
            remedies=[remedy],
            probes=["colour"],
            quiet=True,
            **options,
        )
