"""All that another package's probe or remedy may import. docs/plugins.md describes each name."""

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.need import Need
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence.paired import edited_table, gap
from cuecheck.interventions.base import uniform
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Contrast, Share
from cuecheck.stats.rules import Rule
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective, Step
from cuecheck.treatments.redrawing import Edited, Unconditional

__all__ = [
    "Batch",
    "Classifier",
    "Context",
    "Contrast",
    "Cost",
    "Edited",
    "Finding",
    "ImageSet",
    "InputError",
    "Job",
    "Need",
    "Objective",
    "Planned",
    "Rule",
    "Run",
    "Share",
    "Step",
    "Unconditional",
    "UnmetNeedError",
    "edited_table",
    "gap",
    "register",
    "uniform",
]
