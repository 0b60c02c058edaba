"""bf16 on a CPU that has it in hardware, for a model that it makes faster and leaves unchanged."""

import functools
import platform
import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import fingerprint
from cuecheck.engine.cache import Cache
from cuecheck.engine.tuning import Autocast, Tuned, mixed_disagreement
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import InferenceOnly

_FEWEST_WEIGHTS, _SMALL_IMAGE = 1_000_000, 64 * 64  # below either, the model is little of the time
_WORTHWHILE = 1.25  # times as fast
_TIMED_IMAGES, _ROUNDS = 8, 3

_BF16: Autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)


def in_hardware() -> bool:
    """Whether this CPU multiplies in bf16. Any other emulates it, and is slower for it."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def is_worth_trying(model: Classifier) -> bool:
    weights = list(model.module.parameters())
    return (
        in_hardware()
        and not isinstance(model.module, InferenceOnly)
        and all(weight.dtype == torch.float32 for weight in weights)
        and sum(weight.numel() for weight in weights) >= _FEWEST_WEIGHTS
        and model.spec.shape[0] * model.spec.shape[1] > _SMALL_IMAGE
    )


def if_better(tuned: Tuned, images: Tensor, cache: Cache) -> Tuned:
    """`tuned` in bf16 if that agrees with it on `images` and is faster, or else as it is.

    The timing is cached, so that a repeat resumes and every head on a backbone gets the same.
    """
    images = images.contiguous(memory_format=tuned.layout)
    if problem := mixed_disagreement(tuned, images, _BF16):
        return replace(tuned, description=f"{tuned.description}; fp32, because bf16 {problem}")
    layers = [tuple(w.shape[1:]) for w in tuned.model.module.parameters()]  # whatever its classes
    key = fingerprint("bf16", layers, list(images.shape[1:]), platform.node(), torch.__version__)
    if (timed := cache.get(key)) is None:
        cache.put(key, timed := {"gain": np.array(_gain(tuned.model, images[:_TIMED_IMAGES]))})
    if timed["gain"] < _WORTHWHILE:
        return tuned
    return replace(tuned, autocast=_BF16, description=f"{tuned.description}, bf16")


def _gain(model: Classifier, images: Tensor) -> float:
    """How many times as fast bf16 is. The two take turns, so that other work slows both."""

    def seconds(context: Autocast) -> float:
        began = time.perf_counter()
        with torch.inference_mode(), context():
            model(images)
        return time.perf_counter() - began

    plain, mixed = np.min([[seconds(nullcontext), seconds(_BF16)] for _ in range(_ROUNDS)], 0)
    return float(plain / mixed)
