"""The user's data for a benchmark, checked and in three splits, and the settings that name it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, listing
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec
from cuecheck.data.files import contents
from cuecheck.data.imageset import ATTRIBUTE, FileImages, ImageSet
from cuecheck.data.loading import load_images
from cuecheck.data.pooling import values_of
from cuecheck.data.request import SPLIT_NAMES
from cuecheck.data.splitting import split_by_unit
from cuecheck.engine.cache import Cache
from cuecheck.engine.loading import check_images
from cuecheck.engine.progress import Progress
from cuecheck.scanning.copies import linked
from cuecheck.synthetic.benchmark import BLANK, SOURCE, SPLITS, Split, blocks

DataOrShapes = Annotated[
    Path | None, Field(description="Class folders or a manifest. Default: drawn shapes.")
]
Columns = Annotated[
    tuple[str, ...], Field(description="The manifest's roles, as in label=breed,unit=patient.")
]
MaskValues = Annotated[str, Field(description="Which of a mask's values are the object.")]
HeldOut = Annotated[
    float, Field(gt=0, le=0.33, description="Share taken for each split that the data lacks.")
]
Side = Annotated[
    int | None,
    Field(ge=SMALLEST_SIDE, le=2048, description="Side. Default: the data's, or 224 if mixed."),
]

_SPLIT_OF = {**SPLIT_NAMES, "0": "train", "1": "val", "2": "test"}
_MIXED_SIZES = 224
# The readers name the options of `audit` in their advice.
_OUR_TERMS = {
    "--column ": "--set {}.columns=",
    "--mask-values": "--set {}.mask_values",
    ", or add --skip-unreadable to leave them out": "",
}


class Recipe:
    """Refuses the settings of a benchmark that would have no effect."""

    def _given(self, name: str) -> bool:
        """Whether the setting differs from its default."""
        return bool(getattr(self, name) != getattr(type(self), name))

    def _refuse_idle(self, owner: str, switch: str, only_for: Mapping[str, Sequence[str]]) -> None:
        """`only_for` gives the values of the setting `switch` under which each setting is used."""
        for name, meant in only_for.items():
            if (value := getattr(self, switch)) not in meant and self._given(name):
                raise InputError(
                    f"{owner}.{name} has no effect on the {switch} '{value}'. "
                    f"Leave it out, or add --set {owner}.{switch}={meant[0]}."
                )


@contextlib.contextmanager
def reworded_errors(benchmark: str = "planted") -> Iterator[None]:
    """Rewords errors from reading data, to name `make`'s settings and not `audit`'s flags."""
    try:
        yield
    except InputError as error:
        message = str(error)
        if "--column " in message:
            message += " Join several with commas."
        for theirs, ours in _OUR_TERMS.items():
            message = message.replace(theirs, ours.format(benchmark))
        raise InputError(message) from error


def read_splits(path: Path, columns: Sequence[str], mask_values: str) -> dict[Split, ImageSet]:
    """Loads the data's own splits or, if it has none, all of it as `train`."""
    roles: dict[str, str] = {}
    for pair in columns:
        role, equals, heading = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"'{pair}' names no column. Write ROLE=NAME, as in label=breed.")
        roles[role] = f"{roles[role]},{heading}" if role in roles else heading

    def load(source: Path, split: str | None = None) -> ImageSet:
        return load_images(source, split=split, columns=roles, mask_values=mask_values or None)

    if (path / "train.csv").is_file() and (path / "test.csv").is_file():
        return {split: load(file) for split in SPLITS if (file := path / f"{split}.csv").is_file()}
    try:
        return {"train": load(path)}
    except InputError:
        if len(names := _split_names(path, roles)) < 2:
            raise
    named = {_SPLIT_OF.get(name.casefold()): name for name in names}
    if None in named or len(named) < len(names) or "train" not in named:
        raise InputError(
            f"{path} has the splits {listing(names)}. Call them train, and val or test or both."
        )
    return {split: load(path, named[split]) for split in SPLITS if split in named}


