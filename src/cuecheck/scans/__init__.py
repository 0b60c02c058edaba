"""Checks of the data alone, one module each. None of them imports torch."""
