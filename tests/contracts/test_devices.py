"""All that runs on the CPU runs on a second device, and finds the same there.

The probes make their second run there, in test_plugins.py.
"""

import copy
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.cues.colour import probe as colour
from cuecheck.cues.colour.remedies import RandomColour
from cuecheck.engine.devices import pick_device
from cuecheck.training import feeds
from cuecheck.training.augmentation import Edited
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import helpers
import scenes
import simulated
import tiny


def test_tests_and_their_subprocesses_keep_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [pick_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
    code = "from os import environ as e; print(e['CUECHECK_DEVICE'], e['CUDA_VISIBLE_DEVICES'])"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"cpu", b"-1"]
    monkeypatch.delenv("CUECHECK_DEVICE")
    assert pick_device("auto").type == "mps"
    monkeypatch.setenv("CUECHECK_DEVICE", "abacus")
    with pytest.raises(cuecheck.InputError, match="CUECHECK_DEVICE=abacus is unknown"):
        pick_device("auto")


@simulated.needed
def test_the_simulated_device_refuses_and_allows_what_a_gpu_does():
    def trials(device):
        here, there = torch.ones(3), torch.ones(3, device=device)
        for fault, message in (
            (lambda: there + here, "same device"),
            (lambda: torch.cat([there, here]), "same device"),
            (lambda: nn.Linear(3, 1)(there), "same device"),
            (lambda: here[there.long()], "same device"),
            (lambda: there.index_select(0, here.long()), "same device"),
            (lambda: here.sum().add_(there.sum()), "same device"),
            (lambda: there.numpy(), "to numpy"),
            (lambda: np.asarray(there), "to numpy"),
            (lambda: there.normal_(generator=torch.Generator()), "for generator"),
            (lambda: torch.rand(1, generator=torch.Generator(), device=device), "for generator"),
            (lambda: there.double(), "no float64"),
        ):
            with pytest.raises((RuntimeError, TypeError), match=message):
                fault()
        weight = (layer := nn.Linear(3, 1)).weight
        assert layer.to(device).weight is weight
        copy.deepcopy(there).zero_()
        there[:1].add_(1)
        return (there[torch.tensor([0, 1])] * here.sum()).tolist()

    assert simulated.run(trials) == [6, 3]


@simulated.needed
def test_a_probe_that_mixes_devices_is_caught(scene_folder, monkeypatch):
    def careless(self, batch, seeds):
        return batch.with_images(batch.images * torch.ones(3, 1, 1))

    monkeypatch.setattr(colour.Greyscale, "__call__", careless)
    assert tiny.outcome("colour", scene_folder, "cpu")
    with pytest.raises(pytest.fail.Exception, match="same device"):
        simulated.run(lambda device: tiny.outcome("colour", scene_folder, device))


@simulated.needed
@pytest.mark.usefixtures("colour_helper")
@pytest.mark.parametrize("case", tiny.OTHERS)
def test_a_second_device_agrees_with_the_cpu(case, scene_folder):
    expected = tiny.outcome(case, scene_folder, "cpu")
    found, operations = simulated.run(
        lambda device: (tiny.outcome(case, scene_folder, device), simulated.operations)
    )
    assert operations
    assert found == pytest.approx(expected, abs=1e-5)


@simulated.needed
def test_a_scan_needs_no_device(scene_folder, monkeypatch):
    def scanned(device):
        monkeypatch.setenv("CUECHECK_DEVICE", device)
        monkeypatch.setenv("CUECHECK_CACHE", device)
        data = cuecheck.load_images(scene_folder / "test.csv").select(np.arange(0, 240, 4))
        results = cuecheck.scan(data, quiet=True).results
        return {name: scenes.values(one) for name, one in results.items()}, simulated.operations

    expected = scanned("cpu")
    assert any(expected[0].values())
    assert simulated.run(scanned) == expected


def trained(model, objective, device):
    schedule, run = Schedule(steps=6, batch_size=8), helpers.quiet_run(device=device)
    fitted = fit(model, objective, helpers.striped_images(10), schedule, run)
    return fitted.model.module[-1].weight.tolist()


@pytest.fixture
def with_dropout():
    layers = nn.Conv2d(3, 4, 5, 4), nn.Flatten(), nn.Dropout(0.5), nn.Linear(196, 3)
    return cuecheck.Classifier(nn.Sequential(*layers), size=32)


@simulated.needed
def test_training_seeds_the_device_and_leaves_its_generator_as_it_was(with_dropout):
    def twice(device):
        first = trained(with_dropout, Objective(), device)
        torch.manual_seed(5)
        before = simulated.Backend.get_rng_state()
        second = trained(with_dropout, Objective(), device)
        return first == second, torch.equal(simulated.Backend.get_rng_state(), before)

    assert simulated.run(twice) == (True, True)


@simulated.needed
def test_later_batches_are_decoded_during_a_step_and_change_no_weight(with_dropout, monkeypatch):
    decoded, decode = threading.Semaphore(0), feeds.Feed._decoded

    def counted(*given):
        batch = decode(*given)
        decoded.release()
        return batch

    class Waiting(Edited):
        """Its first step ends only once the next batch is there too."""

        waits = 2

        def forward(self, student, step):
            for _ in range(self.waits):
                assert decoded.acquire(timeout=60)
            self.waits = 0
            return super().forward(student, step)

    def both(device):
        held = trained(with_dropout, Edited(RandomColour(), 0.5), device)
        monkeypatch.setattr(feeds, "_HELD_PIXELS", 0)
        monkeypatch.setattr(feeds.Feed, "_decoded", counted)
        prefetched = trained(with_dropout, Waiting(RandomColour(), 0.5), device)
        return held == prefetched, sum(decoded.acquire(blocking=False) for _ in range(9))

    assert simulated.run(both) == (True, 4)  # no batch is decoded twice
