"""The `frequency` probe."""

from cuecheck.probes.frequency.probe import FrequencyProbe

__all__ = ["FrequencyProbe"]
