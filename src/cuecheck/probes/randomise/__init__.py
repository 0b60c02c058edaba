"""The `randomise` probe."""

from cuecheck.probes.randomise.probe import Randomise

__all__ = ["Randomise"]
