"""The `edge-deformation` remedy."""

from cuecheck.remedies.edge_deformation.remedy import EdgeDeformation

__all__ = ["EdgeDeformation"]
