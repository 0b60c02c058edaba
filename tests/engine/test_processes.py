import multiprocessing
import os
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.core.errors import ProcessError
from cuecheck.cues.colour import probe
from cuecheck.engine import launch as launching
from cuecheck.engine import resuming
from cuecheck.engine.launch import launch
from cuecheck.engine.run import Run
from cuecheck.remedies.frr import ReconstructionLoss
from cuecheck.remedies.groups import DebianLoss, LffLoss, WorstGroupLoss
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule
from cuecheck.workflows import audit as auditing

import forked
import helpers
import scenes

pytestmark = forked.linux_only
QUIET = {"device": "cpu", "quiet": True, "cache": False}
BEYOND_THE_DEFAULT = [
    *("--probe", "slices", "--probe", "replication", "--probe", "randomise"),
    *("--set", "randomise.region=tag", "--set", "randomise.permutations=2"),
]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = torch.get_num_threads(), set(multiprocessing.active_children())
    yield
    assert (torch.get_num_threads(), set(multiprocessing.active_children())) == before
    assert not torch.distributed.is_initialized()


@pytest.fixture
def audit(striped_folder):
    return "audit", helpers.MODEL, striped_folder, "--probe", "colour", "--json"


def in_second(owner, name, act, monkeypatch):
    """`act()` in place of the function, in the second process alone."""
    original, first = getattr(owner, name), os.getpid()
    monkeypatch.setattr(
        owner, name, lambda *a, **k: original(*a, **k) if os.getpid() == first else act()
    )


def raising(error):
    def act():
        raise error

    return act


def scored(text):
    return [int(n.replace(",", "")) for n in re.findall(r"Process \d scored ([\d,]+)", text)]


@pytest.mark.parametrize(("batch_size", "shares"), [(2, [3, 2]), (50, [5, 0])])
def test_five_images_are_five_and_an_idle_process_does_not_hang(batch_size, shares):
    data = helpers.striped_images(2).select(np.arange(5))

    def work(run):
        answers = run.predict(helpers.stripe_model(), data)["prediction"].tolist()
        return run.world.each("test", lambda: (answers, run.costs.own_images))

    found = launch(work, 2, batch_size=batch_size, **QUIET)
    assert found == [([0, 0, 1, 1, 2], share) for share in shares]


def test_a_caller_that_has_used_its_threads_can_still_share_them(monkeypatch):
    monkeypatch.setattr("cuecheck.engine.threads.usable_cores", lambda: 4)

    def work(run):
        return run.world.each("test", lambda: (torch.ones(10**6).sum(), torch.get_num_threads()))

    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        torch.ones(10**6).sum()
        assert launch(work, 2, **QUIET) == [(10**6, 2)] * 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "words",
    [
        ("--set", "frequency.steps=3", "--probe", "default", *BEYOND_THE_DEFAULT),
        ("--set", "frequency.steps=2", "--set", "frequency.search=hfss", "--batch-size", 5),
    ],
)
def test_an_audit_is_divided_and_gives_the_same_numbers(words, scene_folder, monkeypatch):
    model = "builtin:small-cnn", "--model-arg", "width=2", "--model-arg", "num_classes=2"
    given = "--probe", "frequency", "--set", "frequency.budget=4,4", *words, "--json"
    done = []
    for count in (1, 2):
        monkeypatch.setenv("CUECHECK_CACHE", f"cache-{count}")
        more = "--processes", count, "--out", count
        done += [helpers.command("audit", *model, scene_folder / "test.csv", *given, *more)]
    assert [one.exit_code for one in done] == [0, 0]
    assert forked.numbers(done[0].stdout) == forked.numbers(done[1].stdout)
    np.testing.assert_equal(*(cuecheck.load_audit(folder).arrays for folder in "12"))
    assert done[1].stderr.count("Accuracy   ") == 1
    assert min(shares := scored(done[1].stderr)) > 0.3 * sum(shares)


class Forgetful(Objective):
    """Keeps state, and knows nothing of processes."""

    def __init__(self):
        super().__init__()
        self.typical = nn.Buffer(torch.ones(()))

    def forward(self, student, step):
        loss = super().forward(student, step)
        self.typical = self.typical.lerp(loss.detach(), 0.5)
        return loss / self.typical


def test_training_follows_one_process_whatever_the_objective_keeps():
    data = helpers.striped_images(10)
    layers = nn.Conv2d(3, 2, 5, 4), nn.Tanh(), nn.Flatten(), nn.Linear(98, 3)
    model, labels = cuecheck.Classifier(nn.Sequential(*layers), size=32), data.table["label"]
    schedule = Schedule(5, 7, 0.05, optimiser="sgd", select="accuracy")  # 7 divides unevenly
    objectives = (
        Objective,
        partial(WorstGroupLoss, labels, 0.5),
        partial(LffLoss, labels, 0.7),
        DebianLoss,
        partial(ReconstructionLoss, 1.0, 2.0, "logits", 10),
        Forgetful,
    )

    def work(run):
        fitted = [fit(model, build(), data, schedule, run, val=data) for build in objectives]
        weights = [one.model.state_dict() for one in fitted]
        return weights, run.world.each("test", lambda: run.costs.trained_images)

    (expected, _), (found, images) = (launch(work, count, **QUIET) for count in (1, 2))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert images == [5 * 15 + 35, 5 * 20 + 35]


