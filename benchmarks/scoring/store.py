"""Result files: a unit's figures, with where, when and how they were measured."""

import json
import os
import platform
from pathlib import Path

VERSION = 1
BENCHMARKS = Path(__file__).resolve().parents[1]
RESULTS = BENCHMARKS / "results"
OUTPUT = BENCHMARKS / "output"
OUTPUT_VARIABLE = "CUECHECK_OUTPUT"


def machine(threads):
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor() or platform.machine()
    return {"cpu": cpu, "cores": os.cpu_count(), "threads": threads}


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_rounded(inner) for inner in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def write(file, record):
    """Whole or not at all, with a line for each field."""
    fields = (
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'), ensure_ascii=False)}"
        for key, value in _rounded({"version": VERSION, **record}).items()
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")
    partial.replace(file)


def read(file):
    """None if the unit has no result."""
    if not file.exists():
        return None
    try:
        record = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise SystemExit(f"{file} is not JSON ({error}). Restore it, or delete it.") from error
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise SystemExit(f"{file} is not a result of version {VERSION}. Restore it, or delete it.")
    return record
