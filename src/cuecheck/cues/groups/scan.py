"""The `attributes` scan: whether a manifest's other columns give the label away."""

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np

from cuecheck.core.errors import UnmetNeedError, listing
from cuecheck.core.files import Arrays
from cuecheck.data.pooling import values_of
from cuecheck.plugins import register
from cuecheck.scanning.judging import Tolerance, categories, predict_labels
from cuecheck.scanning.survey import ScanFinding, Survey, Views


@register("attributes", revision=1)
@dataclass(frozen=True)
class AttributesScan:
    """Predicts the label from the manifest's other columns alone, such as the site or the scanner.

    The verdict is on all the columns together, and each column is also measured by itself.
    """

    tolerance: Tolerance = 0.1

    def describe(self, views: Views) -> Arrays:
        return {}

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        images = survey.images
        parts = {
            name: categories({f"{name} is": np.array(values_of(images, name))})
            for name, values in images.attribute_values.items()
            if len(values) > 0
        }
        if not parts:
            raise UnmetNeedError(
                "It needs a manifest with a further column of up to 20 values, such as the site."
            )
        allowed = [name for name in parts if name in survey.allowed]
        judged = [parts[name] for name in parts if name not in allowed] or list(parts.values())
        found = predict_labels(
            survey, functools.reduce(operator.add, judged), self.tolerance, parts
        )
        found.result.allowed = len(allowed) == len(parts)
        if allowed and not found.result.allowed:
            found.result.notes.append(f"Allowed, so measured but not judged: {listing(allowed)}.")
        excused = [word for name in allowed for word in ("--allow", name)]
        return replace(found, audit=["--probe", "groups", *excused])
