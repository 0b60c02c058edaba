"""Fitting a run to its machine: threads, decoding for a GPU, and bf16 on a CPU."""

import itertools
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.data.imageset import TensorImages
from cuecheck.engine import bf16, heap, loading, threads
from cuecheck.engine.gathering import Gathered
from cuecheck.engine.launch import launch

import helpers


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("cores", "taken"), [(2, 2), (64, 4)])
def test_a_run_keeps_within_its_quota_and_gives_the_threads_back(
    four_threads, monkeypatch, cores, taken
):
    monkeypatch.setattr(threads, "usable_cores", lambda: cores)
    assert launch(lambda _: torch.get_num_threads(), quiet=True) == taken
    assert torch.get_num_threads() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long threads wait")
def test_an_idle_team_is_kept_only_while_the_cores_are_crowded(four_threads, monkeypatch):
    assert threads._seconds_queued() > 0
    started, looks = threading.Event(), itertools.count()
    calm_looks = []

    def queued():
        look = next(looks)
        calm_looks.extend([started.is_set()] * (look < 4))
        return max(look - 4, 0)

    monkeypatch.setattr(threads, "_LOOK_SECONDS", 0.001)
    monkeypatch.setattr(threads, "_seconds_queued", queued)
    monkeypatch.setattr(threads.torch, "ones", lambda _: started.set())
    with threads.without_spinning():
        assert started.wait(60)
        assert torch.get_num_threads() == 4
    assert calm_looks == [False] * 4


def test_all_threads_share_a_gpus_batch_and_decode_the_next(four_threads, monkeypatch):
    data, loaded, second = helpers.striped_images(8), [], threading.Event()
    load = TensorImages.load

    def noted(self, rows, spec):
        loaded.append(len(rows))
        if rows[0] == 12:
            second.set()
        return load(self, rows, spec)

    monkeypatch.setattr(TensorImages, "load", noted)
    monkeypatch.setattr(loading, "_PIECE_PIXELS", 4 * 32 * 32)
    parts = np.split(np.arange(24), [12, 22])
    batches = loading.batches(data, helpers.stripe_model().spec, parts, torch.device("meta"))
    first = next(batches)
    assert second.wait(60)
    assert [batch.ids.tolist() for batch in (first, *batches)] == [rows.tolist() for rows in parts]
    assert (first.images.shape, first.images.is_meta) == ((12, 3, 32, 32), True)
    assert sorted(loaded) == [2, 2, 4, 4, 4, 4, 4]


class Delicate(nn.Module):
    """Agrees in bf16 on the fixed pictures, but not on stripes, which it reads by cancelling."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.register_buffer("known", helpers.striped_images(6).load(range(18), SPEC).images)

    def forward(self, x):
        logits = self.head(x.mean((2, 3)))
        seen = (x[:, None] == self.known).flatten(2).all(2).any(1, keepdim=True)
        return logits + seen * ((logits + 500) @ torch.eye(3) - 500)


SPEC = helpers.stripe_model().spec


@pytest.fixture
def gains(monkeypatch):
    """Pretends that the CPU has bf16. Each timing takes the next of the list's gains."""
    left = []
    monkeypatch.setattr(bf16, "in_hardware", lambda: True)
    monkeypatch.setattr(bf16, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(bf16, "is_small", lambda _: False)
    monkeypatch.setattr(bf16, "_gain", lambda *_: left.pop(0))
    return left


def audited(module=None, **options):
    model = helpers.stripe_model(module)
    model.keep_order = True
    data = helpers.striped_images(6)
    return cuecheck.audit(model, data, probes="watermark", quiet=True, **options).environment


def linear():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 3))


@pytest.mark.parametrize(("gain", "precision"), [(1.8, "bf16"), (1.1, "fp32")])
def test_a_cpu_takes_bf16_if_it_is_faster_and_keeps_to_that_choice(gains, gain, precision):
    gains += [gain, 2.9 - gain]
    assert [audited(linear()).precision for _ in range(2)] == [precision] * 2
    assert audited(linear(), precision="fp32").precision == "fp32"


def test_bf16_must_agree_on_the_users_own_images(gains):
    gains.append(2.0)
    assert helpers.quiet_run(precision="bf16").prepare(helpers.stripe_model(Delicate())).autocast
    assert audited(Delicate()).precision == "fp32"


def test_all_processes_take_the_first_ones_choice(gains):
    model, data = helpers.stripe_model(linear()), helpers.striped_images(6)

    def work(run):
        gains.append(1.1 if run.world.rank else 1.8)
        run.try_on(model, data)
        return run.world.each("test", lambda: bool(run.prepare(model).autocast))

    assert launch(work, 2, quiet=True) == [True, True]


def test_an_audit_in_fp32_does_not_replace_one_in_bf16_unasked(gains):
    gains.append(2.0)
    module = linear()
    audited(module, out="audit")
    with pytest.raises(cuecheck.InputError, match="precision"):
        audited(module, out="audit", precision="fp32")


def test_a_small_model_or_a_cpu_without_bf16_is_not_even_timed(monkeypatch):
    large = cuecheck.Classifier(nn.Linear(1000, 1000), size=224)
    monkeypatch.setattr(bf16, "in_hardware", lambda: True)
    assert bf16.is_worth_trying(large)
    assert not bf16.is_worth_trying(cuecheck.Classifier(linear(), size=224))
    monkeypatch.setattr(bf16, "in_hardware", lambda: False)
    assert not bf16.is_worth_trying(large)


@pytest.mark.parametrize("skipped", [(), (0, 500, 501)])
def test_a_long_pass_keeps_few_arrays_and_loses_no_row(skipped):
    gathered, starts = Gathered(), [8 * n for n in range(1000) if n not in skipped]
    for start in starts:
        gathered.add(range(start, start + 8), {"row": np.arange(start, start + 8)})
    runs = gathered.by_start()
    assert len(runs) <= 20
    assert all(arrays["row"][0] == start for start, arrays in runs.items())
    rows = np.concatenate([arrays["row"] for arrays in runs.values()])
    assert rows.tolist() == [start + n for start in starts for n in range(8)]


@pytest.mark.skipif(not heap._trim, reason="needs glibc")
def test_a_pass_hands_back_the_room_between_what_it_keeps(monkeypatch):
    def work(_):
        blocks = [np.ones(8_000) for _ in range(1000)]  # 64 MB, each too small to be mapped
        kept.extend(blocks[::100])
        return resident()

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    monkeypatch.setattr(heap, "_SECONDS", 0)
    kept, steps = [], [work, lambda _: resident()]
    before, after = helpers.quiet_run().shared("topic", 2, lambda n: steps[n](n))
    assert before - after > 50e6
