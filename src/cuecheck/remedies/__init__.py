"""Remedies, one to a module."""
