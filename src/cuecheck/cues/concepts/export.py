"""Concepts as a manifest with an attribute and masks, for other probes and for the remedies."""

import io
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.cues.concepts.discovery import PRESENT, coverage
from cuecheck.data.batch import OBJECT
from cuecheck.probing.backbone import stretched
from cuecheck.probing.manifests import Export
from cuecheck.results.finding import as_file


def exported(name: str, export: Export, objects: Tensor, scores: Mapping[str, Tensor]) -> Arrays:
    """The file `name`.csv and its masks, from each image's patch scores by concept id.

    The attribute is the concept that covers most of an image. Object masks are added if the
    images have none, since a place can only be swapped behind its object.
    """
    data, listing = export
    files: Arrays = {}
    covered = torch.stack([coverage(own) for own in scores.values()], 1)
    largest = np.array([*scores])[covered.argmax(1)]
    columns = {"concept": np.where(covered.amax(1) >= PRESENT, largest, "none").tolist()}
    masks = {f"mask_{concept}": own for concept, own in scores.items()}
    for heading, grids in (
        masks if OBJECT in data.mask_names else {"mask": objects, **masks}
    ).items():
        columns[heading] = []
        for grid, height, width in zip(
            grids, data.table["height"], data.table["width"], strict=True
        ):
            mask = np.asarray(stretched(grid, height, width)) > 0
            path = f"masks/{fingerprint(mask)[:16]}.png"  # so that empty masks share their files
            Image.fromarray(mask).save(content := io.BytesIO(), "PNG")
            files |= as_file(path, content.getvalue())
            columns[heading].append(path)
    return files | as_file(f"{name}.csv", listing.with_columns(columns))
