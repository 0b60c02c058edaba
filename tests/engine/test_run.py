import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

from cuecheck import Classifier, InputError
from cuecheck.engine import progress
from cuecheck.engine.engine import NotFiniteError
from cuecheck.models.builtin import ResNet20, SmallCnn

import helpers

IMAGES = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def with_statistics(module):
    """Fresh batch norms are the identity, and would hide a wrong fold."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
            nn.init.uniform_(layer.weight, 0.5, 1.5)
    return Classifier(module.eval(), size=32)


class Forked(nn.Module):
    """The convolution's output is used twice, so it must be neither folded nor overwritten."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

    def forward(self, x):
        x = self.conv(x)
        return (self.norm(x).relu() + x).mean((2, 3))


class Viewing(Forked):
    def forward(self, x):
        return self.conv(x).view(len(x), -1)[:, :5]


class Locked(Forked):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class LayoutSensitive(Forked):
    def forward(self, x):
        return super().forward(x) + (0 if x.is_contiguous() else torch.arange(3))


@pytest.mark.parametrize(
    ("build", "description"),
    [
        (ResNet20, "19 batch norms folded, ReLUs in place"),
        (lambda: timm.create_model("resnet10t"), "14 batch norms folded"),
        (lambda: timm.create_model("tf_mobilenetv3_small_075"), "34 batch norms folded"),
        (Forked, "0 batch norms folded"),
        (Viewing, "plain, because the tuned path failed"),
        (Locked, "plain, because the tuned path failed"),
        (LayoutSensitive, "plain, because the tuned path changed a logit"),
    ],
)
def test_the_fast_path_gives_the_plain_logits_and_gradients(build, description):
    model, run = with_statistics(build()), helpers.quiet_run(batch_size=4)
    assert description in run.prepare(model, IMAGES).description
    images = IMAGES.clone().requires_grad_()
    expected = model(images)
    (slope,) = torch.autograd.grad(3 * expected[:, 1].sum(), images)
    torch.testing.assert_close(run.logits(model, IMAGES), expected, atol=1e-4, rtol=1e-4)
    _, gradient = run.gradient(model, IMAGES, lambda logits, rows: 3 * logits[:, 1])
    # Rounding can flip a ReLU that sits at zero, so most images agree exactly, not all.
    assert (
        (gradient - slope).flatten(1).norm(dim=1) / slope.flatten(1).norm(dim=1)
    ).median() < 1e-3


def test_mixed_precision_is_used_only_if_it_agrees():
    class Cancelling(nn.Module):
        def forward(self, x):
            return (x.mean((2, 3)) * 10 + 500) @ torch.eye(3) - 500

    run = helpers.quiet_run(precision="bf16")
    assert run.prepare(with_statistics(SmallCnn()), IMAGES).autocast
    delicate = run.prepare(Classifier(Cancelling(), size=32), IMAGES)
    assert not delicate.autocast
    assert "fp32, because mixed precision changed a logit" in delicate.description


def cuda_is_full():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "overreach", [cuda_is_full, lambda: torch.empty(2**58), lambda: np.empty(2**58)]
)
def test_running_out_of_memory_halves_the_batch(overreach):
    class Cramped(helpers.StripeReader):
        def forward(self, x):
            if len(x) > 5:
                overreach()
            return super().forward(x)

    images, run = torch.rand(50, 3, 32, 32), helpers.quiet_run()
    model = helpers.stripe_model(Cramped())
    assert run.prepare(model, images).description.startswith("tuned")  # as the preflight does
    with run.meter() as cost:
        logits = run.logits(model, images)
    torch.testing.assert_close(logits, helpers.stripe_model()(images))
    assert cost.forward_images == 50


def test_nan_logits_are_never_ranked():
    with pytest.raises(NotFiniteError):
        helpers.quiet_run().logits(helpers.stripe_model(), IMAGES * torch.nan)


def test_the_cache_recalls_a_result_with_its_cost_and_mends_damage():
    model, calls = helpers.stripe_model(), []

    def remembered():
        run = helpers.quiet_run(cache=Path("store"))

        def compute():
            calls.append(1)
            return {"logits": run.logits(model, IMAGES).numpy()}

        with run.meter() as cost:
            logits = run.remember(model, "key", compute)["logits"]
        return logits.tolist(), cost.forward_images

    first = remembered()
    assert (remembered(), len(calls), first[1]) == (first, 1, 6)
    (entry,) = Path("store").rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:60])
    assert (remembered(), len(calls)) == (first, 2)


def test_a_flag_outside_the_weights_changes_the_cache_key():
    class Flagged(helpers.StripeReader):
        sign = 1

        def forward(self, x):
            return self.sign * super().forward(x)

    module, data = Flagged(), helpers.striped_images(5)
    before = helpers.quiet_run(cache=True).predict(helpers.stripe_model(module), data)
    module.sign = -1
    after = helpers.quiet_run(cache=True).predict(helpers.stripe_model(module), data)
    assert before["prediction"].tolist() == data.table["label"].tolist()
    assert not np.any(after["prediction"] == before["prediction"])


def test_an_unwritable_cache_warns_once_and_the_run_goes_on(capsys):
    Path("file").touch()
    run = helpers.quiet_run(cache=Path("file"), quiet=False)
    for count in (2, 3):
        data = helpers.striped_images(count)
        assert len(run.predict(helpers.stripe_model(), data)["prediction"]) == len(data)
    assert capsys.readouterr().err.count("cannot be written") == 1


def test_a_log_gets_the_time_left(capsys, monkeypatch):
    clock = iter([0, 60])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    bar = progress.Progress(quiet=False)
    with bar.task("Work", 100):
        bar.advance(25)
    assert "Work: 25%, about 3 min left" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{"device": "cuda:99"}, {"device": "abacus"}, {"precision": "int4"}, {"batch_size": 0}],
)
def test_impossible_runs_are_refused(options):
    with pytest.raises(InputError, match=f"--{next(iter(options)).replace('_', '-')}"):
        helpers.quiet_run(**options)


def test_an_output_that_a_cue_watches_is_recorded_in_the_same_pass():
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    model, data, run = Classifier(module, size=32), helpers.striped_images(2), helpers.quiet_run()
    with run.meter() as cost:
        found = run.predict(model, data)
    chances = model(data.load(range(6), model.spec).images).softmax(1).detach()
    np.testing.assert_allclose(found["carton"], chances[:, 478], rtol=1e-4)
    assert cost.forward_images == 6


def test_equal_variants_share_a_tuned_copy_until_the_weights_or_the_wrapping_change():
    run, model = helpers.quiet_run(), with_statistics(ResNet20(3))
    first = run.prepare(model.variant())
    assert run.prepare(model.variant()) is first
    assert run.prepare(model.variant(outputs=[0, 1])) is not first
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    images = model.fixed_input()
    torch.testing.assert_close(run.logits(model.variant(), images), model(images))
    assert not torch.allclose(first.model(images), model(images))
