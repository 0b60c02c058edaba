"""Choosing a device and precision, through Lightning Fabric."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment

from cuecheck.core.errors import InputError, choices

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}

# Only CUDA's caching allocator has an error class. These are the CPU, MPS, cuBLAS, cuDNN and ONNX.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|ALLOC_FAILED|Failed to allocate memory"
)


def pick_device(name: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    """Resolve `--device`. A machine's processes take a GPU each, counting from the one named."""
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if torch.cuda.is_available():
        present += [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cuda"]
    given = f"--device {name}"
    if name == "auto" and (usual := os.environ.get("CUECHECK_DEVICE", "").strip()):
        name, given = usual, f"CUECHECK_DEVICE={usual}"
    chosen = present[-1] if name == "auto" else name.lower()
    if chosen not in present:
        problem = "is not present" if re.fullmatch(r"mps|cuda(:\d+)?", chosen) else "is unknown"
        raise InputError(f"{given} {problem}. {choices('', ['auto', *present])}")
    device = torch.device("cuda:0" if chosen == "cuda" else chosen)
    if device.type == "cpu" or local_size == 1:
        return device
    if device.type == "mps" or f"cuda:{device.index + local_size - 1}" not in present:
        raise InputError(
            f"{local_size} processes need a CUDA device each, from {device} on, and this machine "
            f"has {torch.cuda.device_count()}. Start fewer, or add --device cpu."
        )
    return torch.device("cuda", device.index + local_rank)


def pick_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        if device.type != "cuda":
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if name not in PRECISIONS:
        raise InputError(f"--precision {name} is unknown. {choices(name, ['auto', *PRECISIONS])}")
    if name == "fp16" and device.type == "cpu":
        raise InputError("--precision fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    return name


def make_fabric(device: torch.device, precision: str) -> Fabric:
    setting: Any = PRECISIONS[precision]
    devices = [device.index] if device.type == "cuda" else 1
    with hushed_fabric():
        # Left to look for a cluster, Fabric refuses some SLURM jobs even in one process.
        return Fabric(
            accelerator=device.type,
            devices=devices,
            precision=setting,
            plugins=LightningEnvironment(),
        )


@contextmanager
def hushed_fabric() -> Iterator[None]:
    """Silence Fabric's start-up messages, since the preflight says the same."""
    chatter = logging.getLogger("lightning_fabric.utilities.rank_zero")
    level = chatter.level
    chatter.setLevel(logging.WARNING)
    try:
        yield
    finally:
        chatter.setLevel(level)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Restore the default generators of the CPU and of `device` on leaving."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed those two generators. `torch.manual_seed` would reach every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        several = getattr(backend, "default_generators", None)  # MPS has one device, and no list
        (several[device.index or 0] if several else backend).manual_seed(seed)


def ran_out(error: BaseException) -> bool:
    """Whether `error` says that memory ran out, on any device."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        _OUT_OF_MEMORY.search(str(error))
    )
