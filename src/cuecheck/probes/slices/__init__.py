"""The `slices` probe."""

from cuecheck.probes.slices.probe import SlicesProbe

__all__ = ["SlicesProbe"]
