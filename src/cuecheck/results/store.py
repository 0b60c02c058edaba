"""An audit on disk: `audit.json`, its .npz files, and flat tables of images and numbers."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import Arrays, atomic, read_arrays, read_text, write_arrays, write_text
from cuecheck.core.text import escape_formula
from cuecheck.results.finding import FILE
from cuecheck.results.record import SCHEMA_VERSION, AuditRecord, Results
from cuecheck.stats.intervals import Estimate

RECORD_FILE = "audit.json"
ARRAYS_VERSION = 1

Record = TypeVar("Record", bound=Results)
Model = TypeVar("Model", bound=BaseModel)

_FLAGS = {-1: None, 0: False, 1: True}


def to_json(record: BaseModel) -> str:
    # ASCII, so that no terminal's encoding can damage what --json prints.
    return json.dumps(record.model_dump(mode="json"), indent=2, allow_nan=False) + "\n"


def save(audit: Results, folder: Path) -> None:
    """Writes the arrays and then the record, so that it never names a file that is missing."""
    for name in audit.array_files():
        versioned = {**audit.arrays[name], "format_version": np.array(ARRAYS_VERSION)}
        write_arrays(folder / name, versioned)
        for key in (key for key in versioned if key.startswith(FILE)):
            with atomic((folder / name).parent / key.removeprefix(FILE)) as file:
                file.write(versioned[key].tobytes())
    write_text(folder / RECORD_FILE, to_json(audit))


def load(folder: Path, kind: type[Record]) -> Record:
    """Loads the record in `folder`, with its arrays."""
    audit = load_record(folder, kind)
    audit.arrays.update({name: read_versioned(folder / name) for name in audit.array_files()})
    return audit


def load_record(folder: Path, kind: type[Record]) -> Record:
    path = folder / RECORD_FILE
    if issubclass(kind, AuditRecord) and holds_scan(folder):
        raise InputError(
            f"{folder} holds a scan, which is of data alone and has no model's results. "
            "Name the --out folder of `cuecheck audit`."
        )
    audit = read_json(path, kind, "audit", SCHEMA_VERSION)
    for name in audit.files():
        if not re.fullmatch(r"([\w-]+/){1,2}[\w-]+\.(npz|png|csv)", name):
            raise InputError(
                f"{path} names '{name}', outside its folder's layout. "
                "Restore it, or repeat the audit."
            )
    return audit


def holds_scan(folder: Path) -> bool:
    try:
        return bool(json.loads(read_text(folder / RECORD_FILE))["kind"] == "scan")
    except (ValueError, KeyError, TypeError):  # whoever reads it says what is wrong
        return False


def read_json(path: Path, kind: type[Model], noun: str, newest: int) -> Model:
    """Reads a record of a version up to `newest`. `noun` names its kind in messages."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name the --out folder of a finished {noun}.")
    mend = f"Restore it, or repeat the {noun}."
    text = read_text(path)
    try:
        content = json.loads(text)
        version = int(content["schema_version"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(f"{path} is not a Cuecheck {noun} ({brief(error)}). {mend}") from error
    _require_known(path, version, newest)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at '{where}': {first['msg']}. {mend}") from error


def read_versioned(path: Path) -> Arrays:
    arrays = read_arrays(path)
    _require_known(path, int(arrays.pop("format_version", ARRAYS_VERSION)), ARRAYS_VERSION)
    return arrays


def _require_known(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this Cuecheck reads up to {newest}. "
            "Upgrade Cuecheck."
        )


def image_columns(audit: AuditRecord) -> dict[str, list[Any]]:
    """The columns of `images.csv`. A flag is None where it could not be told."""
    clean = audit.arrays[audit.table]
    columns = {
        "path": clean.get("path", clean["id"]).tolist(),
        **{name: clean["class_names"][clean[name]].tolist() for name in ("label", "prediction")},
    }
    flags = audit.arrays[audit.shortcut_table] if audit.shortcut_table else {}
    for number, key in enumerate(shortcut_keys(audit)):
        for name, heading in (("has", "has"), ("turns", "turns_on")):
            values = flags.get(f"{number}:{name}", np.full(len(clean["label"]), -1))
            columns[f"{heading}:{key}"] = [_FLAGS[value] for value in values.tolist()]
    return columns


def shortcut_keys(audit: AuditRecord) -> list[str]:
    """Each shortcut's key, numbered where two would share one."""
    keys = [shortcut.key for shortcut in audit.shortcuts]
    return [
        f"{key}.{keys[:n].count(key) + 1}" if key in keys[:n] else key for n, key in enumerate(keys)
    ]


def images_csv(audit: AuditRecord) -> str:
    columns, text = image_columns(audit), io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def metrics(audit: AuditRecord) -> dict[str, float]:
    """Flattens the defined figures, under names with only the characters that MLflow accepts."""
    found: dict[str, Estimate] = {
        "accuracy": audit.accuracy,
        "balanced_accuracy": audit.balanced_accuracy,
    }
    counts = {"images": audit.images.used, "images_skipped": len(audit.images.skipped)}
    if audit.verdict:
        counts |= {f"verdict/{v}": audit.verdict == v for v in ("relies", "inconclusive", "clear")}
        for verdict in ("relies", "offered"):
            counts[f"shortcuts/{verdict}"] = sum(s.verdict == verdict for s in audit.shortcuts)
    for key, shortcut in zip(shortcut_keys(audit), audit.shortcuts, strict=True):
        found[f"shortcut/{key}/pull"] = shortcut.pull
        found[f"shortcut/{key}/accuracy_without"] = shortcut.accuracy_without
    for probe, result in audit.results.items():
        found |= {f"{probe}/{name}": estimate for name, estimate in result.estimates.items()}
    values = {**counts, **{name: estimate.value for name, estimate in found.items()}}
    return {
        "".join(c if c.isalnum() or c in "_-./" else "_" for c in name): float(value)
        for name, value in values.items()
        if value is not None
    }
