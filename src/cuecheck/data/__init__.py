"""Labelled images: class folders, manifests and tensors."""
