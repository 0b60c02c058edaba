"""Heat maps agree with Captum's, find a planted patch, and depend on the weights."""

import copy

import pytest
import timm
import torch
from captum import attr
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck.probing.attribution import (
    GradCam,
    IntegratedGradients,
    Occlusion,
    TokenGradients,
    attribution_for,
    margins,
)

import helpers

SIDE, PATCH = 48, 12
TARGETS = torch.tensor([2, 0, 1])


def cnn(head=None):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1)]
    head = head or [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)]
    return nn.Sequential(*layers, nn.ReLU(), *head).eval()


def vit(**options):
    sizes = {"img_size": SIDE, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
    return timm.models.VisionTransformer(**{"num_classes": 3, **sizes, **options}).eval()


def hugging_face_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=SIDE, patch_size=8, num_hidden_layers=3, num_labels=3, **sizes
    )
    return transformers.ViTForImageClassification(config).eval()


def classifier(module, size=SIDE):
    return cuecheck.Classifier(module, size=size, mean=0.5, std=0.25)


def noise(count=3, size=(SIDE, SIDE), seed=1):
    return torch.rand(count, 3, *size, generator=torch.Generator().manual_seed(seed))


def centred(model):
    return lambda images: (logits := model(images)) - logits.mean(1, keepdim=True)


def enlarged(cells, size=SIDE):
    return functional.interpolate(cells, size, mode="bilinear")[:, 0]


def assert_close(ours, theirs):
    assert theirs.abs().max() > 0
    torch.testing.assert_close(ours, theirs.detach(), rtol=0, atol=2e-3 * theirs.abs().max().item())


@pytest.mark.parametrize("size", [(128, 128), (128, 192)])
def test_a_resnets_map_is_captums_grad_cam(size):
    net = timm.create_model("resnet10t", channels=(8, 8, 16, 16), num_classes=3).eval()
    model, images = classifier(net, size), noise(size=size)
    cells = attr.LayerGradCam(centred(model), net.layer4).attribute(images, TARGETS)
    assert_close(GradCam(helpers.quiet_run())(model, images, TARGETS), enlarged(cells, size))


def test_a_flattening_head_weighs_each_cell_by_its_own_gradient():
    net = cnn([nn.Flatten(), nn.Linear(16 * 12 * 12, 3)])
    model, images = classifier(net), noise()
    cells = attr.LayerGradientXActivation(centred(model), net[4]).attribute(images, TARGETS)
    ours = GradCam(helpers.quiet_run())(model, images, TARGETS)
    assert_close(ours, enlarged(cells.sum(1, keepdim=True)))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in net.modules())


def test_a_transformers_map_is_captums_gradients_over_faded_images():
    net = vit(depth=1, reg_tokens=2)  # only the tokens that enter its block reach the answer
    model, images = classifier(net), noise()
    tokens = attr.LayerActivation(model, net.norm_pre).attribute(images)[:, 3:]
    gradient = attr.LayerGradientXActivation(centred(model), net.norm_pre, multiply_by_inputs=False)
    faded = [images.mean((2, 3), keepdim=True).lerp(images, fade) for fade in (1, 0.5, 0.25, 0.1)]
    slopes = sum(gradient.attribute(one, TARGETS)[:, 3:] for one in faded) / 4
    cells = ((tokens - tokens.mean(1, keepdim=True)) * slopes).sum(2).view(3, 1, 6, 6)
    assert_close(TokenGradients(helpers.quiet_run())(model, images, TARGETS), enlarged(cells))


