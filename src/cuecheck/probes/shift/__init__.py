"""The `shift` probe."""

from cuecheck.probes.shift.probe import ShiftProbe

__all__ = ["ShiftProbe"]
