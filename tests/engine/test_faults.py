import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.cli.shared import working
from cuecheck.cues.colour.remedies import RandomColour
from cuecheck.engine import resuming
from cuecheck.engine.run import Run
from cuecheck.training.fit import fit
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import forked
import helpers
import scenes

pytestmark = forked.linux_only
SMALL_FILES = 5000  # bytes: enough for the check of --out, and not for a report


@pytest.fixture
def audit(striped_folder):
    return "audit", helpers.MODEL, striped_folder, "--probe", "colour", "--out", "out", "--json"


@pytest.fixture
def mitigate(scene_folder):
    model = "builtin:small-cnn", "--model-arg", "width=2", "--size", "32"
    words = "--remedy", "group-dro", "--probe", "groups", "--set", "train.steps=6", "--out", "out"
    return "mitigate", *model, scene_folder, *words, "--json"


def unbroken(words, monkeypatch):
    with monkeypatch.context() as elsewhere:
        Path("unbroken").mkdir()
        elsewhere.chdir("unbroken")
        elsewhere.setenv("CUECHECK_CACHE", "cache")
        return forked.numbers(helpers.command(*words).stdout)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def limit_files(size):
    def limit():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.mark.parametrize("name", ["audit", "mitigate"])
def test_kills_in_the_work_and_amid_the_results_change_nothing(name, request, monkeypatch):
    words = request.getfixturevalue(name)
    expected = unbroken(words, monkeypatch)
    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0)
    work = (Run, "_call", 9) if name == "audit" else (Objective, "after_step", 4)
    for moment in (work, (os, "fsync", 2), (Path, "replace", 3)):
        killed = forked.Command(*words, before=forked.on_call(*moment, forked.die)).wait()
        assert killed.status == -signal.SIGKILL
    assert forked.numbers(helpers.command(*words).stdout) == expected
    assert Path("out/report.html").exists()
    assert not list(Path().rglob("*partial"))


@pytest.mark.parametrize("search", ["gradient", "surrogate", "hfss"])
def test_a_search_resumes_from_its_last_step(search, monkeypatch):
    settings = {"search": search, "budget": "4,4", "classes": "striped", "steps": 8}
    call, images, stop_after = Run._call, [], None

    def counting(run, tuned, given):
        if len(images) == stop_after:
            raise SystemExit  # as a kill would, but for the last stretch of a pass
        images.append(len(given))
        return call(run, tuned, given)

    def audited(cache):
        monkeypatch.setenv("CUECHECK_CACHE", cache)
        audit = helpers.quick_audit(settings=settings, no_images=True)
        arrays = {name: audit.arrays[f"frequency/{name}.npz"] for name in ("masks", "curves")}
        return audit.results["frequency"].cost.forward_images, arrays

    monkeypatch.setattr(Run, "_call", counting)
    expected, needed = audited("first"), sum(images)
    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0)
    images.clear()
    stop_after = 12  # in the first search
    with pytest.raises(SystemExit):
        audited("second")
    stop_after = None
    np.testing.assert_equal(audited("second"), expected)
    assert sum(images) - needed <= 120 + 32 + 50  # the preflight, the cache's check, and a step


def test_a_pass_is_saved_by_the_clock_and_not_only_by_the_block(monkeypatch):
    model, data, seen = helpers.stripe_model(), helpers.striped_images(10), []

    def rows_of(run, rows, _):
        if rows[0] == 20 and not seen.count(20):
            run.cache.put = lambda *_: None  # killed: nothing more is written
        seen.append(rows[0])
        return {"rows": rows}

    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0)
    for _ in range(2):
        run = helpers.quiet_run(cache=True, batch_size=5)
        found = run.map(model, data, lambda *given, run=run: rows_of(run, *given), "rows")
    assert (seen, found["rows"].tolist()) == ([0, 5, 10, 15, 20, 25, 20, 25], list(range(30)))


