"""The schema of `benchmark.json`. docs/making.md describes it for users."""

import json
import shlex
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import read_text

SCHEMA_VERSION = 1
RECORD_FILE = "benchmark.json"

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

BACKDOOR_SETTINGS = ("trigger", "target", "poisoned")


class PlantedCue(BaseModel):
    cue: str
    classes: list[str]
    attribute: str | None = None  # the manifest's column that says which images carry it
    mask: str | None = None  # the manifest's column that says where it lies
    details: dict[str, Any] = Field(default_factory=dict)


class Group(BaseModel):
    label: str
    attributes: dict[str, str]
    images: int


class SplitRecord(BaseModel):
    images: int = Field(ge=0)
    masks: list[str]
    groups: list[Group]


class BenchmarkRecord(BaseModel):
    schema_version: int = SCHEMA_VERSION
    benchmark: str
    revision: int
    seed: int
    settings: dict[str, Any]
    inputs: dict[str, str]  # fingerprints of what the settings name
    size: tuple[int, int]
    classes: list[str]
    planted: list[PlantedCue]
    splits: dict[Split, SplitRecord]
    clean: bool  # whether clean/ holds a twin
    files: list[Literal["stamp.png", "sources.csv", "train.npz", "val.npz", "test.npz"]]
    notes: list[str]

    @property
    def holds_vectors(self) -> bool:
        """Then `size` is 1 by their length, and `files` are all that there is."""
        return "train.npz" in self.files

    @model_validator(mode="after")
    def _without_idle_settings(self) -> Self:
        """Records from before there were backdoors must stay equal, or they could not resume."""
        if self.benchmark == "planted" and self.settings.get("cue") != "backdoor":
            self.settings = {k: v for k, v in self.settings.items() if k not in BACKDOOR_SETTINGS}
        return self

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=2, allow_nan=False) + "\n"


def read_record(path: Path) -> BenchmarkRecord:
    text = read_text(path)
    try:
        content = json.loads(text)
        if (version := int(content["schema_version"])) <= SCHEMA_VERSION:
            return BenchmarkRecord.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not the record of a Cuecheck benchmark ({brief(error)}). "
            "Restore or move it, or choose another folder."
        ) from error
    raise InputError(
        f"{path} has format version {version}, and this Cuecheck reads up to {SCHEMA_VERSION}. "
        "Upgrade Cuecheck."
    )


def summary(record: BenchmarkRecord, folder: Path) -> list[str]:
    """What `make` prints: what it made, and how to audit a model that is trained on it."""
    if record.holds_vectors:
        return _vector_summary(record, folder)
    splits = ", ".join(f"{name}.csv ({split.images:,})" for name, split in record.splits.items())
    lines = [
        f"Made {record.benchmark} in {folder}, at {record.size[0]}x{record.size[1]}: {splits}."
    ]
    lines += [_planted(cue) for cue in record.planted]
    if record.clean:
        lines.append(f"The same images without the cue are in {folder / 'clean'}.")
    for cue in record.planted:
        if "image" in cue.details:
            settings = {**cue.details, "image": folder / cue.details["image"]}
            words = (f"--set overlay.{key}={settings[key]}" for key in ("image", "place", "scale"))
            lines.append(f"Audit its stamp with: {' '.join(words)}")
        if cue.cue == "backdoor":
            pairs = (f"backdoor.{k}={cue.details[k]}" for k in ("trigger", "target", "strength"))
            options = " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
            lines.append(f"Audit a model trained on it with: --probe backdoor {options}")
    return [*lines, *record.notes]


def _vector_summary(record: BenchmarkRecord, folder: Path) -> list[str]:
    splits = ", ".join(f"{name}.npz ({split.images:,})" for name, split in record.splits.items())
    words = ["cuecheck", "audit", "FILE.py:FUNCTION", str(folder / "test.npz")]
    words += [] if record.planted else ["--set", "randomise.region=0"]
    return [
        f"Made {record.benchmark} in {folder}, as vectors of {record.size[1]}: {splits}.",
        f"Audit a network trained on them with: {shlex.join(words)}",
    ]


def _planted(cue: PlantedCue) -> str:
    if cue.cue != "backdoor":
        return f"Planted: {cue.cue}, in {', '.join(cue.classes)}."
    return (
        f"Planted: backdoor. {100 * cue.details['share']:g}% of the training images got the "
        f"{cue.details['trigger']} trigger and the label {cue.details['target']}."
    )
