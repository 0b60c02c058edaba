"""What the benchmarks share: the reference data, and saving figures."""

import gzip
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import cuecheck
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.probing.binding import bind

from scoring import store

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("CUECHECK_DATA", ROOT.parent / "shared" / "data"))
UNPACKED = store.OUTPUT / "data"
# The scorecard names an empty folder, so that no model or feature of an earlier run is reused.
OUTPUT = Path(os.environ.get(store.OUTPUT_VARIABLE, store.OUTPUT))
FASHION = Path("/usr/share/datasets/fashion-mnist")  # where Debian puts it
RESNET20 = {
    "weights": str(DATA / "cifar10_resnet20.safetensors"),
    "mean": "0.485,0.456,0.406",
    "std": "0.229,0.224,0.225",
}


def unpacked(name):
    folder = UNPACKED / name
    if not folder.exists():
        archive = DATA / f"{name}.tar.gz"
        if not archive.exists():
            raise SystemExit(f"{archive} is missing. Set CUECHECK_DATA to the reference data.")
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
            tar.extractall(folder.parent)
    return folder


def fashion_mnist(folder, part):
    """Grey images and labels of `train` or `t10k`, from the IDX files."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28), labels


def fresh_run(seed=0):
    return Run(seed=seed, device="cpu", cache=False, quiet=True)


def bound(model, folder):
    run = fresh_run()
    data, _ = check_images(cuecheck.load_images(folder), False, run.cache, run.progress)
    both = bind(model, data, only_present_classes=False)
    return both.model, both.data


def timed(*words, threads=1, source=ROOT / "src"):
    """The time and peak memory of one command, with its imports, from an empty cache."""
    with tempfile.TemporaryDirectory(dir=OUTPUT) as home:
        given = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(source)}
        began = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "cuecheck", *words, "--device", "cpu", "--quiet"],
            env={**os.environ, **given, "CUECHECK_CACHE": f"{home}/cache"},
            cwd=home,
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
    if status:
        raise SystemExit(f"cuecheck {words[0]} failed.")
    cpu_seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "megabytes": megabytes}


def save(name, figures):
    OUTPUT.mkdir(exist_ok=True)
    record = {"machine": store.machine(torch.get_num_threads()), "torch": torch.__version__}
    (OUTPUT / f"{name}.json").write_text(json.dumps(record | figures, indent=2))
