"""The common corruptions of Hendrycks and Dietterich (2019), at any image size."""

from cuecheck.interventions.corruptions.catalogue import (
    ALEXNET_ERROR,
    BENCHMARK,
    STAND_INS,
    VALIDATION,
)
from cuecheck.interventions.corruptions.corrupt import Corrupt
from cuecheck.interventions.corruptions.severities import severity_scale

__all__ = ["ALEXNET_ERROR", "BENCHMARK", "STAND_INS", "VALIDATION", "Corrupt", "severity_scale"]
