"""Which classes are tested, and which images are kept from the search."""

from dataclasses import dataclass

import numpy as np

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, split_by_unit
from cuecheck.models.classifier import Classifier
from cuecheck.probes.frequency.settings import FrequencySettings

_SEARCH_SHARE = 0.4
_FEWEST_IMAGES = 5


@dataclass(frozen=True)
class Split:
    classes: tuple[int, ...]
    too_small: dict[int, int]  # classes that cannot be split, with the images that each lacks
    search: Index
    held_out: Index


def split_images(
    settings: FrequencySettings, model: Classifier, data: ImageSet, seed: int
) -> Split:
    assert settings.search_images is not None
    labels = data.table["label"]
    counts = np.bincount(labels, minlength=len(data.class_names))
    present = np.flatnonzero(counts).tolist()
    quotas = {c: min(settings.search_images, int(_SEARCH_SHARE * counts[c])) for c in present}
    search, held_out = split_by_unit(data.table, quotas, seed)
    searched = np.bincount(labels[search], minlength=len(counts))

    wanted = sorted({_class_index(name, model, data, present) for name in settings.classes})
    wanted = wanted or present
    small = [c for c in wanted if counts[c] < _FEWEST_IMAGES or searched[c] in (0, counts[c])]
    if small == wanted:
        sizes = listing((f"{data.class_names[c]}: {counts[c]}" for c in small), 5)
        raise UnmetNeedError(
            f"{data.source} has too few images to split ({sizes}). The frequency probe searches "
            f"on some and reports on the others, so a class needs {_FEWEST_IMAGES} images, from "
            "more than one unit, such as a patient. Add images."
        )
    if np.count_nonzero(searched) < 2:
        raise UnmetNeedError(
            f"{data.source} has enough images of one class only. The frequency probe sets each "
            "class against others, so add images of a second class."
        )
    # A class with enough images, all of one unit, lacks an image of another.
    lacking = {c: max(_FEWEST_IMAGES - int(counts[c]), 1) for c in small}
    return Split(tuple(sorted(set(wanted) - set(small))), lacking, search, held_out)


def _class_index(name: str, model: Classifier, data: ImageSet, present: list[int]) -> int:
    for names in (data.class_names, model.class_names, list(map(str, model.module_outputs))):
        for spell in (str, str.casefold):
            found = [c for c in present if names and spell(names[c]) == spell(name)]
            if len(found) == 1:
                return found[0]
    known = [data.class_names[c] for c in present]
    raise InputError(
        f"frequency.classes names '{name}', which is not one class of {data.source}. "
        + choices(name, known)
    )