def test_a_process_without_a_part_of_the_batch_changes_nothing(capsys):
    data = helpers.striped_images(10)
    model = cuecheck.Classifier(scenes.SmallCnn(3, 2), size=32)

    def work(run):
        objective = WorstGroupLoss(data.table["label"], 0.5)
        return fit(model, objective, data, Schedule(4, 16), run).model.state_dict()

    two, three = (launch(work, count, device="cpu", cache=False) for count in (2, 3))
    torch.testing.assert_close(two, three)
    assert "uses 2 of 3 processes: a batch of 16 is too small" in capsys.readouterr().err


def test_divided_training_resumes(scene_folder, monkeypatch):
    def mitigated(out):
        monkeypatch.setenv("CUECHECK_CACHE", f"cache-{out}")
        model = cuecheck.load_model("builtin:small-cnn", arguments={"width": 2}, size=32)
        names = {"remedies": ["group-dro"], "probes": ["groups"], "settings": {"train.steps": 6}}
        cuecheck.mitigate(model, scene_folder, out=out, processes=2, quiet=True, **names)
        return Path(out, "models/group-dro/model.safetensors").read_bytes()

    expected = mitigated("whole")
    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0)
    with monkeypatch.context() as fault:
        fault.setattr(WorstGroupLoss, "after_step", Objective.after_step, raising=False)
        forked.on_call(WorstGroupLoss, "after_step", 4, raising(KeyboardInterrupt))()
        with pytest.raises(KeyboardInterrupt):
            mitigated("broken")
    steps = []
    monkeypatch.setattr(Objective, "after_step", lambda *given: steps.append(given[3]))
    assert (mitigated("broken"), steps) == (expected, [4, 5, 6])


@pytest.mark.parametrize(
    ("owner", "name", "error", "status", "message"),
    [
        (auditing, "bind", cuecheck.InputError("a.png is bad."), 2, r"Process 1, on .*: a\.png"),
        (auditing, "environment", KeyError("odd"), 3, r"Process 1, on .* crashed \(KeyError"),
        (Run, "_call", signal.SIGKILL, 3, "Process 1 was ended by SIGKILL. If memory"),
        (Run, "_call", signal.SIGBUS, 3, "Process 1 was .* shared memory .* --processes 1"),
    ],
)
def test_a_fault_in_one_process_ends_all_with_one_message(
    audit, owner, name, error, status, message, monkeypatch
):
    def signalled():
        if error == signal.SIGBUS:
            signal.signal(error, signal.SIG_DFL)
        os.kill(os.getpid(), error)

    in_second(
        owner, name, raising(error) if isinstance(error, Exception) else signalled, monkeypatch
    )
    done = helpers.command(*audit, "--processes", 2, "--quiet")
    assert (done.exit_code, done.stdout) == (status, "")
    assert re.fullmatch(f"Error: {message}.*\n", done.stderr)
    assert not Path("cuecheck-audit").exists()


# In its share of the work, and outside it.
@pytest.mark.parametrize("place", [(probe, "tinted"), (probe, "_under_casts")])
def test_a_probe_that_fails_in_one_process_fails_alone(place, striped_folder, monkeypatch):
    in_second(*place, raising(ValueError("odd")), monkeypatch)
    probes = ["colour", "watermark"]
    found = cuecheck.audit(helpers.MODEL, striped_folder, probes=probes, processes=2).results
    assert (found["colour"].reason, found["watermark"].status) == ("ValueError: odd", "ok")


def test_an_error_further_out_is_not_swallowed_by_inner_blocks():
    def work(run):
        if run.world.rank:
            raise KeyError("outer")
        for _ in range(2):
            with pytest.raises(KeyError), run.world.agreeing():
                run.world.each("step", lambda: None)
        run.world.each("saving", lambda: None)

    with pytest.raises(ProcessError, match=r"Process 1.*outer"):
        launch(work, 2, **QUIET)


def test_two_machines_agree_whatever_their_caches_hold(audit, monkeypatch):
    monkeypatch.setenv("CUECHECK_CACHE", "cache-1")  # which only the second machine sees
    audit = (*audit, "--no-images")  # heat maps are pictures, and so are never cached
    expected = forked.numbers(helpers.command(*audit, "--out", "one").stdout)
    shares = []
    for _ in range(2):
        first, second = forked.nodes(*audit, more=(["--out", "first"], ["--out", "second"]))
        assert (first.status, second.status, second.stdout, second.stderr) == (0, 0, "", "")
        assert forked.numbers(first.stdout) == expected
        shares.append(scored(first.stderr))
    assert (Path("first/audit.json").exists(), Path("second").exists()) == (True, False)
    assert (min(shares[0]) > 120, shares[1]) == (True, [0, 0])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (["--config", "absent.toml"], r"Process 1, on .*: absent\.toml cannot be opened"),
        (["--mean", "0.4"], "The processes are not doing the same work"),
    ],
)
def test_bad_input_on_one_machine_stops_both(audit, second, message):
    done = forked.nodes(*audit, "--quiet", more=([], second))
    assert [(node.status, node.stderr.count("\n")) for node in done] == [(2, 1), (2, 0)]
    assert re.search(message, done[0].stderr)


def test_a_lost_machine_ends_the_other(audit):
    first, _ = forked.nodes(*audit, before=(None, forked.on_call(Run, "_call", 3, forked.die)))
    assert (first.status, first.stderr.count("Error: Another process was lost")) == (3, 1)


def test_impossible_divisions_are_refused(audit, monkeypatch):
    assert "--processes must be" in helpers.command(*audit, "--processes", 0).stderr
    monkeypatch.setattr(launching, "_can_fork", lambda: False)
    with pytest.raises(cuecheck.InputError, match="cannot be sent to another process"):
        launch(lambda run: None, 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUECHECK_DEVICE")
    assert "need a CUDA device each" in helpers.command(*audit, "--processes", 3).stderr
