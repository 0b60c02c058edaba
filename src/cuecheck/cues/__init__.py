"""One folder for each family of shortcuts, with its edits, probes, scans, remedies and words.

A family's `__init__.py` registers its `Cue`, and imports no torch. No family imports another.
"""
