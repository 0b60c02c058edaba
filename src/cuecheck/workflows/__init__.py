"""Whole tasks, from a model and images to saved results."""
