"""Choosing a device and precision, through Lightning Fabric."""

import logging
import re
from typing import Any

import torch
from lightning_fabric import Fabric

from cuecheck.core.errors import InputError, choices

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def pick_device(name: str) -> torch.device:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if torch.cuda.is_available():
        present += [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cuda"]
    chosen = present[-1] if name == "auto" else name.lower()
    if chosen not in present:
        problem = "is not present" if re.fullmatch(r"mps|cuda(:\d+)?", chosen) else "is unknown"
        raise InputError(f"--device {name} {problem}. {choices('', ['auto', *present])}")
    return torch.device("cuda:0" if chosen == "cuda" else chosen)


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
    chatter = logging.getLogger("lightning_fabric.utilities.rank_zero")
    level = chatter.level
    chatter.setLevel(logging.WARNING)  # the preflight already states the precision
    try:
        devices = [device.index] if device.type == "cuda" else 1
        return Fabric(accelerator=device.type, devices=devices, precision=setting)
    finally:
        chatter.setLevel(level)
