"""The schema of `benchmark.json`. docs/making.md describes it for users."""

import json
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
