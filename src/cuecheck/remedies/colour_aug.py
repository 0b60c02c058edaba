"""The `colour-aug` remedy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal
import copy
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from cuecheck.core.errors import InputError, UnmetNeedError, choices
from cuecheck.core.files import Arrays
from cuecheck.core.need import Need
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.groups import attributes_of, combinations, domains_of, equal_rows
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.evidence import paired
from cuecheck.evidence.masks import regions_of
from cuecheck.interventions.base import generators
from cuecheck.interventions.recompose import OtherClassFilter
from cuecheck.interventions.redraw import Cutout
from cuecheck.interventions.swap import box_around
from cuecheck.learned.frequency.gradient import gradient_search
from cuecheck.learned.frequency.imported import read_masks
from cuecheck.learned.frequency.task import Goal, SearchTask
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.results.record import Stage
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.fit import Sampling
from cuecheck.training.objective import Objective, Step, Student
from cuecheck.treatments import cues
from cuecheck.treatments.cues import MaskKind, Treatment
from cuecheck.treatments.ensemble import fit_ensemble
from cuecheck.treatments.labelled import Labelled, fit_worst_group
from cuecheck.treatments.mixing import Mixed
from cuecheck.treatments.redrawing import Redrawing, Unconditional, fit_redrawn



@register("colour-aug", revision=1)
@dataclass(frozen=True)
class ColourAug(Redrawing):
    """Takes away each image's colour cast, turns its hue, and gives it a random cast."""

    chance: Annotated[float, Field(gt=0, le=1, description="The share of images that are edited.")] = 0.8
    strength: Annotated[float, Field(ge=0, le=1, description="The longest cast, as a shift in RGB.")] = 0.3
    hue: Annotated[bool, Field(description="Whether to turn hues too.")] = True

    def treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        return [replace(cues.colour(self.strength, self.hue), chance=self.chance)]
