"""Devices, precision, batching, progress and the cache."""
