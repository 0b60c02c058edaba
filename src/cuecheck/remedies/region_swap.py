"""The `region-swap` remedy."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.redrawing import Redrawing


@register("region-swap", revision=1)
@dataclass(frozen=True)
class RegionSwap(Redrawing):
    """Takes a named region, such as a co-occurring object, from a random training image."""

    chance: Annotated[
        float, Field(gt=0, le=1, description="The share of images that are edited.")
    ] = 1.0
    names: Annotated[
        tuple[str, ...], Field(description="The NAME of each mask_NAME column. Default: all.")
    ] = ()

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        names = cues.region_names(context, self.names)
        return [replace(cues.region(model, context, name), chance=self.chance) for name in names]
