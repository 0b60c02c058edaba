"""Devices, processes, precision, batching, progress and the cache."""
