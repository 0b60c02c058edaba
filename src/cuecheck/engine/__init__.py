"""Running models: devices, processes, precision, batching, progress and the cache."""
