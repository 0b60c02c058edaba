"""What a benchmark makes: splits that are rendered as they are read, and its saved record."""

import dataclasses
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field, model_validator
from torch import Tensor

from cuecheck.core.errors import InputError, brief
from cuecheck.core.files import read_text
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet, TensorImages
from cuecheck.data.pooling import values_of
from cuecheck.data.splitting import Index, scramble
from cuecheck.edits.base import seeds_from

# Prefixes of columns: the user's file behind a row, and whether a row lacks a mask.
SOURCE, BLANK = "source:", "blank:"

Rendered = tuple[Tensor, dict[str, Tensor]]  # images, and masks by name

_BLOCK_PIXELS = 256 * 32 * 32

SCHEMA_VERSION = 1
RECORD_FILE = "benchmark.json"

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

BACKDOOR_SETTINGS = ("trigger", "target", "poisoned")


def numbered(labels: NDArray[Any], seed: int) -> Table:
    """Starts a table for `RenderedImages`, in which every image has its own unit and seed."""
    ids = np.arange(len(labels), dtype=np.int64)
    seeds = seeds_from(ids, seed).numpy()
    return Table({"id": ids, "label": labels.astype(np.int64), "unit": ids, "seed": seeds})


def seeds_for(rows: Table, purpose: str) -> list[int]:
    return [seed >> 1 for seed in scramble(rows["seed"], derive_seed(purpose)).tolist()]


def blocks(count: int, shape: tuple[int, int]) -> Iterator[Index]:
    """Yields the rows in blocks that are small enough to render at once."""
    step = max(_BLOCK_PIXELS // (shape[0] * shape[1]), 1)
    for start in range(0, count, step):
        yield np.arange(start, min(start + step, count))


class RenderedImages(ImageSet):
    """Images that `render` makes from rows of the table, rounded to 8 bits as a PNG is.

    `identity` names whatever the pixels depend on besides the source and the table's seeds.
    """

    def __init__(
        self,
        source: str,
        class_names: Sequence[str],
        table: Table,
        shape: tuple[int, int],
        render: Callable[[Table], Rendered],
        *,
        masks: Sequence[str] = (),
        attributes: Mapping[str, Sequence[str]] | None = None,
        identity: object = None,
    ) -> None:
        stem = fingerprint(source, shape, identity)[:16]
        table = table.with_columns(
            digest=np.array([f"{stem}{seed:016x}" for seed in table["seed"].tolist()]),
            height=np.full(table.row_count, shape[0]),
            width=np.full(table.row_count, shape[1]),
        )
        super().__init__(source, class_names, table)
        self._add_attributes(attributes or {})
        self._shape, self._render, self._mask_names = shape, render, tuple(masks)

    def rendered(self, rows: Table) -> Rendered:
        images, masks = self._render(rows)
        return (images.clamp(0, 1) * 255).round() / 255, masks

    def _given_masks(self) -> Sequence[str]:
        return self._mask_names

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        return self._at(rows, spec)[1][name]

    def _pixels(self, rows: Table, spec: InputSpec) -> Tensor:
        return self._at(rows, spec)[0]

    def _at(self, rows: Table, spec: InputSpec) -> Rendered:
        if spec.shape != self._shape:
            raise InputError(
                f"{self.source} holds images of {self._shape}, but the model takes {spec.shape}. "
                "Make it at that size, or save it and load its manifests."
            )
        return self.rendered(rows)


def read(data: ImageSet, rows: Index, shape: tuple[int, int]) -> Rendered:
    """Loads images with all their masks, rendering them only once."""
    if isinstance(data, RenderedImages):
        return data._at(data.table.select(rows), InputSpec(shape))
    spec = InputSpec(shape)
    masks = {name: data.masks(rows, spec, name) for name in data.mask_names}
    return data.load(rows, spec).images, masks


class PlantedCue(BaseModel):
    cue: str
    classes: list[str]
    attribute: str | None = None  # the manifest's column that says which images carry it
    mask: str | None = None  # the manifest's column that says where it lies
    details: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Benchmark:
    """What a benchmark's `make` returns: its splits, and the cues that were planted in them."""

    recipe: Any  # the plug-in, with its settings
    seed: int
    shape: tuple[int, int]
    splits: Mapping[Split, ImageSet]
    planted: Sequence[PlantedCue]
    clean: Mapping[Split, ImageSet] = field(default_factory=dict)  # the twin, where there is one
    stamp: Image.Image | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # fingerprints of the user's data
    reads: Sequence[Path] = ()  # the user's files and folders, which saving must leave alone
    notes: Sequence[str] = ()

    def in_memory(self) -> Self:
        """Returns a copy with every image rendered, which speeds up training on a small set."""
        splits, clean = (
            {name: _held(data, self.shape) for name, data in sets.items()}
            for sets in (self.splits, self.clean)
        )
        return dataclasses.replace(self, splits=splits, clean=clean)


def _held(data: ImageSet, shape: tuple[int, int]) -> TensorImages:
    parts = [read(data, rows, shape) for rows in blocks(len(data), shape)]
    held = TensorImages(
        torch.cat([images for images, _ in parts]),
        torch.from_numpy(data.table["label"]),
        data.class_names,
        data.source,
        masks={name: torch.cat([masks[name] for _, masks in parts]) for name in data.mask_names},
        attributes={name: values_of(data, name) for name in data.attribute_values},
    )
    return held.with_table(held.table.with_columns(**kept_columns(data)))


def kept_columns(data: ImageSet) -> dict[str, NDArray[Any]]:
    """Picks the columns that stay with an image however it is redrawn."""
    names = (name for name in data.table if name == "unit" or name.startswith((SOURCE, BLANK)))
    return {name: data.table[name] for name in names}


class Group(BaseModel):
    label: str
    attributes: dict[str, str]
    images: int


class SplitRecord(BaseModel):
    images: int = Field(ge=0)
    masks: list[str]
    groups: list[Group]


class BenchmarkRecord(BaseModel):
    """The content of `benchmark.json`. docs/formats.md describes it for users."""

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
        """Whether the splits are .npz files of vectors. `size` is then 1 by their length."""
        return "train.npz" in self.files

    @model_validator(mode="after")
    def _without_idle_settings(self) -> Self:
        """Drops the settings of backdoors from other cues' records, so that saved ones match."""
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
