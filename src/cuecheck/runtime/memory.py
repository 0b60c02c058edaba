"""Telling that memory ran out, whichever allocator says so."""

import re

import torch

# Only CUDA's caching allocator has an error class. These are the CPU, MPS, cuBLAS, cuDNN and ONNX.
_WORDING = re.compile(
    r"can't allocate memory|not enough memory|out of memory|ALLOC_FAILED|Failed to allocate memory"
)


def ran_out(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        _WORDING.search(str(error))
    )
