"""Runs a unit's script with an empty cache and output folder, and keeps its figures."""

import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from datetime import date
from importlib import metadata
from pathlib import Path

from scoring import store

_ABOUT = ("machine", "torch")


def _commit():
    """With `+` if the measured code differed from it."""

    def git(*words):
        done = subprocess.run(["git", *words], cwd=store.BENCHMARKS, capture_output=True, text=True)
        return done.stdout.strip()

    try:
        changed = git("status", "--porcelain", "--", "../src", "*.py")
        head = git("rev-parse", "--short", "HEAD")
    except FileNotFoundError:
        head = ""
    return head + "+" * bool(changed) if head else os.environ.get("CUECHECK_COMMIT", "unknown")


def _cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def collected(files):
    """The files that `common.save` wrote, as the fields of a result."""
    saved = {file.stem: json.loads(file.read_text()) for file in sorted(files)}
    about = {key: figures.pop(key) for figures in saved.values() for key in _ABOUT}
    return about | {"saved": saved}


def measure(command, file):
    """Whether it succeeded. A failure leaves any earlier result in place."""
    script, *words = shlex.split(command)
    commit, before = _commit(), _cpu_seconds()
    store.OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=store.OUTPUT) as output:
        given = {store.OUTPUT_VARIABLE: output, "CUECHECK_CACHE": str(Path(output, "cache"))}
        process = subprocess.run(
            [sys.executable, store.BENCHMARKS / script, *words],
            env={"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ, **given},
        )
        files = list(Path(output).glob("*.json"))
        if process.returncode or not files:  # a script that failed may have left half a file
            return False
        found = collected(files)
    about = {"command": command, "commit": commit, "date": date.today().isoformat()}
    about["machine"] = store.machine(int(os.environ.get("OMP_NUM_THREADS", 1)))
    about["torch"] = metadata.version("torch")
    about["cpu_seconds"] = round(_cpu_seconds() - before)
    store.write(file, about | found)
    return True
