"""The `groups` probe."""

from cuecheck.probes.groups.probe import GroupsProbe

__all__ = ["GroupsProbe"]
