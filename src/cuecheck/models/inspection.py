"""What running a module on a few images reveals: its last activation, gradients and stages."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from cuecheck.core.errors import InputError
from cuecheck.models.outputs import LINEAR, ancestors, last_step
from cuecheck.plugins import Need

Scorer = Callable[[Tensor], Tensor]  # pixels to [N, outputs], as the module gives them
Squashing = Literal["softmax", "sigmoid", "log sigmoid", "percent sigmoid"]


@dataclass(frozen=True)
class ModuleInfo:
    outputs: int
    squashing: Squashing | None  # the closing step that has to be undone
    offers: frozenset[Need]


def inspect_module(scorer: Scorer, images: Tensor, source: str, raw: bool) -> ModuleInfo:
    """Check that the scores are sound, and describe them. `raw` ones are never probabilities."""
    scores = _repeatable_scores(scorer, images, source)
    step, gradients = _backward(scorer, images[:2])
    squashing = None if raw else _squashing(scorer, scores, images, step)
    offers = frozenset({Need.GRADIENTS} if gradients else ())
    return ModuleInfo(max(scores.shape[1], 2), squashing, offers)


def to_logits(scores: Tensor, squashing: Squashing | None) -> Tensor:
    if squashing is None:
        return scores
    tiny = torch.finfo(scores.dtype).tiny
    if squashing == "log sigmoid":
        return scores - (-scores.expm1()).clamp_min(tiny).log()
    shares = scores / 100 if squashing == "percent sigmoid" else scores
    logits = shares.clamp_min(tiny).log()
    return logits if squashing == "softmax" else logits - (1 - shares).clamp_min(tiny).log()


def _repeatable_scores(scorer: Scorer, images: Tensor, source: str) -> Tensor:
    with torch.no_grad():
        scores, again = scorer(images), scorer(images)
        apart = scorer(images[:2])
    if not scores.isfinite().all():
        raise InputError(
            f"{source} gives NaN or infinite scores. Check its weights, --mean and --std."
        )
    if (scores - again).abs().max() > 1e-2 * scores.abs().max():
        raise InputError(
            f"{source} gives other scores each time for the same images, even in eval "
            "mode. Switch its randomness off; F.dropout needs training=self.training."
        )
    if (scores[:2] - apart).abs().max() > 0.1 * (scores.max() - scores.min()) + 1e-4:
        raise InputError(
            f"{source} scores an image differently in another batch, as in train mode. "
            "Call eval() on the network before you wrap, trace or export it, and check that "
            "any softmax has dim=1."
        )
    return scores


def _squashing(scorer: Scorer, scores: Tensor, images: Tensor, step: str) -> Squashing | None:
    if step == "Sigmoid":
        return "sigmoid"
    if step == "LogSigmoid":
        return "log sigmoid"
    several = scores.shape[1] > 1
    whole = next((n for n in (1, 100) if several and _sum_to(scores, n)), None)  # or percentages
    if step in LINEAR or scores.min() < 0 or (scores.max() > 100 and not whole):
        return None
    # Logits may fall in [0, 1] by chance, and sigmoids may sum to one. Not so on wild input.
    with torch.no_grad(), suppress(Exception):  # a model may refuse such pixels
        wild = scorer(torch.cat([images * 100, images * -100, (images - 0.5) * 100, images / 9]))
        scores = torch.cat([scores, wild[wild.isfinite().all(1)]])
    if whole and _sum_to(scores, whole):
        return "softmax"
    if scores.min() < 0:
        return None
    if 99.9 < scores.max() <= 100:  # wild input saturates a sigmoid
        return "percent sigmoid"
    return "sigmoid" if scores.max() <= 1 else None


def _sum_to(scores: Tensor, whole: int) -> bool:
    return bool(((scores.sum(1) / whole - 1).abs() < 1e-2).all())


def _backward(scorer: Scorer, images: Tensor) -> tuple[str, bool]:
    """The last step to the scores, and whether gradients reach the pixels."""
    images, step = images.clone().requires_grad_(), ""
    try:
        with torch.enable_grad():
            step = last_step(scores := scorer(images))
            # Uneven weights, since one output may be constant, as is a softmax's sum.
            weights = torch.arange(scores.shape[1], device=scores.device).cos()
            (gradient,) = torch.autograd.grad((scores * weights).sum(), images)
    except Exception:  # whatever stops a backward pass, the model can still be audited
        return step, False
    return step, bool(gradient.isfinite().all() and gradient.any())


class _FeatureMap(NamedTuple):
    maker: nn.Module
    resolution: tuple[int, ...]
    node: Node | None  # read at once, since an in-place activation later replaces it


def find_stages(
    module: nn.Module, forward: Callable[[Tensor], Tensor], images: Tensor
) -> list[nn.Module]:
    """The submodules that give the last feature map at each resolution, as `forward` runs them."""
    calls: Counter[nn.Module] = Counter()
    maps: list[_FeatureMap] = []

    def note(part: nn.Module, _: object, output: object) -> None:
        calls[part] += 1
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:] != (1, 1):
            maps.append(_FeatureMap(part, tuple(output.shape[2:]), output.grad_fn))

    hooks = [
        part.register_forward_hook(note)
        for part in module.modules()
        if part is not module and not isinstance(part, torch.jit.ScriptModule)
    ]
    try:
        with torch.enable_grad():
            images = images.clone().requires_grad_()
            end = forward(images).grad_fn
    finally:
        for hook in hooks:
            hook.remove()
    # Attention weights and channels-last tokens have four axes too.
    resolutions = {made.resolution for made in maps if isinstance(made.maker, nn.Conv2d)}
    stages: dict[tuple[int, ...], nn.Module] = {}
    for made in reversed(maps):  # a module finishes after its parts, so the outermost comes first
        wanted = made.resolution in resolutions and made.resolution not in stages
        if wanted and calls[made.maker] == 1 and not _bypassed(made.node, end, images):
            stages[made.resolution] = made.maker
    return list(reversed(stages.values()))


def _bypassed(node: Node | None, end: Node | None, images: Tensor) -> bool:
    """Whether a path leads from the images to `end` without passing through `node`."""
    return any(getattr(one, "variable", None) is images for one in ancestors(end, stop=node))
