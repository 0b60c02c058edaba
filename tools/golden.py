"""Shows that a change moves no number: save records before it and after it, then compare them.

PYTHONPATH=benchmarks python tools/golden.py save BEFORE
PYTHONPATH=benchmarks python tools/golden.py save AFTER
PYTHONPATH=benchmarks python tools/golden.py compare BEFORE AFTER
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import cuecheck

from zoo.catalogue import Case

# These describe the run or are prose, and hold no result.
UNCOMPARED = {"seconds", "created", "versions", "description", "command", "source", "fingerprint"}
SMALL = "builtin:small-cnn --mean 0.5 --std 0.25 --model-arg width=8"
SHORT = "--set train.steps=60 --set train.copies=1"
RUNS = {
    "demo": ["demo --out demo"],
    "photographs": [],  # the default audit of a model from the zoo
    "every-probe": [
        "audit demo/models/erm demo/images-0 --split test --probe all --out every-probe "
        "--set corruptions.images=16 --set attacks.images=16 --set frequency.steps=20 "
        "--set randomise.region=object",
        "scan demo/images-0 --out scan",
    ],
    "auto": [
        "make planted overlay --set planted.cue=overlay --set planted.train=600 "
        "--set planted.val=240 --set planted.test=240",
        f"mitigate {SMALL} overlay --set train.steps=200 --set auto.also=texture,colour --out auto",
    ],
    "every-remedy": [
        f"mitigate demo/models/erm demo/images-0 --remedy all --probe groups {SHORT} "
        "--set train.layers=head --set train.steps=8 --set dfm-x.steps=2 --out every-remedy"
    ],
}


def save(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CUECHECK_CACHE"] = cache
        for name in names:
            if name == "photographs":
                case = Case("belongings", "mobilenet-v4", "head", "ruler")
                cuecheck.audit(case.model(), case.manifest(), out=folder / name, quiet=True)
            for words in RUNS[name]:
                command = [sys.executable, "-m", "cuecheck", *words.split(), "--quiet"]
                subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def differences(before, after, where):
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() - UNCOMPARED:
            yield from differences(before[key], after.get(key), f"{where}.{key}")
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif before != after and not (
        isinstance(before, float) and math.isclose(before, after or 0, rel_tol=1e-4, abs_tol=1e-6)
    ):
        yield f"{where}: {str(before)[:80]} became {str(after)[:80]}"


def compare(before, after):
    found, records = [], [f for f in sorted(before.rglob("*")) if f.suffix in (".json", ".npz")]
    for file in records:
        name = file.relative_to(before)
        if not (other := after / name).exists():
            found.append(f"{name} is missing")
        elif file.suffix == ".json":
            found += differences(*(json.loads(f.read_text()) for f in (file, other)), str(name))
        else:
            with np.load(file) as old, np.load(other) as new:
                found += [
                    f"{name}: {key} differs"
                    for key in old
                    if key not in new or not _same_array(old[key], new[key])
                ]
    print(*found, f"{len(found)} differences in {len(records)} files.", sep="\n")
    return bool(found)


def _same_array(old, new):
    if old.dtype.kind == "f" and old.shape == new.shape:
        return np.allclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True)
    return np.array_equal(old, new)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("save", "compare"))
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    given = parser.parse_args()
    if given.action == "save":
        save(given.folders[0].resolve(), given.only)
    else:
        sys.exit(compare(*given.folders))


if __name__ == "__main__":
    main()
