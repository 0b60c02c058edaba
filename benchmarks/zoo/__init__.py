"""Pretrained models on real images, with shortcuts planted as they really occur.

`cases(part)` lists them, and each `Case` builds its images and model on first use and keeps them
in benchmarks/output/zoo. Tune on the part `tuning`. The part `confirming` has other data sets,
other backbones and further kinds of cue, and is only for measuring.
"""

from zoo.catalogue import Case, cases, context_cases, pairs

__all__ = ["Case", "cases", "context_cases", "pairs"]
