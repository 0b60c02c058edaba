"""Inputs past each limit, and a manifest at it, under a cap on memory. Linux only.

    python benchmarks/limits.py

Each case runs in its own process. Once it has imported Cuecheck, it may take CAP more bytes of
address space. Time and memory are also given as ratios to reading the largest manifest allowed.
"""

import argparse
import contextlib
import gzip
import json
import re
import resource
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

import cuecheck
from cuecheck.cli.options import AuditOptions, gather
from cuecheck.data.tables import MOST_BYTES, MOST_ROWS
from cuecheck.models.labels import MOST_CLASSES, read_class_list

CAP = 256 * 2**20
LARGEST = "at-the-limit.csv"


def lines(path, count, line, first="path,label\n"):
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt") as file:
        file.write(first)
        file.writelines(map(line, range(count)))


def row(number):
    return f"{number}.png,{number % 10}\n"


def sparse(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def blank_png(path, side):
    """Whole and valid: a few megabytes that unpack to `side` squared bytes."""

    def chunk(name, body):
        check = struct.pack(">I", zlib.crc32(name + body))
        return struct.pack(">I", len(body)) + name + body + check

    packer = zlib.compressobj(1)
    rows = b"".join(packer.compress(bytes(side + 1)) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def huge_bmp(path, side=30_000):
    fields = 0, 0, 54, 40, side, side, 1, 24, *[0] * 6
    sparse(path, 54 + 3 * side**2, b"BM" + struct.pack("<IIIIiiHH6I", *fields))


def repeated_parquet(path, count, label):
    labels = pa.DictionaryArray.from_arrays(pa.repeat(0, count), pa.array([label]))
    parquet.write_table(pa.table({"path": pa.array(range(count)), "label": labels}), path)


CASES = {
    LARGEST: lambda path: lines(path, MOST_ROWS, row),
    "one-row-more.csv": lambda path: lines(path, MOST_ROWS + 1, row),
    "many-rows.csv": lambda path: lines(path, 2 * MOST_ROWS, row),
    "one-row-more.jsonl": lambda path: lines(
        path, MOST_ROWS + 1, lambda n: f'{{"path": "{n}.png", "label": 0}}\n', ""
    ),
    "one-row-more.parquet": lambda path: repeated_parquet(path, MOST_ROWS + 1, "x"),
    "one-byte-more.csv": lambda path: sparse(path, MOST_BYTES + 1, b"path,label\n"),
    "unpacks-to-600-MB.csv.gz": lambda path: lines(path, 6000, lambda n: "a" * 10**5 + ",x\n"),
    "unpacks-to-10-GB.parquet": lambda path: repeated_parquet(path, 10**5, "x" * 10**5),
    "one-line.csv.gz": lambda path: lines(path, 400, lambda n: "a" * 10**6),
    "many-cells.csv": lambda path: lines(
        path, 10**5, row, ",".join(["path", "label", *map(str, range(2000))]) + "\n"
    ),
    "179-megapixels.png": lambda path: blank_png(path, 13_378),
    "900-megapixels.png": lambda path: blank_png(path, 30_000),
    "2.7-GB.bmp": huge_bmp,
    "one-class-more.txt": lambda path: lines(path, MOST_CLASSES + 1, "class {}\n".format, ""),
    "a-million-classes.txt": lambda path: lines(path, 10**6, "class {}\n".format, ""),
    "a-printed-list.txt": lambda path: path.write_text(str(list(map(str, range(400_000))))),
    "1-GB.txt": lambda path: sparse(path, 10**9),
    "1-GB.toml": lambda path: sparse(path, 10**9),
}


def read(path):
    if path.suffix == ".txt":
        read_class_list(path)
    elif path.suffix == ".toml":
        gather(AuditOptions, {}, path)
    elif path.suffix in (".png", ".bmp"):
        lines(listed := path.with_suffix(".csv"), 1, lambda _: f"{path.name},x\n")
        cuecheck.scan(listed, quiet=True)
    else:
        cuecheck.load_images(path)


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    # A tiny file of each kind first, so that libraries' own reservations precede the cap.
    blank_png(path.with_name("small.png"), 8)
    repeated_parquet(path.with_name("small.parquet"), 8, "x")
    for name in ("small.png", "small.parquet"):
        with contextlib.suppress(cuecheck.InputError):
            read(path.with_name(name))
    if path.name != LARGEST:
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + CAP,) * 2)
    before, began, refused = status("VmRSS"), time.perf_counter(), False
    try:
        read(path)
        outcome = "read"
    except cuecheck.InputError as error:
        outcome, refused = str(error).removeprefix(str(path)).strip(), True
    except MemoryError:
        outcome = "out of memory"
    seconds, grown = time.perf_counter() - began, status("VmHWM") - before
    held = refused and bool(re.search("limit|too large|line of over", outcome))
    return {"seconds": seconds, "megabytes": grown / 1e6, "refused": held, "outcome": outcome}


def main(names):
    from common import save

    found = {}
    for name in dict.fromkeys([LARGEST, *(names or CASES)]):
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](path := Path(folder, name))
            child = [sys.executable, __file__, "--measure", path]
            done = subprocess.run(child, stdout=subprocess.PIPE, check=True)
        case = found[name] = json.loads(done.stdout)
        ratios = [case[key] / found[LARGEST][key] for key in ("seconds", "megabytes")]
        print(
            f"{name:<26}{case['seconds']:6.2f} s ({ratios[0]:.2f}x){case['megabytes']:6.0f} MB "
            f"({ratios[1]:.2f}x)  {case['outcome'][:80]}",
            flush=True,
        )
    save("limits", {"cap": CAP, "cases": found})
    missed = [name for name, case in found.items() if case["refused"] == (name == LARGEST)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", type=Path, help="one case's file, in this process")
    parser.add_argument("cases", nargs="*", help="default: all")
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure(given.measure)))
    else:
        main(given.cases)