def test_occlusion_is_captums():
    model, images, others = classifier(cnn()), noise(), noise(seed=2)
    windows = (3, SIDE // 3, SIDE // 3), (3, SIDE // 6, SIDE // 6)
    theirs = attr.Occlusion(lambda x: margins(model(x), TARGETS)).attribute(
        images, *windows, others
    )
    assert_close(Occlusion(helpers.quiet_run(), others)(model, images, TARGETS), theirs[:, 0])
    plain = images.mean((2, 3), keepdim=True).expand_as(images)
    theirs = attr.Occlusion(centred(model)).attribute(images, *windows, plain, TARGETS)
    assert_close(Occlusion(helpers.quiet_run())(model, images, TARGETS), theirs[:, 0])


def test_integrated_gradients_are_captums_gradients_along_the_path():
    model, images, other = classifier(cnn()), noise(), noise(1, seed=2)
    slopes = attr.Saliency(lambda x: margins(model(x), TARGETS))
    theirs = sum(
        slopes.attribute(other.lerp(images, blend).requires_grad_(), abs=False) * (images - other)
        for blend in (0.6, 0.9)
    )
    ours = IntegratedGradients(helpers.quiet_run(), other)(model, images, TARGETS)
    assert_close(ours, theirs.sum(1))


def test_margins_are_log_odds():
    logits = torch.randn(3, 4)
    chances = logits.softmax(1)[range(3), TARGETS]
    torch.testing.assert_close(margins(logits, TARGETS), chances.logit())
    torch.testing.assert_close(margins(logits, 2)[0], chances.logit()[0])


def patched(count, seed):
    """Noise with a red, green or blue square, which is its class; and where each square is."""
    generator = torch.Generator().manual_seed(seed)
    images, labels = 0.3 + 0.4 * noise(count, seed=seed), torch.arange(count) % 3
    where = torch.zeros(count, SIDE, SIDE, dtype=torch.bool)
    for row, (top, left) in enumerate(torch.randint(SIDE - PATCH, (count, 2), generator=generator)):
        where[row, top : top + PATCH, left : left + PATCH] = True
    return torch.where(where[:, None], torch.eye(3)[labels, :, None, None], images), labels, where


def without_gradients(net):
    return lambda images: net(images).detach().numpy()


@pytest.mark.parametrize(
    ("build", "wrap", "method"),
    [
        (cnn, None, GradCam),
        (vit, None, TokenGradients),
        (hugging_face_vit, None, TokenGradients),
        (cnn, without_gradients, Occlusion),
    ],
)
def test_heat_finds_a_planted_patch_until_the_weights_are_randomised(build, wrap, method):
    """The second half is the model randomisation test of Adebayo et al. (2018)."""
    random = build()
    learner = classifier(net := copy.deepcopy(random))
    optimiser = torch.optim.Adam(net.parameters(), 1e-2 if build is cnn else 3e-3)
    for step in range(40 if build is cnn else 70):
        images, labels, _ = patched(18, step)
        optimiser.zero_grad()
        functional.cross_entropy(learner(images), labels).backward()
        optimiser.step()

    (images, labels, where), run, maps = patched(18, 100), helpers.quiet_run(), []
    for module in (net, random):
        model = classifier(wrap(module) if wrap else module)
        chosen = attribution_for(model, run)
        assert type(chosen) is method
        maps.append(chosen(model, images, labels).flatten(1))
    near = functional.max_pool2d(where.float(), 7, 1, 3).flatten(1)
    smooth = functional.avg_pool2d(maps[0].view_as(where), 9, 1, 4).flatten(1)
    assert near.gather(1, smooth.argmax(1, keepdim=True)).mean() >= 0.8  # chance: 0.14
    # A bright square moves any network, so a random one's heat lies there too, with either sign.
    alike = [torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(*maps, strict=True)]
    assert torch.stack(alike).mean() < 0.5


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = cnn(), cnn()

    def forward(self, images):
        return self.one(images) + self.other(images)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "build",
    [
        TwoBranches,
        lambda: torch.jit.script(cnn()),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE * SIDE, 3)),
    ],
)
def test_a_model_with_no_one_feature_map_gets_occlusion(build):
    assert type(attribution_for(classifier(build()), helpers.quiet_run())) is Occlusion
