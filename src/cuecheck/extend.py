"""All that a plug-in may import. docs/plugins.md describes each name."""

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Cue, Need, register, register_cue
from cuecheck.probing.paired import edited_table, examples, gap
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.results.views import Compared, CueView
from cuecheck.stats.measures import Contrast, Share
from cuecheck.stats.rules import Rule
from cuecheck.training.augmentation import Augmentation, Edited
from cuecheck.training.context import Context, Unconditional
from cuecheck.training.objective import Objective, Step
from cuecheck.training.repair import Repair

__all__ = [
    "Augmentation",
    "Batch",
    "Classifier",
    "Compared",
    "Context",
    "Contrast",
    "Cost",
    "Cue",
    "CueView",
    "Edited",
    "Finding",
    "ImageSet",
    "InputError",
    "Job",
    "Need",
    "Objective",
    "Planned",
    "Repair",
    "Rule",
    "Run",
    "Share",
    "Step",
    "Unconditional",
    "UnmetNeedError",
    "edited_table",
    "examples",
    "gap",
    "register",
    "register_cue",
    "uniform",
]
