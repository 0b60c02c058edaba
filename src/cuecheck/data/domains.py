"""Loads DATA in which each image belongs to a domain, such as a site or a style."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError, listing
from cuecheck.core.text import counted
from cuecheck.data.decoder import Decoder
from cuecheck.data.imageset import ATTRIBUTE, MASK, FileImages, ImageSet
from cuecheck.data.loading import Source, as_files, load_dataset, load_origin, origin_of
from cuecheck.data.pooling import values_of
from cuecheck.data.request import DOMAIN, Request, parse_mask_values
from cuecheck.data.splitting import Index
from cuecheck.data.tables import table_named

_HOW = (
    "Give a manifest with a domain column (or --column domain=NAME), or folders DOMAIN/CLASS/image."
)


@dataclass(frozen=True)
class Domains:
    images: ImageSet
    attribute: str  # that holds each image's domain

    @property
    def codes(self) -> Index:
        return self.images.table[ATTRIBUTE + self.attribute]

    @property
    def names(self) -> dict[int, str]:
        """Maps the code of each domain that has images to its name."""
        values = self.images.attribute_values[self.attribute]
        return {int(code): values[code] for code in np.unique(self.codes)}

    def check(self) -> None:
        """Stops unless every image has a domain, there are several, and each has every class."""
        images, labels = self.images, self.images.table["label"]
        if blank := int((self.codes < 0).sum()):
            raise InputError(
                f"{images.source} gives no {self.attribute} for {counted(blank, 'image')}. Fill "
                "them in, or remove those rows."
            )
        if len(self.names) < 2:
            raise InputError(
                f"{images.source} has a single domain, {listing(self.names.values())}, so leaving "
                f"it out leaves nothing to train on. It needs two or more. {_HOW}"
            )
        for code, name in self.names.items():
            if len(lacking := np.setdiff1d(labels, labels[self.codes == code])):
                classes = listing(images.class_names[label] for label in lacking)
                raise InputError(
                    f"In {images.source}, the domain '{name}' has no image of {classes}. Every "
                    "domain needs every class: add images, or remove that class or that domain."
                )


def load_domains(
    source: Source,
    columns: Mapping[str, str] | None = None,
    mask_values: str | Sequence[int] | None = None,
    root: Path | None = None,
    decoder: Decoder | None = None,
) -> Domains:
    """Loads every row of a manifest, of a folder that `make` wrote, or of DOMAIN/CLASS/image."""
    if isinstance(source, ImageSet):
        return _of_set(source)
    decoder = decoder or Decoder()
    if not isinstance(source, str | os.PathLike):
        request = dataclasses.replace(Request.of(None, {}), domains=True)
        return Domains(load_dataset(source, request, decoder), DOMAIN)
    path, roles = Path(source).expanduser(), dict(columns or {})
    made = [table_named(path, split) for split in ("train", "val", "test")]
    files = [file for file in made if file] if made[0] else [path]
    origins = [origin_of(file, None, roles, root, decoder) for file in files]
    sets = [load_origin(origin, parse_mask_values(mask_values), domains=True) for origin in origins]
    images = sets[0] if len(sets) == 1 else _pooled(path, list(map(as_files, sets)))
    return Domains(images, Request.of(None, roles).heading(DOMAIN))


def _of_set(images: ImageSet) -> Domains:
    origin = images.origin if isinstance(images, FileImages) else None
    attribute = Request.of(None, origin.columns if origin else {}).heading(DOMAIN)
    if attribute in images.attribute_values:
        return Domains(images, attribute)
    if not isinstance(images, FileImages) or origin is None:
        raise InputError(f"{images.source} has no attribute '{attribute}'. {_HOW}")
    # `load_images` takes domain folders for classes, and keeps no attribute of over 20 values.
    again = load_origin(origin, images.mask_values, domains=True)
    return Domains(again.select(np.isin(again.table["id"], images.table["id"])), attribute)


def _pooled(folder: Path, sets: Sequence[FileImages]) -> FileImages:
    """Joins the rows of manifests that share a folder. An image that several list counts once."""
    ids = np.concatenate([one.table["id"] for one in sets])
    kept = np.sort(np.unique(ids, return_index=True)[1])

    def column(name: str, blank: object = "") -> np.ndarray:
        parts = [one.table.get(name, np.array([blank] * len(one))) for one in sets]
        return np.concatenate(parts)[kept]

    def words(parts: Iterable[list[str]]) -> list[str]:
        found = [word for part in parts for word in part]
        return [found[row] for row in kept]

    attributes = dict.fromkeys(name for one in sets for name in one.attribute_values)
    masks = dict.fromkeys(name for one in sets for name in one.mask_names)
    pooled = FileImages(
        source=folder,
        root=sets[0].root,
        paths=column("path").tolist(),
        labels=words([one.class_names[code] for code in one.table["label"]] for one in sets),
        attributes={name: words(values_of(one, name) for one in sets) for name in attributes},
        masks={name: column(MASK + name).tolist() for name in masks},
        boxes=column("box", [np.nan] * 4) if any("box" in one.table for one in sets) else None,
    )
    pooled.table = pooled.table.with_columns(unit=column("unit"))
    pooled.mask_values, pooled.origin = sets[0].mask_values, sets[0].origin
    pooled.decoder, files = sets[0].decoder, listing(Path(one.source).name for one in sets)
    pooled.notes = (f"Pooled from {files}.", *pooled.decoder.notes())
    return pooled
