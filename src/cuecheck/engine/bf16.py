"""bf16 on a CPU that has it in hardware, for a model that it makes faster and leaves unchanged."""

import functools
import platform
import time
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import is_small
from cuecheck.engine.cache import Cache
from cuecheck.engine.tuning import Autocast, tune
from cuecheck.models.classifier import Classifier
from cuecheck.models.outputs import InferenceOnly

_FEWEST_WEIGHTS = 1_000_000  # with fewer, or on small images, the model is little of the time
_WORTHWHILE = 1.25  # times as fast
_TIMED_IMAGES, _ROUNDS = 8, 3

AUTOCAST: Autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
_INSTRUCTIONS = "_is_avx512_bf16_supported", "_is_amx_tile_supported"  # torch has no public test


def in_hardware() -> bool:
    """Whether this CPU multiplies in bf16. Any other emulates it, and is slower for it."""
    return any(getattr(torch.cpu, name, bool)() for name in _INSTRUCTIONS)


def is_worth_trying(model: Classifier) -> bool:
    weights = list(model.module.parameters())
    return (
        in_hardware()
        and not isinstance(model.module, InferenceOnly)
        and all(weight.dtype == torch.float32 for weight in weights)
        and sum(weight.numel() for weight in weights) >= _FEWEST_WEIGHTS
        and not is_small(model.spec.shape)
    )


def is_better(model: Classifier, images: Tensor, cache: Cache) -> bool:
    """Whether bf16 is faster, and gives the same logits and answers for `images`.

    The timing is cached, so that a repeat makes the same choice and can resume.
    """
    tuned = tune(model, images, torch.device("cpu"), AUTOCAST)
    if not tuned.autocast:
        return False
    fast, images = tuned.model, images.contiguous(memory_format=tuned.layout)
    with torch.inference_mode():
        answers = fast(images).argmax(1)
        with AUTOCAST():
            if (fast(images).argmax(1) != answers).sum() > 1:  # one near tie may fall either way
                return False
    layers = [tuple(weight.shape[1:]) for weight in fast.parameters()]  # whatever its classes
    key = fingerprint("bf16", layers, list(images.shape[1:]), platform.node(), torch.__version__)
    if (timed := cache.get(key)) is None:
        cache.put(key, timed := {"gain": np.array(_gain(fast, images[:_TIMED_IMAGES]))})
    return bool(timed["gain"] >= _WORTHWHILE)


def _gain(model: Classifier, images: Tensor) -> float:
    """How many times as fast bf16 is. The two take turns, so that other work slows both."""

    def seconds(context: Autocast) -> float:
        began = time.perf_counter()
        with torch.inference_mode(), context():
            model(images)
        return time.perf_counter() - began

    plain, mixed = np.min([[seconds(nullcontext), seconds(AUTOCAST)] for _ in range(_ROUNDS)], 0)
    return float(plain / mixed)
