"""A further test set, fitted to the model, with the audited images that it is set against."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuecheck.core.errors import InputError
from cuecheck.core.files import printable
from cuecheck.core.text import counted
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import load_like
from cuecheck.evidence import further
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import (
    NINE,
    first_imagenet_output,
    nine_categories,
    with_nine_categories,
)
from cuecheck.runtime.run import Run

_RENDITION_CLASSES = 200  # ImageNet-R and -A
_GENERIC_NAMES = {"val", "test", "images", "data"}


@dataclass(frozen=True)
class FurtherSet:
    name: str
    model: Classifier  # whose outputs label both sets
    data: ImageSet
    reference: ImageSet  # the audited images of the same classes
    among: list[int] | None  # the outputs that an answer may be; None for all
    coarse: bool  # scored on ImageNet-9's categories
    labels: tuple[str, ...]  # as the set names its classes
    notes: list[str]


def named_paths(entries: tuple[str, ...]) -> dict[str, Path]:
    """Each entry is PATH or NAME=PATH."""
    paths: dict[str, Path] = {}
    for entry in entries:
        name, named, rest = entry.partition("=")
        if not named or Path(entry).exists():
            whole = Path(entry).expanduser().absolute()
            parts = [*whole.parent.parts, whole.stem if whole.is_file() else whole.name]
            name, rest = (
                next(p for p in reversed(parts) if p.casefold() not in _GENERIC_NAMES),
                entry,
            )
        if (name := printable(name.strip())) in paths or not name:
            raise InputError(f"shift.sets needs a name of its own for {rest}. Write NAME={rest}.")
        paths[name] = Path(rest.strip()).expanduser()
    return paths


def open_set(
    name: str,
    path: Path,
    model: Classifier,
    data: ImageSet,
    run: Run,
    class_map: Mapping[str, str],
    restricted: bool,
) -> FurtherSet:
    other, notes = further.checked(load_like(path, data, "test"), run)
    labels = other.class_names
    nine = None if class_map.keys() & set(other.class_names) else nine_categories(other.class_names)
    if nine and (coarse := with_nine_categories(model)):
        first = first_imagenet_output(model.unrestricted()) or 0
        category = {first + i: place for place, group in enumerate(NINE.values()) for i in group}
        ours = np.array(
            [category.get(output, further.NO_OUTPUT) for output in model.module_outputs]
        )
        other = further.relabelled(other, np.array(nine), coarse.class_names)
        model, data = coarse, further.relabelled(data, ours, coarse.class_names)
        notes.append(f"{name} is read as ImageNet-9: the top class is mapped to its category.")
    else:
        nine, listed = None, len(other)
        restricted |= (
            len(other.class_names) == _RENDITION_CLASSES
            and first_imagenet_output(model) is not None
        )
        other = further.relabelled(
            other, further.outputs_of(other, model, data, class_map), data.class_names
        )
        if not len(other):
            raise InputError(
                f"{path} has none of the audited classes. Leave --only-present-classes out."
            )
        if dropped := listed - len(other):
            notes.append(
                f"Left out {counted(dropped, 'image')} of {name}, outside the present classes."
            )
    classes = np.unique(other.table["label"])
    reference = data.select(np.isin(data.table["label"], classes))
    if restricted:
        notes.append(f"For {name} and its reference, answers span only its {len(classes)} classes.")
    if (shared := len(np.unique(reference.table["label"]))) < len(classes):
        notes.append(
            f"{name} shares {shared} of its {counted(len(classes), 'class')} with the audited "
            "images, and its gap covers only those."
        )
    among = classes.tolist() if restricted else None
    return FurtherSet(name, model, other, reference, among, bool(nine), labels, notes)
