"""Errors, fingerprints, seeds and file writes. Imports nothing else of Cuecheck."""
