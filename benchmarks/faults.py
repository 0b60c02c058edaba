"""Kill an audit, a frequency search and a training run at random moments, then repeat each.

Every command is a fork of this process, so it starts at once. Linux only.
With --gaps, it instead times the longest stretch between saves in real runs of ResNet-18.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import torch

from cuecheck.cli import app
from cuecheck.core.files import read_arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.engine import resuming
from cuecheck.engine.cache import Cache
from cuecheck.engine.engine import Engine
from cuecheck.training.loop import Loop

import common

FOLDER = common.OUTPUT / "faults"
TINY = "builtin:small-cnn", "--model-arg", "width=4", "--model-arg", "num_classes=2"
SAVE_SECONDS = 0.05  # these runs last seconds, so they save 400 times as often as real ones
VARYING = {"created", "seconds"}


def commands(images):
    quick = [
        word for p in ("colour", "watermark", "background", "groups") for word in ("--probe", p)
    ]
    search = "--probe", "frequency", "--set", "frequency.steps=40"
    training = "--remedy", "group-dro", "--probe", "groups", "--set", "train.steps=60"
    return {
        "audit": ("audit", *TINY, images / "test.csv", *quick),
        "search": ("audit", *TINY, images / "test.csv", *search),
        "training": ("mitigate", *TINY, images, *training),
    }


def execute(words):
    return app([str(word) for word in words], standalone_mode=False) or 0


def tally(owner, name):
    """Each call adds a byte to a file, which outlives a kill and any process may add to."""
    original = getattr(owner, name)

    def counted(*given):
        with Path("batches").open("ab") as file:
            file.write(b".")
        return original(*given)

    setattr(owner, name, counted)


def batches(folder):
    """That were scored or trained on since the last look. Unlike time, load does not change it."""
    (file := folder / "batches").touch()
    count = file.stat().st_size
    file.unlink()
    return count


def in_fork(words, folder, stop_after=None, stop=signal.SIGKILL):
    """Its exit status, its wall seconds, and what it printed on standard error."""

    def child():
        gc.freeze()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        os.chdir(folder)
        os.environ["CUECHECK_CACHE"] = "cache"
        tally(Engine, "_call")
        tally(Loop, "_learn")
        with Path(os.devnull).open("w") as nowhere, Path("errors").open("w") as errors:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(errors.fileno(), 2)
        os._exit(execute([*words, "--out", "out", "--quiet"]))

    folder.mkdir(parents=True, exist_ok=True)
    process, began = multiprocessing.get_context("fork").Process(target=child), time.perf_counter()
    process.start()
    process.join(stop_after)
    if process.exitcode is None:
        os.kill(process.pid, stop)
        process.join()
    return process.exitcode, time.perf_counter() - began, (folder / "errors").read_text()


def results(folder):
    """Every record without its times, every array, all weights, and the name of any other file."""
    found = {}
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        content = file.read_bytes().hex() if file.suffix == ".safetensors" else None
        if file.suffix == ".json":
            content = json.loads(file.read_text(), object_hook=_timeless)
        elif file.suffix == ".npz":
            content = read_arrays(file)
        found[str(file.relative_to(folder))] = fingerprint(content)
    return found


def _timeless(record):
    return {name: value for name, value in record.items() if name not in VARYING}


def trials(name, words, count, stop, random):
    status, whole, errors = in_fork(words, FOLDER / "unbroken")
    assert status == 0, errors
    expected, needed = results(FOLDER / "unbroken/out"), batches(FOLDER / "unbroken")
    in_fork(words, FOLDER / "unbroken")
    always = batches(FOLDER / "unbroken")  # the preflight's
    same, clean, repeated = 0, 0, []
    while len(repeated) < count:
        shutil.rmtree(trial := FOLDER / "trial", ignore_errors=True)
        status, _, errors = in_fork(words, trial, random.uniform(0.02, whole), stop)
        if status == 0:  # it finished first, so it does not count
            continue
        clean += status == 130 and errors == "Stopped. Repeat the command to resume.\n"
        status = in_fork(words, trial)[0]
        same += status == 0 and results(trial / "out") == expected
        repeated.append(batches(trial) - needed)
    for folder in ("unbroken", "trial"):
        shutil.rmtree(FOLDER / folder)
    figures = {"stops": count, "identical": same, "batches": needed}
    figures |= {"batches_when_all_is_cached": always, "most_batches_repeated": max(repeated)}
    figures |= {"clean_exits": clean} if stop == signal.SIGINT else {}
    print(name, stop.name, figures, flush=True)
    return figures


def kills(names, count, presses, processes):
    images, random = FOLDER / "images", np.random.default_rng(0)
    sizes = "--set", "two-cues.train=300", "--set", "two-cues.val=80", "--set", "two-cues.test=240"
    assert execute(["make", "two-cues", images, *sizes, "--quiet"]) == 0
    resuming.SAVE_SECONDS = SAVE_SECONDS
    figures = {}
    for name in names:
        words = (*commands(images)[name], "--processes", processes)
        os.environ["CUECHECK_CACHE"] = str(FOLDER / "warm")
        with contextlib.redirect_stdout(io.StringIO()):  # once here, for the forks' imports
            execute([*words, "--out", FOLDER / "warm" / name, "--quiet"])
        figures[name] = trials(name, words, count, signal.SIGKILL, random)
        if presses:
            figures[f"{name}, Ctrl-C"] = trials(name, words, presses, signal.SIGINT, random)
    common.save(f"faults_{processes}", figures)


def gaps(seconds):
    """Each command runs until its first save after `seconds`."""
    images, model = common.unpacked("imagenette_val") / "images", "timm:resnet18.a1_in1k"
    audit = "audit", model, images, "--probe"
    search = *audit, "frequency", "--set"
    train = common.unpacked("imagenet_sample") / "images"
    training = "mitigate", model, train, "--test", images, "--remedy", "erm", "--probe", "colour"
    steps = {
        "corruptions": (*audit, "corruptions"),
        "gradient search": (*search, "frequency.search=gradient"),
        "surrogate search": (*search, "frequency.search=surrogate"),
        "hfss": (*search, "frequency.search=hfss"),
        "training": (*training, "--set", "train.layers=all"),
    }
    put, saves, figures = Cache.put, [], {}

    def timed(*given, **options):
        put(*given, **options)
        saves.append(time.perf_counter())
        if saves[-1] - saves[0] > seconds:
            raise KeyboardInterrupt

    Cache.put, os.environ["CUECHECK_CACHE"] = timed, str(FOLDER / "cache")
    for name, words in steps.items():
        saves[:] = [time.perf_counter()]
        execute([*words, "--out", FOLDER / name, "--quiet"])
        figures[name] = round(float(np.diff(saves).max()), 1)
        print(f"{name}: at most {figures[name]} s between saves", flush=True)
    common.save("fault_gaps", figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(commands(FOLDER)), metavar="COMMAND")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--presses", type=int, default=5, help="of Ctrl-C")
    parser.add_argument("--gaps", type=float, metavar="SECONDS")
    given = parser.parse_args()
    torch.set_num_threads(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    if given.gaps:
        gaps(given.gaps)
    else:
        kills(given.only, given.kills, given.presses, given.processes)
