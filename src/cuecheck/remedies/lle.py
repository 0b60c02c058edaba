"""The `lle` remedy."""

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



@register("lle", revision=1)
@dataclass(frozen=True)
class LastLayerEnsemble():
    """Fits a head for each kind of edit and one for none, and a router that mixes them."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    shifts: Annotated[tuple[str, ...], Field(description="background, watermark, overlay, colour or a region. Default: all but colour.")] = ()
    stop_gradient: Annotated[bool, Field(description="Keep the router's loss from the features.")] = True

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self._treatments(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_ensemble(model, self._treatments(model, context), context, self.stop_gradient)

    def _treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        for cue in self.shifts:
            cues.refuse_allowed(cue, context)
        names = dict.fromkeys(self.shifts or [cue for cue in cues.treatable(context) if cue != "colour"])
        if not names:
            raise UnmetNeedError("--allow leaves it no cue to edit. Name one with lle.shifts.")
        return [cues.treatment_for(cue, model, context) for cue in names]
