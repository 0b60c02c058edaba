"""Handing freed memory back to the system, so that a long pass does not grow with its batches.

glibc cannot reuse the room of a freed tensor once something small has been put beside it, and it
keeps that room. A pass could so grow by a batch's activations with every batch.
"""

import ctypes
import platform
import time

_SECONDS = 2.0  # between trims, since the next batch must fault its pages in again

_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


class Heap:
    def __init__(self) -> None:
        self._trimmed = time.perf_counter()

    def trim_if_due(self) -> None:
        if _trim and time.perf_counter() - self._trimmed > _SECONDS:
            _trim(0)
            self._trimmed = time.perf_counter()
