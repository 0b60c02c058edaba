"""The fast inference path, and its check against the plain model."""

import copy
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief
from cuecheck.core.hashing import fingerprint
from cuecheck.core.need import Need
from cuecheck.models.classifier import Classifier
from cuecheck.models.inference_only import InferenceOnly
from cuecheck.runtime import memory
from cuecheck.runtime.folding import fold_batch_norms
from cuecheck.runtime.inplace import with_in_place_operations
from cuecheck.runtime.makeup import tensor_fingerprint

Autocast = Callable[[], AbstractContextManager[Any]]

# Largest difference in any logit, as a share of the logits' range. GPUs convolve in TF32.
_TOLERANCE = {"exact": 1e-4, "gpu": 5e-3, "mixed": 3e-2}


@dataclass(frozen=True)
class Tuned:
    model: Classifier
    layout: torch.memory_format
    mixed: bool
    description: str


class _TooManyImagesError(Exception):
    pass


def tune(
    model: Classifier, images: Tensor, device: torch.device, autocast: Autocast | None
) -> Tuned:
    """The fastest form of `model` that agrees with it on `images`, or on as many as fit."""
    while True:
        try:
            return _tune(model, images, device, autocast)
        except _TooManyImagesError:
            images = images[: len(images) // 2]


def _retry_with_fewer(error: Exception, images: Tensor) -> None:
    if len(images) > 1 and (isinstance(error, _TooManyImagesError) or memory.ran_out(error)):
        raise _TooManyImagesError from None


def _tune(
    model: Classifier, images: Tensor, device: torch.device, autocast: Autocast | None
) -> Tuned:
    home = model.fixed_input().device
    try:
        with torch.no_grad():
            expected = model(images.to(home).contiguous()).cpu()
    except Exception as error:
        _retry_with_fewer(error, images)
        raise InputError(
            f"{model.source} fails on a batch of {len(images)} images ({brief(error)}). "
            "Try a smaller --batch-size."
        ) from error
    if not expected.isfinite().all():
        raise InputError(f"{model.source} gives NaN or infinite scores. Check --mean and --std.")
    if isinstance(model.module, InferenceOnly):
        described = f"plain, by {model.module.runner}"
        described += ", which sets the precision" if autocast else ""
        return Tuned(model.variant(), torch.contiguous_format, False, described)
    images = images.to(device)
    tolerance = _TOLERANCE["exact" if device.type == home.type == "cpu" else "gpu"]
    try:
        fast = _copy(model).to(device)
        folded = fold_batch_norms(fast.module, lambda: fast(images[:2]))
        for weight in fast.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
        problem = _disagreement(fast, images, expected, tolerance, nullcontext)
    except Exception as error:  # the plain model has run, so whatever broke was the tuning
        _retry_with_fewer(error, images)
        problem = f"failed ({brief(error)})"
    if problem:
        fast, layout = _plain_on(model, home, device), torch.contiguous_format
        images = images.contiguous()
        if home != device and (
            fault := _disagreement(fast, images, expected, tolerance, nullcontext)
        ):
            raise InputError(f"On {device}, {model.source} {fault}. Use --device {home}.")
        description = f"plain, because the tuned path {problem}"
    else:
        layout = torch.channels_last
        description = f"tuned: channels-last, {folded} batch norms folded"
        if folded and device.type == "cpu" and (traced := with_in_place_operations(fast.module)):
            leaner = fast.variant(module=traced)
            if not _disagreement(leaner, images, expected, tolerance, nullcontext):
                fast, description = leaner, f"{description}, ReLUs in place"
    if autocast is None:
        return Tuned(fast, layout, False, description)
    if problem := _disagreement(fast, images, expected, _TOLERANCE["mixed"], autocast):
        return Tuned(fast, layout, False, f"{description}; fp32, because mixed precision {problem}")
    return Tuned(fast, layout, True, f"{description}, mixed precision")


def weights_fingerprint(model: Classifier) -> str:
    module = model.module
    if isinstance(module, InferenceOnly):
        return fingerprint(module.digest or [_tensors_fingerprint(part) for part in module.inner])
    return _tensors_fingerprint(module)


def _tensors_fingerprint(module: nn.Module) -> str:
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    return fingerprint([(name, tensor_fingerprint(tensor)) for name, tensor in tensors])


def _copy(model: Classifier) -> Classifier:
    return model.variant(module=copy.deepcopy(model.module)).eval().requires_grad_(False)


def _plain_on(model: Classifier, home: torch.device, device: torch.device) -> Classifier:
    if home == device:
        return model.variant()
    try:
        return _copy(model).to(device)
    except Exception as error:
        raise InputError(
            f"{model.source} cannot be copied to {device} ({brief(error)}). "
            f"Move it there yourself, or use --device {home}."
        ) from error


def _disagreement(
    model: Classifier, images: Tensor, expected: Tensor, tolerance: float, context: Autocast
) -> str | None:
    try:
        with torch.no_grad(), context():
            actual = model(images).cpu()
        if Need.GRADIENTS in model.offers:
            probe = images[:2].clone().requires_grad_()
            with torch.enable_grad(), context():
                total = model(probe).sum()
            if not torch.autograd.grad(total, probe)[0].isfinite().all():
                return "gave gradients that are not finite"
    except Exception as error:
        _retry_with_fewer(error, images)
        return f"failed ({brief(error)})"
    difference = float((actual - expected).abs().max())
    allowed = tolerance * max(float(expected.max() - expected.min()), 1.0)
    return None if difference <= allowed else f"changed a logit by {difference:.3g}"
