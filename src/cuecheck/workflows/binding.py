"""Kept for programs that import these from here. Benchmarks need them too, so they live lower."""

from cuecheck.evidence.binding import Bound, bind, common_size

__all__ = ["Bound", "bind", "common_size"]
