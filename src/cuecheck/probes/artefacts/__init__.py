"""The `artefacts` probe."""

from cuecheck.probes.artefacts.probe import ArtefactsProbe

__all__ = ["ArtefactsProbe"]
