"""What training does for a GPU, as far as a CPU can show it."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.engine import devices
from cuecheck.training.fit import fit
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import helpers

SGD = Schedule(steps=6, batch_size=8, optimiser="sgd", shape="constant", weight_decay=0)


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 4, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(196, 3)
    return cuecheck.Classifier(nn.Sequential(*layers), size=32)


@pytest.fixture(scope="module")
def data():
    return helpers.striped_images(10)


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "fp16"), (True, "bf16")])
def test_a_t4_or_v100_gets_fp16(has_bf16, expected, monkeypatch):
    def supported(including_emulation=True):
        return has_bf16 or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert devices.pick_precision("auto", torch.device("cuda:0")) == expected


@pytest.mark.parametrize("name", ["mps", "cuda:1"])
def test_only_the_runs_device_is_seeded_and_it_is_restored(name, monkeypatch):
    device, generators = torch.device(name), [torch.Generator().manual_seed(1) for _ in range(2)]
    own, backend = generators[device.index or 0], torch.get_device_module(device)
    if name == "mps":
        monkeypatch.setattr(backend, "manual_seed", own.manual_seed)
    else:
        monkeypatch.setattr(backend, "default_generators", generators)
    monkeypatch.setattr(backend, "get_rng_state", lambda _: own.get_state())
    monkeypatch.setattr(backend, "set_rng_state", lambda state, _: own.set_state(state))
    with devices.forked_generators(device):
        devices.seed_generators(7, device)
        assert [one.initial_seed() for one in generators] == [
            7 if one is own else 1 for one in generators
        ]
        assert torch.initial_seed() == 7
    assert (own.initial_seed(), torch.initial_seed()) == (1, 0)


def fp16_run(**options):
    """A run as on a T4. The CPU has the same arithmetic, though slowly."""
    with pytest.MonkeyPatch.context() as patch:
        autocast = functools.partial(torch.autocast, "cpu", torch.float16)
        fabric = SimpleNamespace(device=torch.device("cpu"), autocast=autocast)
        patch.setattr(devices, "pick_precision", lambda *_: "fp16")
        patch.setattr(devices, "make_fabric", lambda *_: fabric)
        return helpers.quiet_run(**options)


class Scaled(Objective):
    def __init__(self, factor, stop_at=0):
        super().__init__()
        self.factor, self.stop_at, self.types = factor, stop_at, []

    def forward(self, student, step):
        self.types.append(torch.mm(torch.eye(1), torch.eye(1)).dtype)
        if len(self.types) == self.stop_at:
            raise KeyboardInterrupt
        return self.factor * super().forward(student, step)


def change(model, fitted):
    return fitted.model.module[0].weight - model.module[0].weight


def test_gradients_too_small_for_fp16_still_train(model, data):
    schedule, objective = dataclasses.replace(SGD, learning_rate=1e4), Scaled(1e-6)
    exact = change(model, fit(model, Scaled(1e-6), data, schedule, helpers.quiet_run()))
    found = change(model, fit(model, objective, data, schedule, fp16_run()))
    assert set(objective.types) == {torch.float16}
    assert (found - exact).norm() < 0.1 * exact.norm()


def test_overflowing_steps_are_skipped_and_a_resumed_run_knows_the_scale(model, data, monkeypatch):
    monkeypatch.setattr("cuecheck.engine.resuming.SAVE_SECONDS", 0)
    schedule, run = dataclasses.replace(SGD, steps=10, learning_rate=1e-5), fp16_run(cache=True)
    assert not change(
        model, fit(model, Scaled(1e3), data, dataclasses.replace(schedule, steps=2), run)
    ).any()
    whole = change(model, fit(model, Scaled(1e3), data, schedule, run))
    assert 0 < whole.norm() < 1
    with pytest.raises(KeyboardInterrupt):
        fit(model, Scaled(1e3, stop_at=8), data, schedule, run, key="test")
    resumed = fit(model, rest := Scaled(1e3), data, schedule, run, key="test")
    assert len(rest.types) == 3
    assert torch.equal(change(model, resumed), whole)


def test_a_model_that_overflows_in_fp16_trains_in_fp32(model, data):
    model.module[0].weight.data *= 1e6
    model.module[3].weight.data /= 1e6
    fit(model, objective := Scaled(1e-9), data, SGD, fp16_run())
    assert set(objective.types) == {torch.float32}


def test_gradients_that_always_overflow_are_an_error(model, data):
    with pytest.raises(TrainingError, match=r"diverged.*learning_rate.*--precision fp32"):
        fit(model, Scaled(1e12), data, dataclasses.replace(SGD, steps=20), fp16_run())
