"""One process against two, and against two torchrun nodes on loopback with a cache each."""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import numpy as np

import cuecheck

import common
from faults import results

FOLDER = common.OUTPUT / "processes"
IMAGES_A_CLASS = 60
COMMAND = [sys.executable, "-m", "cuecheck"]
# As on macOS, Windows, or any machine with a GPU.
SPAWNING = [
    sys.executable,
    "-c",
    "from cuecheck.engine import launch; launch._can_fork = lambda: False\n"
    "from cuecheck.cli import main; main()",
]


def started(launcher, words, name, threads=1):
    folder = FOLDER / name
    folder.mkdir(parents=True)
    given = {"CUECHECK_CACHE": "cache", "OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        [*launcher, *map(str, words), "--out", "out", "--json"],
        cwd=folder,
        env=os.environ | given,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def nodes(words, name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        started([*torchrun, f"--node-rank={rank}", "-m", "cuecheck"], words, name + "-1" * rank)
        for rank in range(2)
    ]


def finished(name, processes):
    began = time.perf_counter()
    (record, errors), *others = (process.communicate(timeout=1800) for process in processes)
    assert [process.returncode for process in processes] == [0] * len(processes), errors
    assert not any(printed for printed, _ in others)
    assert not (FOLDER / f"{name}-1" / "out").exists()
    shares = re.findall(r"Process \d+ (scored .*)\.", errors)
    return json.loads(record), {"seconds": round(time.perf_counter() - began), "shares": shares}


def compared(title, words, ways):
    """Whether each way writes the very files that the first does, times aside."""
    launchers = {
        "one": lambda name: [started(COMMAND, words, name)],
        "two": lambda name: [started(COMMAND, [*words, "--processes", 2], name, 2)],
        "spawned": lambda name: [started(SPAWNING, [*words, "--processes", 2], name, 2)],
        "torchrun": lambda name: nodes(words, name),
    }
    figures, records, first = {}, {}, None
    for way in ways:
        name = f"{title}-{way}"
        records[way], figures[way] = finished(name, launchers[way](name))
        files = results(FOLDER / name / "out")
        figures[way]["identical"] = files == (first := first or files)
        print(name, figures[way], flush=True)
    return figures, records


def audits():
    model = [word for name, value in common.RESNET20.items() for word in (f"--{name}", value)]
    source, images = common.unpacked("cifar10") / "test", FOLDER / "images"
    for folder in source.iterdir():
        (images / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:IMAGES_A_CLASS]:
            shutil.copy(file, images / folder.name)
    words = ["audit", "builtin:resnet20", images, *model, "--probe", "default"]
    words += ["--probe", "frequency", "--set", "frequency.classes=cat,ship"]
    words += ["--set", "frequency.steps=10"]
    return compared("audit", words, ["one", "two", "torchrun"])[0]


def training(seeds):
    images = FOLDER / "images"
    sizes = "--set", "two-cues.train=2000", "--set", "two-cues.val=200"
    subprocess.run([*COMMAND, "make", "two-cues", images, *sizes, "--quiet"], check=True)
    words = ["mitigate", "builtin:small-cnn", images, "--model-arg", "width=8"]
    words += ["--remedy", "group-dro", "--probe", "groups"]
    figures = compared(
        "short", [*words, "--set", "train.steps=10"], ["two", "spawned", "torchrun"]
    )[0]
    words += ["--set", "train.steps=200", "--set", f"train.seeds={seeds}"]
    for way in compared("training", words, ["one", "two"])[0]:
        for remedy in ("erm", "group-dro"):
            folder = FOLDER / f"training-{way}/out/audits" / remedy
            runs = [cuecheck.load_audit(f) for f in (folder, *sorted(folder.glob("seed-*")))]
            worst = [run.results["groups"].estimates["worst_group_accuracy"].value for run in runs]
            both = {"accuracy": [run.accuracy.value for run in runs], "worst group": worst}
            for measure, values in both.items():
                figures[name := f"{remedy}, {way}, {measure}"] = values
                print(f"{name}: {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}", flush=True)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["audits", "training"])
    parser.add_argument("--seeds", type=int, default=4)
    given = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    figures = audits() if given.part == "audits" else training(given.seeds)
    common.save(f"processes_{given.part}", figures)
