"""Fingerprints and seeds that are the same in every process and on every platform."""

import hashlib
import json

import numpy as np


def fingerprint(*parts: object) -> str:
    """Hash JSON-like values, NumPy arrays, and objects with a `fingerprint` method."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed from the run's seed and whatever names a purpose."""
    return int(fingerprint(*parts)[:16], 16) >> 1


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, np.generic):
        return value.item()
    if callable(own := getattr(value, "fingerprint", None)):
        return own()
    raise TypeError(f"cannot fingerprint a {type(value).__name__}")
