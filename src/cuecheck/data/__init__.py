"""Reads labelled images from folders, tables, arrays and datasets. Start at `loading.py`."""