def _split_names(path: Path, roles: Mapping[str, str]) -> list[str]:
    """The values of a split column, or else the folders that are named as splits."""
    heading = roles.get("split", "split").casefold()
    with contextlib.suppress(InputError):
        whole = load_images(path, split="all", columns={**roles, "attribute": heading})
        return sorted({value.casefold() for value in values_of(whole, heading)})
    folders = contents(path)[0] if path.is_dir() else []
    while len(folders) == 1 and not folders[0].is_symlink():  # a wrapper, as archives unpack
        folders = contents(folders[0])[0]
    names = [folder.name for folder in folders]
    return names if all(name.casefold() in SPLIT_NAMES for name in names) else []


def checked(
    splits: Mapping[Split, ImageSet], size: int | None, progress: Progress
) -> tuple[dict[Split, ImageSet], tuple[int, int], str]:
    """Reads every image and mask, and returns the splits, the size to make and a fingerprint."""
    cache = Cache(None, progress.warn)
    splits = {name: check_images(data, False, cache, progress)[0] for name, data in splits.items()}
    sizes = {
        (int(height), int(width))
        for data in splits.values()
        for height, width in zip(data.table["height"], data.table["width"], strict=True)
    }
    side = size or _MIXED_SIZES
    shape = sizes.pop() if size is None and len(sizes) == 1 else (side, side)
    shape = max(shape[0], SMALLEST_SIDE), max(shape[1], SMALLEST_SIDE)
    names = sorted({name for data in splits.values() for name in data.class_names})
    same = len({data.class_names for data in splits.values()}) == 1
    ready: dict[Split, ImageSet] = {}
    digests: list[object] = []
    for split, data in splits.items():
        if not same:
            codes = np.searchsorted(names, data.class_names)
            data = data.with_table(data.table.with_columns(label=codes[data.table["label"]]), names)
        ready[split], masks = _with_origins(data, shape)
        attributes = [data.table[ATTRIBUTE + name] for name in data.attribute_values]
        digests += [data.class_names, data.fingerprint(), data.attribute_values, attributes, masks]
    return ready, shape, fingerprint(digests)


def _with_origins(data: ImageSet, shape: tuple[int, int]) -> tuple[ImageSet, list[str]]:
    columns, digests = {}, []
    for name in data.mask_names:
        blank = columns[BLANK + name] = np.zeros(len(data), dtype=bool)
        for rows in blocks(len(data), shape):
            marked = data.masks(rows, InputSpec(shape), name).numpy()
            blank[rows] = ~marked.any((1, 2, 3))
            digests.append(fingerprint(name, marked))
    if isinstance(data, FileImages):
        files = [str(data.root.absolute() / path) for path in data.table["path"]]
        columns[SOURCE + "image"] = np.array(files, dtype=object)
    return data.with_table(data.table.with_columns(**columns)), digests


def completed(
    splits: Mapping[Split, ImageSet], held_out: float, seed: int
) -> dict[Split, ImageSet]:
    """Takes each missing split out of `train`, by whole units."""
    splits = dict(splits)
    labels, counts = np.unique(splits["train"].table["label"], return_counts=True)
    shares = np.maximum(np.round(counts * held_out), 1).astype(int)
    quotas = dict(zip(labels.tolist(), shares.tolist(), strict=True))
    for split in SPLITS[::-1]:
        if split in splits:
            continue
        train = _joining_copies(splits["train"])
        taken, left = split_by_unit(train.table, quotas, derive_seed(seed, "split", split))
        splits[split], splits["train"] = train.select(np.sort(taken)), train.select(np.sort(left))
        for label in np.setdiff1d(labels, splits[split].table["label"]):
            raise InputError(
                f"{train.source} has too few separate images or units of the class "
                f"'{train.class_names[label]}' for a {split} split. Add some, or remove the class."
            )
    return {split: splits[split] for split in SPLITS}


def _joining_copies(data: ImageSet) -> ImageSet:
    """Joins the units that share a picture, so that no copy crosses into another split."""
    units, codes = np.unique(data.table["unit"], return_inverse=True)
    _, firsts, pictures = np.unique(data.table["digest"], return_index=True, return_inverse=True)
    leaders = linked(np.arange(len(units)), codes, codes[firsts[pictures]])
    return data.with_table(data.table.with_columns(unit=units[leaders[codes]]))
