"""The `replication` probe."""

from cuecheck.probes.replication.probe import ReplicationProbe

__all__ = ["ReplicationProbe"]