def test_a_full_disk_keeps_earlier_results_and_the_work(audit, monkeypatch):
    helpers.command(*audit)
    before, again = contents("out"), (*audit, "--seed", 1, "--overwrite")
    full = forked.Command(*again, "--quiet", before=limit_files(SMALL_FILES)).wait()
    assert (full.status, full.stdout) == (2, "")
    assert full.stderr.startswith("Error: out cannot be written: File too large")
    assert contents("out") == before
    assert forked.numbers(helpers.command(*again).stdout) == unbroken(again, monkeypatch)


@pytest.mark.parametrize(("name", "size"), [("audit", 1000), ("mitigate", SMALL_FILES)])
def test_a_full_disk_gets_one_message(name, size, request):
    full = forked.Command(*request.getfixturevalue(name), before=limit_files(size)).wait()
    assert (full.status, full.stderr.count("cannot be written: File too large")) == (2, 1)
    assert "Traceback" not in full.stderr
    assert name == "mitigate" or not Path("cache").exists()  # refused before any work


def test_two_runs_share_a_cache_that_is_too_small_for_them(audit, monkeypatch):
    expected = unbroken(audit, monkeypatch)
    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0)
    monkeypatch.setenv("CUECHECK_CACHE_LIMIT", "40kB")
    for done in [
        run.wait() for run in [forked.Command(*audit, "--out", out) for out in ("out", "other")]
    ]:
        assert (forked.numbers(done.stdout), "Warning" in done.stderr) == (expected, False)
    assert cuecheck.load_audit("out").results["colour"].status == "ok"


@pytest.mark.parametrize("processes", [1, 2])
def test_ctrl_c_says_how_to_resume(audit, processes):
    press = forked.on_call(Run, "edited", 2, lambda: os.killpg(0, signal.SIGINT))
    done = forked.Command(*audit, "--quiet", "--processes", processes, before=press).wait()
    assert (done.status, done.stdout) == (130, "")
    assert set(done.stderr.splitlines()) == {"Stopped. Repeat the command to resume."}


def test_ctrl_c_that_an_import_turns_into_another_error_is_still_ctrl_c():
    def importing():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("cannot initialise") from None

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(RuntimeError) as stopped, working():
        importing()
    signal.signal(signal.SIGINT, before)
    assert stopped.value.exit_code == 130


@pytest.mark.parametrize(("owner", "name"), [(Objective, "forward"), (torch.optim.AdamW, "step")])
def test_training_out_of_memory_stops_with_advice(owner, name, monkeypatch):
    def cramped(*_):
        if owner is Objective:
            torch.empty(2**58)  # the CPU's allocator has no error class of its own
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, cramped)
    model, data = cuecheck.Classifier(scenes.SmallCnn(3, 2), size=32), helpers.striped_images(2)
    with pytest.raises(TrainingError, match=r"out of memory\. Lower train\.batch_size"):
        fit(model, Objective(), data, Schedule(steps=1), helpers.quiet_run())


def test_decoding_threads_change_nothing_and_need_no_shared_memory(striped_folder, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", None)
    found = []
    for workers in (1, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda workers=workers: workers)
        monkeypatch.setenv("CUECHECK_CACHE", f"cache-{workers}")
        audit = cuecheck.audit(helpers.MODEL, striped_folder, probes="colour", batch_size=7)
        found.append(audit.arrays)
    np.testing.assert_equal(*found)


def test_each_epoch_draws_new_edits():
    seen = []

    class Watching(Objective):
        def forward(self, student, step):
            seen.append(step.inputs([RandomColour()])[np.argsort(step.rows)])
            return super().forward(student, step)

    data, whole = helpers.striped_images(4), Schedule(steps=2, batch_size=12)
    for _ in range(2):
        model = cuecheck.Classifier(scenes.SmallCnn(3, 2), size=32)
        fit(model, Watching(), data, whole, helpers.quiet_run())
    assert (seen[0] != seen[1]).flatten(1).any(1).sum() >= 10
    torch.testing.assert_close(seen[:2], seen[2:], rtol=0, atol=0)
