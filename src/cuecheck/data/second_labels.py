"""Images with a second label, such as one class's shape with another's texture."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from cuecheck.data.imageset import ATTRIBUTE, ImageSet

TEXTURE_LABEL = "texture_label"

_NAME = re.compile(r"(([a-z]+)\d+)-([a-z]+)\d+")


@dataclass(frozen=True)
class SecondLabels:
    labels: list[str]  # each image's second class; "" where it is not given
    sources: list[str] | None  # the photograph that each image was made from, if file names tell


def label_in_name(path: str) -> str:
    """The first class in a file name like `dog10-bird2.png`, or "" for any other name."""
    match = _NAME.fullmatch(PurePosixPath(path).stem)
    return match[2] if match else ""


def second_labels(data: ImageSet) -> SecondLabels | None:
    """Reads second labels from the column `texture_label`, or from names like `dog10-bird2.png`."""
    if TEXTURE_LABEL in data.attribute_values:
        names = (*data.attribute_values[TEXTURE_LABEL], "")
        return SecondLabels([names[code] for code in data.table[ATTRIBUTE + TEXTURE_LABEL]], None)
    if "path" not in data.table:
        return None
    labels, sources = [], []
    for path, label in zip(data.table["path"], data.table["label"], strict=True):
        match = _NAME.fullmatch(PurePosixPath(path).stem)
        if not match or match[2] != data.class_names[label]:
            return None
        labels.append(match[3])
        sources.append(match[1])
    # 'cat1-img2' fits the pattern too, but names no class.
    others = len(set(labels) & set(data.class_names))
    return SecondLabels(labels, sources) if others else None
