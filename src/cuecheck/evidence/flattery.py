"""Whether a model is being tested on the style transfer that it was trained with."""

import json
from contextlib import suppress

from cuecheck.core.errors import InputError
from cuecheck.core.files import read_text
from cuecheck.data.imageset import FileImages, ImageSet
from cuecheck.models.classifier import Classifier


def same_generator(model: Classifier, method: str | None) -> list[str]:
    """A warning, or none."""
    if not (method and model.remedied and model.remedied.style_method == method):
        return []
    return [
        f"The model was trained on images stylised by {method}, as these are, which flatters it. "
        "Test with another method too."
    ]


def style_method_of(data: ImageSet) -> str | None:
    """For a manifest that `make` wrote."""
    if isinstance(data, FileImages):
        with suppress(InputError, ValueError, KeyError, TypeError):
            return str(json.loads(read_text(data.root / "benchmark.json"))["settings"]["method"])
    return None
