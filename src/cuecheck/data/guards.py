"""Pillow's process-wide switches, held at our values while any thread decodes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image, ImageFile

_LOCK = threading.Lock()
_USERS: list[tuple[Any, bool]] = []  # the caller's own values, once for each decode under way


@contextmanager
def strictly(max_pixels: int) -> Iterator[None]:
    """Training scripts often let cut files through, which would be audited half grey."""
    with _LOCK:
        theirs = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        _USERS.append(_USERS[0] if _USERS else theirs)
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        with _LOCK:
            theirs = _USERS.pop()
            if not _USERS:
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = theirs
