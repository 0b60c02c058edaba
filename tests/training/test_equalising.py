"""Equalising, its paired penalty, and the last stage of a network."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from torch import nn

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import TensorImages
from cuecheck.training.equalising import Paired, WhereLacking
from cuecheck.training.fit import fit
from cuecheck.training.last_stage import last_stage
from cuecheck.training.schedule import Schedule

import helpers


@dataclass(frozen=True)
class AddRed:
    cue: ClassVar[str] = "red"
    amount: float = 0.5

    def __call__(self, batch, seeds):
        return batch.with_images(batch.images + self.amount * torch.eye(3)[0, :, None, None])


def blank(labels, first):
    """Images that count as distinct ones, numbered from `first`."""
    data = TensorImages(torch.zeros(1, 3, 28, 28).expand(len(labels), -1, -1, -1), labels, "ab")
    return data.with_table(data.table.with_columns(digest=first + np.arange(len(data))))


def test_a_cue_is_drawn_where_it_is_known_to_lack_or_else_until_all_classes_have_it_alike():
    train, rows = blank(torch.arange(2000) % 2, 0), np.arange(2000)
    holds = (rows % 2 == 1) & (rows % 8 != 1)  # none of a, and three quarters of b
    batch = train.load(rows, InputSpec((28, 28)))

    def edited(searched):
        edit = WhereLacking.of(searched, searched.select(~holds), AddRed(), train)
        return (edit(batch, torch.arange(2000)).images[:, 0, 0, 0] > 0).numpy()

    assert (edited(train) == ~holds).all()
    cued = edited(blank(torch.arange(2000) % 2, 2000)) | holds  # other images, of the same names
    assert [cued[label::2].mean() for label in (0, 1)] == pytest.approx([0.75, 0.75], abs=0.04)
    assert not batch.images.any()


@given(st.floats(-20, 20))
def test_the_paired_loss_is_worked_by_hand_and_ignores_a_shift_of_all_logits(shift):
    plain, edited = torch.tensor([[1.0, 1]]), torch.tensor([[3.0, 1]]) + shift
    step = SimpleNamespace(
        rows=np.arange(1),
        labels=torch.tensor([0]),
        feed=SimpleNamespace(data=[0]),
        draws=lambda _: np.random.default_rng(0),
        inputs=lambda *edits: edited if edits else plain,
    )
    # The logits move by 2 and 0, whose variance is 1.
    loss = Paired(AddRed())(nn.Identity(), step)
    assert float(loss) == pytest.approx(np.log(1 + np.exp(-2)) + 1, abs=1e-4)


def test_a_refitted_head_forgets_its_start_and_is_a_ridge_logistic_regression():
    draw, labels = torch.Generator().manual_seed(0), torch.arange(120) % 3
    pixels = 0.6 * torch.rand(120, 3, generator=draw) + 0.3 * torch.eye(3)[labels]
    images = pixels[..., None, None].expand(-1, -1, 28, 28)
    data, head = TensorImages(images, labels, "abc"), nn.Linear(3, 3)
    head.weight.data = -5 * torch.eye(3)
    model = cuecheck.Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head), size=28)
    schedule = Schedule(600, batch_size=120, learning_rate=0.1, weight_decay=0, layers="head")
    ours = fit(model, Paired(AddRed(0), refits=True), data, schedule, helpers.quiet_run()).model
    strength = 30 * float(pixels.var(0).mean())
    theirs = LogisticRegression(C=1 / (2 * strength), tol=1e-8).fit(pixels, labels)
    chances = ours(images).softmax(1).detach()
    np.testing.assert_allclose(chances, theirs.predict_proba(pixels), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "options", "tuned"),
    [
        ("resnet18", {}, ("layer4.", "fc.")),
        ("vit_tiny_patch16_224", {"img_size": 32}, ("blocks.9.", "blocks.10.", "blocks.11.")),
    ],
)
def test_the_last_stage_is_what_the_field_calls_so(name, options, tuned):
    module = timm.create_model(name, num_classes=2, **options).eval()
    chosen = {id(weight) for weight in last_stage(cuecheck.Classifier(module, size=32))}
    matrices = [n for n, p in module.named_parameters() if id(p) in chosen and p.ndim > 1]
    assert all(one.startswith((*tuned, "head.")) for one in matrices)
    assert all(any(one.startswith(part) for one in matrices) for part in tuned)
